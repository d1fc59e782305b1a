"""Runs the CPU benchmarks, and writes their medians into the manual's tables and chart."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import chart, page
from benchmarks.results import RECORD_VARIABLE, medians, read_runs

MODULES = (
    *("training", "collection", "compiling", "rules", "routes", "matmul", "gcn"),
    *("messages", "graphs", "keys", "serving", "zero_skipping"),
    *("ops", "eager", "linalg", "eigen", "input"),
)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="--graph and --matrices are passed on to the benchmarks."
    )
    parser.add_argument("--modules", nargs="+", choices=MODULES, default=MODULES)
    parser.add_argument("--runs", type=int, default=3, help="each is a process of its own")
    arguments, data = parser.parse_known_args()
    for module in arguments.modules:
        with tempfile.TemporaryDirectory() as folder:
            record = Path(folder, "rows.jsonl")
            record.touch()
            for _ in range(arguments.runs):
                command = [sys.executable, "-m", f"benchmarks.{module}", *data]
                subprocess.run(command, check=True, env=os.environ | {RECORD_VARIABLE: str(record)})
            for table, rows in read_runs(record).items():
                page.write_table(table, map(medians, rows.values()), arguments.runs)
    chart.main()


if __name__ == "__main__":
    main()
