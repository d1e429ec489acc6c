"""ConvRot's rotation: each run of `group_size` columns times the regular Hadamard matrix of that size.

The matrix is a Kronecker power of H4 = (ones - 2 * antidiagonal) / 2. It is symmetric and its own inverse, so one
function rotates and rotates back. Group size 1 is no rotation.
"""

import contextlib

import torch
from torch import Tensor

MAX_GROUP_SIZE = 16384


def check_group_size(size: object) -> None:
    if type(size) is not int or size not in (4**power for power in range(8)):
        raise ValueError(f"group_size must be a power of 4 up to {MAX_GROUP_SIZE} (16, 64, 256, ...), not {size!r}")


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def hadamard(size: int, device: torch.device | str = "cpu") -> Tensor:
    """The orthogonal fp32 matrix. Built on every call: a CUDA graph's memory pool allows no cached tensor."""
    h4 = 0.5 - torch.eye(4, device=device, dtype=torch.float32).flip(0)
    matrix = torch.ones(1, 1, device=device, dtype=torch.float32)
    while len(matrix) < size:
        matrix = torch.kron(matrix, h4)
    return matrix


def rotate(x: Tensor, group_size: int) -> Tensor:
    """Rotate the last dimension, in fp32."""
    y = x.float()
    if group_size == 1:
        return y
    inner = min(group_size, 256)
    with without_autocast(x.device):
        y = y.reshape(-1, inner) @ hadamard(inner, x.device)
        if group_size > inner:
            y = hadamard(group_size // inner, x.device) @ y.view(-1, group_size // inner, inner)
    return y.view(x.shape)
