"""The preparation and the attention in plain torch, rounding where the kernels round."""

import torch
from torch import Tensor

from .operands import (
    HEAD_DIM,
    LOG2_E,
    MAX_LIFT,
    TILE,
    TINY,
    VALUE_LIMIT,
    WEIGHT_BITS,
    HeadTransform,
    Operands,
    ValueFormat,
    sample_of_keys,
)

_SCORES_AT_ONCE = 2**22  # bounds the memory of `attend`, whatever the length


def hadamard_signs(device: torch.device) -> Tensor:
    """H2 (x) H4 (x) H4 (x) H4, unnormalized. Sylvester's matrix would turn a constant vector into one spike."""
    h2 = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float32, device=device)
    h4 = 1 - 2 * torch.eye(4, dtype=torch.float32, device=device).flip(0).contiguous()
    return torch.kron(torch.kron(h2, h4), torch.kron(h4, h4))


def transform_heads(x: Tensor, transform: HeadTransform) -> Tensor:
    """RMSNorm and rope of [rows, heads, 128], in fp32."""
    x = x.float()
    if transform.weight is not None:
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + transform.eps) * transform.weight.float()
    if transform.cos is not None and transform.sin is not None:
        half = transform.cos.shape[-1] // 2
        first, second, rest = x.split([half, half, HEAD_DIM - 2 * half], -1)
        turned = torch.cat([first, second], -1) * transform.cos[:, None].float()
        turned += torch.cat([-second, first], -1) * transform.sin[:, None].float()
        x = torch.cat([turned, rest], -1)
    return x


def rotate(x: Tensor) -> Tensor:
    """The orthogonal rotation of each row. The tensor cores take the row as fp16, relative to its largest entry."""
    size = x.abs().amax(-1, keepdim=True) + TINY
    return (x * size.reciprocal()).half().float() @ hadamard_signs(x.device) * (size * HEAD_DIM**-0.5)


def prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_transform: HeadTransform,
    k_transform: HeadTransform,
    scale: float,
    value_format: ValueFormat,
) -> Operands:
    """Operands from one sequence's [rows, heads, 128]."""
    q, k = transform_heads(q, q_transform), transform_heads(k, k_transform)
    return quantize(rotate(q), rotate(k - k[sample_of_keys(len(k))].mean(0)), v, scale, value_format)


def quantize(q: Tensor, k: Tensor, v: Tensor, scale: float, value_format: ValueFormat) -> Operands:
    """Operands from fp32 q and k as they are: a scale for each query, each tile of keys and each channel of V."""
    queries, keys, heads = len(q), len(k), q.shape[1]
    query_rows = torch.arange(queries + -queries % TILE, device=q.device).clamp(max=queries - 1)
    key_rows = torch.arange(-(-keys % TILE), keys, device=q.device).clamp(min=0)
    q_codes, q_scales = _to_int8(q[query_rows].transpose(0, 1))
    k_codes, k_scales = _to_int8(k[key_rows].transpose(0, 1).reshape(heads, -1, TILE * HEAD_DIM))
    v_scales = v_centre = None
    if value_format.fp8 is not None:
        v = v.float()
        v_centre = v.mean(0)
        v_scales = (v.abs().amax(0) + v_centre.abs()) / VALUE_LIMIT + TINY
        v = (v - v_centre).mul_(v_scales.reciprocal())
        rounded = v.to(value_format.fp8)
        v_centre = v_centre + v.sub_(rounded.float()).mean(0) * v_scales
        key_rows = _interleave(key_rows) if value_format.interleaved else key_rows
        tiles = rounded.view(torch.uint8)[key_rows].unflatten(0, (-1, TILE))
        v = tiles.permute(2, 0, 3, 1).contiguous().view(value_format.fp8)
    k_codes = k_codes.view(heads, -1, HEAD_DIM)
    return Operands(
        q_codes, q_scales * (scale * LOG2_E), k_codes, k_scales, v, v_scales, v_centre, -keys % TILE, value_format
    )


def attend(operands: Operands, out: Tensor, keys_per_step: int = TILE) -> None:
    """Fills `out` [queries, heads, 128]. The keys of one step share a level, which decides how fp8 rounds them."""
    queries, heads, _ = out.shape
    padded_keys = operands.k.shape[1]
    k_scales = operands.k_scales.repeat_interleave(TILE // keys_per_step, 1)
    at_once = max(1, _SCORES_AT_ONCE // padded_keys)
    for head in range(heads):
        keys, values = operands.k[head].float(), _values(operands, head)
        for start in range(0, queries, at_once):
            rows = slice(start, min(start + at_once, queries))
            # Sums of 128 products of int8 codes stay below 2**24, so fp32 holds them exactly.
            scores = (operands.q[head, rows].float() @ keys.T).unflatten(1, (-1, keys_per_step))
            scores *= (operands.q_scales[head, rows, None] * k_scales[head])[..., None]
            tile_peaks = scores.amax(2, keepdim=True)
            peaks = tile_peaks.cummax(1).values
            levels = torch.maximum(tile_peaks, peaks - MAX_LIFT)
            weights = scores.sub_(levels - WEIGHT_BITS).exp2_()
            weights.flatten(1)[:, : operands.key_padding] = 0
            units = torch.exp2(levels - peaks[:, -1:])
            total = (weights.sum(2, keepdim=True) * units).sum(1)
            mixed = (weights.to(operands.v.dtype).float() * units).flatten(1) @ values / total
            if operands.v_scales is not None and operands.v_centre is not None:
                mixed = mixed * operands.v_scales[head] + operands.v_centre[head]
            out[rows, head] = mixed


def _to_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(-1) / 127 + TINY
    return (x / scales[..., None]).round().to(torch.int8).contiguous(), scales.contiguous()


def _interleave(keys: Tensor) -> Tensor:
    """Of each 16 keys, a thread holds the scores of 2t, 2t+1, 2t+8 and 2t+9, and must supply weights 4t to 4t+3."""
    return keys.view(-1, 2, 4, 2).transpose(1, 2).flatten()


def _values(operands: Operands, head: int) -> Tensor:
    """One head's V as fp32 [padded keys, 128], in the order of K."""
    if operands.value_format.fp8 is None:
        return torch.nn.functional.pad(operands.v[:, head].float(), (0, 0, operands.key_padding, 0))
    values = operands.v[head].float().transpose(1, 2).flatten(0, 1)
    if operands.value_format.interleaved:
        values = values[_interleave(torch.arange(len(values), device=values.device)).argsort()]
    return values
