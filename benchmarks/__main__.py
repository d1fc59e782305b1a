"""Runs the CPU benchmarks, prints their medians, and writes the headline rows into the manual."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import page
from benchmarks.headlines import HEADLINES
from benchmarks.results import RECORD_VARIABLE, Row, medians, print_table, read_runs

MODULES = (
    *("training", "collection", "compiling", "rules", "routes", "matmul", "gcn"),
    *("messages", "graphs", "keys", "serving", "zero_skipping"),
    *("ops", "eager", "linalg", "eigen", "input"),
)
PYG_MODULES = ("messages", "graphs")


def measure(command: Sequence[str], runs: int) -> dict[tuple[str, str], Row]:
    """Prints the medians of the command's rows, and returns them by their table and their work."""
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "rows.jsonl")
        record.touch()
        environment = os.environ | {RECORD_VARIABLE: str(record)}
        for _ in range(runs):  # A single run's rows only show the progress.
            subprocess.run(command, check=True, env=environment, stdout=sys.stderr)
        tables = read_runs(record)
    measured = {}
    for table, works in tables.items():
        rows = [*map(medians, works.values())]
        print_table(table, rows)
        measured |= {(table, row.work): row for row in rows}
    return measured


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="--graph and --matrices are passed on to the benchmarks."
    )
    parser.add_argument("--modules", nargs="+", choices=MODULES, default=MODULES)
    parser.add_argument("--headlines", action="store_true", help="skip most of the other rows")
    parser.add_argument("--runs", type=int, default=3, help="each is a process of its own")
    parser.add_argument("--pyg", default=sys.executable, help="the Python that has pyg-lib")
    arguments, data = parser.parse_known_args()
    measured = {}
    for module in arguments.modules:
        python = arguments.pyg if module in PYG_MODULES else sys.executable
        headlines = [x.only or x.work for x in HEADLINES if x.module == module]
        for only in headlines if arguments.headlines else [""]:
            command = [python, "-m", f"benchmarks.{module}", "--only", only, *data]
            measured |= measure(command, arguments.runs)
    if missing := [x.label for x in HEADLINES if (x.table, x.work) not in measured]:
        print(f"\nThe manual is left as it is, since these did not run: {'; '.join(missing)}.")
    else:
        page.write({x: measured[x.table, x.work] for x in HEADLINES}, arguments.runs)


if __name__ == "__main__":
    main()
