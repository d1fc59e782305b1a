"""Decodes a batch of `tf.train.Example` or `SequenceExample` records into a column a feature.

Protobuf decodes the values. `_decode_each` defines the result, and explains what is wrong with a
record. `_decode_gathered` spares the Python calls for each record: a native loop puts the bytes
of each feature side by side, and protobuf reads them as one list.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jsparse._core.aliases import DTypeLike
from jsparse._core.ragged import positions_in_runs
from jsparse.io.messages import Message, messages
from jsparse.kernels.shared.host_loops import HostLoop

# From a record's number in the batch to how a message should name it.
Place = Callable[[int], str]


class _Kind(NamedTuple):
    field_number: int
    message: str
    dtype: DTypeLike


_KINDS = {
    "bytes": _Kind(1, "BytesList", object),
    "float32": _Kind(2, "FloatList", np.uint32),
    "int64": _Kind(3, "Int64List", np.int64),
}
_STRINGS = (np.uint8, np.int64, int)  # Joined, their offsets, and their number.
_gather_lists = HostLoop(
    "gather_example_lists", *_STRINGS, *_STRINGS, np.int32, np.uint8, np.int64, np.int64
)


class Column(NamedTuple):
    lengths: np.ndarray
    values: np.ndarray
    # Each value's place in its record, if a step without values leaves a gap.
    positions: np.ndarray | None = None

    def places(self) -> np.ndarray:
        return positions_in_runs(self.lengths) if self.positions is None else self.positions


def decode_columns(
    records: list[bytes], kinds: Mapping[str, str], place: Place
) -> dict[str, Column]:
    """The named features, each of the given kind. A record that lacks one has length 0."""
    columns = _decode_gathered(records, kinds) or _decode_each(records, kinds, place)
    return {
        name: x._replace(values=x.values.view(np.float32)) if kinds[name] == "float32" else x
        for name, x in columns.items()
    }


def _decode_each(records: list[bytes], kinds: Mapping[str, str], place: Place) -> dict[str, Column]:
    rows: dict[str, list[list[int | bytes | None]]] = {name: [] for name in kinds}
    for number, record in enumerate(records):
        if (steps := _steps_by_name(record)) is None:
            raise ValueError(f"{place(number)} is not a tf.train.Example or SequenceExample.")
        for name, kind in kinds.items():
            row: list[int | bytes | None] = []
            for feature in steps.get(name.encode(), ()):
                if (found := feature.WhichOneof("kind")) not in (None, kind):
                    raise ValueError(
                        f"{place(number)} holds {name!r} as {found}, but `features` asks for "
                        f"{kind}."
                    )
                # An empty step keeps its place, so that ids stay in step with their weights.
                row += getattr(feature, kind).values[:] or [None]
            while row and row[-1] is None:
                row.pop()
            rows[name].append(row)
    return {name: _as_column(rows[name], _KINDS[kind].dtype) for name, kind in kinds.items()}


def _steps_by_name(record: bytes) -> dict[bytes, Sequence[Message]] | None:
    """Each feature list, and each feature as a list of one. None if this is another message."""
    try:
        example = messages().Example.FromString(record)
    except messages().DecodeError:
        return None
    steps = {entry.key: entry.value.steps for entry in example.lists.entries}
    steps.update((entry.key, [entry.value]) for entry in example.features.entries)
    if not steps:  # Protobuf skips what it does not know, so most messages pass for empty ones.
        size = example.ByteSize()
        example.DiscardUnknownFields()
        return steps if example.ByteSize() == size else None
    return steps


def _as_column(rows: list[list[int | bytes | None]], dtype: DTypeLike) -> Column:
    positions = None
    if any(None in row for row in rows):
        positions = np.array([i for row in rows for i, x in enumerate(row) if x is not None])
        rows = [[x for x in row if x is not None] for row in rows]
    values = np.fromiter(itertools.chain.from_iterable(rows), dtype)
    return Column(np.fromiter(map(len, rows), np.int64), values, positions)


def _decode_gathered(records: list[bytes], kinds: Mapping[str, str]) -> dict[str, Column] | None:
    """None without the native kernels, and for a batch that is unusual or damaged."""
    joined, names = _joined(records), _joined([x.encode() for x in kinds])
    numbers = np.array([_KINDS[kind].field_number for kind in kinds.values()], np.int32)
    lists, bounds = np.empty_like(joined[0]), np.zeros(len(kinds) + 1, np.int64)
    lengths = np.empty((len(kinds), len(records)), np.int64)
    if not _gather_lists(*joined, *names, numbers, lists, bounds[1:], lengths):
        return None
    columns = {}
    for row, (name, kind) in enumerate(kinds.items()):
        _, message, dtype = _KINDS[kind]
        try:
            decoded = getattr(messages(), message).FromString(
                lists[bounds[row] : bounds[row + 1]].data
            )
        except messages().DecodeError:
            return None
        columns[name] = Column(lengths[row], np.array(decoded.values, dtype))
    return columns


def _joined(strings: list[bytes]) -> tuple[np.ndarray, np.ndarray, int]:
    lengths = np.fromiter(itertools.chain([0], map(len, strings)), np.int64, len(strings) + 1)
    return np.frombuffer(b"".join(strings), np.uint8), lengths.cumsum(), len(strings)
