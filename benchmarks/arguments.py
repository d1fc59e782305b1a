"""The command line that all benchmarks share."""

import argparse
from pathlib import Path


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--graph", type=Path, help="an edge list in SNAP's format, such as soc-Slashdot0902.txt.gz"
    )
    parser.add_argument(
        "--matrices",
        type=Path,
        nargs="*",
        default=[],
        help="positive definite Matrix Market files, such as bcsstk16.mtx.gz",
    )
    parser.add_argument("--only", default="", help="measure only the rows whose names hold this")
    return parser.parse_args()
