"""The graph rewrites, in order. They work on Dynamo's graph, where RMSNorm and SiLU are still single nodes."""

from collections.abc import Mapping

from torch import fx

from ..options import Options
from ..selection import Site
from . import attention, in_place, lora, lower, mlp, norm, norm_rope, qkv, residual, swiglu, tidy
from .rewriter import Pass, Rewriter

PASSES = (
    Pass("tidy", tidy.run),
    Pass("fusion", lower.run),
    Pass("lora", lora.run),
    Pass("norm", norm.run),
    Pass("swiglu", swiglu.run),
    Pass("residual", residual.run),
    Pass("qkv", qkv.run),
    Pass("mlp", mlp.run),
    Pass("norm_rope", norm_rope.run),
    attention.ATTENTION,
    Pass("in_place", in_place.run),  # last, because it adds a mutation, which no other pass would cross
)


def rewrite(
    module: fx.GraphModule, options: Options, owners: Mapping[fx.Node, Site]
) -> dict[Site, dict[str, str | None]]:
    """Rewrite the graph in place. `owners` maps its inputs to their layers; the result has each layer's notes."""
    rewriter = Rewriter(module.graph, options, owners)
    if any(str(node.target).startswith("convrot.linear") for node in module.graph.nodes):
        for each in PASSES:
            if each.name not in options.disable and each.enabled(options):
                rewriter.current = each.name
                each.run(rewriter)
        module.graph.lint()
        module.recompile()
    return rewriter.notes
