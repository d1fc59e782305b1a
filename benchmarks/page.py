"""The tables of docs/benchmarks.md. Each stands between `<!-- its name -->` and `<!-- end -->`."""

from collections.abc import Iterable
from pathlib import Path

import cpuinfo

from benchmarks.results import HEADER, Row
from jsparse.kernels.shared.backends import describe_kernels

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
_END = "<!-- end -->"


def describe_machine() -> str:
    about = cpuinfo.get_cpu_info()
    processor = f"{about['brand_raw']} (family {about.get('family')}, model {about.get('model')})"
    return f"{about['count']} cores of an {processor}; kernels: {describe_kernels('cpu')}"


def with_table(text: str, name: str, table: str) -> str:
    before, start, rest = text.partition(f"<!-- {name} -->")
    if _END not in rest:
        raise ValueError(f"{PAGE.name} has no place for the table {name!r}.")
    return f"{before}{start}\n\n{table}\n\n{rest[rest.index(_END) :]}"


def write_table(name: str, rows: Iterable[Row], runs: int) -> None:
    method = "One run" if runs == 1 else f"Medians of {runs} runs"
    table = "\n".join([HEADER, *map(str, rows), "", f"*{method} on {describe_machine()}.*"])
    PAGE.write_text(with_table(PAGE.read_text("utf-8"), name, table), "utf-8")
