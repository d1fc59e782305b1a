"""Decodes a batch of `tf.train.Example` records into one ragged column a feature.

`_decode_each` defines the result. `_decode_merged` is many times faster: it has protobuf merge
the whole batch into a few flat lists, with random markers between the parts, and declines any
batch that is not laid out as TensorFlow writes it.
"""

import itertools
import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jsparse.io.messages import messages

# The kinds of list in a Feature, with the dtypes in which protobuf gives their values.
KINDS: dict[str, Any] = {"bytes": object, "float32": np.uint32, "int64": np.int64}
# Random, so that no record can imitate them. That of floats is a NaN.
_MARKERS: dict[str, Any] = {
    "bytes": secrets.token_hex(8).encode(),
    "float32": 0x7FC00001 + secrets.randbits(21),
    "int64": 2**62 + secrets.randbits(62),
}

# From a record's number in the batch to how a message should name it.
Place = Callable[[int], str]


class Column(NamedTuple):
    lengths: np.ndarray
    values: np.ndarray


def decode_columns(
    records: list[bytes], kinds: Mapping[str, str], place: Place
) -> dict[str, Column]:
    """The named features, each of the given kind. A record that lacks one has length 0."""
    columns = _decode_merged(records, kinds) or _decode_each(records, kinds, place)
    return {
        name: Column(lengths, values.view(np.float32) if kinds[name] == "float32" else values)
        for name, (lengths, values) in columns.items()
    }


def _decode_each(records: list[bytes], kinds: Mapping[str, str], place: Place) -> dict[str, Column]:
    rows: dict[str, list[Any]] = {name: [] for name in kinds}
    for number, record in enumerate(records):
        try:
            entries = messages().Example.FromString(record).features.entries
        except messages().DecodeError:
            raise ValueError(f"{place(number)} is not a tf.train.Example.") from None
        features = {entry.key: entry.value for entry in entries}
        for name, kind in kinds.items():
            feature = features.get(name.encode())
            found = None if feature is None else feature.WhichOneof("kind")
            if found not in (None, kind):
                raise ValueError(
                    f"{place(number)} holds {name!r} as {found}, but `features` asks for {kind}."
                )
            rows[name].append(getattr(feature, kind).values[:] if found else [])
    return {
        name: Column(
            np.fromiter(map(len, rows[name]), np.int64),
            np.fromiter(itertools.chain.from_iterable(rows[name]), KINDS[kind]),
        )
        for name, kind in kinds.items()
    }


def _decode_merged(records: list[bytes], kinds: Mapping[str, str]) -> dict[str, Column] | None:
    names = sorted(kinds, key=kinds.__getitem__)
    columns = {}
    try:
        if (table := _tabulate_features(records, names)) is None:
            return None
        for kind, group in itertools.groupby(enumerate(names), lambda pair: kinds[pair[1]]):
            rows, own_names = zip(*group, strict=True)
            if (merged := _merge_features(table[rows[0] : rows[-1] + 1], kind)) is None:
                return None
            ends = merged.lengths.sum(axis=1).cumsum().tolist()
            for name, lengths, start, end in zip(
                own_names, merged.lengths, [0, *ends], ends, strict=False
            ):
                columns[name] = Column(lengths, merged.values[start:end])
    except messages().DecodeError:
        return None
    return columns


def _tabulate_features(records: list[bytes], names: list[str]) -> np.ndarray | None:
    """`[names, records]`: each serialised Feature, or no bytes where a record lacks it."""
    proto, marker = messages(), _MARKERS["bytes"]
    end = proto.MergedExample(features={"entries": {"keys": [marker], "values": [marker]}})
    marked = [end.SerializeToString()] * (2 * len(records))
    marked[::2] = records
    batch = proto.BytesList(values=marked).SerializeToString()
    merged = proto.MergedBatch.FromString(batch).examples.features.entries
    count = len(proto.CountedBatch.FromString(batch).examples.entries.values)
    if not count == len(merged.keys) == len(merged.values):
        return None

    # Two more rows take the features that were not asked for, and the markers.
    row_of = {name.encode(): row for row, name in enumerate(names)} | {marker: len(names) + 1}
    rows = np.fromiter(
        map(row_of.get, merged.keys[:], itertools.repeat(len(names))), np.intp, count
    )
    merged.values.append(b"")
    values = np.asarray(merged.values, object)
    is_end = rows > len(names)
    if values[:-1][is_end].tolist() != [marker] * len(records):
        return None
    table = np.full((len(names) + 2) * len(records), -1)
    cells = rows * len(records) + (is_end.cumsum() - is_end)
    np.maximum.at(table, cells, np.arange(count))  # Of a key that repeats, the last counts.
    return values[table.reshape(len(names) + 2, len(records))[:-2]]


def _merge_features(features: np.ndarray, kind: str) -> Column | None:
    """The values of all these serialised Features, and the length of each."""
    proto, marker = messages(), _MARKERS[kind]
    end = proto.Feature(**{kind: {"values": [marker]}}).SerializeToString()
    merged = proto.MergedFeature.FromString(end.join([*features.ravel().tolist(), b""]))
    if any(merged.HasField(other) for other in KINDS if other != kind):
        return None
    values = np.asarray(getattr(merged, kind).values, KINDS[kind])
    is_end = values == marker
    ends = np.flatnonzero(is_end)
    if len(ends) != features.size:
        return None
    return Column(np.diff(ends, prepend=-1).reshape(features.shape) - 1, values[~is_end])
