"""Following a tensor through its views, by what Dynamo's fake tensors say and not by the names of the calls."""

from torch import Tensor, fx

from .. import ops, torch_internals
from .matcher import example


def _tensors(node: object) -> list[Tensor]:
    value = example(node)
    return [part for part in (value if isinstance(value, list | tuple) else [value]) if isinstance(part, Tensor)]


def is_view_of(node: fx.Node, source: fx.Node) -> bool:
    """Whether a node gives a view of its first argument `source`, or a tuple of views, or one from that tuple."""
    results = _tensors(node) if node.op != "output" and node.args and node.args[0] is source else []
    return bool(results) and all(any(torch_internals.share_memory(r, s) for s in _tensors(source)) for r in results)


def readers(base: fx.Node) -> list[tuple[fx.Node, fx.Node]]:
    """(view, user) for each use of `base` or of a view of it that does more than take a view or a size."""
    found = []
    for user in base.users:
        if is_view_of(user, base):
            found += readers(user)
        elif user.target not in ("size", "dim", "numel"):
            found.append((base, user))
    return found


def projection(view: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """If this is a view of one of our matmuls' outputs: that output, and the op."""
    while view.args and isinstance(source := view.args[0], fx.Node):
        if view.target is ops.matmul:
            return view, view
        if source.target is ops.qkv:
            return view, source
        if not is_view_of(view, source):
            break
        view = source
    return None
