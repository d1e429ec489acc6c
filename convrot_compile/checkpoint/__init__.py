"""Checkpoints in and out. docs/file-format.md describes the files.

reader, writer, sources     safetensors files, and where they come from
markers, stored, formats    one quantized layer in a file; packed_formats and grouped_formats have those under 8 bits
lazy, naming, qkv           parameters that are not read yet; H3's two namings
architecture, contents      a whole checkpoint, checked
targets, lora, pruning      what can happen to its weights on the way through
models, filling             the live model that they go into
loading, saving, state_dict, conversion, inspection      the entry points
"""

from .errors import CheckpointError
from .loading import load, load_into
from .saving import save
from .state_dict import quantize_state_dict_

__all__ = ["CheckpointError", "load", "load_into", "quantize_state_dict_", "save"]
