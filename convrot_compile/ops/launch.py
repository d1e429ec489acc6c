"""From an op's arguments to a kernel's: flatten the rows, check what a kernel would misread, pick the kernel."""

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from ..kernels import reference
from ..kernels.operands import Epilogue, GatedResidual, LowRank, Modulation, Smoothing, Weight
from . import dispatch, trials

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


@overload
def as_float(tensor: Tensor) -> Tensor: ...
@overload
def as_float(tensor: Tensor | None) -> Tensor | None: ...
def as_float(tensor: Tensor | None) -> Tensor | None:
    """Layers keep their fp32 tensors as int32 bits; the ops take either."""
    return tensor.view(torch.float32) if tensor is not None and tensor.dtype == torch.int32 else tensor


def flat(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


def index_per_row(rows: Tensor, x: Tensor) -> Tensor:
    """`rows` has an entry for each position in the sequence, which every batch element shares."""
    return rows.long().expand(x.shape[:-1]).reshape(-1)


def smoothing(scale: Tensor | None, shift: Tensor | None, step: Tensor | None) -> Smoothing:
    return Smoothing(as_float(scale), as_float(shift), as_float(step))


def weight(codes: Tensor, scales: Tensor, bias: Tensor | None) -> Weight:
    return Weight(codes, as_float(scales), bias)


def low_rank(down: Tensor | None, up: Tensor | None, dtype: torch.dtype) -> LowRank | None:
    return None if down is None or up is None else LowRank(flat(down).to(dtype), up.to(dtype))


def gated(residual: Tensor | None, gate: Tensor | None, rows: Tensor | None) -> GatedResidual | None:
    if residual is None or gate is None or rows is None:
        return None
    return GatedResidual(flat(residual), gate, index_per_row(rows, residual))


def quantize(x: Tensor, group_size: int, smoothing: Smoothing, modulation: Modulation | None) -> tuple[Tensor, Tensor]:
    if x.dtype not in FLOATS:
        raise TypeError(f"a convrot layer takes bfloat16, float16 or float32, not {x.dtype}")
    if x.shape[1] % group_size:
        raise ValueError(f"an input of width {x.shape[1]} is not a multiple of the group size {group_size}")
    if len(x) == 0:
        return reference.quantize(x, group_size, smoothing, modulation)
    variant = trials.Quantize.of(x, group_size, smoothing, modulation)
    run = dispatch.choose("quantize", x.device, variant, reference.quantize, lambda: variant.trial(x.device))
    return run(x, group_size, smoothing, modulation)


def matmul(codes: Tensor, steps: Tensor, weights: Sequence[Weight], outs: Sequence[Tensor], epilogue: Epilogue) -> None:
    for part in weights:
        if part.codes.dtype != torch.int8 or part.scales.dtype != torch.float32:
            raise TypeError(f"a convrot layer's codes were cast to {part.codes.dtype}: use .to(dtype), not .type()")
        if part.codes.shape[1] != codes.shape[1]:
            raise ValueError(f"an input of width {codes.shape[1]} does not fit a weight of {list(part.codes.shape)}")
        if part.codes.device != codes.device:
            raise RuntimeError(f"a convrot layer is on {part.codes.device}, but its input is on {codes.device}")
    if outs[0].numel() > 0:
        variant = trials.Matmul.of(weights, outs[0].dtype, epilogue)
        run = dispatch.choose("matmul", codes.device, variant, reference.matmul, lambda: variant.trial(codes.device))
        run(codes, steps, weights, outs, epilogue)
