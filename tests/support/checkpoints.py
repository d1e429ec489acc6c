"""Checkpoint files made without the package: diffsynth's models, comfy-kitchen's quantizer, safetensors' writer."""

import json

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from .models import NATIVE_LAYERS, native_model
from .oracle import rotate

FULL, PRUNED = "MiniMaxH3DiTComfy", "MiniMaxH3DiTComfyPruned"
MARKER = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}


def as_bytes(marker):
    text = marker if isinstance(marker, bytes) else json.dumps(marker).encode()
    return torch.tensor(list(text), dtype=torch.uint8)


def marker_of(state, layer):
    return json.loads(bytes(state[f"{layer}.comfy_quant"].tolist()))


def native_state(kind=FULL, layers=2, **config):
    state = dict(native_model(layers, kind, **config).state_dict())
    if kind == PRUNED:  # a rough table, so that reading the wrong row shows
        state["adaln_t_table"] = torch.randn(1025, 8)
        state |= {key: tensor.half() for key, tensor in state.items() if "adaln_proj" in key}
    return state


def block_layers(state):
    paths = [key.removesuffix(".weight") for key in state if key.startswith("blocks.")]
    return [path for path in paths if path.endswith(NATIVE_LAYERS)]


def kitchen_quantize(state, layers=None, group=256, **marker):
    """A copy of `state` with these layers (by default the blocks') as comfy-kitchen quantizes them."""
    from comfy_kitchen.tensor import TensorWiseINT8Layout

    state = dict(state)
    for layer in block_layers(state) if layers is None else layers:
        weight = state[f"{layer}.weight"].float()
        codes, params = TensorWiseINT8Layout.quantize(weight, per_channel=True, convrot=True, convrot_groupsize=group)
        state[f"{layer}.weight"], state[f"{layer}.weight_scale"] = codes, params.scale
        state[f"{layer}.comfy_quant"] = as_bytes(MARKER | {"convrot_groupsize": group} | marker)
    return state


def kitchen_dequantize(state):
    """The float state dict that comfy-kitchen reads from a file's tensors."""
    from comfy_kitchen.tensor import TensorWiseINT8Layout as Layout

    state = dict(state)
    for layer in [key.removesuffix(".comfy_quant") for key in state if key.endswith(".comfy_quant")]:
        marker, codes = marker_of(state, layer), state[f"{layer}.weight"]
        assert marker["format"] == "int8_tensorwise"
        params = Layout.Params(
            scale=state.pop(f"{layer}.weight_scale"),
            orig_dtype=torch.float32,
            orig_shape=tuple(codes.shape),
            convrot=marker.get("convrot", False),
            convrot_groupsize=marker.get("convrot_groupsize", 256),
        )
        state[f"{layer}.weight"] = Layout.dequantize(codes, params)
        del state[f"{layer}.comfy_quant"]
    return state


def exact_weight(state, layer, group=256):
    return rotate(state[f"{layer}.weight"].double() * state[f"{layer}.weight_scale"].double().reshape(-1, 1), group)


def write(path, state, metadata=None):
    save_file({key: tensor.contiguous().clone() for key, tensor in state.items()}, path, metadata)
    return path


def write_shards(folder, state, stem="model"):
    folder.mkdir(parents=True, exist_ok=True)
    shard_of = {key: f"{stem}-0000{number % 3 + 1}-of-00003.safetensors" for number, key in enumerate(state)}
    for shard in set(shard_of.values()):
        write(folder / shard, {key: state[key] for key in state if shard_of[key] == shard})
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return folder


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def assert_same_state(got, want):
    """Bit for bit, dtypes included."""
    got, want = (state if isinstance(state, dict) else state.state_dict() for state in (got, want))
    assert sorted(got) == sorted(want)
    assert [key for key in want if got[key].dtype != want[key].dtype or not torch.equal(got[key], want[key])] == []
