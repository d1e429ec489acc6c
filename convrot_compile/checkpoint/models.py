"""What loading and saving both need to know of a live model."""

import torch
from torch import nn

from .errors import CheckpointError

METADATA = "convrot_metadata"  # the attribute in which a loaded model keeps its file's header entries, for `save`


def state_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """The state dict, with the model's own tensors, and without the wrappers of compiled submodules in its keys."""
    state = model.state_dict(keep_vars=True)
    return {key.replace("_orig_mod.", ""): value for key, value in state.items() if isinstance(value, torch.Tensor)}


def hooks_of(module: nn.Module) -> dict[str, object]:
    """By name, the hooks that diffusers and accelerate have put on this module to manage its tensors."""
    hooks = dict(getattr(module.__dict__.get("_diffusers_hook"), "hooks", {}))
    if getattr(module.__dict__.get("_hf_hook"), "offload", False):
        hooks["sequential offloading"] = module._hf_hook
    return hooks


def require_plain_weights(model: nn.Module, verb: str) -> None:
    """Raise if the model's tensors are not simply its weights."""
    for path, module in model.named_modules():
        problem = None
        if "base_layer" in module._modules:
            problem = "has a LoRA: unload it first (convrot convert --lora merges one into a file)"
        elif any(hasattr(parameter, "device_mesh") for parameter in module.parameters(recurse=False)):
            problem = "is sharded over several devices"
        elif any(
            getattr(getattr(hook, "group", None), "offload_to_disk_path", None) for hook in hooks_of(module).values()
        ):
            problem = "is offloaded to disk"
        if problem:
            raise CheckpointError(f"the model cannot be {verb}: {path or 'it'} {problem}")
