"""What diffusers' and accelerate's offloading hooks need when a layer's parameters and class change under them."""

import inspect
from typing import Any

import torch
from torch import nn


def _is_own_method(module: nn.Module, function: object) -> bool:
    return (
        inspect.ismethod(function) and function.__self__ is module and function.__qualname__.endswith("Linear.forward")
    )


def _saved_forwards(module: nn.Module) -> list[tuple[Any, str]]:
    """Where the layer's bound `forward` was put aside, as (owner, attribute)."""
    references = getattr(module.__dict__.get("_diffusers_hook"), "_fn_refs", [])
    places = [(module, "forward"), (module, "_old_forward")]
    places += [(reference, name) for reference in references for name in ("forward", "original_forward")]
    return [(owner, name) for owner, name in places if _is_own_method(module, vars(owner).get(name))]


def has_unknown_forward(module: nn.Module) -> bool:
    """Whether the instance's `forward` was replaced by something that we cannot point at the quantized one."""
    return "forward" in module.__dict__ and not _saved_forwards(module)


class Offloading:
    """The offloading that is enabled under one module."""

    def __init__(self, root: nn.Module) -> None:
        self._groups: dict[nn.Module, Any] = {}
        for module in root.modules():
            registry = module.__dict__.get("_diffusers_hook")
            if hook := registry and registry.get_hook("group_offloading"):
                self._groups |= {member: hook.group for top in hook.group.modules for member in top.modules()}
        for group in set(self._groups.values()):
            if group.stream is not None:
                group.stream.synchronize()  # a prefetch may be writing the weights that are about to be read

    def require_in_memory(self, path: str, layer: nn.Module) -> None:
        on_disk = getattr(self._groups.get(layer), "offload_to_disk_path", None) is not None
        hook_offloads = getattr(layer.__dict__.get("_hf_hook"), "offload", False) is True
        if on_disk or hook_offloads or any(parameter.is_meta for parameter in layer.parameters()):
            where = "offloaded to disk" if on_disk else "on the meta device (not loaded, or offloaded sequentially)"
            raise RuntimeError(
                f"the weights of {path} are {where}, so they cannot be converted. "
                "Call convrot_compile.quantize_(model) first, and enable this kind of offloading afterwards."
            )

    def follow(self, layer: nn.Module, old_parameters: list[torch.Tensor]) -> None:
        """Point the hooks at the layer's new `forward` and parameters."""
        for owner, name in _saved_forwards(layer):
            setattr(owner, name, type(layer).forward.__get__(layer))
        group = self._groups.get(layer)
        if group is not None and group.cpu_param_dict:  # streamed offloading keeps host copies, keyed by parameter
            kept = {parameter: group.cpu_param_dict.pop(parameter, None) for parameter in old_parameters}
            for parameter in layer.parameters():
                copy = kept.get(parameter)
                if copy is None:
                    copy = group._to_cpu(parameter, group.low_cpu_mem_usage)
                    if parameter.device == copy.device:
                        parameter.data = copy
                group.cpu_param_dict[parameter] = copy
