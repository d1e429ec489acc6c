"""Plot each layer's measured error against its block, one line for each kind of layer.

    python benchmarks/plot_layer_error.py errors.json errors.png
    python benchmarks/plot_layer_error.py results.json errors.png --fidelity smollm2 calibrated

errors.json maps paths to errors: `{layer.path: layer.error for layer in report(model).layers}` after `calibrate`.
results.json is what fidelity.py writes with --out.
"""

import argparse
import collections
import json
import re
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter


def by_kind(errors: dict[str, float | None]) -> dict[str, dict[int, float]]:
    """The errors of the numbered blocks, by the layer's path within its block and then by the block's number."""
    lines: dict[str, dict[int, float]] = collections.defaultdict(dict)
    for path, error in errors.items():
        if isinstance(error, float) and (match := re.search(r"(?:^|\.)(\d+)\.(.+)", path)):
            lines[match[2]][int(match[1])] = error
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("errors", type=Path)
    parser.add_argument("picture", type=Path, help="a .png, .svg or .pdf")
    parser.add_argument("--fidelity", nargs=2, metavar=("MODEL", "MODE"), help="take this run of fidelity.py")
    parser.add_argument("--max-error", type=float, help="mark this threshold, as calibrate takes it")
    args = parser.parse_args()
    errors = json.loads(args.errors.read_text())
    if args.fidelity:
        model, mode = args.fidelity
        errors = errors.get(model, {}).get(mode, {}).get("layer_errors", {})
    if not (lines := by_kind(errors)):
        parser.error(f"{args.errors} has no measured errors of numbered blocks; only calibration measures them")

    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    for kind, line in lines.items():
        axes.plot(*zip(*sorted(line.items()), strict=True), marker=".", label=kind)
    if args.max_error is not None:
        axes.axhline(args.max_error, color="black", linestyle="--", label="max_error")
    axes.set(xlabel="block", ylabel="relative error on held-out rows", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside right upper")
    figure.savefig(args.picture)


if __name__ == "__main__":
    main()
