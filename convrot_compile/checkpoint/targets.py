"""Which of a checkpoint's float weights get quantized on the way through, and why the others do not."""

from collections.abc import Mapping

import torch

from .. import h3, messages
from ..options import Options
from ..selection import matching
from ..weight import QuantizedWeight, cat_rows, quantize_weight, width_obstacle, work_device
from .errors import CheckpointError
from .lazy import Lazy, is_quantized
from .naming import diffusers_names, native_name

ALREADY_QUANTIZED = "quantized in the source, and kept as it is"
AUTHORS_CHOICE = "the checkpoint is quantized, and its author left this layer in float"


def choose(parameters: Mapping[str, Lazy], options: Options, is_h3: bool) -> dict[str, str | None]:
    """For the path of each weight matrix, None if it is to be quantized, else the reason why not."""
    matrices = {
        key.removesuffix(".weight"): parameter
        for key, parameter in parameters.items()
        if key.endswith(".weight") and len(parameter.shape) == 2
    }
    names = {path: _names(path) if is_h3 else [path] for path in matrices}
    for pattern in (*(options.include or ()), *options.exclude):
        if not any(matching([pattern], known) for known in names.values()):
            messages.warn(f"the pattern {pattern!r} matches no layer of the checkpoint")
    partly_quantized = any(is_quantized(p) and h3.is_block_layer(path) for path, p in matrices.items())

    def reason(path: str, parameter: Lazy) -> str | None:
        is_block_layer = is_h3 and h3.is_block_layer(path)
        if is_quantized(parameter):
            return ALREADY_QUANTIZED
        if options.include is None and not is_block_layer:
            return h3.role(path)
        if options.include is not None and matching(options.include, names[path]) is None:
            return "matches no include pattern" if is_block_layer else h3.role(path)
        if (pattern := matching(options.exclude, names[path])) is not None:
            return f"excluded by {pattern!r}"
        if options.include is None and partly_quantized:
            return AUTHORS_CHOICE
        return width_obstacle(parameter.shape[1], options.group_size)

    return {path: reason(path, parameter) for path, parameter in matrices.items()}


def _names(path: str) -> list[str]:
    """A pattern may use either naming, whichever the checkpoint has."""
    return [path, native_name(path), *diffusers_names(path)]


def row_chunks(weight: torch.Tensor) -> list[slice]:
    """On the CPU, chunks whose temporaries stay in the cache: larger ones spend their time on fresh pages."""
    size = max(1, (2**19 if work_device(weight).type == "cpu" else 2**28) // weight.shape[1])
    return [slice(start, start + size) for start in range(0, max(1, len(weight)), size)]


def quantize(name: str, weight: torch.Tensor, options: Options) -> QuantizedWeight:
    """The result stays on the GPU, if one did the work."""
    weight = weight.to(work_device(weight))
    quantized = cat_rows([quantize_weight(weight[rows], options.group_size) for rows in row_chunks(weight)])
    if not quantized.scales.isfinite().all():
        raise CheckpointError(f"{name} has non-finite values")
    return quantized
