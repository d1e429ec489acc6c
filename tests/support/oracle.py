"""The maths in float64, written from the format's definition and not from the package's code."""

import torch

H4 = torch.tensor([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]], dtype=torch.float64)


def rotate(x, group_size=256):
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < group_size:
        matrix = torch.kron(matrix, H4 / 2)
    return (x.double().cpu().unflatten(-1, (-1, group_size)) @ matrix).flatten(-2)


def rms_norm(x, weight, eps):
    x = x.double().cpu()
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double().cpu()


def error(got, want):
    """Relative L2 error. NaN compares false with every bound."""
    got, want = got.detach().double().cpu(), want.detach().double().cpu()
    assert got.shape == want.shape
    return float((got - want).norm() / want.norm())
