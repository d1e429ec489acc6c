"""Attention, RMSNorm and rope in float64, from their definitions."""

import torch

from support.oracle import rms_norm


def attention(q, k, v, scale=128**-0.5):
    """On [..., rows, heads, dim]."""
    q, k, v = (x.double().cpu().transpose(-3, -2) for x in (q, k, v))
    return ((q @ k.mT * scale).softmax(-1) @ v).transpose(-3, -2)


def norm_rope(x, weight, eps, angles):
    """Channels i and i + half are one complex number, turned by `angles` [rows, half]."""
    x = x.double().cpu() if weight is None else rms_norm(x, weight, eps)
    if angles is None:
        return x
    half = angles.shape[1]
    turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.exp(1j * angles.double().cpu())[:, None]
    return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)


def tables(angles):
    return angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)
