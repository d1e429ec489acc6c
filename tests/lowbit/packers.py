"""Packed tensors from the real packers, and what they should decode to."""

import functools
import importlib
import importlib.util
import json
import runpy
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn


def _folder(package):
    if (spec := importlib.util.find_spec(package)) is None:
        pytest.skip(f"needs {package}: pip install --no-deps {package.replace('_', '-')}")
    return Path(spec.submodule_search_locations[0])


@functools.cache
def _auto_round(module):
    """One of auto-round's files. Its package `__init__`s, which import a whole training stack, are skipped."""
    folder = _folder("auto_round")
    importlib.import_module("transformers.pytorch_utils")
    for name in ("auto_round", "auto_round.utils", "auto_round.export", "auto_round.export.export_to_awq"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder.joinpath(*name.split(".")[1:]))]
    sys.modules["auto_round.utils"].get_packing_device = torch.device
    try:
        return importlib.import_module(module)
    finally:
        for name in [name for name in sys.modules if name.startswith("auto_round")]:
            del sys.modules[name]


@functools.cache
def _pack_to_int32():
    return runpy.run_path(_folder("compressed_tensors") / "compressors/pack_quantized/helpers.py")["pack_to_int32"]


def grouped(rows, width, group, symmetric=False, lowest_zero=0):
    """Random codes [N, K], and fp16 scales and zeros [N, K / group]."""
    scales = ((0.5 + torch.rand(rows, width // group)) / (8 * width**0.5)).half()
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(lowest_zero, 16, scales.shape)
    return torch.randint(16, (rows, width)), scales, zeros


def values(codes, scales, zeros, column_groups=None):
    """The float64 weight."""
    if column_groups is None:
        column_groups = torch.arange(codes.shape[1]) // (codes.shape[1] // scales.shape[1])
    return (codes - zeros[:, column_groups]) * scales.double()[:, column_groups]


def _linear(codes, scales, zeros):
    linear = nn.Linear(codes.shape[1], len(codes), bias=False)
    linear.weight.data = values(codes, scales, zeros).float()
    return linear, codes.shape[1] // scales.shape[1]


def gptq(codes, scales, zeros, module="qlinear_torch_zp"):
    """Version 1, which stores each zero less one."""
    linear, group = _linear(codes, scales, zeros)
    packed = _auto_round(f"auto_round_extension.torch.{module}").QuantLinear(4, group, *codes.shape[::-1], False)
    packed.device = "cpu"  # which version 2's packer reads, and only its exporter sets
    packed.pack(linear, scales.float(), zeros.float(), None, "cpu")
    return {name: getattr(packed, name).contiguous() for name in ("qweight", "qzeros", "scales")}


def gptq_v2(codes, scales, zeros):
    return gptq(codes, scales, zeros, "qlinear_torch")


def awq(codes, scales, zeros):
    linear, group = _linear(codes, scales, zeros)
    layer = _auto_round("auto_round.export.export_to_awq.utils").WQLinear_GEMM
    packed = layer.from_linear(linear, 4, group, False, scales.T.float(), zeros.T.float(), device="cpu")
    return {name: getattr(packed, name).contiguous() for name in ("qweight", "qzeros", "scales")}


def compressed_tensors(codes, scales, zeros):
    pack = _pack_to_int32()
    tensors = {"weight_packed": pack((codes - 8).to(torch.int8), 4), "weight_scale": scales}
    if (zeros != 8).any():
        tensors["weight_zero_point"] = pack((zeros - 8).to(torch.int8), 4, packed_dim=0)
    return tensors | {"weight_shape": torch.tensor(codes.shape)}


# name: (packer, the quantization_config of its checkpoints)
GROUPED = {
    "gptq": (gptq, {"quant_method": "gptq", "bits": 4}),
    "gptq_v2": (gptq_v2, {"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq_v2"}),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "version": "gemm"}),
    "compressed-tensors": (compressed_tensors, {"quant_method": "compressed-tensors", "format": "pack-quantized"}),
}


def fixture(rows, width, outputs):
    """Deterministic input, codes, scales and zeros in groups of 32, and their fp16 product, summed in fp32 in order."""
    i = torch.arange(rows * width).view(rows, width)
    x = (((29 * i + 17 * rows) % 257 - 128) / 113).half()
    i = torch.arange(width * outputs).view(width, outputs)
    codes = (7 * i + i // 11 + outputs // 64) & 15
    i = torch.arange(width // 32 * outputs).view(-1, outputs)
    scales, zeros = (0.0125 + (13 * i % 17) * 0.00075).half(), (5 * i + i // 9 + 3) & 15
    total = torch.zeros(rows, outputs)
    for k in range(width):
        total += x[:, k, None].float() * (codes[k] - zeros[k // 32]) * scales[k // 32].float()
    return x, (codes.T.contiguous(), scales.T.contiguous(), zeros.T.contiguous()), total.half()


FIXTURES = [(3, 128, 64), (1, 256, 128), (2, 256, 256), (4, 128, 192)]


def kitchen(weight, packing, **settings):
    """comfy-kitchen's tensors for one layer, with the marker that ComfyUI adds, and its own dequantized weight."""
    tensor = pytest.importorskip("comfy_kitchen.tensor").QuantizedTensor
    if packing == "w4a4":
        quantized, name = tensor.from_float(weight, "TensorCoreConvRotW4A4Layout", **settings), "convrot_w4a4"
    else:
        quantized = tensor.from_float(weight, "AsymW4A8Int8Layout", bits=int(packing[1]), **settings)
        name = "asym_w4a8_int8" if packing == "w4a8" else "w6a8_int8"
    sizes = {key: settings[key] for key in ("group_size", "convrot_groupsize") if key in settings}
    return quantized.state_dict("weight") | {"comfy_quant": marker(format=name, **sizes)}, quantized.dequantize()


def marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)
