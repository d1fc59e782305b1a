"""Draws the manual's chart."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.results import Row


def draw(rows: Mapping[str, Row], path: Path) -> None:
    """A bar for each row, which points right from 1x for a win and left for a loss."""
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jsparse"})
    figure, axes = plt.subplots(figsize=(9, 5.5), layout="constrained")
    speeds = [row.ratio for row in rows.values()]
    colours = ["tab:blue" if speed >= 1 else "tab:orange" for speed in speeds]
    labels = [label.replace("`", "") for label in rows]
    axes.barh(labels, [speed - 1 for speed in speeds], left=1, color=colours)
    for place, row in enumerate(rows.values()):
        axes.text(1.08 * max(row.ratio, 1), place, f"{row.ratio:.1f}x {row.peer}", va="center")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xlim(0.8 * min(*speeds, 1), 6 * max(speeds))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.invert_yaxis()
    axes.set_xlabel("the peer's time over jsparse's, on the CPU")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
