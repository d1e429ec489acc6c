"""Calibration together with the backend, LoRAs, offloading and checkpoints, on a miniature H3."""

import copy
import json

import pytest
import torch
from safetensors import safe_open

import convrot_compile
from convrot_compile.calibration import calibrate
from convrot_compile.cli import main
from support import models, oracle


@pytest.fixture
def model():
    model = models.diffusers_model()
    for block in model.transformer_blocks:
        block.norm1.weight[::50] *= 20
    return model


def calibrated(model, **options):
    inputs = models.diffusers_inputs(video_rows=200)
    return calibrate(model, lambda: model(**inputs), **options)


def quantized_paths(model):
    return [layer.path for layer in convrot_compile.report(model).layers if layer.rewritten]


BLOCK_LAYERS = [f"transformer_blocks.{n}.{name}" for n in range(2) for name in models.DIFFUSERS_LAYERS]


def test_compiled_before_calibration_one_fused_graph_serves_all_blocks(model, graphs):
    inputs = models.diffusers_inputs()
    wanted, default = model(**inputs)[0], convrot_compile.quantize_(copy.deepcopy(model))(**inputs)[0]
    for block in model.transformer_blocks:
        block.compile(backend="convrot")
    calibrated(model)
    assert not graphs.traced
    assert quantized_paths(model) == BLOCK_LAYERS
    got = model(**inputs)[0]
    assert len(graphs.rewritten) == 1
    assert "qkv" in graphs.last.ours
    assert oracle.error(got, wanted) < 0.8 * oracle.error(default, wanted)


def test_the_wrapper_from_torch_compile_can_be_calibrated_in_bfloat16(model, graphs):
    compiled = torch.compile(model.bfloat16(), backend="convrot")
    assert calibrated(compiled) is compiled
    assert not graphs.traced
    assert all(0 < layer.error < 0.02 for layer in convrot_compile.report(model).layers if layer.rewritten)
    assert quantized_paths(model) == BLOCK_LAYERS


@pytest.mark.parametrize("offload_type", ["block_level", "leaf_level"])
def test_with_a_lora_and_offloading(model, offload_type):
    peft = pytest.importorskip("peft")
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_v", "net.2"], init_lora_weights=False))
    model.requires_grad_(False)
    inputs = models.diffusers_inputs()
    wanted, cpu = model(**inputs)[0], torch.device("cpu")
    model.enable_group_offload(cpu, cpu, offload_type=offload_type, num_blocks_per_group=1)
    calibrated(model)
    assert quantized_paths(model) == BLOCK_LAYERS
    attention = model.transformer_blocks[0].attn
    assert attention.to_q.base_layer.quantized_weight().treats_input_like(attention.to_k.quantized_weight())
    assert 0 < oracle.error(model(**inputs)[0], wanted) < 0.01


@pytest.mark.parametrize(
    ("options", "stock_format"),
    [
        ({"smooth": False}, "int8_tensorwise"),
        ({"smooth": False, "bits": 4}, "asym_w4a8_int8"),
        ({}, None),
        ({"smooth": False, "static": True}, None),
        ({"bits": 6}, None),
    ],
    ids=str,
)
def test_saves_and_loads_and_only_plain_codes_get_a_stock_format(model, tmp_path, options, stock_format):
    path, inputs = tmp_path / "calibrated.safetensors", models.diffusers_inputs()
    convrot_compile.save(calibrated(model, **options), path)
    loaded = convrot_compile.load_into(models.diffusers_model(), path)
    assert torch.equal(loaded(**inputs)[0], model(**inputs)[0])
    with safe_open(path, "pt") as file:
        markers = [bytes(file.get_tensor(key).tolist()) for key in file.keys() if key.endswith("comfy_quant")]  # noqa: SIM118
    (name,) = {json.loads(marker)["format"] for marker in markers}
    assert name == stock_format if stock_format else "convrot_compile" in name


@pytest.mark.parametrize("options", [{"static": True}, {"bits": 4}], ids=str)
def test_a_calibrated_model_goes_through_inspect_and_convert(tmp_path, capsys, options):
    model, inputs = models.diffusers_model(1), models.diffusers_inputs()
    wanted = model(**inputs)[0]
    got = calibrated(model, **options)(**inputs)[0]
    model.save_pretrained(tmp_path / "folder")

    def converted(source, name, *arguments):
        assert main(["convert", str(tmp_path / source), str(tmp_path / name), "--quiet", *arguments]) == 0
        return convrot_compile.load(tmp_path / name, exclude="*" if "--dequantize" in arguments else ())(**inputs)[0]

    assert torch.equal(converted("folder", "one"), got)
    assert main(["inspect", str(tmp_path / "one")]) == 0
    assert f"convrot_compile_{'packed' if 'bits' in options else 'int8'}_v1" in capsys.readouterr().out
    assert oracle.error(converted("one", "float", "--dequantize"), wanted) < oracle.error(got, wanted) + 2**-7
    if "bits" not in options:
        assert 0 < oracle.error(converted("one", "smaller", "--bits", "6"), got) < 0.01
