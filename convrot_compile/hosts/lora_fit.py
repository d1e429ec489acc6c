"""Which factors of a LoRA fit a model.

The adaLN projections of the full H3 read 2,688 numbers and those of the pruned one read 8, so their factors fit only
the form that they were trained on. All other layers are the same in both.
"""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .. import messages
from .pruned import is_pruned

OPTION = "ignore_mismatched_sizes"
_FACTOR = re.compile(r"(?P<path>.+)\.lora_(?P<side>[AB])\.(weight|bias)")


def _mismatch(model: nn.Module, path: str, side: str, factor: Tensor) -> str | None:
    try:
        layer: Any = model.get_submodule(path)
    except AttributeError:  # diffusers itself warns of the keys that name no layer in either form
        return "the pruned model has no such layer" if is_pruned(model) and path.startswith("time_embedder.") else None
    if not hasattr(layer, "in_features") or factor.dim() != 2:
        return None
    got, wanted = (factor.shape[1], layer.in_features) if side == "A" else (factor.shape[0], layer.out_features)
    if got == wanted:
        return None
    reason = f"{got} {'inputs' if side == 'A' else 'outputs'} in the LoRA, {wanted} in the model"
    if side == "A" and path.endswith(("adaln_proj.linear", "norm_out.linear")):
        reason += f": adaLN factors fit only the form they were trained on, and this is the {_form(model)} one"
    return reason


def _form(model: nn.Module) -> str:
    return "pruned" if is_pruned(model) else "full"


def _describe(unfit: Mapping[str, str]) -> str:
    paths: dict[str, list[str]] = {}
    for path, reason in unfit.items():
        paths.setdefault(reason, []).append(path)
    return "; ".join(f"{', '.join(names)} ({reason})" for reason, names in paths.items())


def fitting(
    model: nn.Module, state: Mapping[str, Tensor], metadata: Mapping[str, Any] | None, prefix: str, skip: bool
) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """The LoRA's tensors and its PEFT settings, without the layers that do not fit; unless `skip`, those are refused.

    The keys of both have diffusers' names, after `prefix`.
    """
    factors = {key: _FACTOR.fullmatch(key.removeprefix(prefix)) for key in state if key.startswith(prefix)}
    path_of = {key: found["path"] for key, found in factors.items() if found}
    unfit = {
        found["path"]: reason
        for key, found in factors.items()
        if found and (reason := _mismatch(model, found["path"], found["side"], state[key]))
    }
    settings = None if metadata is None else dict(metadata)
    if not unfit:
        return dict(state), settings
    kept = sorted(set(path_of.values()) - set(unfit))
    if not kept or not skip:
        advice = f"Pass {OPTION}=True to load the other {len(kept)} layers without them" if kept else "No layer fits"
        raise ValueError(
            f"the LoRA does not fit {len(unfit)} layers, and nothing was loaded: {_describe(unfit)}. {advice}."
        )
    messages.warn(f"the LoRA is loaded without the {len(unfit)} layers that do not fit: {_describe(unfit)}")
    if settings is not None and f"{prefix}target_modules" in settings:
        settings[f"{prefix}target_modules"] = kept
    return {key: tensor for key, tensor in state.items() if path_of.get(key) not in unfit}, settings
