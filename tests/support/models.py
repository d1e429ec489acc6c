"""Tiny random H3 models from the real libraries, and inputs for them."""

import importlib
import importlib.util
import sys
import types

import pytest
import torch
from torch import nn

DIFFUSERS_LAYERS = ("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0", "ff.net.0.proj", "ff.net.2")
NATIVE_LAYERS = ("attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2")


def _finish(model):
    for module in model.modules():
        if isinstance(module, nn.RMSNorm):  # all ones would hide a norm weight that is dropped or swapped
            nn.init.uniform_(module.weight, 0.5, 1.5)
    return model.eval().requires_grad_(False)


def diffusers_model(layers=2, **config):
    from diffusers import MiniMaxH3Transformer3DModel

    sizes = {"num_attention_heads": 2, "hidden_size": 256, "ffn_dim": 512, "num_refiner_layers": 1, "text_dim": 32}
    sizes |= {"time_embed_hidden_dim": 64, "time_embed_dim": 64}
    return _finish(MiniMaxH3Transformer3DModel(num_layers=layers, **sizes | config))


def diffusers_inputs(video_rows=24, text_rows=7, audio_rows=6, batch=1):
    rows = torch.arange(text_rows + audio_rows + video_rows)
    text, audio, video = rows.split([text_rows, audio_rows, video_rows])
    tags = torch.tensor([1] * text_rows + [2] * audio_rows + [0] * video_rows)
    return {
        "hidden_states": torch.randn(batch, video_rows, 96),
        "audio_hidden_states": torch.randn(batch, audio_rows, 32),
        "encoder_hidden_states": torch.randn(batch, text_rows, 32),
        "timestep": torch.tensor([0.3, 0.6]),
        "timestep_indices": (tags == 2).long(),
        "token_tags": tags,
        "position_ids": torch.rand(len(rows), 3) * 20,
        "text_indices": text.clone(),
        "audio_indices": audio.clone(),
        "video_indices": video.clone(),
        "return_dict": False,
    }


def diffusers_block(heads=2, hidden=256, ffn=512):
    from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3TransformerBlock

    return _finish(MiniMaxH3TransformerBlock(hidden, heads, 128, ffn, 64, 1e-5, 1e-5))


def diffusers_block_inputs(rows=37, hidden=256, batch=1, dtype=torch.float32, device="cpu"):
    """The stream is small, so that the block's update is most of its output."""
    angles = (torch.rand(rows, 48, device=device) * 6).repeat(1, 2)
    x = torch.randn(batch, rows, hidden, dtype=dtype, device=device) * 0.05
    temb, indices = torch.randn(2, 64, device=device), torch.randint(6, (rows,), device=device)
    return x, temb, indices, (angles.cos(), angles.sin())


def diffsynth(module="minimax_h3_dit"):
    """One of diffsynth's model files. Its package `__init__`s, which import a whole training stack, are skipped."""
    if "diffsynth" not in sys.modules:
        spec = importlib.util.find_spec("diffsynth")
        if spec is None:
            pytest.skip("needs diffsynth: pip install --no-deps diffsynth")
        for name in ("diffsynth", "diffsynth.core", "diffsynth.models"):
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = ["/".join([spec.submodule_search_locations[0], *name.split(".")[1:]])]
    return importlib.import_module(f"diffsynth.models.{module}")


def native_model(layers=2, kind="MiniMaxH3DiT", **config):
    """`MiniMaxH3DiT` has interleaved qkv rows; `MiniMaxH3DiTComfy` and `MiniMaxH3DiTComfyPruned` have stacked ones."""
    sizes = {"token_refiner_num_layers": 1, "hidden_size": 256, "num_attention_heads": 2, "ffn_hidden_size": 512}
    sizes |= {"text_dim": 32, "time_embed_hidden_size": 64, "adaln_out_features": 18 * 256}
    sizes |= {"final_adaln_out_features": 2 * 256} | ({} if "Pruned" in kind else {"time_embed_dim": 64})
    source = diffsynth("minimax_h3_dit_comfy" if "Comfy" in kind else "minimax_h3_dit")
    return _finish(getattr(source, kind)(num_layers=layers, **sizes | config))


def native_inputs(inputs):
    """The same request as these `diffusers_inputs`, as diffsynth's model takes it."""
    rows, text_rows = len(inputs["token_tags"]), len(inputs["text_indices"])
    video, audio = inputs["video_indices"], inputs["audio_indices"]
    return {
        "x": torch.zeros(1, rows, 96).index_copy(1, video, inputs["hidden_states"]),
        "audio_x": torch.zeros(1, rows, 32).index_copy(1, audio, inputs["audio_hidden_states"]),
        "img_position_ids": inputs["position_ids"][None],
        "unique_timesteps": inputs["timestep"],
        "inverse_indices": inputs["timestep_indices"],
        "update_mask": torch.ones(len(video)),
        "token_tags": inputs["token_tags"],
        "prompt_embeds": inputs["encoder_hidden_states"][0],
        "img_pos_info": {"position_ids": video},
        "audio_pos_info": {"position_ids": audio},
        "text_pos_info": {"position_ids": inputs["text_indices"]},
        "img_pos_for_infer_output_info": {"position_ids": video},
        "packed_seq_params": {"cu_seqlens_q": torch.tensor([0, rows]), "max_seqlen_q": rows},
        "refiner_packed_seq_params": {"cu_seqlens_q": torch.tensor([0, text_rows]), "max_seqlen_q": text_rows},
    }
