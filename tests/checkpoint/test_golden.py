"""Format version 1 is pinned: `version_1.safetensors` was written by the first release, and is never rewritten."""

import hashlib
from pathlib import Path

import torch
from safetensors.torch import load_file

from convrot_compile.checkpoint import load, save
from support.checkpoints import assert_same_state, metadata_of
from support.oracle import error, rotate

GOLDEN = Path(__file__).with_name("version_1.safetensors")

# Each kind of layer that version 1 has: diffusers' path -> the path in the file, its group size, and its fields.
LAYERS = {
    "attn.to_q": ("attn.qkv_proj.q", 4, ["input_scale"]),
    "attn.to_k": ("attn.qkv_proj.k", 1, []),
    "attn.to_out.0": ("attn.out_proj", 16, []),
    "ff.net.0.proj": ("mlp.fc1", 16, ["input_scale", "input_shift", "offset", "input_step"]),
    "ff.net.2": ("mlp.fc2", 4, []),
}
NAMES = {"input_scale": "pre_quant_scale", "offset": "output_offset"}


def test_the_file_is_the_one_that_was_released():
    assert hashlib.sha256(GOLDEN.read_bytes()).hexdigest() == (
        "41c92b37af755288b302d9812aa398ddf06d1a14e15e32faa5512e15fc357ae0"
    )


def test_it_means_what_the_format_page_says():
    state, model = load_file(GOLDEN), load(GOLDEN)
    block = model.transformer_blocks[0]
    for path, (stored, group, fields) in LAYERS.items():
        weight = block.get_submodule(path).quantized_weight()
        assert (weight.group_size, weight.float_matmul) == (group, path == "ff.net.2")
        assert weight.tensors().keys() == {"codes", "scales", *fields}
        swap = 16 if path == "ff.net.0.proj" else 0
        want = rotate(state[f"blocks.0.{stored}.weight"] * state[f"blocks.0.{stored}.weight_scale"], group).roll(
            swap, 0
        )
        assert error(weight.dequantize(), want * state.get(f"blocks.0.{stored}.pre_quant_scale", 1)) < 1e-6
        for field in fields:
            value = state[f"blocks.0.{stored}.{NAMES.get(field, field)}"]
            assert torch.equal(getattr(weight, field), value.roll(swap) if field == "offset" else value)
    assert torch.equal(block.attn.to_v.weight, state["blocks.0.attn.qkv_proj.v.weight"])
    assert torch.equal(model.time_embedder.table, state["adaln_t_table"])
    assert (model.config.rope_freq_dim, model.config.rope_theta) == (2, 100.0)


def test_the_same_model_is_still_written_the_same_way(tmp_path):
    save(load(GOLDEN), tmp_path / "again.safetensors")
    assert_same_state(load_file(tmp_path / "again.safetensors"), load_file(GOLDEN))
    assert metadata_of(tmp_path / "again.safetensors") == metadata_of(GOLDEN)
