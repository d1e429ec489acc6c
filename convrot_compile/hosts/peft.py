"""What PEFT's LoRA layers need around quantized ones. PEFT is not imported: its layers are known by their parts."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..layer import QuantizedLinear


class Strengths(dict[str, Tensor]):
    """Takes the place of a LoRA layer's `scaling`, and keeps each number as a tensor.

    Dynamo compiles a float in as a constant, and a tensor as an input. PEFT takes either. These stay on the CPU, from
    where any device's kernels read a scalar, so no offloader has to know of them.
    """

    def __setitem__(self, adapter: str, strength: float | Tensor) -> None:
        if torch.compiler.is_compiling():  # attention_kwargs={"scale": ...} inside a graph
            super().__setitem__(adapter, torch.as_tensor(strength, dtype=torch.float32, device="cpu"))
            return
        with torch.inference_mode(False):  # Dynamo tells the two kinds of tensor apart
            super().__setitem__(adapter, torch.tensor(float(strength), dtype=torch.float32, device="cpu"))


def _adapted(root: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((path, module) for path, module in root.named_modules() if "base_layer" in module._modules)


def _is_quantized(adapted: Any) -> bool:
    return any(isinstance(module, QuantizedLinear) for module in adapted.base_layer.modules())


def make_strengths_inputs(root: nn.Module) -> bool:
    """Let one graph serve every strength of the model's LoRAs. True if that changed anything."""
    if not any(isinstance(module, QuantizedLinear) for module in root.modules()):
        return False
    plain = [m for _, m in _adapted(root) if "lora_A" in m._modules and type(vars(m).get("scaling")) is dict]
    for layer in plain:
        strengths = Strengths()
        for adapter, strength in layer.scaling.items():
            strengths[adapter] = strength
        layer.scaling = strengths
    return bool(plain)


def require_mergeable(root: nn.Module, adapters: list[str] | None) -> None:
    """Refuse before the first layer: PEFT would rescale and merge the float ones before it met a quantized one."""
    for path, layer in _adapted(root):
        if not _is_quantized(layer):
            continue
        present = {name for kind in layer.adapter_layer_names for name in getattr(layer, kind)}
        if present.intersection(layer.active_adapters if adapters is None else adapters):
            raise RuntimeError(
                f"cannot fuse a LoRA into {path}: the layer is quantized, and rounding would erase most of a small "
                "update. Nothing was changed. Leave the LoRA unfused, or merge it in float: call fuse_lora before the "
                "first compiled call or quantize_, or use `convrot convert --lora`."
            )


class _GuardedUnmerge:
    """Takes the place of `unmerge`, in which PEFT forgets the merge before it finds that it cannot write the weight."""

    def __init__(self, layer: Any, merged: dict[str, Any]) -> None:
        self.layer, self.merged = layer, merged

    def __call__(self) -> None:
        for path, other in self.merged.items():
            if other.merged and _is_quantized(other):
                raise RuntimeError(
                    f"cannot unfuse the LoRA from {path}: it was quantized together with the weight. Nothing was "
                    "changed. Call convrot_compile.restore_ first, or load the model again."
                )
        type(self.layer).unmerge(self.layer)


def guard_merged(root: nn.Module) -> None:
    """Make all the layers with a fused adapter refuse `unfuse_lora` for as long as one of them is quantized."""
    merged = {path: layer for path, layer in _adapted(root) if getattr(layer, "merged", False)}
    for layer in merged.values():
        layer.unmerge = _GuardedUnmerge(layer, merged)
