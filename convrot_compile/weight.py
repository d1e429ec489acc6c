"""A quantized weight as plain tensors, apart from any module."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from .kernels import reference
from .kernels.rotation import check_group_size

MAX_WIDTH = 2**17 - 1  # beyond it, a sum of int8 products can overflow int32

# The fields that hold tensors: those with an entry for each output row, and those that describe the input.
ROW_TENSORS = ("codes", "scales", "offset")
INPUT_TENSORS = ("input_scale", "input_shift", "input_step")


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """The map x -> ((x - input_shift) * input_scale) @ rotate(codes * scales).T + offset."""

    codes: Tensor  # [N, K] int8; every other tensor is fp32
    scales: Tensor  # [N, 1]
    group_size: int = 256
    input_scale: Tensor | None = None  # [K]
    input_shift: Tensor | None = None  # [K]
    offset: Tensor | None = None  # [N]: the float weight times input_shift, which undoes the shift
    input_step: Tensor | None = None  # [1]: one quantization step for all input rows, in place of each row's own
    float_matmul: bool = False  # dequantize and multiply in float; the input is not quantized

    def __post_init__(self) -> None:
        check_group_size(self.group_size)
        if self.codes.dtype != torch.int8 or self.codes.dim() != 2:
            raise ValueError(f"codes must be an int8 matrix, not {self.codes.dtype} {list(self.codes.shape)}")
        rows, width = self.shape
        if obstacle := width_obstacle(width, self.group_size):
            raise ValueError(obstacle)
        shapes = {"scales": [rows, 1], "offset": [rows], "input_step": [1]}
        for name, tensor in self.tensors().items():
            shape = shapes.get(name, [width])
            if name != "codes" and (tensor.dtype != torch.float32 or list(tensor.shape) != shape):
                raise ValueError(f"{name} must be float32 {shape}, not {tensor.dtype} {list(tensor.shape)}")

    @property
    def shape(self) -> tuple[int, int]:
        """That of the float weight."""
        return self.codes.shape[0], self.codes.shape[1]

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name in ROW_TENSORS + INPUT_TENSORS if (tensor := getattr(self, name)) is not None}

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        return self._with({name: tensor.to(device) for name, tensor in self.tensors().items()})

    def take_rows(self, index: Tensor | slice) -> "QuantizedWeight":
        """The weight of some of the outputs. Splits and swaps are exact, because each row has its own scale."""
        return self._with({name: tensor[index] for name, tensor in self.tensors().items() if name in ROW_TENSORS})

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The float weight that this stands for."""
        return reference.dequantize(self.codes, self.scales, dtype, self.group_size, self.input_scale)

    def treats_input_like(self, other: "QuantizedWeight") -> bool:
        """Whether one quantized input serves both."""
        pairs = [(getattr(self, name), getattr(other, name)) for name in INPUT_TENSORS]
        return (self.group_size, self.float_matmul) == (other.group_size, other.float_matmul) and all(
            ours is theirs or (ours is not None and theirs is not None and torch.equal(ours, theirs))
            for ours, theirs in pairs
        )

    def _with(self, tensors: dict[str, Tensor]) -> "QuantizedWeight":
        return dataclasses.replace(self, **tensors)  # type: ignore[arg-type]


def width_obstacle(width: int, group_size: int) -> str | None:
    if width % group_size or width == 0:
        return f"its width {width} is not a multiple of the group size {group_size}"
    if width > MAX_WIDTH:
        return f"its width {width} could overflow the int32 sum (the limit is {MAX_WIDTH})"
    return None


def cat_rows(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """One weight with the outputs of all."""
    first = weights[0]
    if not all(
        first.treats_input_like(other) and first.tensors().keys() == other.tensors().keys() for other in weights
    ):
        raise ValueError("these weights rotate or smooth their input differently, so they cannot be stacked")
    names = [name for name in first.tensors() if name in ROW_TENSORS]
    return first._with({name: torch.cat([getattr(weight, name) for weight in weights]) for name in names})


def work_device(tensor: Tensor) -> torch.device:
    """Where to convert a weight: on the GPU if there is one, also while the weight is offloaded."""
    return torch.device("cuda") if tensor.is_cpu and torch.cuda.is_available() else tensor.device


def quantize_weight(weight: Tensor, group_size: int = 256) -> QuantizedWeight:
    """Rotate a float weight [N, K] in fp32 and round each row. The result lies where the weight does."""
    check_group_size(group_size)
    if obstacle := width_obstacle(weight.shape[1], group_size):
        raise ValueError(f"cannot quantize this weight: {obstacle}")
    with torch.inference_mode(False), torch.no_grad():
        codes, scales = reference.quantize(weight.detach().to(work_device(weight)), group_size)
        return QuantizedWeight(codes, scales, group_size).to(weight.device)
