"""How one quantized layer is laid out in a file. A format is a row of `FORMATS`; `encode` chooses the one to write."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..kernels.rotation import check_group_size
from ..layer import STATE_FORMAT
from ..weight import ROW_TENSORS, QuantizedWeight, width_obstacle
from .errors import CheckpointError
from .markers import MARKER, Marker, marker_tensor, read_marker
from .reader import FLOAT_DTYPES, Stored, describe

COMFY_INT8 = "int8_tensorwise"
# Stock ComfyUI stops at a format that it does not know, but passes over tensors that it does not know. So whatever it
# would misread carries a name of ours.
CALIBRATED_INT8 = "convrot_compile_int8_v1"
QKV_PARTS = "convrot_compile_qkv_parts_v1"  # q, k and v as three layers, named by PART_NAMES, under the fused path
PART_NAMES = ("q", "k", "v")
MODULE_STATE = str(STATE_FORMAT["format"])  # QuantizedLinear's state_dict, as save_pretrained writes it

# The most tensors that `encode` gives for one layer, and their longest name. The writer keeps room for them.
MAX_TENSORS = 8
MAX_NAME = 24


@dataclass(frozen=True)
class Layout:
    """What the header and the marker tell of a layer."""

    shape: tuple[int, int]  # of the float weight
    group_size: int


@dataclass(frozen=True, eq=False)
class StoredLayer:
    path: str
    format: str
    marker: Marker
    tensors: Mapping[str, Stored]  # by the last part of their keys; without the marker and the bias

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {problem}")

    def require(self, name: str, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]) -> Stored:
        """The named tensor, which must have one of the dtypes and one of the shapes (with none given, two axes)."""
        if name not in self.tensors:
            raise self.error(f"missing {name}")
        tensor = self.tensors[name]
        if tensor.dtype not in dtypes:
            raise self.error(f"{name} is {describe(tensor)}, the wrong dtype for {self.format}")
        if tensor.shape not in shapes if shapes else len(tensor.shape) != 2 or 0 in tensor.shape:
            wanted = list(shapes[0]) if shapes else "a matrix"
            raise self.error(f"{name} has the wrong shape {list(tensor.shape)}, not {wanted}")
        return tensor

    def floats(self, name: str, rows: torch.Tensor | None = None) -> torch.Tensor:
        """A small tensor, flat and in fp32; of one with an entry for each row, those rows."""
        values = self.tensors[name].read().reshape(-1)
        values = values.view(torch.float32) if values.dtype == torch.int32 else values.float()
        if not values.isfinite().all():
            raise self.error(f"{name} has non-finite values")
        return values if rows is None or len(values) == 1 else values[rows]

    def flag(self, name: str) -> bool:
        value = self.marker.get(name)
        if value not in (None, False, True):
            raise self.error(f"its marker has {name} = {value!r}, not true or false")
        return bool(value)

    def layout(self, shape: tuple[int, ...], group_size: Any) -> Layout:
        try:
            check_group_size(group_size)
        except ValueError as error:
            raise self.error(f"its marker's {error}") from None
        if obstacle := width_obstacle(shape[1], group_size):
            raise self.error(obstacle)
        return Layout((shape[0], shape[1]), group_size)


@dataclass(frozen=True)
class Format:
    tensors: tuple[str, ...]  # all that a layer may have; any other could change its meaning, and is refused
    check: Callable[[StoredLayer], Layout]  # reads no values
    decode: Callable[[StoredLayer, Layout, torch.Tensor | None], QuantizedWeight]  # all rows, or these


# QuantizedWeight's field -> its name in a file.
_INT8_NAMES = {
    "codes": "weight",
    "scales": "weight_scale",
    "input_scale": "pre_quant_scale",
    "input_shift": "input_shift",
    "input_step": "input_step",
    "offset": "output_offset",
}
_MODULE_NAMES = {name: name for name in _INT8_NAMES}


def _check_tensors(layer: StoredLayer, names: Mapping[str, str], floats: tuple[torch.dtype, ...]) -> tuple[int, ...]:
    rows, width = layer.require(names["codes"], (torch.int8,)).shape
    layer.require(names["scales"], floats, (rows, 1), (rows,), (), (1,), (1, 1))
    for field, size in {"input_scale": width, "input_shift": width, "offset": rows, "input_step": 1}.items():
        if names[field] in layer.tensors:
            layer.require(names[field], floats, (size,), (1, size))
    return rows, width


def _decode_tensors(
    layer: StoredLayer, names: Mapping[str, str], layout: Layout, rows: torch.Tensor | None, float_matmul: bool
) -> QuantizedWeight:
    fields: dict[str, Any] = {
        field: layer.floats(name, rows if field in ROW_TENSORS else None)
        for field, name in names.items()
        if field != "codes" and name in layer.tensors
    }
    if "input_step" in fields and fields["input_step"] <= 0:
        raise layer.error(f"{names['input_step']} is not positive")
    codes = layer.tensors[names["codes"]].read(rows)
    fields["scales"] = fields["scales"].expand(len(codes)).unsqueeze(1).contiguous()
    return QuantizedWeight(codes, group_size=layout.group_size, float_matmul=float_matmul, **fields)


def _check_int8(layer: StoredLayer) -> Layout:
    shape = _check_tensors(layer, _INT8_NAMES, FLOAT_DTYPES)
    layer.flag("full_precision_matrix_mult")
    return layer.layout(shape, layer.marker.get("convrot_groupsize", 256) if layer.flag("convrot") else 1)


def _check_rowwise(layer: StoredLayer) -> Layout:
    """Without ComfyUI's name for it, only int8 with a scale for each row is known to be the same layout."""
    layout = _check_int8(layer)
    layer.require("weight_scale", FLOAT_DTYPES, (layout.shape[0], 1), (layout.shape[0],))
    return layout


def _decode_int8(layer: StoredLayer, layout: Layout, rows: torch.Tensor | None) -> QuantizedWeight:
    return _decode_tensors(layer, _INT8_NAMES, layout, rows, layer.flag("full_precision_matrix_mult"))


def _check_module(layer: StoredLayer) -> Layout:
    if layer.marker.get("version") != STATE_FORMAT["version"]:
        raise layer.error(f"it was saved in version {layer.marker.get('version')!r}: upgrade convrot-compile")
    layer.flag("float_matmul")
    return layer.layout(_check_tensors(layer, _MODULE_NAMES, (torch.int32,)), layer.marker.get("group_size"))


def _decode_module(layer: StoredLayer, layout: Layout, rows: torch.Tensor | None) -> QuantizedWeight:
    return _decode_tensors(layer, _MODULE_NAMES, layout, rows, layer.flag("float_matmul"))


_UNNAMED = "int8 with no format name"
# Some converters add `input_scale`, a static activation scale. ComfyUI's int8 layers do not read it, and neither do we.
_COMFY_TENSORS = ("weight", "weight_scale", "pre_quant_scale", "input_scale")

FORMATS: dict[str, Format] = {
    COMFY_INT8: Format(_COMFY_TENSORS, _check_int8, _decode_int8),
    "int8_rowwise": Format(_COMFY_TENSORS, _check_rowwise, _decode_int8),
    _UNNAMED: Format(_COMFY_TENSORS, _check_rowwise, _decode_int8),
    CALIBRATED_INT8: Format(tuple(_INT8_NAMES.values()), _check_int8, _decode_int8),
    MODULE_STATE: Format(("weight", *_MODULE_NAMES), _check_module, _decode_module),
}


def identify(path: str, tensors: Mapping[str, Stored], header_marker: Marker | None) -> StoredLayer | None:
    """Name the format of the tensors that lie directly under one module path. None if they are not quantized."""
    own = {name: tensor for name, tensor in tensors.items() if name not in (MARKER, "bias")}
    weight = own.get("weight")
    marker: Marker = {}
    if header_marker is not None or MARKER in tensors:
        marker = read_marker(path, tensors[MARKER]) if header_marker is None else header_marker
        name = _UNNAMED if marker.get("format") is None else str(marker["format"])
    elif weight is not None and weight.dtype == torch.uint8 and "codes" in own:
        marker = read_marker(path, weight)
        name = str(marker.get("format")) + (f" packed as {marker['packing']}" if "packing" in marker else "")
    elif "qweight" in own:
        name = "GPTQ or AWQ"
    elif "weight_packed" in own:
        name = "compressed-tensors"
    elif weight is not None and weight.dtype == torch.int8:
        raise CheckpointError(f"{path}: its weight is int8 but has no marker, so its rotation is unknown")
    elif weight is not None and weight.dtype not in FLOAT_DTYPES:
        name = str(weight.dtype).removeprefix("torch.")
    else:
        return None
    return StoredLayer(path, name, marker, own)


@dataclass(frozen=True, eq=False)
class QuantizedParameter:
    """A layer that has been checked, and is decoded when it is read."""

    layer: StoredLayer
    layout: Layout
    dtype: None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    def read(self, rows: torch.Tensor | None = None) -> QuantizedWeight:
        return FORMATS[self.layer.format].decode(self.layer, self.layout, rows)


def check(layer: StoredLayer) -> QuantizedParameter:
    if layer.format not in FORMATS:
        newer = layer.format.startswith("convrot_compile_")
        advice = "upgrade convrot-compile" if newer else "use an int8 ConvRot or a bf16 checkpoint"
        raise layer.error(f"its format, {layer.format}, is not supported: {advice}")
    if unknown := sorted(layer.tensors.keys() - set(FORMATS[layer.format].tensors)):
        raise layer.error(f"{unknown[0]} is no part of {layer.format}, and leaving it out could change the result")
    return QuantizedParameter(layer, FORMATS[layer.format].check(layer))


def encode(weight: QuantizedWeight) -> tuple[str, dict[str, torch.Tensor]]:
    """The format that holds this weight exactly, and its tensors by name, the marker among them."""
    tensors = {_INT8_NAMES[field]: tensor for field, tensor in weight.tensors().items()}
    # Even pre_quant_scale alone needs our name: ComfyUI loads that tensor for nvfp4 layers, and drops it for int8.
    name = COMFY_INT8 if tensors.keys() == {"weight", "weight_scale"} else CALIBRATED_INT8
    marker: Marker = {"format": name}
    if weight.group_size > 1:
        marker |= {"convrot": True, "convrot_groupsize": weight.group_size}
    if weight.float_matmul:
        marker["full_precision_matrix_mult"] = True
    return name, tensors | {MARKER: marker_tensor(marker)}
