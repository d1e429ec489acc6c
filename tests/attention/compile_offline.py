"""Compiles attention's kernels for the named GPU families, as the op would launch them, and prints their resources."""

import json
import re
import sys

import torch

from convrot_compile.kernels.attention import prepare
from convrot_compile.kernels.attention.operands import HeadTransform
from convrot_compile.ops import attention_trials
from support import offline


def main_loop(kernel):
    """The instructions of the first innermost loop that holds a matrix product."""
    code = [
        (int(at, 16), text) for at, text in re.findall(r"/\*(\w{4,5})\*/\s+(.*?);", offline.cuobjdump(kernel, "-sass"))
    ]
    for end, text in code:
        if branch := re.search(r"BRA.*0x(\w+)", text):
            body = [text for at, text in code if int(branch[1], 16) <= at <= end]
            if any("MMA" in text for text in body):
                return body
    return []


def describe(name, kernel):
    usage = offline.resources(kernel) | {"name": name}
    if "amdgcn" in kernel.asm:
        usage["spilled"] = int(re.search(r"\.vgpr_spill_count: +(\d+)", kernel.asm["amdgcn"])[1])
        usage["products"] = sorted(set(re.findall(r"v_(?:mfma|wmma)\w+", kernel.asm["amdgcn"])))
    else:
        usage["products"] = sorted(
            set(re.findall(r"(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\S+", kernel.asm["ptx"]))
        )
    return usage | ({"loop": main_loop(kernel)} if name.startswith("Gluon") else {})


def compile_for(family, dtype):
    value_format = attention_trials.value_format(family)
    q, k, v = torch.zeros(300, 3, 2, 128, dtype=dtype).unbind(1)
    transform = HeadTransform(torch.ones(128, dtype=dtype), 1e-5, *torch.ones(2, 300, 96, dtype=dtype))
    with offline.compile_only(family) as kernels:
        operands = prepare.prepare(q, k, v, transform, transform, 0.1, value_format)
        names = [kernel.name for kernel in kernels]
        for candidate in attention_trials.candidates(family, dtype, value_format.fp8 is not None):
            candidate.run(operands, torch.empty(q.shape, dtype=dtype))
            names.append(candidate.name)
    return [describe(name, kernel) for name, kernel in zip(names, kernels, strict=True)]


if __name__ == "__main__":
    dtype = getattr(torch, sys.argv[1])
    print(json.dumps({family: compile_for(family, dtype) for family in sys.argv[2:]}))
