"""Arrow columns, and so those of Parquet, CSV, pandas and Polars, as tensors and arrays."""

import dataclasses
import functools

import numpy as np

from jsparse._core.aliases import ArrowArray, PyTree, Shape
from jsparse._core.checks import require_sparse
from jsparse._core.extras import require
from jsparse._core.indexing import PADDING, all_in_range
from jsparse._core.ragged import positions_in_runs
from jsparse._core.tensor import SparseTensor
from jsparse.io import keys
from jsparse.io.arrow import as_arrow, as_chunks, flat_and_shape, holds_lists, unnested
from jsparse.io.host import host_tensor, require_concrete
from jsparse.io.rounding import unrounded, with_gaps
from jsparse.io.strings import Item, Items, hash_bucket
from jsparse.io.vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True)
class _Bags:
    """The items of a column, nulls too, each with its coordinates."""

    items: ArrowArray
    indices: np.ndarray
    shape: Shape

    def flattened(self) -> "_Bags":
        """With an axis for each level of lists."""
        if not holds_lists(self.items):
            return self
        lengths, items = unnested(self.items)
        indices = np.column_stack([self.indices.repeat(lengths, 0), positions_in_runs(lengths)])
        return _Bags(items, indices, (*self.shape, lengths.max(initial=0))).flattened()

    def fields(self) -> dict[str, "_Bags"]:
        """The fields of structs, and none for other items."""
        if not require("pyarrow").types.is_struct(self.items.type):
            return {}
        return {
            field.name: _Bags(as_chunks(items, field.name), self.indices, self.shape)
            for field, items in zip(self.items.type, self.items.flatten(), strict=True)
        }

    def where(self, is_kept: np.ndarray) -> "_Bags":
        return _Bags(self.items.filter(is_kept), self.indices[is_kept], self.shape)


def from_arrow(
    column: Items,
    *,
    num_buckets: int | None = None,
    vocabulary: Vocabulary | None = None,
    as_keys: bool = False,
    padding: Item | None = None,
    field: str | None = None,
    like: SparseTensor | None = None,
) -> PyTree:
    """Makes a `[rows, longest]` tensor of bags from one column.

    A row of a list column is a bag, and each further level of lists adds an axis. A row of a
    string or number column is a bag of one. Nulls and empty lists are empty bags. A null inside a
    list is left out, and the other items keep their coordinates. An integer that JAX's dtype would
    truncate is refused, and whole floats that it would round become integers.

    Views, dictionaries and chunks are read like plain columns. An empty string is a value; Arrow's
    CSV reader makes it a null with `ConvertOptions(strings_can_be_null=True)`.

    Args:
        column: An Arrow array, a pandas or Polars series, or what `pyarrow.array` takes.
        num_buckets: Turns the strings or integers into ids with `hash_bucket`.
        vocabulary: Turns them into ids with this vocabulary.
        as_keys: Turns them into keys, for a keyed table; see `as_keys`.
        padding: For any of those three, the item that marks padding, such as -1. Its id is -1.
        field: The one field to read of structs, or "key" or "value" of maps.
        like: The ids of which this column holds the weights. The result gets their slots, and 0
            where a weight is null.

    Returns:
        A `SparseTensor`. For maps or lists of structs without `field`, a dict with a tensor for
        each field, all with the same slots: an item with a null in any field is left out.

    Examples:
        >>> bags = jsparse.io.from_arrow([[7, 2], None, [None, 5]])
        >>> bags.shape, bags.indices.tolist(), bags.values.tolist()
        ((3, 2), [[0, 0], [0, 1], [2, 1]], [7, 2, 5])
        >>> jsparse.io.from_arrow([[0.5, None], [9.0], [9.0, 2.0]], like=bags).values.tolist()
        [0.5, 0.0, 2.0]
    """
    if (num_buckets is not None) + (vocabulary is not None) + as_keys > 1:
        raise ValueError("Pass only one of `num_buckets`, `vocabulary` and `as_keys`.")
    to_ids = None if vocabulary is None else functools.partial(vocabulary.lookup, padding=padding)
    if num_buckets is not None:
        to_ids = functools.partial(hash_bucket, num_buckets=num_buckets, padding=padding)
    if as_keys:
        to_ids = functools.partial(keys.as_keys, padding=padding)
    if to_ids is None and padding is not None:
        raise ValueError(
            "`padding` needs `num_buckets`, `vocabulary` or `as_keys`, which make ids."
        )
    if to_ids is not None and like is not None:
        raise ValueError("`like` is for weights, which are not turned into ids or keys.")
    bags = _bags_of(as_chunks(column, "column"))
    fields = bags.fields()
    if field is not None:
        if field not in fields:
            raise ValueError(f"`field` is {field!r}, but `column` has the fields {list(fields)}.")
        bags = fields[field].flattened()
    elif fields and (to_ids is not None or like is not None or len(bags.shape) == 1):
        raise TypeError(f"`column` has the fields {list(fields)}. Choose one with `field=`.")
    elif fields:
        return _tensors_of(fields, "column")
    tensor = _tensor_of(bags, "column", to_ids)
    if like is None:
        return tensor
    holds_keys = isinstance(like, SparseTensor) and like._holds_keys
    return _in_slots_of(like if holds_keys else require_sparse(like, "like"), tensor)


def is_column(x: PyTree) -> bool:
    """Whether this is a column of which NumPy would lose the nulls, the lists or the dtype."""
    if len(getattr(x, "shape", ())) > 1:
        return False
    if hasattr(x, "isna"):
        is_mixed = x.dtype.kind == "O" and not all(isinstance(item, str | bytes) for item in x)
        return is_mixed or (x.dtype.kind != "f" and x.isna().any())
    return hasattr(x, "null_count")


def batchable(column: ArrowArray, name: str) -> PyTree:
    """Lists as `from_arrow` reads them; numbers, strings and lists of a fixed size as an array."""
    pa, chunks = require("pyarrow"), as_chunks(column, name)
    items, shape = flat_and_shape(chunks, name)
    if pa.types.is_nested(items.type):
        bags = _bags_of(chunks)
        fields = bags.fields()
        if fields and len(bags.shape) == 1:
            return {key: batchable(x.items, f"{name}[{key!r}]") for key, x in fields.items()}
        return _tensors_of(fields, name) if fields else _tensor_of(bags, name)
    if items.null_count and pa.types.is_integer(items.type):
        is_missing, integers = np.asarray(items.is_null()), items.fill_null(0).to_numpy()
        return with_gaps(integers.reshape(shape), is_missing.reshape(shape), name)
    if items.null_count and not pa.types.is_floating(items.type):
        raise ValueError(
            f"`{name}` holds nulls, which an array of {items.type} cannot. Make a tensor with "
            "jsparse.io.from_arrow, or fill them in."
        )
    return _as_numpy(items, name).reshape(shape)


def _bags_of(chunks: ArrowArray) -> _Bags:
    rows = np.arange(len(chunks), dtype=np.int32)
    return _Bags(chunks, rows[:, None], rows.shape).flattened()


def _tensors_of(fields: dict[str, _Bags], name: str) -> dict[str, SparseTensor]:
    is_whole = np.all([np.asarray(x.items.is_valid()) for x in fields.values()], axis=0)
    return {key: _tensor_of(x.where(is_whole), f"{name}[{key!r}]") for key, x in fields.items()}


def _tensor_of(
    bags: _Bags, name: str, to_ids: "functools.partial[np.ndarray] | None" = None
) -> SparseTensor:
    if has_gaps := bags.items.null_count > 0:
        bags = bags.where(np.asarray(bags.items.is_valid()))
    if to_ids is None:
        values = unrounded(_as_numpy(bags.items, name), has_gaps, name)
    else:
        values = to_ids(as_arrow(bags.items, name))
    if len(bags.shape) == 1:
        return host_tensor(np.pad(bags.indices, [(0, 0), (0, 1)]), values, (*bags.shape, 1), name)
    return host_tensor(bags.indices, values, bags.shape, name)


def _as_numpy(items: ArrowArray, name: str) -> np.ndarray:
    types = require("pyarrow").types
    if types.is_null(items.type):
        return np.zeros(0, np.int32)
    if types.is_nested(items.type):
        raise TypeError(
            f"`{name}` holds {items.type}, but must hold numbers, strings or lists of them. Take "
            "it apart with from_arrow's `field=`, or with pyarrow.compute.struct_field."
        )
    if types.is_temporal(items.type) or types.is_decimal(items.type):
        raise TypeError(
            f"`{name}` holds {items.type}, but must hold numbers, strings or lists of them. Cast "
            "it to integers or floats."
        )
    return items.to_numpy()


def _in_slots_of(ids: SparseTensor, weights: SparseTensor) -> SparseTensor:
    """`weights` is sorted, and has neither padding nor duplicates."""
    require_concrete("like", ids.indices)
    if weights.shape[0] != ids.shape[0] or weights.ndim != ids.ndim or weights.dtype == object:
        raise ValueError(
            f"`column` gives {weights.dtype}{list(weights.shape)}, but must hold numbers with the "
            f"rows and the rank of `like`, whose shape is {ids.shape}."
        )
    wanted, values = np.asarray(ids.indices), np.zeros(ids.capacity, weights.dtype)
    slots = np.flatnonzero(all_in_range(wanted, ids.shape) & all_in_range(wanted, weights.shape))
    if len(slots):
        places, queries = (
            np.ravel_multi_index(tuple(x.T), weights.shape)
            for x in (np.asarray(weights.indices), wanted[slots])
        )
        found = places.searchsorted(queries)
        is_found = np.append(places, PADDING)[found] == queries
        values[slots[is_found]] = weights.values[found[is_found]]
    return SparseTensor._unchecked(ids.indices, values, ids.shape)
