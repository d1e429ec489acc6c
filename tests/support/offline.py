"""Compile Triton and Gluon kernels for GPUs that are not there.

This needs a process without TRITON_INTERPRET: see `support.processes.run_python`.
"""

import contextlib
import re
import subprocess
import tempfile
import types
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

# name: (target, bytes of shared memory that one program may use)
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 166_912),
    "sm_86": (GPUTarget("cuda", 86, 32), 101_376),
    "sm_89": (GPUTarget("cuda", 89, 32), 101_376),
    "sm_90": (GPUTarget("cuda", 90, 32), 232_448),
    "sm_100": (GPUTarget("cuda", 100, 32), 232_448),
    "sm_120": (GPUTarget("cuda", 120, 32), 101_376),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 65_536),
    "gfx1100": (GPUTarget("hip", "gfx1100", 32), 65_536),
}


@contextlib.contextmanager
def compile_only(name):
    """Inside, a launch on CPU tensors only compiles, for the named target. Yields the list of compiled kernels."""
    kernels, run = [], JITFunction.run
    driver = types.SimpleNamespace(
        get_current_device=lambda: name, get_current_stream=lambda _: 0, get_current_target=lambda: TARGETS[name][0]
    )

    def warm_up(self, *args, grid, warmup, **kwargs):
        kernels.append(run(self, *args, grid=grid, warmup=True, **kwargs))

    with mock.patch.object(JITFunction, "run", warm_up), mock.patch.object(triton.runtime.driver, "_active", driver):
        yield kernels


def cuobjdump(kernel, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


def resources(kernel):
    """Shared memory in bytes and, for NVIDIA targets, registers and spilled bytes per thread."""
    usage = {"shared": kernel.metadata.shared}
    if "cubin" in kernel.asm:
        registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", cuobjdump(kernel, "-res-usage")).groups()
        usage |= {"registers": int(registers), "spilled": int(stack)}
    return usage
