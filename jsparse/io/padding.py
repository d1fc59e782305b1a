"""Pads one batch to a fixed number of rows and slots, so that the step compiles once."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
from jax.tree_util import KeyPath

from jsparse._core.aliases import PyTree, ScipyMatrix, Shape, TreeDef
from jsparse._core.checks import as_size, require_choice
from jsparse._core.dimensions import as_shape, power_of_two
from jsparse._core.indexing import PADDING
from jsparse._core.keys import PADDING_WORD, HostKeys
from jsparse._core.ragged import positions_in_runs
from jsparse._core.strings import blank_like
from jsparse._core.tensor import SparseTensor
from jsparse.io.columns import batchable, is_column
from jsparse.io.host import exact_array, host_array, host_entries, host_tensor
from jsparse.io.rounding import narrowed

Rule = Literal["auto", "power_of_two"]
Capacity = int | Rule | Mapping[str, int | Rule]


class Batch(NamedTuple):
    """A padded batch, as a pytree of NumPy arrays that can go straight into a jitted step."""

    data: PyTree
    """The tensors and arrays. A padding row holds no entries, -1 if keys or signed integers, and
    otherwise zeros."""
    mask: np.ndarray
    """`[batch_size]` booleans: true for an example, false for a padding row."""
    num_dropped: np.ndarray
    """How many entries, of all the tensors, `truncate=True` has cut."""


@dataclasses.dataclass(frozen=True)
class Entries:
    """A tensor on the host without padding. In a ragged one, the last axis only counts along."""

    indices: np.ndarray
    values: np.ndarray
    shape: Shape
    is_ragged: bool = False


@dataclasses.dataclass(frozen=True)
class Field:
    """One tensor or array of a batch, with its place in the structure."""

    path: KeyPath
    data: PyTree

    @property
    def name(self) -> str:
        return f"data{jax.tree_util.keystr(self.path)}"

    @property
    def key(self) -> Any:
        """The innermost dict key, by which options name this field."""
        return next((step.key for step in reversed(self.path) if hasattr(step, "key")), None)


def pad_batch(
    data: PyTree,
    batch_size: int | None = None,
    *,
    capacity: Capacity = "power_of_two",
    ragged: bool | Collection[str] = False,
    truncate: bool = False,
) -> Batch:
    """Pads a batch that was made elsewhere: by `parse_example`, `from_arrow` or `tf.data`.

    Here and in `batches`, a column of fixed-size lists becomes an array, and one of structs, maps
    or lists of structs a dict. Whole floats become integers where float32 would round one of them.
    A missing integer is NaN in a vector that floats hold exactly, and otherwise -1. Floats with NaN
    that cannot be a vector of ids, because they have several axes or numbers outside -1 to
    2^31 - 1, stay floats, with a warning if a whole number is rounded.

    Args:
        data: A tensor or array, or dicts and tuples of them, whose first axes run over the
            examples. SciPy's and TensorFlow's sparse tensors count as tensors, and so do columns
            of lists, which are read by `from_arrow`.
        batch_size: The number of rows. By default, the number of examples.
        capacity: Each tensor's number of slots: an integer; "auto", its number of entries; or
            "power_of_two", that number rounded up. A dict gives each tensor's by its key.
        ragged: The keys of the tensors, or True for all, whose last axis is just as long as their
            longest row. It is widened to the capacity, so that it too stays the same.
        truncate: If a tensor's entries do not fit, cut its longest rows and count what is lost,
            rather than raise.

    Examples:
        >>> bags = jsparse.io.from_arrow([[7, 2], [5]])
        >>> batch = jsparse.io.pad_batch({"ids": bags}, 3, capacity=8, ragged=True)
        >>> batch.data["ids"].shape, batch.data["ids"].capacity, batch.mask.tolist()
        ((3, 8), 8, [True, True, False])
    """
    fields, structure = host_fields(data)
    ragged_fields = named_fields(fields, ragged)
    for i, field in enumerate(fields):
        if i in ragged_fields and isinstance(field.data, Entries):
            fields[i] = Field(field.path, dataclasses.replace(field.data, is_ragged=True))
    return pad_fields(fields, structure, batch_size, capacities_of(fields, capacity), truncate)


def is_tensor(x: object) -> bool:
    return hasattr(x, "dense_shape") or hasattr(x, "tocoo")


def is_field(x: object) -> bool:
    """For `is_leaf`: only dicts and tuples are structure."""
    return is_tensor(x) or isinstance(x, list | None)


def host_fields(data: PyTree) -> tuple[list[Field], TreeDef]:
    """The fields, each as `Entries` or a NumPy array, and the structure that holds them."""

    def read(path: KeyPath, leaf: PyTree) -> PyTree:
        return batchable(leaf, Field(path, None).name) if is_column(leaf) else leaf

    data = jax.tree.map_with_path(read, data, is_leaf=is_field)
    leaves, structure = jax.tree.flatten_with_path(data, is_field)
    fields = []
    for path, leaf in leaves:
        convert = as_entries if is_tensor(leaf) else host_array
        fields.append(Field(path, convert(leaf, Field(path, None).name)))
    return fields, structure


def as_entries(tensor: SparseTensor | ScipyMatrix, name: str) -> Entries:
    if hasattr(tensor, "tocoo"):
        coo = tensor.tocoo()
        indices, values, shape = np.stack(coo.coords, axis=1), coo.data, coo.shape
    else:
        shape = as_shape(tensor.dense_shape, f"{name}.dense_shape")
        if np.shape(tensor.indices)[1:] != (len(shape),):
            raise TypeError(f"`{name}` must be one sparse tensor, with indices [capacity, rank].")
        tensor = SparseTensor._unchecked(tensor.indices, tensor.values, shape)
        indices, values = host_entries(tensor, name)
    return Entries(indices, narrowed(exact_array(values, name), name), shape)


def count_examples(fields: list[Field]) -> int:
    lengths = {field.name: field.data.shape[:1] for field in fields}
    if len(set(lengths.values())) != 1 or () in lengths.values():
        shapes = {field.name: field.data.shape for field in fields}
        raise ValueError(
            f"`data` must hold tensors and arrays with one row for each example, but the shapes "
            f"are {shapes}."
        )
    return fields[0].data.shape[0]


def named_fields(fields: list[Field], ragged: bool | Collection[str]) -> set[int]:
    """The numbers of the fields that the option `ragged` names."""
    if isinstance(ragged, bool):
        return set(range(len(fields) * ragged))
    keys = {ragged} if isinstance(ragged, str) else set(ragged)
    if unknown := keys - {field.key for field in fields}:
        raise ValueError(f"`ragged` names {sorted(unknown)}, but the data has no such key.")
    return {i for i, field in enumerate(fields) if field.key in keys}


def capacities_of(fields: list[Field], capacity: Capacity) -> list[int | Rule]:
    """The option `capacity` for each field."""
    if not isinstance(capacity, Mapping):
        return [capacity] * len(fields)
    keys = [field.key for field in fields if isinstance(field.data, Entries)]
    if set(keys) != set(capacity):
        raise ValueError(f"`capacity` names {list(capacity)}, but the sparse tensors are {keys}.")
    return [capacity.get(field.key, "auto") for field in fields]  # An array has no use for it.


def choose_slots(field: Field, count: int, capacity: int | Rule, truncate: bool) -> int:
    """The number of slots for a batch of `count` entries."""
    if isinstance(capacity, str):
        require_choice(capacity, get_args(Rule), "capacity")
        return count if capacity == "auto" else power_of_two(count)
    if count > as_size(capacity, "capacity") and not truncate:
        raise ValueError(
            f"A batch of `{field.name}` has {count} entries, but its capacity is {capacity}. Pass "
            f"capacity={count} or more, or truncate=True to cut its longest rows."
        )
    return int(capacity)


def pad_fields(
    fields: list[Field],
    structure: TreeDef,
    batch_size: int | None,
    capacities: list[int | Rule],
    truncate: bool,
) -> Batch:
    count = count_examples(fields)
    size = count if batch_size is None else as_size(batch_size, "batch_size")
    if count > size:
        raise ValueError(f"There are {count} examples, but `batch_size` is {size}.")
    padded: list[SparseTensor | np.ndarray] = []
    num_dropped = 0
    for field, capacity in zip(fields, capacities, strict=True):
        if isinstance(field.data, Entries):
            slots = choose_slots(field, len(field.data.values), capacity, truncate)
            num_dropped += max(0, len(field.data.values) - slots)
            padded.append(_padded_tensor(field.data, size, slots, field.name))
        else:
            padded.append(with_padding_rows(field.data, size))
    mask = np.arange(size) < count
    return Batch(structure.unflatten(padded), mask, np.array(num_dropped, np.int32))


def _padded_tensor(entries: Entries, num_rows: int, capacity: int, name: str) -> SparseTensor:
    indices, values, shape = entries.indices, entries.values, [num_rows, *entries.shape[1:]]
    if len(values) > capacity:
        kept = _first_of_each_row(indices[:, 0], capacity)
        indices, values = indices[kept], values[kept]
    if entries.is_ragged and len(shape) > 1:
        shape[-1] = max(capacity, indices[:, -1].max(initial=-1) + 1)
    values = _extended(values, capacity, _blank(values))
    return host_tensor(_extended(indices, capacity, PADDING), values, shape, name)


def _first_of_each_row(rows: np.ndarray, count: int) -> np.ndarray:
    """`count` slots, in order: every row's first, then every row's second, and so on."""
    by_row = np.argsort(rows, kind="stable")
    positions = positions_in_runs(np.bincount(rows))
    return np.sort(by_row[np.argsort(positions, kind="stable")[:count]])


def with_padding_rows(array: np.ndarray, length: int) -> np.ndarray:
    if isinstance(array, HostKeys):
        return _extended(array, length, int(PADDING_WORD))
    return _extended(array, length, PADDING if array.dtype.kind == "i" else _blank(array))


def _blank(array: np.ndarray) -> int | str | bytes:
    return blank_like(array) if array.dtype == object else 0


def _extended(array: np.ndarray, length: int, fill: int | str | bytes) -> np.ndarray:
    if len(array) == length:
        return array
    extended = np.empty_like(array, order="C", shape=(length, *array.shape[1:]))
    extended[: len(array)], extended[len(array) :] = array, fill
    return extended
