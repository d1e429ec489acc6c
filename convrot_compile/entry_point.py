"""What torch loads for backend="convrot": the backend, and the patches that hosts need before their first trace."""

from .backend import convrot
from .hosts import diffsynth, diffusers

__all__ = ["convrot"]

diffusers.patch()
diffsynth.make_attention_opaque()
