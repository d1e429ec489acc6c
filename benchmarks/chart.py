"""Draw the speed chart of docs/performance.md. It needs matplotlib.

convrot bench --json > results.json
python benchmarks/chart.py results.json chart.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from convrot_compile.bench.results import BASELINES, FORMAT, Row

TITLES = {
    "projections": "Four projections",
    "block": "One block",
    "attention": "Attention",
    "attention block": "One block, attention compared",
    "model": "Whole model",
}
OUR_COLOUR, PEER_COLOUR = "#1f6fb5", "#a9b0b8"


def panels(document: Any) -> dict[tuple[str, int], list[tuple[Row, float]]]:
    """For each table and row count whose baseline was timed: its timed rows, with their speed against that."""
    if not isinstance(document, dict) or {key: document.get(key) for key in FORMAT} != FORMAT:
        raise ValueError(f"it is not the output of `convrot bench --json`, version {FORMAT['version']}")
    timed = [row for row in (Row(**fields) for fields in document["rows"]) if "ms" in row.figures]
    found = {
        (base.table, base.rows): [
            (row, base.figures["ms"] / row.figures["ms"])
            for row in timed
            if (row.table, row.rows) == (base.table, base.rows)
        ]
        for base in timed
        if base.table in TITLES and base.name == BASELINES[base.table]
    }
    if not found:
        raise ValueError(f"it has no timed baseline in any of these tables: {', '.join(TITLES)}")
    return found


def draw(document: Any) -> Figure:
    found = panels(document)
    heights = [len(bars) + 0.5 for bars in found.values()]
    figure = Figure(figsize=(8.6, 0.8 + 0.23 * sum(heights) + 0.4 * len(found)), layout="constrained")
    grid = figure.subplots(len(found), squeeze=False, height_ratios=heights)
    fastest = max(speed for bars in found.values() for _, speed in bars)
    for axes, ((table, rows), bars) in zip(grid[:, 0], found.items(), strict=True):
        colours = [OUR_COLOUR if row.is_ours else PEER_COLOUR for row, _ in bars]
        drawn = axes.barh([row.name for row, _ in bars], [speed for _, speed in bars], color=colours, height=0.72)
        axes.bar_label(drawn, [_label(row, speed) for row, speed in bars], padding=4, fontsize=9)
        axes.set_title(f"{TITLES[table]}, {rows:,} rows: speed against {BASELINES[table]}", loc="left", fontsize=10)
        axes.set(xlim=(0, 1.6 * fastest), xticks=[], ylim=(len(bars) - 0.4, -0.6))
        axes.tick_params(length=0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    miniature = " (a miniature of H3)" if document["tiny"] else ""
    figure.suptitle(f"{document['subject']}{miniature}\n{document['machine']['device']}", fontsize=11)
    return figure


def _label(row: Row, speed: float) -> str:
    error = f", error {row.figures['error']:.1%}" if "error" in row.figures else ""
    memory = f", {row.figures['activations_gib']:.1f} GiB" if "activations_gib" in row.figures else ""
    return f"{speed:.2f}×  ({row.figures['ms']:.1f} ms{memory}{error})"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Draw a chart from the output of `convrot bench --json`.")
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, help="an .svg or .png file to write")
    args = parser.parse_args(argv)
    try:
        figure = draw(json.loads(args.results.read_bytes()))
    except (OSError, ValueError) as error:
        parser.error(f"cannot draw {args.results}: {error}")
    # No date, no random ids, and text as text: the same results give the same small file.
    with matplotlib.rc_context({"svg.hashsalt": "convrot", "svg.fonttype": "none"}):
        figure.savefig(args.chart, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
