"""What a quantized layer calls by itself: right under any backend and in eager mode, and differentiable."""

from typing import Any

import torch
from torch import Tensor

from ..kernels import reference
from ..kernels.operands import NO_EPILOGUE, Packing
from . import launch


@torch.library.custom_op("convrot::linear", mutates_args=())
def linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    group_size: int,
    input_scale: Tensor | None = None,
    input_shift: Tensor | None = None,
    input_step: Tensor | None = None,
    input_family: str = "",
    stored_codes: Tensor | None = None,
    stored_scales: Tensor | None = None,
    packing: str = "int8",
    group_scales: Tensor | None = None,
    codebook: Tensor | None = None,
    zeros: Tensor | None = None,
    column_groups: Tensor | None = None,
) -> Tensor:
    """Rotate, quantize, multiply, dequantize. `input_family` is only for the pass that shares quantized inputs.

    The arguments after it are what `codes` were expanded from, if they were. The backward pass keeps those in their
    place, or every layer's expanded weight would be in memory at once.
    """
    smoothing = launch.smoothing(input_scale, input_shift, input_step)
    x_codes, x_steps = launch.quantize(launch.flat(x), group_size, smoothing, None, launch.code_dtype(codes))
    out = _linear_output(x, codes, scales, bias, dtype)
    launch.matmul(x_codes, x_steps, [launch.weight(codes, scales, bias)], [launch.flat(out)], NO_EPILOGUE)
    return out


@linear.register_fake
def _linear_output(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype, *_: Any
) -> Tensor:
    return x.new_empty((*x.shape[:-1], codes.shape[0]), dtype=dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, codes, scales, bias, _, ctx.group_size, input_scale = inputs[:7]
    stored_codes, stored_scales, ctx.packing, *tables = inputs[10:]
    weight = (codes, scales) if stored_codes is None else (stored_codes, stored_scales)
    ctx.input_dtype, ctx.bias_dtype = x.dtype, None if bias is None else bias.dtype
    ctx.save_for_backward(*weight, input_scale, *tables)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """That of the float layer with the dequantized weight: the rounding of the input passes gradients straight on."""
    codes, scales, input_scale, *tables = ctx.saved_tensors
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[0]:
        weight = codes, scales, ctx.group_size, input_scale, ctx.packing, *tables
        grads[0] = input_gradient(grad, *weight).to(ctx.input_dtype)
    if ctx.needs_input_grad[3]:
        grads[3] = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32).to(ctx.bias_dtype)
    return tuple(grads)


linear.register_autograd(_backward, setup_context=_remember)


@torch.library.custom_op("convrot::input_gradient", mutates_args=())
def input_gradient(
    grad: Tensor,
    codes: Tensor,
    scales: Tensor,
    group_size: int,
    input_scale: Tensor | None,
    packing: str = "int8",
    group_scales: Tensor | None = None,
    codebook: Tensor | None = None,
    zeros: Tensor | None = None,
    column_groups: Tensor | None = None,
) -> Tensor:
    """One op, or the compiler could move the dequantization into the forward pass and keep every float weight."""
    tables = group_scales, codebook, zeros, column_groups
    return grad @ dequantize(codes, scales, grad.dtype, group_size, input_scale, packing, *tables)


@input_gradient.register_fake
def _(
    grad: Tensor, codes: Tensor, scales: Tensor, group_size: int, input_scale: Any, packing: str = "int8", *_: Any
) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], Packing(packing).width(codes)))


@torch.library.custom_op("convrot::dequantize", mutates_args=())
def dequantize(
    codes: Tensor,
    scales: Tensor,
    dtype: torch.dtype,
    group_size: int,
    input_scale: Tensor | None,
    packing: str = "int8",
    group_scales: Tensor | None = None,
    codebook: Tensor | None = None,
    zeros: Tensor | None = None,
    column_groups: Tensor | None = None,
) -> Tensor:
    """The float weight that the codes stand for."""
    packed = launch.packing(packing, group_scales, codebook, zeros, column_groups)
    return reference.dequantize(codes, launch.as_float(scales), dtype, group_size, launch.as_float(input_scale), packed)


@dequantize.register_fake
def _(
    codes: Tensor, scales: Tensor, dtype: torch.dtype, group_size: int, input_scale: Any, packing: str = "int8", *_: Any
) -> Tensor:
    return codes.new_empty((codes.shape[0], Packing(packing).width(codes)), dtype=dtype)
