"""Columns of Arrow, pandas and Polars, brought to the few Arrow types that the rest reads."""

from collections.abc import Mapping

import numpy as np

from jsparse._core.aliases import ArrayLike, ArrowArray, Shape
from jsparse._core.extras import require


def as_chunks(column: ArrowArray | ArrayLike, name: str) -> ArrowArray:
    """A chunked array of lists, structs, numbers or large strings. NaN outside Arrow is null."""
    pa = require("pyarrow")
    if isinstance(column, str | bytes | Mapping) or len(getattr(column, "shape", ())) > 1:
        raise TypeError(f"`{name}` must be one column, but is a {type(column).__name__}.")
    try:
        if not isinstance(column, pa.Array | pa.ChunkedArray):
            column = _converted(column)
    except (TypeError, ValueError, OverflowError, NotImplementedError) as error:
        raise TypeError(
            f"`{name}` must be one column of items of one type, with integers that fit in 64 "
            f"bits, but Arrow cannot convert this {type(column).__name__}: {error}"
        ) from None
    chunks = [column] if isinstance(column, pa.Array) else column.chunks
    return pa.chunked_array(list(map(_decoded, chunks or [pa.nulls(0, column.type)])))


def as_arrow(column: ArrowArray | ArrayLike, name: str) -> ArrowArray:
    """Like `as_chunks`, in one piece."""
    chunks = as_chunks(column, name)
    return chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()


def _converted(column: ArrowArray | ArrayLike) -> ArrowArray:
    pa = require("pyarrow")
    if hasattr(column, "__arrow_c_stream__") and not hasattr(column, "isna"):  # Such as Polars.
        return nan_as_null(pa.chunked_array(column))
    try:
        return pa.array(column, from_pandas=True)
    except OverflowError:  # Arrow takes Python's integers for signed ones.
        return pa.array(column, _unsigned(pa.infer_type(column, None, True)), from_pandas=True)


def _unsigned(kind: ArrowArray) -> ArrowArray:
    pa = require("pyarrow")
    return pa.list_(_unsigned(kind.value_type)) if pa.types.is_list(kind) else pa.uint64()


def _decoded(chunk: ArrowArray) -> ArrowArray:
    """Arrow cannot filter views or measure maps, and joins only 2 GiB of ordinary strings."""
    pa, kind = require("pyarrow"), chunk.type
    if isinstance(kind, pa.BaseExtensionType):
        return _decoded(chunk.storage)
    if pa.types.is_dictionary(kind):
        return _decoded(chunk.dictionary).take(chunk.indices)
    if pa.types.is_run_end_encoded(kind):
        return _decoded(require("pyarrow.compute").run_end_decode(chunk))
    if pa.types.is_map(kind):
        return chunk.view(pa.list_(pa.struct({"key": kind.key_type, "value": kind.item_type})))
    if kind in (pa.string(), pa.string_view()):
        return chunk.cast(pa.large_string())
    if kind in (pa.binary(), pa.binary_view()):
        return chunk.cast(pa.large_binary())
    return chunk


def nan_as_null(column: ArrowArray) -> ArrowArray:
    if not require("pyarrow").types.is_floating(column.type):
        return column
    return require("pyarrow.compute").if_else(column.is_null(nan_is_null=True), None, column)


def holds_lists(chunks: ArrowArray) -> bool:
    return hasattr(chunks.chunk(0), "value_lengths")


def unnested(lists: ArrowArray) -> tuple[np.ndarray, ArrowArray]:
    """The length of each list, which is 0 for a null, and all their items."""
    compute = require("pyarrow.compute")
    lengths = compute.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    return lengths, as_chunks(compute.list_flatten(lists), "column")


def flat_and_shape(column: ArrowArray | ArrayLike, name: str) -> tuple[ArrowArray, Shape]:
    """The items in chunks, and the shape that lists of a fixed size give. A null list is nulls."""
    pa, items = require("pyarrow"), as_chunks(column, name)
    shape = [len(items)]
    while pa.types.is_fixed_size_list(items.type):
        size, is_valid = items.type.list_size, np.asarray(items.is_valid())
        _, items = unnested(items)
        if not is_valid.all():
            is_item = is_valid.repeat(size)
            items = items.take(pa.array(is_item.cumsum() - 1, mask=~is_item))
        shape.append(size)
    return items, tuple(shape)
