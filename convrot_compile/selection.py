"""Which Linears of a module tree are targets, and why the others are not."""

import collections
import dataclasses
import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from torch import nn

from . import h3
from .hosts import offloading
from .layer import FloatLinear, QuantizedLinear
from .ops.launch import FLOATS
from .options import Options
from .weight import width_obstacle

_WRAPPERS = ("_orig_mod", "base_layer")  # torch.compile's and PEFT's: they are no part of a path
ADAPTER = "an adapter's own Linear"
OUTSIDE_H3 = "not in an H3 block"


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """A Linear, and where it stands."""

    module: nn.Module
    path: str  # from the root of the search
    names: tuple[str, ...]  # what patterns are matched with: the path, and its tail from H3 or from a compiled module
    role: str | None  # None for a projection of an H3 block; else why it is no target by default
    tied: bool = False


def find_linears(root: nn.Module, starts: Collection[nn.Module] = ()) -> list[Site]:
    """Every Linear under `root`, under each path that it has. Outside H3, patterns may also begin at `starts`."""
    owners = collections.Counter(id(p) for module in root.modules() for p in module.parameters(recurse=False))
    return [
        dataclasses.replace(site, tied=owners[id(site.module._parameters.get("weight"))] > 1)
        for site in _walk(root, (), (), None, False, set(starts))
    ]


def _walk(
    module: nn.Module,
    path: tuple[str, ...],
    cuts: tuple[int, ...],
    anchor: tuple[int, bool] | None,  # the depth at which H3's own paths start, and whether that is a whole model
    in_adapter: bool,
    starts: set[nn.Module],
) -> Iterator[Site]:
    if h3.is_model(module) or (anchor is None and h3.is_block(module)):
        anchor = len(path), h3.is_model(module)
    if anchor is None and module in starts and module._modules:
        cuts = (*cuts, len(path))
    role: str | None = OUTSIDE_H3
    if anchor is not None:
        inner = ".".join(path[anchor[0] :])
        role = None if (h3.is_block_layer if anchor[1] else h3.is_layer_of_block)(inner) else h3.role(inner)
    is_wrapper = any(name in module._modules for name in _WRAPPERS)
    if isinstance(module, nn.Linear) or (role is None and not is_wrapper):
        depths = (0, *cuts) if anchor is None else (0, *cuts, anchor[0])
        names = tuple(dict.fromkeys(".".join(path[depth:]) for depth in depths))
        yield Site(module, names[0], names, ADAPTER if in_adapter else role)
    for name, child in module._modules.items():
        if child is not None:
            adapter = in_adapter or ("base_layer" in module._modules and name != "base_layer")
            yield from _walk(child, path if name in _WRAPPERS else (*path, name), cuts, anchor, adapter, starts)


def matching(patterns: Iterable[str], names: Sequence[str]) -> str | None:
    """The first glob that matches one of a module's names."""
    return next((pattern for pattern in patterns if any(fnmatch.fnmatchcase(name, pattern) for name in names)), None)


def why_not_chosen(site: Site, options: Options) -> str | None:
    """Why the user's patterns, or H3's, leave this layer in float."""
    if site.role == ADAPTER or (options.include is None and site.role):
        return site.role
    if options.include is not None and matching(options.include, site.names) is None:
        return "matches no include pattern"
    if (pattern := matching(options.exclude, site.names)) is not None:
        return f"excluded by {pattern!r}"
    return None


def obstacle(site: Site, group_size: int, bits: int = 8) -> str | None:
    """Why a float layer cannot be quantized, even if it is chosen."""
    module, weight = site.module, site.module._parameters.get("weight")
    if type(module) not in (nn.Linear, FloatLinear):
        return f"a {type(module).__name__}, which may not compute what nn.Linear does"
    if weight is None:
        return "its weight is computed, not a parameter"
    if type(weight).__name__ == "DTensor":
        return "sharded by tensor parallelism, which the int8 layers do not support: use context parallelism"
    if type(weight) is not nn.Parameter:
        return f"already quantized or sharded: its weight is a {type(weight).__name__}"
    if weight.dtype not in FLOATS:
        kind = "already quantized" if weight.dtype.itemsize < 2 else "unsupported"
        return f"{kind}: its weight is {weight.dtype}"
    if offloading.has_unknown_forward(module):
        return "its forward was replaced"
    if site.tied:
        return "its weight is tied to another module's"
    return width_obstacle(weight.shape[1], group_size, bits)


@dataclasses.dataclass
class Selection:
    """The float layers among some sites, sorted by what becomes of them. Each module appears once."""

    targets: list[Site] = dataclasses.field(default_factory=list)
    skipped: dict[Site, str] = dataclasses.field(default_factory=dict)  # chosen, but with an obstacle
    not_chosen: dict[Site, str] = dataclasses.field(default_factory=dict)


def select(sites: Iterable[Site], options: Options) -> Selection:
    paths_of: dict[nn.Module, list[Site]] = collections.defaultdict(list)
    for site in sites:
        if not isinstance(site.module, QuantizedLinear):
            paths_of[site.module].append(site)
    selection = Selection()
    for site, *others in paths_of.values():
        # A module that stands at two paths is a target only if it is chosen at both.
        if reason := next(filter(None, (why_not_chosen(each, options) for each in (site, *others))), None):
            selection.not_chosen[site] = reason
        elif reason := obstacle(site, options.group_size, options.bits):
            selection.skipped[site] = reason
        else:
            selection.targets.append(site)
    return selection


def generic_path(path: str) -> str:
    """The path with its block number as `*`, so that alike layers share it."""
    return re.sub(r"(^|(?<=\.))\d+(?=\.)", "*", path, count=1)


def some_paths(sites: Iterable[Site], limit: int = 12) -> str:
    paths = list(dict.fromkeys(generic_path(site.path) for site in sites))
    return ", ".join(paths[:limit]) + (f" and {len(paths) - limit} more" if len(paths) > limit else "")
