import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from convrot_compile.calibration.sampling import LARGEST_ROWS, Sample, watching
from convrot_compile.selection import find_linears

CPU = torch.device("cpu")


def numbered(count):
    """Rows whose first entry names them, and whose size has nothing to do with it."""
    return torch.stack((torch.arange(1.0, count + 1), (torch.randperm(count) + 1.0) * 1e4), 1)


def sample_of(parts, size):
    sample = Sample(size, parts[0])
    for part in parts:
        sample.add(part, "layer")
    return sample


@given(st.lists(st.integers(0, 150), min_size=1, max_size=6), st.sampled_from([64, 200]))
def test_sample_is_bounded_has_the_largest_rows_and_no_row_twice(lengths, size):
    rows = numbered(sum(lengths))
    sample = sample_of(rows.split(lengths), size)
    split = sample.split(CPU)
    kept = torch.cat((split.fit, split.held_out))
    assert len(sample) == min(size, len(rows)) <= len(kept) <= size + LARGEST_ROWS
    assert len(kept[:, 0].unique()) == len(kept)
    assert torch.equal(kept, rows[kept[:, 0].long() - 1])
    assert torch.equal(split.largest, rows[rows[:, 1].argsort(descending=True)[:LARGEST_ROWS]])


def test_every_call_is_represented_in_proportion_in_both_parts():
    split = sample_of(numbered(40_000).split([20_000, 10_000, 5_000, 5_000]), 4096).split(CPU)
    for part in (split.ordinary, split.held_out):
        shares = part[:, 0].histc(4, 0, 40_000) / len(part)
        assert shares.tolist() == pytest.approx([0.25] * 4, abs=0.06)  # three standard errors of the smaller part


def test_padding_rows_do_not_take_up_the_sample():
    rows = torch.cat((torch.zeros(5000, 2), numbered(100)))
    split = sample_of([rows], 128).split(CPU)
    assert sorted(torch.cat((split.fit, split.held_out))[:, 0].tolist()) == list(range(1, 101))


def test_siblings_share_a_sample_only_if_they_read_one_tensor():
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("q", "k", "out", "idle")})
    x = torch.randn(2, 10, 8)
    with watching(find_linears(model), 64) as families:
        for mode in (torch.inference_mode, torch.no_grad):
            with mode():
                model.out(model.q(x) + model.k(input=x))
    assert [[site.path for site in family.sites] for family in families] == [["q", "k"], ["out"]]
    assert [len(family.sample) for family in families] == [40, 40]
    assert not any(layer._forward_pre_hooks for layer in model.values())
