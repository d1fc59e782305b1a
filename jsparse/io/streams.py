"""Gathers examples that arrive one at a time into batches."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TypeVar

import jax
import numpy as np

from jsparse._core.aliases import PyTree, TreeDef
from jsparse._core.keys import HostKeys
from jsparse._core.ragged import positions_in_runs
from jsparse._core.tensor import SparseTensor
from jsparse.io.example import Feature, VarLenFeature, parse_records
from jsparse.io.files import FilePath
from jsparse.io.host import host_array, ragged_tensor, refuse_rounded_integers
from jsparse.io.padding import (
    Batch,
    Capacity,
    Entries,
    Field,
    as_entries,
    capacities_of,
    is_field,
    is_tensor,
    named_fields,
    pad_batch,
    pad_fields,
)
from jsparse.io.slicing import as_batch_size
from jsparse.io.tfrecord import MAX_RECORD_BYTES, as_paths, read_tfrecord

Item = TypeVar("Item")


def collate(
    examples: Iterable[PyTree],
    batch_size: int | None = None,
    *,
    capacity: Capacity = "power_of_two",
    ragged: bool | Collection[str] = False,
    truncate: bool = False,
) -> Batch:
    """Stacks examples into one padded batch. It can be the `batch_fn` of a Grain dataset.

    Python lists become the rows of a `[batch_size, capacity]` tensor, in which None is an empty
    row. A None inside a list is left out, as in `from_arrow`. Tensors are stacked into a tensor,
    and numbers, strings and arrays into an array.

    Args:
        examples: Each is a value, or dicts and tuples of values, all with the same structure.
        batch_size: The number of rows. By default, the number of examples.
        capacity: As in `pad_batch`.
        ragged: The keys, or True for all, of the vectors and tensors whose last axis differs
            between examples. They are treated as lists are.
        truncate: As in `pad_batch`.

    Examples:
        >>> examples = [{"ids": [7, 2], "y": 1.0}, {"ids": [], "y": 0.0}]
        >>> batch = jsparse.io.collate(examples, capacity=4)
        >>> batch.data["ids"], batch.data["y"].tolist()
        (SparseTensor(int32[2, 4], capacity=4, {(0, 0): 7, (0, 1): 2}), [1.0, 0.0])
    """
    examples = list(examples)
    if not examples:
        raise ValueError("`examples` is empty, but must hold at least one example.")
    structure: TreeDef
    first, structure = jax.tree.flatten_with_path(examples[0], is_field)
    rows: list[list[PyTree]] = []
    for number, example in enumerate(examples):
        try:
            rows.append(structure.flatten_up_to(example))
        except ValueError as error:
            raise ValueError(f"Example {number} is not built like the first: {error}") from None
    fields = [
        Field(path, column)
        for (path, _), column in zip(first, zip(*rows, strict=True), strict=True)
    ]
    ragged_fields = named_fields(fields, ragged)
    fields = [
        Field(f.path, _stacked(f.data, i in ragged_fields, f.name)) for i, f in enumerate(fields)
    ]
    return pad_fields(fields, structure, batch_size, capacities_of(fields, capacity), truncate)


def _stacked(column: tuple[PyTree, ...], is_ragged: bool, name: str) -> Entries | np.ndarray:
    sample: PyTree = next((x for x in column if x is not None), [])
    if is_tensor(sample):
        return _stacked_tensors(column, is_ragged, name)
    if isinstance(sample, list) or (is_ragged and _is_vector(sample)):
        return _stacked_bags(column, name)
    if any(x is None for x in column):
        raise ValueError(f"`{name}` is None in an example, but only a list may be missing.")
    if len({getattr(x, "shape", ()) for x in column}) > 1:
        raise ValueError(
            f"`{name}` differs in shape between examples. If it is a bag, name it in `ragged`."
        )
    return host_array(column, name)


def _stacked_bags(column: tuple[PyTree, ...], name: str) -> Entries:
    bags: list[PyTree] = [[] if bag is None else bag for bag in column]
    if not all(isinstance(bag, list | tuple) or _is_vector(bag) for bag in bags):
        raise TypeError(f"`{name}` must be a list or a vector in every example.")
    lengths, positions = np.fromiter(map(len, bags), np.int64), None
    if any(map(_has_gap, bags)):
        positions = positions_in_runs(lengths)[[item is not None for bag in bags for item in bag]]
        bags = [[x for x in bag if x is not None] if _has_gap(bag) else bag for bag in bags]
        lengths = np.fromiter(map(len, bags), np.int64)
    if any(hasattr(bag, "dtype") for bag in bags):
        values = _joined(bags, name)
    else:
        items = list(itertools.chain.from_iterable(bags))
        values = host_array(items or np.zeros(0, np.int32), name)
    if not _is_vector(values):
        raise TypeError(f"`{name}` holds lists of lists. Pass an array, or a SparseTensor.")
    tensor = ragged_tensor(lengths, values, name, positions)
    return Entries(
        np.asarray(tensor.indices), np.asarray(tensor.values), tensor.shape, is_ragged=True
    )


def _is_vector(x: PyTree) -> bool:
    return np.ndim(x) == 1 + isinstance(x, HostKeys)


def _has_gap(bag: PyTree) -> bool:
    return getattr(bag, "dtype", object) == object and type(None) in map(type, bag)


def _joined(vectors: list[PyTree], name: str) -> np.ndarray:
    """An empty vector, which is float by default, does not make floats of the others' ids."""
    parts = [x for x in vectors if len(x)] or [x for x in vectors if hasattr(x, "dtype")]
    refuse_rounded_integers(parts, values := np.concatenate(parts), name)
    return host_array(values, name)


def _stacked_tensors(column: tuple[PyTree, ...], is_ragged: bool, name: str) -> Entries:
    if not all(map(is_tensor, column)):
        raise TypeError(f"`{name}` must be a sparse tensor in every example or in none.")
    parts = [as_entries(tensor, name) for tensor in column]
    if len(ranks := {len(part.shape) for part in parts}) > 1:
        raise ValueError(f"`{name}` must have one rank, but has {sorted(ranks)}.")
    rows = np.repeat(np.arange(len(parts)), [len(part.values) for part in parts])
    indices = np.column_stack([rows, np.concatenate([part.indices for part in parts])])
    shape = map(max, zip(*(part.shape for part in parts), strict=True))
    values = _joined([part.values for part in parts], name)
    return Entries(indices, values, (len(parts), *shape), is_ragged)


def batch_examples(
    examples: Iterable[PyTree],
    batch_size: int,
    *,
    capacity: Capacity = "power_of_two",
    ragged: bool | Collection[str] = False,
    drop_remainder: bool = False,
    truncate: bool = False,
) -> Iterator[Batch]:
    """Applies `collate` to a stream. The last batch is padded, or with `drop_remainder` left out.

    Examples:
        >>> [b.mask.tolist() for b in jsparse.io.batch_examples([[7, 2], [], [5]], 2, capacity=4)]
        [[True, True], [True, False]]
    """
    for chunk in _chunks(examples, batch_size, drop_remainder):
        yield collate(chunk, batch_size, capacity=capacity, ragged=ragged, truncate=truncate)


def read_examples(
    paths: FilePath | Iterable[FilePath],
    features: Mapping[str, Feature],
    batch_size: int,
    *,
    capacity: Capacity = "power_of_two",
    drop_remainder: bool = False,
    truncate: bool = False,
    max_record_bytes: int = MAX_RECORD_BYTES,
) -> Iterator[Batch]:
    """Streams TFRecord files as padded batches: `read_tfrecord`, `parse_example` and `pad_batch`.

    Each `VarLenFeature` is ragged. An error names the file and the record.

    Examples:
        >>> jsparse.io.write_tfrecord("a.tfrecord", [jsparse.io.serialize_example({"ids": [7, 2]})])
        >>> features = {"ids": jsparse.io.VarLenFeature(int)}
        >>> next(jsparse.io.read_examples("a.tfrecord", features, 2, capacity=4)).data
        {'ids': SparseTensor(int32[2, 4], capacity=4, {(0, 0): 7, (0, 1): 2})}
    """
    ragged = [name for name, feature in features.items() if isinstance(feature, VarLenFeature)]
    located = (
        (record, path, number)
        for path in as_paths(paths)
        for number, record in enumerate(read_tfrecord(path, max_record_bytes=max_record_bytes))
    )
    for chunk in _chunks(located, batch_size, drop_remainder):
        yield pad_batch(
            _parse_located(chunk, features),
            batch_size,
            capacity=capacity,
            ragged=ragged,
            truncate=truncate,
        )


def _parse_located(
    chunk: list[tuple[bytes, FilePath, int]], features: Mapping[str, Feature]
) -> dict[str, SparseTensor | np.ndarray]:
    records = [record for record, _, _ in chunk]
    return parse_records(records, features, lambda i: "{1}, record {2}".format(*chunk[i]))


def _chunks(items: Iterable[Item], batch_size: int, drop_remainder: bool) -> Iterator[list[Item]]:
    items, size = iter(items), as_batch_size(batch_size)
    while chunk := list(itertools.islice(items, size)):
        if len(chunk) == size or not drop_remainder:
            yield chunk
