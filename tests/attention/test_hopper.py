"""The Gluon kernel: its source in an emulator, and the kernel itself where there is a Hopper GPU."""

import pytest
import torch

from convrot_compile.kernels.attention import reference
from convrot_compile.kernels.attention.operands import ValueFormat
from convrot_compile.ops import attention_trials
from support.oracle import error

from . import gluon_emulator

TRIAL = attention_trials.Attend(torch.bfloat16, ValueFormat(torch.float8_e4m3fn, interleaved=True))
SHAPES = [
    (1, 1),  # the loop never runs
    (64, 128),  # no padding, and idle groups
    (130, 129),  # one real key in the first tile
    (203, 9 * 128 + 27),  # the ring twice, so both phases of every barrier; queries that run into the next head's
]


def run(attend, operands, queries, **setting):
    guarded = torch.full((queries + 2, 2, 128), torch.nan, dtype=torch.bfloat16, device=operands.q.device)
    attend(operands, guarded[1:-1], **setting)
    assert guarded[[0, -1]].isnan().all()
    return guarded[1:-1]


def check(hopper, device, queries, keys):
    operands = TRIAL.operands(torch.device(device), queries, keys)
    in_turn, overlapped = (run(hopper.attend, operands, queries, overlapped=flag) for flag in (False, True))
    assert error(in_turn, run(reference.attend, operands, queries)) < 3e-3
    assert torch.equal(in_turn, overlapped)


@pytest.mark.parametrize(("queries", "keys"), SHAPES)
def test_both_schedules_match_the_reference_in_the_emulator(queries, keys):
    check(gluon_emulator.load(), "cpu", queries, keys)


def edited(old, new):
    def edit(source):
        assert old in source
        return source.replace(old, new)

    return gluon_emulator.load(edit)


def test_the_emulator_finds_a_deadlock():
    with pytest.raises(gluon_emulator.DeadlockError):
        check(edited("count=GROUPS", "count=3"), "cpu", 5, 700)


def test_the_emulator_finds_a_slot_that_is_freed_too_early():
    late = "product = warpgroup_mma_wait(0, deps=(pending_product,))\n        _release(step - 1, ring)"
    early = "_release(step - 1, ring)\n        product = warpgroup_mma_wait(0, deps=(pending_product,))"
    with pytest.raises(AssertionError):
        check(edited(late, early), "cpu", 5, 1500)


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "keys"), [*SHAPES, (4000, 20000)])
def test_both_schedules_match_the_reference_on_hopper(queries, keys):
    if attention_trials.family(torch.device("cuda")) != "sm_90":
        pytest.skip("needs a Hopper GPU")
    from convrot_compile.kernels.attention import hopper

    check(hopper, "cuda", queries, keys)
