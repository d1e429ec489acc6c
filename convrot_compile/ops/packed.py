"""The ops that turn a layer's stored weight into its matmul's operands, just before the matmul."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.operands import Packing
from . import launch


@torch.library.custom_op("convrot::expand", mutates_args=())
def expand(
    codes: Tensor, code_dtype: torch.dtype, packing: str, group_scales: Tensor | None, codebook: Tensor | None
) -> Tensor:
    """One int8 or e4m3 code for each weight of rotated rows. The rows' scales stay as they are."""
    return launch.expand(codes, launch.packing(packing, group_scales, codebook), code_dtype)


@expand.register_fake
def _expanded(codes: Tensor, code_dtype: torch.dtype, packing: str, *_: Any) -> Tensor:
    return codes.new_empty((codes.shape[0], Packing(packing).width(codes)), dtype=code_dtype)


@torch.library.custom_op("convrot::requantize", mutates_args=())
def requantize(
    codes: Tensor,
    code_dtype: torch.dtype,
    scales: Tensor,
    group_size: int,
    group_scales: Tensor,
    zeros: Tensor | None,
    column_groups: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Dequantize grouped int4 rows, rotate them and round them: codes and row scales."""
    packing = launch.packing("int4", group_scales, None, zeros, column_groups)
    return launch.requantize(codes, launch.as_float(scales), packing, group_size, code_dtype)


@requantize.register_fake
def _(codes: Tensor, code_dtype: torch.dtype, *_: Any) -> tuple[Tensor, Tensor]:
    return _expanded(codes, code_dtype, "int4"), codes.new_empty((codes.shape[0], 1), dtype=torch.float32)
