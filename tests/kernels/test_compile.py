"""The kernels compile at H3's sizes for each GPU family, use its tensor cores, and fit its shared memory."""

import json

import pytest

pytest.importorskip("triton")

from support.offline import TARGETS
from support.processes import run_python

CASES = ["norm", "wide", "norm_rope", "qkv", "swiglu", "residual"]
HOPPER = ["plain:all", "qkv lora:all", "swiglu lora", "residual lora", "fp32", "calibrated"]


@pytest.mark.parametrize("target", TARGETS)
def test_compiles_and_fits(target):
    cases = CASES + (HOPPER if target == "sm_90" else ["swiglu lora"] if target in ("sm_89", "gfx1100") else [])
    kernels = [
        json.loads(line) for line in run_python("-m", "support.compile_kernels", target, *cases).stdout.splitlines()
    ]
    assert {kernel["case"] for kernel in kernels} == {case.partition(":")[0] for case in cases}
    for kernel in kernels:
        assert kernel["shared"] <= TARGETS[target][1], kernel
        assert kernel["tensor_cores"] or kernel["case"] in ("norm_rope", "fp32"), kernel
        if kernel["kernel"] == "Gluon" and "lora" not in kernel["case"]:
            assert kernel["spilled"] == 0, kernel
        if target in ("sm_86", "sm_89", "sm_120") and kernel["case"] == "residual":
            assert kernel["spilled"] == 0, kernel
    assert any(kernel["kernel"] == "Gluon" for kernel in kernels) == (target == "sm_90")
