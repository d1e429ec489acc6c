"""A model loaded from a pruned file works wherever diffusers' own does."""

import copy

import pytest
import torch

from convrot_compile import report
from convrot_compile.checkpoint import load
from support.checkpoints import PRUNED, kitchen_quantize, native_state, write
from support.models import diffusers_inputs, native_model
from support.oracle import error


@pytest.fixture
def state():
    return kitchen_quantize(native_state(PRUNED))


@pytest.fixture
def model(tmp_path, state):
    return load(write(tmp_path / "pruned.safetensors", state))


def test_the_table_is_read_as_diffsynth_reads_it_at_and_beyond_its_ends(model, state):
    native = native_model(kind=PRUNED)
    native.adaln_t_table.copy_(state["adaln_t_table"])
    timesteps = torch.tensor([-0.1, 0.0, 1e-4, 0.5, 0.777, 0.9999, 1.0, 1.2])
    got = model.time_embedder(model.time_proj(timesteps))
    assert torch.equal(got, native.time_embedder(timesteps, dtype=torch.float32))


def test_the_backend_takes_it_in_one_graph(model, graphs):
    inputs = diffusers_inputs()
    want = model(**inputs)
    model.compile(backend="convrot", fullgraph=True)
    assert error(model(**inputs)[0], want[0]) < 1e-3
    assert sum(layer.rewritten for layer in report(model).layers) == 12


@pytest.mark.parametrize(
    "cast", [lambda m: m.to(torch.bfloat16), lambda m: m.bfloat16().half(), lambda m: m.half().float()]
)
def test_casts_leave_the_table_and_its_projections_as_they_are(model, cast):
    before, inputs = copy.deepcopy(model), diffusers_inputs()
    cast(model)
    for key in ("time_embedder.table", "transformer_blocks.1.adaln_proj.linear.weight", "norm_out.linear.bias"):
        assert model.get_parameter(key).dtype == torch.float32
        assert torch.equal(model.get_parameter(key), before.get_parameter(key))
    assert model.norm_out.norm.weight.dtype == model.dtype
    assert model.transformer_blocks[0].adaln_proj(torch.randn(1, 8))[0].dtype == model.dtype
    assert error(model(**inputs)[0], before(**inputs)[0]) < 3e-2


def test_a_move_with_a_cast_still_moves_everything(model):
    model.to("meta", torch.bfloat16)
    assert all(tensor.is_meta for tensor in model.state_dict().values() if tensor.dtype != torch.uint8)
    assert model.time_embedder.table.dtype == torch.float32


@pytest.mark.parametrize("kind", ["block_level", "leaf_level", "sequential"])
def test_offloading_brings_back_the_table(model, tmp_path, kind):
    inputs = diffusers_inputs()
    want = model(**inputs)
    if kind == "sequential":
        from accelerate import cpu_offload

        cpu_offload(model, torch.device("cpu"))
        assert model.time_embedder.table.is_meta
    else:  # to disk, because with one device that is the only offloading that takes tensors away
        options = {"offload_type": kind, "num_blocks_per_group": 1, "offload_to_disk_path": str(tmp_path / "disk")}
        model.enable_group_offload(torch.device("cpu"), **options)
    for _ in range(2):
        assert torch.equal(model(**inputs)[0], want[0])


@pytest.mark.parametrize("path", ["transformer_blocks.0.adaln_proj.linear", "norm_out.linear"])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 2e-3), (torch.bfloat16, 2e-2)])
def test_a_lora_can_target_the_pruned_projections(model, path, dtype, bound):
    merged, inputs = copy.deepcopy(model), diffusers_inputs()
    weight = merged.get_submodule(path).weight
    a, b = torch.randn(2, 8).to(dtype) / 2, torch.randn(len(weight), 2).to(dtype) / 3
    weight += b.float() @ a.float()
    assert error(model(**inputs)[0], merged(**inputs)[0]) > 0.1
    model.to(dtype).load_lora_adapter({f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}, prefix=None)
    assert error(model(**inputs)[0], merged(**inputs)[0]) < bound
