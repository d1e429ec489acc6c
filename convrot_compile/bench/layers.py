"""The suites that time single layers: the four projections, and attention."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import h3
from ..ops.attention import attention as int8_attention
from . import blocks, contenders, kitchen, measure, oracle, workloads
from .contenders import Contender
from .results import CUDNN, EAGER, OURS, WITH_ATTENTION, Row
from .setting import Setting


class Projection(nn.Module):
    def __init__(self, setting: Setting, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias=False, device=setting.device, dtype=workloads.DTYPE)
        nn.init.normal_(self.linear.weight, std=0.02)
        self.eval().requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x)


def projections(setting: Setting) -> Iterator[Row]:
    field = contenders.eager, contenders.inductor, contenders.torchao_int8, contenders.torchao_fp8, kitchen.projection
    for rows in setting.rows:
        for contender in (*field, contenders.ours(include=["linear"])):
            with measure.attempt(Row("projections", rows, contender.name)) as row:
                for layer in setting.projections:
                    contenders.start_afresh(setting)
                    _add_projection(setting, row, contender, layer)
            yield row


def _add_projection(setting: Setting, row: Row, contender: Contender, layer: str) -> None:
    """The row sums the times, and keeps the worst error and memory."""
    torch.manual_seed(0)
    module = Projection(setting, *setting.projections[layer])
    x, index = workloads.normal(setting, row.rows, module.linear.in_features), measure.sample(row.rows, setting.device)
    want = F.linear(x[index].float(), module.linear.weight.float())
    run = contender.build(module)
    figures = measure.figures_of(setting, lambda: run(x), lambda y: {"error": measure.relative_error(y[index], want)})
    row.figures[f"{layer}_ms"] = figures["ms"]
    row.figures["ms"] = row.figures.get("ms", 0.0) + figures.pop("ms")
    row.figures |= {key: max(value, row.figures.get(key, 0.0)) for key, value in figures.items()}
    row.notes = list(dict.fromkeys(row.notes + contender.notes(run)))


def attention(setting: Setting) -> Iterator[Row]:
    for rows in setting.rows:
        yield from _attention_alone(setting, rows)
    field = contenders.inductor, contenders.ours(), contenders.ours(WITH_ATTENTION, attention="int8")
    for rows in setting.rows:
        yield from blocks.compare(setting, "attention block", rows, field)


def _attention_alone(setting: Setting, rows: int) -> Iterator[Row]:
    torch.manual_seed(0)
    q, k, v = (workloads.normal(setting, 1, rows, setting.heads, h3.HEAD_DIM) for _ in range(3))
    index = measure.sample(rows, setting.device)
    want = oracle.attention(q[0, index], k[0], v[0])

    def pytorchs() -> Tensor:
        return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)

    def cudnn() -> Tensor:
        if not setting.on_gpu or torch.version.hip:
            raise measure.Skipped("cuDNN needs an NVIDIA GPU")
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return pytorchs()

    def ours() -> Tensor:
        return int8_attention(q, k, v)  # with its rotation and quantization

    calls: dict[str, Callable[[], Tensor]] = {CUDNN: cudnn, EAGER: pytorchs, OURS: ours}
    for name, call in calls.items():
        with measure.attempt(Row("attention", rows, name)) as row:
            contenders.start_afresh(setting)
            row.figures = measure.figures_of(
                setting, call, lambda y: {"error": measure.relative_error(y[0, index], want)}
            )
            row.notes = contenders.kernels_that_ran()
        yield row
