"""Rotated int8 inference for MiniMax-H3: `torch.compile(model, backend="convrot")`.

The names below are the public surface. Every submodule is private.
"""

from . import torch_internals as _torch_internals
from .convert import quantize_, restore_
from .messages import ConvRotWarning
from .reporting import report

__all__ = ["ConvRotWarning", "quantize_", "report", "restore_"]

_torch_internals.register_backend("convrot", f"{__name__}.entry_point:convrot")
