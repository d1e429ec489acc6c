"""Our one patch of diffusers: it lets H3's pipeline take the wrapper that torch.compile returns.

The pipeline picks the transformer's arguments by the signature of `forward`. The wrapper's `forward` has the
signature of the model's `__call__`, which is `(*args, **kwargs)`, so five arguments would go missing.
"""

import functools
import importlib
from typing import Any

from torch import nn

from .. import messages, torch_internals

_MODULE, _CLASS = "diffusers.models.transformers.transformer_minimax_h3", "MiniMaxH3Transformer3DModel"


def expose_forward_signature() -> None:
    try:
        model_class = getattr(importlib.import_module(_MODULE), _CLASS)
    except Exception as error:  # not installed, too old for H3, or broken: none of which concerns other models
        messages.log.debug("diffusers' H3 is not available: %s", error)
        return
    if "__call__" in vars(model_class):
        return

    @functools.wraps(model_class.forward)
    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return nn.Module.__call__(self, *args, **kwargs)

    torch_internals.skip_frame(call)
    model_class.__call__ = call
