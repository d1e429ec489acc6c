"""The per-channel shift and smoother of a layer's input.

Rounding the rotated input and the rotated weight both add an error proportional to |(x - shift) * scale| * |W / scale|.
The shift removes what all rows have in common, and the smoother minimizes that product.
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from .sampling import LARGEST_NORM, influence, median_norm

# The smoother leaves |W| as it is and multiplies no channel by more than this. So whatever a row holds, even an outlier
# in a channel that was silent during calibration, the smoother raises its expected error by this factor at most.
MAX_GAIN = 2.0


@dataclasses.dataclass(frozen=True)
class Smoother:
    scale: Tensor  # [K]
    shift: Tensor  # [K]

    @classmethod
    def identity(cls, width: int, device: torch.device) -> "Smoother":
        ones = torch.ones(width, dtype=torch.float32, device=device)
        return cls(ones, torch.zeros_like(ones))

    def __call__(self, rows: Tensor) -> Tensor:
        return (rows - self.shift) * self.scale


def fit_smoother(rows: Tensor, weights: Sequence[Tensor]) -> Smoother:
    """For fp32 rows [M, K] that all these fp32 weights [N, K] read."""
    shift = rows.median(0).values
    activity = ((rows - shift) * influence(rows, LARGEST_NORM * median_norm(rows))).norm(dim=0)
    # Each weight counts alike: the size of q's or k's says nothing, since a norm follows.
    columns = torch.stack([_shares(weight.norm(dim=0).square()) for weight in weights]).mean(0)
    ideal = _shares(activity) / columns.sqrt()  # the square of the best divisor, up to a factor
    ideal /= (ideal * columns).sum()
    floor = MAX_GAIN**-2
    # A mix of the ideal and no smoothing. Both keep |W|, so the mix does.
    return Smoother((floor + (1 - floor) * ideal).rsqrt(), shift)


def _shares(values: Tensor) -> Tensor:
    """Positive, and summing to 1 or very nearly, even for dead channels and all-zero matrices."""
    return (values / values.sum()).nan_to_num(1 / len(values)).clamp_min(1e-6 / len(values))
