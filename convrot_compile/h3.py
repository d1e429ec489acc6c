"""What is particular to MiniMax-H3's module tree: its paths under both namings, and its sizes."""

import re

from torch import nn

HIDDEN_SIZE = 5376
HEADS = 56
HEAD_DIM = 128
FFN_DIM = 14336
TIME_EMBED_DIM = 2688
BLOCKS = 50

# The Linears of a block that run in int8, by the name of the list that holds the blocks.
BLOCK_LAYERS = {
    "transformer_blocks": (  # diffusers
        "attn.to_q",
        "attn.to_k",
        "attn.to_v",
        "attn.to_qkv",
        "attn.to_out.0",
        "ff.net.0.proj",
        "ff.net.2",
    ),
    "blocks": ("attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2"),  # native and ComfyUI
}

_IN_MODEL = re.compile(
    "|".join(rf"{stack}\.\d+\.({'|'.join(map(re.escape, names))})" for stack, names in BLOCK_LAYERS.items())
)


def is_model(module: nn.Module) -> bool:
    """H3's paths start at the owner of the token refiner. Blocks alone prove nothing: the VAE's decoder has them."""
    return "token_refiner" in module._modules and any(stack in module._modules for stack in BLOCK_LAYERS)


def is_block(module: nn.Module) -> bool:
    """A refiner block has the same Linears, but no adaLN projection."""
    return "adaln_proj" in module._modules and "attn" in module._modules


def is_block_layer(path: str) -> bool:
    """Whether a path from the model is one of the projections that run in int8."""
    return _IN_MODEL.fullmatch(path) is not None


def is_layer_of_block(path: str) -> bool:
    """The same for a path that starts at a block."""
    return any(path in names for names in BLOCK_LAYERS.values())


def role(path: str) -> str:
    """What a Linear that is not a block layer does in the model."""
    if "token_refiner" in path:
        return "token refiner"
    if "adaln_proj" in path or path.startswith("norm_out"):
        return "adaLN"
    if "time_embedder" in path or path.endswith(("proj_in", "patch_proj", "context_embedder", "condition_proj")):
        return "embedding"
    if path.endswith(("proj_out", "video_out", "audio_out")):
        return "output layer"
    return "not a block projection"
