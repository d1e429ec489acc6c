"""Compile the low-bit kernels at H3's widths for the GPUs on the command line, and print a JSON line for each."""

import json
import sys

import torch

from convrot_compile.kernels import expand, matmul_fp8, quantize
from convrot_compile.kernels.reference import FP8
from convrot_compile.ops import trials
from support.offline import TARGETS, compile_only, resources

BF16, CPU = torch.bfloat16, torch.device("cpu")
CODEBOOK, ZEROS, ACT_ORDER = (True, False, False), (False, True, False), (False, True, True)
WEIGHTS = {
    "w4a8": trials.Expand("w4a8", 5376, 336, FP8, CODEBOOK),
    "w6a8": trials.Expand("w6a8", 14336, 448, FP8),
    "w4a4": trials.Expand("w4a4", 7168),
    "w4a8 fp8": trials.Expand("w4a8", 5376, 336, FP8, CODEBOOK, code_dtype=FP8),
    "int8 fp8": trials.Expand("int8", 5376, code_dtype=FP8),
    "int4 small": trials.Expand("int4", 256, 8, torch.float16, ZEROS, 256),  # compiles several times sooner
    "int4": trials.Expand("int4", 5376, 42, torch.float16, ZEROS, 256),
    "int4 g32 fp8": trials.Expand("int4", 14336, 448, torch.float16, ZEROS, 256, FP8),
    "int4 act-order": trials.Expand("int4", 7168, 56, torch.float16, ACT_ORDER, 256),
}


def launch(case, fp8_instruction):
    if case in WEIGHTS:
        run = quantize.requantize if WEIGHTS[case].kind == "int4" else expand.expand
        run(*WEIGHTS[case].inputs(CPU, 4), fp8_instruction=fp8_instruction)
    elif case == "input fp8":
        variant = trials.Quantize(5376, BF16, 256, (False,) * 3, (BF16,) * 3, FP8)
        quantize.quantize(*variant.inputs(CPU, 4), fp8_instruction=fp8_instruction)
    else:
        assert case == "epilogue fp8"
        variant = trials.Matmul((512, 256), 1, BF16, BF16, 0, 1, (BF16, BF16), FP8)
        _, steps, (weight,), (out,), epilogue = variant.inputs(CPU, 4)
        matmul_fp8._run_finish(torch.empty(4, 512, dtype=BF16), out, steps, weight, epilogue, scaled=False)


if __name__ == "__main__":
    for target, cases in json.loads(sys.argv[1]).items():
        arch = TARGETS[target][0].arch
        for case in cases:
            with compile_only(target) as compiled:
                launch(case, isinstance(arch, int) and arch >= 89)
            print(json.dumps({"target": target, "case": case} | resources(compiled[0])), flush=True)
