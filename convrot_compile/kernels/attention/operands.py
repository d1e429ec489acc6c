"""What the preparation hands to the attention kernels, and the constants on which they must agree."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

HEAD_DIM = 128
TILE = 128  # keys that share a scale
LOG2_E = 1.4426950408889634
TINY = 1e-30  # added to a divisor that may be zero; unlike a maximum, it keeps a NaN

# Softmax ignores any vector taken from all keys alike, so the centre need not be exact. This many evenly spaced keys
# leave 2% of their spread in it, and spare a second pass over K.
CENTRE_SAMPLE = 2048

# Both fp8 formats hold these exactly (NVIDIA's ends at 448, gfx942's at 240).
VALUE_LIMIT = 224.0
WEIGHT_BITS = 7.0  # the largest weight of a tile is 2**7

# Weights are relative to their own tile's largest score. Relative to the row's largest, fp8 would flush everything
# below 2**-17 of it, and 200,000 such keys outweigh that key. A tile is lifted by at most 2**32, so that the fp32 sums,
# which follow the tiles' units, cannot overflow.
MAX_LIFT = 32.0


@dataclass(frozen=True)
class HeadTransform:
    """What precedes attention on q or k: RMSNorm if there is a `weight` [128], then rope if there are tables.

    `cos` and `sin` are [rows, rotary_dim]; the two halves of the leading `rotary_dim` channels are each other's pairs.
    """

    weight: Tensor | None = None
    eps: float = 0.0
    cos: Tensor | None = None
    sin: Tensor | None = None

    def take_rows(self, rows: slice) -> "HeadTransform":
        if self.cos is None or self.sin is None:
            return self
        return HeadTransform(self.weight, self.eps, self.cos[rows], self.sin[rows])


@dataclass(frozen=True)
class ValueFormat:
    """How V enters the second product: as `fp8`, or with None in its own dtype, read where it lies.

    `interleaved` stores the keys in the order in which NVIDIA's tensor cores leave the scores in registers, so that
    the weights feed the second product with no shuffle between threads.
    """

    fp8: torch.dtype | None = None
    interleaved: bool = False


@dataclass(frozen=True)
class Operands:
    """One sequence, ready to attend.

    Rows are padded to whole tiles with copies of a real row, which change no maximum. Queries are padded behind. Keys
    are padded in front: the ragged tile is then the first, which the kernels treat apart from their loop anyway.
    """

    q: Tensor  # int8 [heads, padded queries, 128]
    q_scales: Tensor  # fp32 [heads, padded queries], with the softmax scale, in units of log2
    k: Tensor  # int8 [heads, padded keys, 128]
    k_scales: Tensor  # fp32 [heads, tiles]
    v: Tensor  # fp8 [heads, tiles, 128 channels, 128 keys], or the caller's [keys, heads, 128]
    v_scales: Tensor | None  # fp32 [heads, 128], with fp8 only
    # fp32 [heads, 128], with fp8 only. The weights sum to one, so it is added back at the end. It includes the mean
    # rounding error: 16-bit values round to fp8 with a bias, which over 200,000 keys would be 8% of a Gaussian result.
    v_centre: Tensor | None
    key_padding: int
    value_format: ValueFormat


class Tiling(NamedTuple):
    """A setting of the portable kernel: a program takes `queries` rows, and `keys` at each step. Both divide 128."""

    queries: int
    keys: int
    warps: int
    stages: int


def sample_of_keys(keys: int) -> slice:
    """The keys whose mean is the centre."""
    return slice(None, None, -(-keys // CENTRE_SAMPLE))
