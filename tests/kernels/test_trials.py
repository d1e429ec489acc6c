"""The check at first use accepts a right kernel under the roundings that only a GPU makes."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from convrot_compile.kernels import reference
from convrot_compile.kernels.operands import Smoothing
from convrot_compile.ops import trials

CPU, BF16 = torch.device("cpu"), torch.bfloat16


class TF32(TorchFunctionMode):
    """What `allow_tf32` does to a GPU's fp32 products, at its worst: the factors are cut to ten bits."""

    products = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("matmul", "__matmul__"):
            self.products += 1
            args = [(factor.view(torch.int32) & -(2**13)).view(torch.float32) for factor in args]
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16])
@pytest.mark.parametrize("op", ["quantize", "matmul"])
def test_tf32_in_the_reference_does_not_fail_an_exact_kernel(op, dtype):
    variant = {
        "quantize": trials.Quantize(1024, dtype, 256, (True, True, False), ()),
        "matmul": trials.Matmul((64, 256), 1, dtype, dtype, 16, 1, ()),
    }[op]
    with TF32() as mode:
        trial = variant.trial(CPU)
    assert mode.products
    assert trial.check(getattr(reference, op)) is None


@pytest.mark.parametrize("code_dtype", [torch.int8, reference.FP8])
@pytest.mark.parametrize("static", [False, True])
def test_a_smoothed_input_may_be_rounded_to_bf16_for_the_tensor_cores(code_dtype, static):
    def kernel(x, group_size, smoothing, modulation, code_dtype):
        weight, eps, scale, shift, rows = modulation
        normed = torch.rms_norm(x.double(), weight.shape, weight.double(), eps)
        y = (normed * (1 + scale[rows].double()) + shift[rows]).to(BF16)
        y = ((y - smoothing.shift) * smoothing.scale).to(BF16)
        return reference.quantize(y, group_size, Smoothing(step=smoothing.step), None, code_dtype)

    variant = trials.Quantize(5376, BF16, 256, (True, True, static), (BF16,) * 3, code_dtype)
    assert variant.trial(CPU).check(kernel) is None


def test_steps_that_are_half_a_percent_off_fail():
    def kernel(*inputs):
        codes, steps = reference.quantize(*inputs)
        return codes, steps * 1.005

    assert "differ" in trials.Quantize(256, torch.float32, 256, (False,) * 3, ()).trial(CPU).check(kernel)
