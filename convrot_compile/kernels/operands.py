"""The optional operands of the kernels, grouped by the job that they do. M is the row count."""

from typing import NamedTuple

from torch import Tensor


class Modulation(NamedTuple):
    """x becomes rms_norm(x) * weight * (1 + scale[rows]) + shift[rows], rounded to x's dtype."""

    weight: Tensor  # [K]
    eps: float
    scale: Tensor  # [T, K]
    shift: Tensor  # [T, K]
    rows: Tensor  # [M], integer


class Smoothing(NamedTuple):
    """x becomes (x - shift) * scale; `step` replaces each row's own quantization step. All fp32."""

    scale: Tensor | None = None  # [K]
    shift: Tensor | None = None  # [K]
    step: Tensor | None = None  # [1]


NO_SMOOTHING = Smoothing()


class Weight(NamedTuple):
    codes: Tensor  # [N, K], int8
    scales: Tensor  # [N, 1], fp32
    bias: Tensor | None = None  # [N]


class LowRank(NamedTuple):
    """y gains down @ up.T. With several weights, each has its own run of R columns of `down` and N rows of `up`."""

    down: Tensor  # [M, weights * R]
    up: Tensor  # [weights * N, R]


class GatedResidual(NamedTuple):
    """y becomes residual + gate[rows] * y."""

    residual: Tensor  # [M, N]
    gate: Tensor  # [T, N]
    rows: Tensor  # [M], integer


class Epilogue(NamedTuple):
    """What follows dequantization and the bias, in this order."""

    low_rank: LowRank | None = None
    gate_half: int | None = None  # SwiGLU: which half of the columns, 0 or 1, goes through SiLU
    gated: GatedResidual | None = None


NO_EPILOGUE = Epilogue()
