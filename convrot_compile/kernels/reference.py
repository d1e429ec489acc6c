"""The plain PyTorch twin of each kernel, with its launcher's signature.

Each kernel is checked against its twin at first use, and the twins serve every device without Triton.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .operands import NO_EPILOGUE, NO_SMOOTHING, Epilogue, Modulation, Smoothing, Weight
from .rotation import rotate, without_autocast

SMALLEST_STEP = 1e-30  # an all-zero row divides by this, and gives zeros
_EXACT_DEPTH = 1024  # 1024 * 128 * 128 = 2**24: fp32 sums this many int8 products exactly
_CHUNK_ELEMENTS = 2**25  # bounds the fp32 temporaries, whatever the row count


def row_chunks(rows: int, width: int) -> list[slice]:
    size = max(1, _CHUNK_ELEMENTS // max(width, 1))
    return [slice(start, start + size) for start in range(0, rows, size)]


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float()


def quantize(
    x: Tensor, group_size: int, smoothing: Smoothing = NO_SMOOTHING, modulation: Modulation | None = None
) -> tuple[Tensor, Tensor]:
    """Rotate x [M, K] and round each row to int8: codes [M, K] and fp32 steps [M, 1].

    A row with NaN or Inf gets a step that is not finite, so that its whole output row shows it.
    """
    codes = torch.empty(x.shape, dtype=torch.int8, device=x.device)
    steps = torch.empty(len(x), 1, dtype=torch.float32, device=x.device)
    for chunk in row_chunks(*x.shape):
        y = x[chunk]
        if modulation is not None:
            weight, eps, scale, shift, rows = modulation
            scale, shift = (table.index_select(0, rows[chunk]).float() for table in (scale, shift))
            y = (_rms_norm(y, weight, eps) * (1 + scale) + shift).to(x.dtype)
        if smoothing.shift is not None:
            y = y.float() - smoothing.shift
        if smoothing.scale is not None:
            y = y.float() * smoothing.scale
        y = rotate(y, group_size)
        step = (y.abs().amax(1, keepdim=True) / 127).clamp_min(SMALLEST_STEP)
        if smoothing.step is not None:
            step = torch.where(step.isfinite(), smoothing.step, step)
        codes[chunk] = (y / step).nan_to_num_().round_().clamp_(-127, 127)
        steps[chunk] = step
    return codes, steps


def dequantize(
    codes: Tensor, scales: Tensor, dtype: torch.dtype, group_size: int, input_scale: Tensor | None = None
) -> Tensor:
    """The float matrix that codes [N, K] and scales [N, 1] stand for."""
    matrix = torch.empty(codes.shape, dtype=dtype, device=codes.device)
    for chunk in row_chunks(*codes.shape):
        rows = rotate(codes[chunk] * scales[chunk], group_size)
        matrix[chunk] = rows if input_scale is None else rows * input_scale
    return matrix


def _integer_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.T, exactly. torch._int_mm is missing on some devices, and far slower than fp32 on many CPUs."""
    total = torch.zeros(len(a), len(b), dtype=torch.int32, device=a.device)
    for left, right in zip(a.split(_EXACT_DEPTH, 1), b.split(_EXACT_DEPTH, 1), strict=True):
        total += (left.float() @ right.float().T).to(torch.int32)
    return total


def matmul(
    codes: Tensor, steps: Tensor, weights: Sequence[Weight], outs: Sequence[Tensor], epilogue: Epilogue = NO_EPILOGUE
) -> None:
    """Write (codes * steps) @ (weight.codes * weight.scales).T + bias, then the epilogue, into each weight's out."""
    with without_autocast(codes.device):
        for part, (weight, out) in enumerate(zip(weights, outs, strict=True)):
            for chunk in row_chunks(len(codes), len(weight.codes)):
                y = _integer_product(codes[chunk], weight.codes).float() * (steps[chunk] * weight.scales.T)
                if weight.bias is not None:
                    y += weight.bias
                if epilogue.low_rank is not None:
                    down, up = epilogue.low_rank
                    y += down[chunk].chunk(len(weights), 1)[part].float() @ up.chunk(len(weights))[part].float().T
                if epilogue.gate_half is not None:
                    halves = y.chunk(2, 1)
                    y = F.silu(halves[epilogue.gate_half]) * halves[1 - epilogue.gate_half]
                if epilogue.gated is not None:
                    residual, gate, rows = epilogue.gated
                    y = residual[chunk] + gate.index_select(0, rows[chunk]) * y
                out[chunk] = y


def norm_rope(x: Tensor, out: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor) -> None:
    """Write each head of x [B, S, H, D], RMS-normalized and with rotate-half rope, into out, which may be x.

    cos and sin are [S, R], and turn the first R channels.
    """
    turned = cos.shape[1]
    for chunk in row_chunks(x.shape[1], x.shape[0] * x.shape[2] * x.shape[3]):
        y = _rms_norm(x[:, chunk], weight, eps)
        first, second = y[..., :turned].chunk(2, -1)
        y[..., :turned] = y[..., :turned] * cos[chunk, None] + torch.cat((-second, first), -1) * sin[chunk, None]
        out[:, chunk] = y
