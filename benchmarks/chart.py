"""Draws the manual's chart from the figures in docs/benchmarks.md."""

import re

import matplotlib.pyplot as plt

from benchmarks.page import PAGE

# A row's name on the page, and its label in the chart.
LABELS = {
    "Adam step": "Adam step",
    "Adagrad step, width 64": "Adagrad step",
    "Adagrad, width 64": "Adagrad step, 26 tables",
    "pooled lookup, padded, width 64": "pooled lookup",
    "prepared, uniform, width 64": "prepared product",
    "unsorted, uniform, width 64": "unsorted product",
    "with both gradients, uniform, width 64": "product with both gradients",
    "GCN epoch, 16 hidden units": "GCN epoch",
    "coalesce": "coalesce",
    "softmax": "softmax",
    "95% zeros": "sparse_matmul, 95% zeros",
    "grid 500 x 500": "Cholesky solve, 500 x 500 grid",
}


def speed_and_peer(page: str, work: str) -> tuple[float, str]:
    """From the first row of this name."""
    speed, peer = re.findall(rf"^\| {re.escape(work)} \|.*?\| ([\d.]+)x (.*?) \|", page, re.M)[0]
    return float(speed), peer


def main() -> None:
    page = PAGE.read_text("utf-8")
    labels = {work: label for work, label in LABELS.items() if f"\n| {work} |" in page}
    results = [speed_and_peer(page, work) for work in labels]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jsparse"})
    figure, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
    colours = ["tab:blue" if speed >= 1 else "tab:orange" for speed, _ in results]
    bars = axes.barh(list(labels.values()), [speed for speed, _ in results], color=colours)
    texts = [f"{speed:.1f}x {peer}" for speed, peer in results]
    axes.bar_label(bars, texts, padding=4, backgroundcolor="white")
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.invert_yaxis()
    axes.margins(x=0.25)
    axes.set_xlabel("the peer's time over jsparse's, on the CPU")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
