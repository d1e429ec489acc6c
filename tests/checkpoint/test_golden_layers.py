"""Our packed format and a layer's state_dict are pinned by `version_1_layers.safetensors`, which is never rewritten.

It has a calibrated layer of each packing under `state.`, as in a state_dict, and the same under `file.`, as `save`
writes it. What they mean is worked out here from docs/file-format.md alone.
"""

import hashlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from convrot_compile import load_into, save
from support.checkpoints import assert_same_state, marker_of
from support.oracle import error, rotate

GOLDEN = Path(__file__).with_name("version_1_layers.safetensors")
PACKINGS = ("int8", "w4a8", "w6a8", "w4a4", "int4")
ROWS, WIDTH, ROTATION = 4, 64, 16


@pytest.fixture
def model():
    def layers():
        return nn.ModuleDict({packing: nn.Linear(WIDTH, ROWS, bias=False) for packing in PACKINGS})

    return load_into(nn.ModuleDict({"file": layers(), "state": layers()}), GOLDEN)


def under(prefix, state):
    return {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}


def fields(data, bits):
    return torch.stack([(data >> shift) % 2**bits for shift in range(0, 8, bits)], -1).flatten(1)


def rotated_weight(layer, packing):
    if packing == "int8":
        return layer["weight"].double() * layer["weight_scale"]
    data, scales = layer["weight"].view(torch.uint8).long(), layer["weight_s_channel"].double()[:, None]
    codes = fields(data[:, : WIDTH // 2], 4)
    if packing == "w4a4":
        return torch.where(codes > 7, codes - 16, codes) * scales
    relative = layer["weight_s_rel"].double()
    if packing == "int4":
        groups = layer["weight_column_groups"].long()
        return rotate((codes - layer["weight_zeros"][:, groups]) * relative[:, groups] * scales, ROTATION)
    levels = (
        layer["weight_codebook"][codes] if packing == "w4a8" else codes + 16 * fields(data[:, WIDTH // 2 :], 2) - 32
    )
    return (levels * relative.repeat_interleave(WIDTH // relative.shape[1], 1)).round().clamp(-127, 127) * scales


def test_the_file_is_the_one_that_was_released():
    assert hashlib.sha256(GOLDEN.read_bytes()).hexdigest() == (
        "7ed18248415529ce14ddf71f9c3ae0dba1c4ceb66ac4aea05cb48c707df1ef64"
    )


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("form", ["file", "state"])
def test_it_means_what_the_format_page_says(model, form, packing):
    state, x = load_file(GOLDEN), torch.randn(8, WIDTH)
    name = "convrot_compile_int8_v1" if packing == "int8" else "convrot_compile_packed_v1"
    assert marker_of(state, f"file.{packing}")["format"] == name
    layer = under(f"file.{packing}.", state)
    weight = rotated_weight(layer, packing)
    assert error(model[form][packing].weight, rotate(weight, ROTATION) * layer["pre_quant_scale"]) < 1e-6
    if packing == "int4":
        steps = weight.abs().amax(1, keepdim=True) / 127
        weight = (weight / steps).round() * steps
    rows, step = rotate((x - layer["input_shift"]) * layer["pre_quant_scale"], ROTATION), layer["input_step"]
    want = (rows / step).round().clamp(-127, 127) * step @ weight.T + layer["output_offset"]
    assert error(model[form][packing](x), want) < 1e-5


def test_the_same_layers_are_still_written_the_same_way(model, tmp_path):
    save(model["state"], tmp_path / "again.safetensors")
    assert_same_state(load_file(tmp_path / "again.safetensors"), under("file.", load_file(GOLDEN)))
    assert_same_state(model["file"], under("state.", load_file(GOLDEN)))
