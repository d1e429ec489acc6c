"""What ComfyUI loads when this repository is cloned into custom_nodes/. It is no part of the Python package."""

import importlib.util
import sys
from pathlib import Path

_PACKAGE = "convrot_compile"


def _load_package() -> None:
    """Import the package beside this file under its own name, installed or not.

    A second name would register its ops twice, and a new entry in sys.path would offer `tests` and `docs` to every
    other node.
    """
    spec = importlib.util.spec_from_file_location(_PACKAGE, Path(__file__).parent / _PACKAGE / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules[_PACKAGE] = package = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(package)
    except BaseException:
        del sys.modules[_PACKAGE]
        raise


if __name__ == _PACKAGE:
    # Python was started in the folder that holds a clone of this name, and took the clone for the package.
    _load_package()
elif "comfy.model_management" in sys.modules:
    import torch

    if torch.__version__ < "2.11.0a0":  # torch compares versions, not strings
        raise ImportError(f"convrot_compile needs torch 2.11 or newer, and ComfyUI runs on {torch.__version__}")
    if _PACKAGE not in sys.modules:
        _load_package()

    from .comfyui_node.node import ConvRotMiniMaxH3

    NODE_CLASS_MAPPINGS = {"ConvRotMiniMaxH3": ConvRotMiniMaxH3}
    NODE_DISPLAY_NAME_MAPPINGS = {"ConvRotMiniMaxH3": "ConvRot Int8 (MiniMax H3)"}
