"""Runs the Hopper kernel's source on a CPU, because Gluon has no interpreter.

Each partition is a thread, and barriers have the hardware's counts and phases. It is as unkind as the hardware may
be: copies land late, an asynchronous product reads shared memory only when it is waited for, and a group lingers after
it frees a slot. It checks indices, arithmetic and the barrier protocol. It knows nothing of layouts or registers.
"""

import builtins
import concurrent.futures
import itertools
import sys
import threading
import time
import types
from pathlib import Path

import torch

from convrot_compile.kernels import attention
from convrot_compile.kernels.attention import operands

Namespace = types.SimpleNamespace


class DeadlockError(Exception):
    pass


class _Registers(torch.Tensor):
    def to(self, dtype, bitcast=False):
        return self.contiguous().view(dtype) if bitcast else super().to(dtype)


class _Constant(int):
    value = property(int)


class _Pointer:
    def __init__(self, memory, offset=0):
        self.memory, self.offset = memory, offset

    def __add__(self, offset):
        return _Pointer(self.memory, self.offset + offset)


class _Shared:
    def __init__(self, memory):
        self.memory, self.shape = memory, memory.shape

    def index(self, i):
        assert 0 <= i < len(self.memory)
        return _Shared(self.memory[i])

    def permute(self, order):
        return _Shared(self.memory.permute(order))

    def store(self, values):
        self.memory.copy_(values)


def _load(pointer, mask=None, other=0.0):
    offsets = torch.as_tensor(pointer.offset)
    mask = torch.ones_like(offsets, dtype=torch.bool) if mask is None else mask
    assert ((offsets >= 0) & (offsets < len(pointer.memory)))[mask].all(), "a load is out of bounds"
    return torch.where(mask, pointer.memory[offsets * mask], other).as_subclass(_Registers)


def _full(shape, value, dtype, _layout):
    return torch.full(shape, value, dtype=dtype).as_subclass(_Registers)


def _window(descriptor, corner, tile):
    assert list(tile.shape) == descriptor.block
    return descriptor.matrix[corner[0] : corner[0] + tile.shape[0], corner[1] : corner[1] + tile.shape[1]]


class _Machine:
    """A barrier's four words are: arrivals a phase, arrivals to come, bytes to come, and the phase."""

    def __init__(self):
        self.changed, self.thread = threading.Condition(), threading.local()
        self.program, self.running, self.waiting, self.copies = None, 0, {}, []

    def init(self, barrier, count):
        barrier.memory[:] = torch.tensor([count, count, 0, 0])

    def update(self, barrier, arrivals, size):
        with self.changed:
            count, to_come, in_flight, phase = barrier.memory.tolist()
            to_come, in_flight = to_come - arrivals, in_flight + size
            assert to_come >= 0, "more arrivals than the barrier counts"
            if to_come == in_flight == 0:
                to_come, phase = count, phase + 1
            barrier.memory[:] = torch.tensor([count, to_come, in_flight, phase])
            self.changed.notify_all()

    def arrive(self, barrier):
        self.update(barrier, 1, 0)
        time.sleep(0.002)

    def wait(self, barrier, parity):
        with self.changed:
            self.waiting[threading.get_ident()] = passed = lambda: int(barrier.memory[3]) % 2 != parity
            while not passed():
                if self.copies:
                    self.copies.pop(0)()
                elif len(self.waiting) >= self.running and not any(done() for done in self.waiting.values()):
                    raise DeadlockError
                else:
                    self.changed.wait()
            del self.waiting[threading.get_ident()]

    def copy_in(self, descriptor, corner, barrier, tile):
        def land():
            window = _window(descriptor, corner, tile)
            tile.memory.view(torch.int8).zero_()
            tile.memory[: len(window)] = window
            self.update(barrier, 0, -tile.memory.nbytes)

        with self.changed:
            tile.memory.view(torch.int8).fill_(127)  # NaN as fp8, until the copy lands
            self.copies.append(land)
            self.changed.notify_all()

    def copy_out(self, descriptor, corner, tile):
        window = _window(descriptor, corner, tile)
        window.copy_(tile.memory[: len(window)])

    def mma(self, a, b, accumulator, use_acc, is_async):
        def product():
            left = a.memory if isinstance(a, _Shared) else a
            return (left.float() @ b.memory.float()).to(accumulator.dtype).as_subclass(_Registers)

        assert not use_acc
        if is_async:
            self.thread.products.append(product)
        return product if is_async else product()

    def mma_wait(self, outstanding, deps):
        (product,) = deps
        assert self.thread.products.index(product) < len(self.thread.products) - outstanding, "still in flight"
        self.thread.products.remove(product)
        return product()

    def specialize(self, partitions, _warps, _registers):
        def run(function, arguments):
            self.thread.products = []
            try:
                function(*arguments)
                assert not self.thread.products
            finally:
                with self.changed:
                    self.running -= 1
                    self.waiting.pop(threading.get_ident(), None)
                    self.changed.notify_all()

        self.running = len(partitions)
        with concurrent.futures.ThreadPoolExecutor(len(partitions)) as pool:
            for future in [pool.submit(run, *partition) for partition in partitions]:
                future.result()
        assert not self.copies, "the program ended with a copy in flight"

    def jit(self, function=None, do_not_specialize=None):
        if function is not None:
            return function

        def launch(kernel, grid, num_warps, maxnreg, **arguments):
            for name, value in arguments.items():
                arguments[name] = _Pointer(value.view(-1)) if isinstance(value, torch.Tensor) else value
            for program in itertools.product(*map(range, grid)):
                self.program = program
                kernel(**arguments)

        return lambda kernel: type("Kernel", (), {"__getitem__": lambda _, g: lambda **k: launch(kernel, g, **k)})()


def _triton(machine):
    """Every Triton name that the kernel imports, in one namespace."""

    def ignore(*_, **__):
        return None

    def allocate(dtype, shape, _layout):
        return _Shared(
            torch.zeros(shape[0], 4, dtype=dtype) if dtype == torch.int64 else torch.empty(shape, dtype=dtype)
        )

    def describe(matrix, block, _layout):
        return Namespace(matrix=matrix, block=block, dtype=matrix.dtype, layout=None)

    names = Namespace(
        **{name: getattr(torch, name) for name in ("int8", "int32", "int64", "float16", "bfloat16", "float32")},
        **{name: getattr(torch, name) for name in ("exp2", "maximum", "sum", "where", "zeros_like")},
        **dict.fromkeys(("NVMMADistributedLayout", "SliceLayout", "DotOperandLayout", "fence_async_shared"), ignore),
        float8e4nv=torch.float8_e4m3fn,
        NVMMASharedLayout=Namespace(get_default_for=ignore),
        TensorDescriptor=Namespace(from_tensor=describe),
        constexpr=lambda value: _Constant(value) if isinstance(value, int) else value,
        jit=machine.jit,
        cdiv=lambda a, b: -(-a // b),
        max=torch.amax,
        full=_full,
        zeros=lambda shape, dtype, layout: _full(shape, 0, dtype, layout),
        arange=lambda start, stop, _layout: torch.arange(start, stop),
        load=_load,
        convert_layout=lambda values, _layout, assert_trivial: values,
        static_range=range,
        program_id=lambda axis: machine.program[axis],
        allocate_shared_memory=allocate,
        warp_specialize=machine.specialize,
        warpgroup_mma=machine.mma,
        warpgroup_mma_wait=machine.mma_wait,
        mbarrier=Namespace(
            MBarrierLayout=ignore,
            init=machine.init,
            wait=machine.wait,
            arrive=machine.arrive,
            expect=lambda barrier, size: machine.update(barrier, 1, size),
        ),
        tma=Namespace(
            async_copy_global_to_shared=machine.copy_in, async_copy_shared_to_global=machine.copy_out, store_wait=ignore
        ),
    )
    names.language = names.gluon = names
    return names


def load(edit=lambda source: source):
    """kernels/attention/hopper.py, after `edit`, as a module whose kernel runs here."""
    triton = _triton(_Machine())

    def execute(name, edit):
        path = Path(attention.__file__).with_name(f"{name}.py")
        scope = {"__builtins__": vars(builtins) | {"__import__": import_}}
        exec(compile(edit(path.read_text()), path, "exec"), scope)
        return Namespace(**scope)

    def import_(name, _globals, _locals, _names, level):
        if level:
            return execute(name, str) if name == "softmax" else operands if name else Namespace(operands=operands)
        return triton if name.startswith("triton") else sys.modules[name]

    return execute("hopper", edit)
