"""Keeps Dynamo from compiling the hooks that diffusers and accelerate put around a module's `forward`.

One function there serves every module and every step, so it would be compiled again for each until it hit the
recompile limit, and there is nothing in it to speed up. The `forward` that it calls is compiled as usual. A hook in
the middle of a graph is still traced with that graph.
"""

import functools
import importlib
import inspect
from collections.abc import Iterator
from types import CodeType, ModuleType

import torch
from torch import nn

from .. import messages, torch_internals
from ..layer import QuantizedLinear

_CALLS_FORWARD = "new_forward"  # what any other function here calls is not compiled either
_METHODS = ("pre_forward", "post_forward", _CALLS_FORWARD)
_STEP_CACHES = ("faster_cache", "first_block_cache", "mag_cache", "pyramid_attention_broadcast", "taylorseer_cache")
_HOOKS = {
    **{f"diffusers.hooks.{name}": (*_METHODS, "update", "_perform_calibration_step") for name in _STEP_CACHES},
    "diffusers.hooks._helpers": ("_get_parameter_from_args_kwargs",),
    "diffusers.hooks.hooks": _METHODS,
    "diffusers.hooks.group_offloading": _METHODS,
    "diffusers.hooks.context_parallel": _METHODS,
    "diffusers.modular_pipelines.components_manager": _METHODS,
    "accelerate.hooks": _METHODS,
}
# The first would be traced with its step counter as a constant; the others switch Dynamo off for the whole block.
_UNFIT_CACHE_HOOKS = ("pyramid_attention_broadcast", "mag_cache_leader_block_hook", "mag_cache_block_hook")


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _functions(module: ModuleType) -> Iterator[CodeType]:
    """The code of a module's own functions and methods, and of the functions inside those."""
    classes = [value for value in vars(module).values() if inspect.isclass(value)]
    for owner in (module, *classes):
        for value in vars(owner).values():
            code = getattr(inspect.unwrap(value), "__code__", None) if inspect.isfunction(value) else None
            if code is not None and code.co_filename == module.__file__:
                yield from _with_nested(code)


def leave_uncompiled() -> None:
    for name, functions in _HOOKS.items():
        try:
            module = importlib.import_module(name)
        except ImportError as error:
            messages.log.debug("%s is not available: %s", name, error)
            continue
        for code in _functions(module):
            if code.co_name in functions:
                torch_internals.skip_code(code, and_callees=code.co_name != _CALLS_FORWARD)


def casts_quantized_layer(module: nn.Module) -> bool:
    registry = module.__dict__.get("_diffusers_hook")
    return isinstance(module, QuantizedLinear) and bool(registry and registry.get_hook("layerwise_casting"))


def compile_around_caches(root: nn.Module) -> bool:
    """Make these step caches decide eagerly, and compile what they do not skip. True if that changed anything."""
    changed = False
    for module in root.modules():
        registry = module.__dict__.get("_diffusers_hook")
        for hook in filter(None, map(registry.get_hook, _UNFIT_CACHE_HOOKS)) if registry else ():
            if not vars(hook).get("_convrot_eager"):
                decide = torch.compiler.disable(inspect.unwrap(type(hook).new_forward), recursive=False)
                hook.fn_ref.forward = functools.partial(decide, hook, module)
                hook._convrot_eager = changed = True
    return changed
