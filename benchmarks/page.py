"""Writes the headline rows into the manual and the README, between two marks in each."""

from collections.abc import Mapping
from pathlib import Path

import cpuinfo

from benchmarks import chart
from benchmarks.headlines import Headline
from benchmarks.results import Row, milliseconds
from jsparse.kernels.shared.backends import describe_kernels

_ROOT = Path(__file__).parent.parent
_START, _END = "<!-- measured -->", "<!-- end -->"


def describe_method(runs: int) -> str:
    about = cpuinfo.get_cpu_info()
    processor = f"{about['brand_raw']} (family {about.get('family')}, model {about.get('model')})"
    method = "One run" if runs == 1 else f"Medians of {runs} runs"
    kernels = describe_kernels("cpu")
    return f"*{method} on {about['count']} cores of an {processor}; kernels: {kernels}.*"


def line(label: str, row: Row) -> str:
    times = [milliseconds(row.seconds[name]) for name in ("jsparse", row.peer)]
    return f"| {label} | {times[0]} | {row.peer} | {times[1]} | {row.ratio:.2f}x |"


def write_table(page: Path, rows: Mapping[str, Row], method: str) -> None:
    header = ["| work | jsparse, ms | peer | its ms | speed |", "| --- " * 5 + "|"]
    table = "\n".join([*header, *map(line, rows, rows.values())])
    text = page.read_text("utf-8")
    before, after = text[: text.index(_START)], text[text.index(_END) :]
    page.write_text(f"{before}{_START}\n\n{table}\n\n{method}\n\n{after}", "utf-8")


def write(rows: Mapping[Headline, Row], runs: int) -> None:
    method, labelled = describe_method(runs), {x.label: row for x, row in rows.items()}
    write_table(_ROOT / "docs" / "benchmarks.md", labelled, method)
    write_table(_ROOT / "README.md", {x.label: rows[x] for x in rows if x.is_in_readme}, method)
    chart.draw(labelled, _ROOT / "docs" / "benchmarks.svg")
