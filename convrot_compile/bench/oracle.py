"""fp32 results for a sample of the rows. The whole of a long block in fp32 would not fit on most cards."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from .. import h3
from .workloads import BlockInputs

_CHUNK = 8192


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """On [rows, heads, 128], a head at a time."""
    heads = zip(q.unbind(1), k.unbind(1), v.unbind(1), strict=True)
    scale = q.shape[-1] ** -0.5
    return torch.stack([(a.float() @ b.float().T * scale).softmax(-1) @ c.float() for a, b, c in heads], 1)


def block_update(block: nn.Module, inputs: BlockInputs, index: Tensor) -> Tensor:
    """What the block adds to the rows `index`. Only keys and values are computed for every row."""
    exact: Any = copy.deepcopy(block).float()
    attn, x, (cos, sin) = exact.attn, inputs.x[0], inputs.rope
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = exact.adaln_proj(inputs.temb)

    def heads(linear: nn.Module, norm: nn.Module | None, rows: Tensor | slice) -> Tensor:
        kind = inputs.adaln_indices[rows]
        out = linear(exact.norm1(x[rows].float()) * (1 + scale[kind]) + shift[kind]).unflatten(1, (-1, h3.HEAD_DIM))
        return out if norm is None else _rope(norm(out), cos[rows, None], sin[rows, None])

    chunks = [slice(start, start + _CHUNK) for start in range(0, len(x), _CHUNK)]
    k = torch.cat([heads(attn.to_k, attn.norm_k, chunk) for chunk in chunks])
    v = torch.cat([heads(attn.to_v, None, chunk) for chunk in chunks])
    kind = inputs.adaln_indices[index]
    update = gate[kind] * attn.to_out[0](attention(heads(attn.to_q, attn.norm_q, index), k, v).flatten(1))
    return update + mlp_gate[kind] * exact.ff(exact.norm2(x[index] + update) * (1 + mlp_scale[kind]) + mlp_shift[kind])


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1] // 2
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
    return torch.cat([torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin, rest], -1)
