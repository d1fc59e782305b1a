"""Measured rows: printing them as a Markdown table, recording them, and joining several runs."""

import collections
import dataclasses
import json
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

# Names a file to which every printed row is added.
RECORD_VARIABLE = "JSPARSE_BENCH_RECORD"
HEADER = "| work | jsparse, ms | peers, ms | speed | notes |\n| --- | --- | --- | --- | --- |"


@dataclasses.dataclass(frozen=True)
class Row:
    """One piece of work. `seconds` has jsparse first, then its peers."""

    work: str
    seconds: Mapping[str, float]
    versus: str | None = None  # The peer that the ratio is against. By default the fastest.
    note: str = ""
    is_cost: bool = False  # Whether the ratio is shown as our time over the peer's.
    speed: float | None = None  # By default the peer's time over ours.

    @property
    def peer(self) -> str:
        return self.versus or min(list(self.seconds)[1:], key=self.seconds.__getitem__)

    @property
    def ratio(self) -> float:
        return self.speed or self.speed_against(self.peer)

    def speed_against(self, peer: str) -> float:
        return self.seconds[peer] / next(iter(self.seconds.values()))

    def __str__(self) -> str:
        (_, ours), *rest = self.seconds.items()
        times = ", ".join(f"{name} {milliseconds(seconds)}" for name, seconds in rest)
        speed = self.ratio
        ratio = f"{1 / speed:.2f} times the time" if self.is_cost else f"{speed:.2f}x {self.peer}"
        return f"| {self.work} | {milliseconds(ours)} | {times} | {ratio} | {self.note} |"


def print_table(title: str, rows: Iterable[Row]) -> None:
    """Prints each row as soon as it has been measured. The table's name ends at a colon."""
    print(f"\n### {title}\n\n{HEADER}")
    for row in rows:
        print(row, flush=True)
        if path := os.environ.get(RECORD_VARIABLE):
            with open(path, "a", encoding="utf-8") as record:
                print(json.dumps([title.partition(":")[0], dataclasses.asdict(row)]), file=record)


def read_runs(record: Path) -> dict[str, dict[str, list[Row]]]:
    """By table and by work, the row of each run."""
    tables: dict[str, dict[str, list[Row]]] = collections.defaultdict(dict)
    for table, fields in map(json.loads, record.read_text("utf-8").splitlines()):
        tables[table].setdefault(fields["work"], []).append(Row(**fields))
    return tables


def medians(runs: Sequence[Row]) -> Row:
    """Each ratio is taken within its run, since the machine's speed drifts between runs."""
    seconds = {name: statistics.median(x.seconds[name] for x in runs) for name in runs[0].seconds}
    peer = dataclasses.replace(runs[0], seconds=seconds).peer
    typical = sorted(runs, key=lambda x: x.speed_against(peer))[(len(runs) - 1) // 2]
    speed = statistics.median(x.speed_against(peer) for x in runs)
    return dataclasses.replace(typical, seconds=seconds, versus=peer, speed=speed)


def milliseconds(seconds: float) -> str:
    return np.format_float_positional(1e3 * seconds, 3, fractional=False, trim="-")
