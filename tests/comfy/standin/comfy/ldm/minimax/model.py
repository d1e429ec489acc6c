"""H3's block in ComfyUI's spelling: 2-D input, in-place updates of slices from a list, comfy-kitchen's fused ops."""

import comfy_kitchen
import torch.nn.functional as F
from torch import nn

from ... import ops


def _sdpa(q, k, v, heads, **_):
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def optimized_attention(*args, transformer_options, preferred_attention=None, **kwargs):
    if override := transformer_options.get("optimized_attention_override"):
        return override(_sdpa, *args, **kwargs)
    return (getattr(preferred_attention, "function", None) or _sdpa)(*args, **kwargs)


def _mod_scale_shift(normed, shifts, scales, segments):
    for start, stop, index in segments:
        part = normed[start:stop]
        part *= scales[index].to(part.dtype) + 1
        part += shifts[index].to(part.dtype)
    return normed


def _mod_gate(stream, gates, update, segments):
    for start, stop, index in segments:
        stream[start:stop].addcmul_(gates[index].to(stream.dtype), update[start:stop])
    return stream


class Attention(nn.Module):
    def __init__(self, width, heads, head_dim, eps, operations, **place):
        super().__init__()
        self.heads, self.head_dim = heads, head_dim
        self.comfy_attention = nn.Module()  # a checkpoint may give it a `function`
        self.qkv_proj = operations.Linear(width, 3 * heads * head_dim, False, **place)
        self.out_proj = operations.Linear(heads * head_dim, width, False, **place)
        self.q_norm, self.k_norm = (operations.RMSNorm(head_dim, eps, **place) for _ in "qk")

    def forward(self, x, rope_freqs, transformer_options):
        q, k, v = self.qkv_proj(x).view(1, len(x), 3, self.heads, self.head_dim).unbind(2)
        gains = self.q_norm.weight, self.k_norm.weight
        comfy_kitchen.rms_rope_split_half_(q, k, rope_freqs, *gains, self.q_norm.eps, 2 * rope_freqs.shape[3])
        heads = (part.transpose(1, 2) for part in (q, k, v))
        settings = {"mask": None, "skip_reshape": True, "transformer_options": transformer_options}
        return self.out_proj(
            optimized_attention(*heads, self.heads, preferred_attention=self.comfy_attention, **settings)[0]
        )


class MLP(nn.Module):
    def __init__(self, width, ffn, operations, **place):
        super().__init__()
        self.fc1, self.fc2 = (
            operations.Linear(width, 2 * ffn, False, **place),
            operations.Linear(ffn, width, False, **place),
        )

    def forward(self, x):
        return ops.linear_input_act(self.fc2, self.fc1(x), "swiglu")


class AdalnProj(nn.Module):
    def __init__(self, t_dim, width, operations, **place):
        super().__init__()
        self.width, self.linear = width, operations.Linear(t_dim, 18 * width, True, **place)

    def forward(self, t_emb):
        return self.linear(F.silu(t_emb)).view(-1, 6, self.width).unbind(1)


class DiTBlock(nn.Module):
    def __init__(self, width, heads, head_dim, ffn, t_dim, eps, qk_eps, operations, **place):
        super().__init__()
        self.norm1, self.norm2 = (operations.RMSNorm(width, eps, **place) for _ in range(2))
        self.attn = Attention(width, heads, head_dim, qk_eps, operations, **place)
        self.mlp = MLP(width, ffn, operations, **place)
        self.adaln_proj = AdalnProj(t_dim, width, operations, **place)

    def forward(self, x, t_emb, mod_segments, rope_freqs, transformer_options, attention=None):
        tables = self.adaln_proj(t_emb)

        def attend(h):
            return (attention or self.attn)(h, rope_freqs=rope_freqs, transformer_options=transformer_options)

        for norm, branch, (shift, scale, gate) in (self.norm1, attend, tables[:3]), (self.norm2, self.mlp, tables[3:]):
            _mod_gate(x, gate, branch(_mod_scale_shift(norm(x), shift, scale, mod_segments)), mod_segments)
        return x


class MiniMaxH3Model(nn.Module):
    """Only the blocks, and the loop in which other nodes may replace them."""

    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x, t_emb, segments, rope, transformer_options):
        replacements = transformer_options.get("patches_replace", {}).get("dit", {})
        state = {
            "t_emb": t_emb,
            "mod_segments": segments,
            "rope_freqs": rope,
            "transformer_options": transformer_options,
        }
        for index, block in enumerate(self.blocks):

            def original(args, block=block):
                return {"img": block(args["img"], *(args[name] for name in state), attention=args.get("attention"))}

            replacement = replacements.get(("double_block", index), lambda args, own: own["original_block"](args))
            x = replacement({"img": x, **state}, {"original_block": original})["img"]
        return x
