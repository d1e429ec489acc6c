"""Small integers packed into larger ones, the first in the lowest bits."""

from collections.abc import Sequence

import torch
from torch import Tensor


def unpack(
    words: Tensor, dim: int = 1, *, bits: int = 4, order: Sequence[int] | None = None, signed: bool = False
) -> Tensor:
    """The fields of a matrix of integers of any size, side by side along `dim`, as int8.

    Field j of a word goes to place `order[j]` among that word's fields. `signed` fields are in two's complement.
    """
    as_bytes = words.movedim(dim, 1).contiguous().view(-1).view(torch.uint8)
    fields = torch.stack([(as_bytes >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], 1).view(torch.int8)
    if order is not None:
        fields = fields.view(-1, len(order))[:, [order.index(place) for place in range(len(order))]]
    if signed:
        fields = (fields ^ 2 ** (bits - 1)) - 2 ** (bits - 1)
    return fields.reshape(words.shape[1 - dim], words.shape[dim] * words.element_size() * 8 // bits).movedim(1, dim)


def _pack(fields: Tensor, bits: int) -> Tensor:
    per_byte = 8 // bits
    packed = fields[:, ::per_byte].clone(memory_format=torch.contiguous_format)
    for place in range(1, per_byte):
        packed |= fields[:, place::per_byte] << bits * place
    return packed


def pack_planes(codes: Tensor, bits: int) -> Tensor:
    """Unsigned codes [N, K] as int8 [N, K * bits / 8]: a row's low nibbles, then, at 6 bits, its top two bits."""
    codes = codes.to(torch.uint8)
    low = _pack(codes & 15, 4)
    return (low if bits == 4 else torch.cat([low, _pack(codes >> 4, 2)], 1)).view(torch.int8)


def unpack_planes(packed: Tensor, bits: int) -> Tensor:
    if bits == 4:
        return unpack(packed)
    low, top = packed.tensor_split([packed.shape[1] * 2 // 3], 1)
    return unpack(low) | unpack(top, bits=2) << 4
