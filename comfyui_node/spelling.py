"""What ComfyUI's H3 block is taken to compute, and the check that it does.

The fused path stands in for the forward of the block, its attention and its MLP. A ComfyUI that changed them would
get a wrong video, so a miniature of each kind of block first runs through ComfyUI's code and through the arithmetic
below, in fp32 on the CPU. No weight of the model is read, and no int8 noise can hide a difference.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import comfy.ldm.minimax.model as comfy_h3
import comfy.model_management
import comfy.ops
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convrot_compile import messages

from .patches import is_stock

# (first row, end, index into the adaLN tables). With a denoise mask the index is a tensor, with one entry a row.
Segments = Sequence[tuple[int, int, int | Tensor]]

PARAMETERS = ("x", "t_emb", "mod_segments", "rope_freqs", "transformer_options", "attention")


def row_index(segments: Segments, x: Tensor) -> Tensor | None:
    """The segments as an index for each row of x, or None unless they cover every row once, in order."""
    if [0, *(stop for _, stop, _ in segments)] != [*(start for start, _, _ in segments), len(x)]:
        return None
    if any(start > stop or (isinstance(index, int) and index < 0) for start, stop, index in segments):
        return None
    rows = torch.empty(len(x), dtype=torch.int64, device=x.device)
    for start, stop, index in segments:
        rows[start:stop] = index
    return rows


def modulate_(x: Tensor, scale: Tensor, shift: Tensor, segments: Segments) -> Tensor:
    for start, stop, index in segments:
        x[start:stop].mul_(1 + scale[index]).add_(shift[index])
    return x


def add_gated_(x: Tensor, gate: Tensor, update: Tensor, segments: Segments) -> Tensor:
    for start, stop, index in segments:
        x[start:stop].addcmul_(update[start:stop], gate[index])
    return x


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return F.silu(gate).mul_(value)


def cos_and_sin(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate-half tables [rows, 2 * pairs] that do what ComfyUI's [1, rows, 1, pairs, 2, 2] do, rotations or not."""
    m = matrices[0, :, 0]
    return torch.cat((m[..., 0, 0], m[..., 1, 1]), -1), torch.cat((-m[..., 0, 1], m[..., 1, 0]), -1)


def comfy_attention(attn: Any, heads: list[Tensor], transformer_options: dict[str, Any]) -> Tensor:
    """Whichever attention ComfyUI would use, on q, k and v as [rows, heads, dim].

    It empties the list, because some of ComfyUI's backends free their inputs before they allocate the result.
    """
    owner = getattr(comfy_h3, "AttentionTensorContainer", lambda tensor: tensor)
    q, k, v = (owner(heads.pop(0).transpose(0, 1)[None]) for _ in range(3))
    preference = {"preferred_attention": attn.comfy_attention} if hasattr(attn, "comfy_attention") else {}
    return comfy_h3.optimized_attention(
        q, k, v, attn.heads, mask=None, skip_reshape=True, transformer_options=transformer_options, **preference
    )[0]


class Verdict(NamedTuple):
    difference: str | None = None  # how ComfyUI's block departs from the arithmetic here
    options_read: frozenset[str] = frozenset()  # the transformer_options that it looks at, and the fused path does not


_verdicts: dict[Hashable, Verdict] = {}


def check(block: Any) -> Verdict:
    """Checked once for each build of block, and again whenever a function in ComfyUI's H3 module is replaced."""
    parts = block, block.attn, block.mlp
    key = (
        tuple(filter(inspect.isfunction, vars(comfy_h3).values())),
        tuple((type(part).forward, *_build(part)) for part in parts),
        tuple(is_stock(part, comfy_h3) for part in parts[1:]),
    )
    if key not in _verdicts:
        try:
            with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
                _verdicts[key] = _Miniature(block).compare()
        except comfy.model_management.InterruptProcessingException:
            raise  # Cancel is no verdict
        except Exception as error:
            _verdicts[key] = Verdict(f"a small copy of it failed with {messages.first_line(error)}")
    return _verdicts[key]


def _build(module: nn.Module) -> tuple[Hashable, ...]:
    settings = [item for item in vars(module).items() if isinstance(item[1], bool | int | float | str | None)]
    return *module._modules, *module._parameters, *module._buffers, *settings


class _Watched(dict[str, Any]):
    """A dict that remembers which keys were asked for."""

    def __init__(self, **items: Any) -> None:
        super().__init__(**items)
        self.read: set[Any] = set()

    def __contains__(self, key: Any) -> bool:
        self.read.add(key)
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def _twin(module: nn.Module, **changes: Any) -> Any:
    """A module of the same class with the same settings and children, without its hooks and patches."""
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    dropped = (*vars(twin), "forward", "_compiled_call_impl")
    vars(twin).update({name: value for name, value in vars(module).items() if name not in dropped})
    for kind in ("_modules", "_parameters", "_buffers"):
        vars(twin)[kind].update(vars(module)[kind])
    for name, value in changes.items():
        setattr(twin, name, value)
    return twin


class _Miniature:
    ROWS, WIDTH, HEADS, HEAD_DIM, PAIRS, FFN = 9, 24, 2, 16, 6, 40

    def __init__(self, block: Any) -> None:
        self.generator = torch.Generator().manual_seed(0)  # the global one belongs to the user's sampler
        self.attention_calls: list[Any] = []
        inner = self.HEADS * self.HEAD_DIM
        self.attn = _twin(
            block.attn,
            heads=self.HEADS,
            head_dim=self.HEAD_DIM,
            qkv_proj=self._linear(self.WIDTH, 3 * inner),
            out_proj=self._linear(inner, self.WIDTH),
            q_norm=self._norm(self.HEAD_DIM, 0.1),
            k_norm=self._norm(self.HEAD_DIM, 0.1),
        )
        self.mlp = _twin(block.mlp, fc1=self._linear(self.WIDTH, 2 * self.FFN), fc2=self._linear(self.FFN, self.WIDTH))
        tables = self._random(6, 3, self.WIDTH)
        # Another node's attention or MLP is always called, so it is not on trial here.
        self.block = _twin(
            block,
            norm1=self._norm(self.WIDTH, 0.2),
            norm2=self._norm(self.WIDTH, 0.3),
            adaln_proj=_Function(lambda t_emb: (tables * t_emb).unbind()),
            attn=self.attn if is_stock(block.attn, comfy_h3) else _Function(self._attention),
            mlp=self.mlp if is_stock(block.mlp, comfy_h3) else _Function(self._mlp),
        )

    def compare(self) -> Verdict:
        names = tuple(inspect.signature(self.block.forward).parameters)[: len(PARAMETERS)]
        if names not in (PARAMETERS, PARAMETERS[:-1]):
            return Verdict(f"its arguments are {', '.join(names)}")
        x, t_emb = self._random(self.ROWS, self.WIDTH), self._random(1)
        segments: Segments = [(0, 2, 1), (2, 5, torch.tensor([0, 2, 1])), (5, self.ROWS, 2)]
        rope = self._random(1, self.ROWS, 1, self.PAIRS, 2, 2)
        theirs, ours = (_Watched(optimized_attention_override=self._plain_attention) for _ in range(2))
        extras: list[dict[str, Any]] = [{}, {"attention": lambda h, **_: h.cos()}]
        for extra in extras if "attention" in names else extras[:1]:
            self.attention_calls.clear()
            want = self.block(x.clone(), t_emb, segments, rope, transformer_options=theirs, **extra)
            got = self._block(x.clone(), t_emb, segments, rope, ours, **extra)
            if not (error := float((got - want).norm() / want.norm())) < 1e-4:
                return Verdict(f"its result differs by {error:.2%}")
            if self.attention_calls[:1] != self.attention_calls[1:]:
                return Verdict("it calls attention in another way")
        return Verdict(None, frozenset(theirs.read - ours.read))

    def _block(
        self, x: Tensor, t_emb: Tensor, segments: Segments, rope: Tensor, options: Any, attention: Any = None
    ) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.block.adaln_proj(t_emb)
        h = modulate_(self.block.norm1(x), scale, shift, segments)
        update = (attention or self._attention)(h, rope_freqs=rope, transformer_options=options)
        x = add_gated_(x, gate, update, segments)
        h = modulate_(self.block.norm2(x), mlp_scale, mlp_shift, segments)
        return add_gated_(x, mlp_gate, self._mlp(h), segments)

    def _attention(self, h: Tensor, rope_freqs: Tensor, transformer_options: Any) -> Tensor:
        q, k, v = self.attn.qkv_proj(h).unflatten(1, (3, self.HEADS, -1)).unbind(1)
        cos, sin = (table[:, None] for table in cos_and_sin(rope_freqs))

        def rope(x: Tensor) -> Tensor:
            first, second, rest = x.split([self.PAIRS, self.PAIRS, self.HEAD_DIM - 2 * self.PAIRS], -1)
            return torch.cat((torch.cat((first, second), -1) * cos + torch.cat((-second, first), -1) * sin, rest), -1)

        heads = [rope(self.attn.q_norm(q)), rope(self.attn.k_norm(k)), v]
        return self.attn.out_proj(comfy_attention(self.attn, heads, transformer_options))

    def _mlp(self, h: Tensor) -> Tensor:
        return self.mlp.fc2(swiglu(self.mlp.fc1(h)))

    def _plain_attention(self, _: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.attention_calls.append((repr(args), {name: repr(value) for name, value in kwargs.items()}))
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    def _linear(self, width: int, outputs: int) -> nn.Module:
        layer = comfy.ops.disable_weight_init.Linear(width, outputs, bias=False)
        layer.weight = nn.Parameter(self._random(outputs, width) / width**0.5, requires_grad=False)
        return layer

    def _norm(self, width: int, eps: float) -> nn.Module:
        norm = comfy.ops.disable_weight_init.RMSNorm(width, eps=eps)
        norm.weight = nn.Parameter(1 + self._random(width) / 4, requires_grad=False)
        return norm
