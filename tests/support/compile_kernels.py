"""Compile the kernels at H3's sizes for the GPUs named on the command line, and print their resources as JSON lines."""

import json
import sys

import torch

from convrot_compile.kernels import heads, quantize
from convrot_compile.ops import trials
from support.offline import TARGETS, compile_only, resources

BF16, CPU, PLAIN = torch.bfloat16, torch.device("cpu"), (False,) * 3
# A weight's height changes no resource, so it is kept small.
MATMULS = {
    "plain": trials.Matmul((512, 5376), 1, BF16, BF16, 0, None, ()),
    "qkv": trials.Matmul((512, 5376), 3, BF16, None, 0, None, ()),
    "swiglu": trials.Matmul((512, 5376), 1, BF16, None, 0, 1, ()),
    "residual": trials.Matmul((512, 7168), 1, BF16, None, 0, None, (BF16, BF16)),
    "qkv lora": trials.Matmul((512, 5376), 3, BF16, None, 64, None, ()),
    "swiglu lora": trials.Matmul((512, 5376), 1, BF16, None, 80, 0, ()),
    "residual lora": trials.Matmul((512, 7168), 1, BF16, None, 64, None, (BF16, BF16)),
}
QUANTIZES = {
    "norm": trials.Quantize(5376, BF16, 256, PLAIN, (BF16,) * 3),
    "wide": trials.Quantize(14336, BF16, 256, PLAIN, ()),
    "calibrated": trials.Quantize(7168, BF16, 256, (True,) * 3, ()),
    "fp32": trials.Quantize(5376, torch.float32, 256, PLAIN, ()),
}


def launches(target, cases):
    """(case, kernel, launch) for the kernels that are tried first on this target; all matmuls for "candidates"."""
    arch = TARGETS[target][0].arch
    capability = divmod(arch, 10) if isinstance(arch, int) else None
    for case in cases:
        if case in QUANTIZES:
            yield case, "quantize", lambda case=case: quantize.quantize(*QUANTIZES[case].inputs(CPU, 4))
        elif case == "norm_rope":
            x, angles = torch.empty(1, 4, 56, 128, dtype=BF16), torch.empty(4, 96)
            yield case, case, lambda x=x, a=angles: heads.norm_rope(x, x, x[0, 0, 0], 1e-5, a, a)
        else:
            name, _, which = case.partition(":")
            candidates = MATMULS[name].candidates(capability)
            for kernel in candidates if which == "all" else candidates[:1]:
                yield name, kernel.name, lambda k=kernel, name=name: k.run(*MATMULS[name].inputs(CPU, 4))


if __name__ == "__main__":
    target, *cases = sys.argv[1:]
    for case, kernel, launch in launches(target, cases):
        with compile_only(target) as compiled:
            launch()
        assembly = compiled[0].asm.get("ptx") or compiled[0].asm["amdgcn"]
        tensor_cores = any(word in assembly for word in ("mma", "mfma"))
        print(
            json.dumps({"case": case, "kernel": kernel, "tensor_cores": tensor_cores} | resources(compiled[0])),
            flush=True,
        )
