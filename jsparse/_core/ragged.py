"""The slots of rows that differ in length, which come as lists or as an array padded with -1."""

import itertools
from collections.abc import Sequence
from types import ModuleType

import jax
import numpy as np
from jax import Array

from jsparse._core.aliases import ArrayLike, DTypeLike, Scalar, Shape
from jsparse._core.host import on_host, xp
from jsparse._core.indexing import PADDING, as_indices
from jsparse._core.values import as_host_values, require_strings

Rows = Sequence[Sequence[Scalar | str | bytes] | np.ndarray]


def positions_in_runs(lengths: np.ndarray) -> np.ndarray:
    """0, 1, 2, ... along each of these runs."""
    positions = np.arange(lengths.sum())
    positions -= np.repeat(lengths.cumsum() - lengths, lengths)
    return positions


def slots_of_lists(
    rows: Rows, capacity: int | None, max_length: int | None, dtype: DTypeLike | None
) -> tuple[np.ndarray, np.ndarray, Shape]:
    """The coordinates, the values and the shape that `SparseTensor.from_lists` describes."""
    rows = [() if row is None else row for row in rows]
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    items = list(itertools.chain.from_iterable(rows))
    values = as_host_values(items, dtype if items or dtype is not None else np.int32)
    longest = int(lengths.max(initial=0))
    if max_length is None:
        max_length = longest if capacity is None else capacity
    capacity = len(items) if capacity is None else capacity
    if capacity < len(items):
        raise ValueError(
            f"`rows` holds {len(items)} values, but capacity is {capacity}. "
            f"Pass capacity={len(items)} or more."
        )
    if max_length < longest:
        raise ValueError(
            f"`rows` has a row of {longest} values, but max_length is {max_length}. "
            f"Pass max_length={longest} or more."
        )
    indices = np.full((capacity, 2), PADDING)
    indices[: len(items), 0] = np.repeat(np.arange(len(rows)), lengths)
    indices[: len(items), 1] = positions_in_runs(lengths)
    blank: object = 0
    if values.dtype.kind == "O" and items:
        require_strings(values, "rows")
        blank = values[0][:0]
    padding = np.full((capacity - len(items), *values.shape[1:]), blank, values.dtype)
    return indices, np.concatenate([values, padding]), (len(rows), max_length)


def slots_of_padded(ids: ArrayLike, stays_on_host: bool) -> tuple[Array, Array, Shape]:
    """The coordinates, the values and the shape that `SparseTensor.from_padded` describes."""
    ids = as_indices(ids, "ids", stays_on_host)
    if ids.ndim < 2:
        raise ValueError(
            f"`ids` has shape {ids.shape}, but must be [batch, length]. "
            "For one id an example, pass ids[:, None]."
        )
    indices, values = _every_position(ids, np) if stays_on_host else _on_device(ids, xp)
    return indices, values, ids.shape


def _every_position(ids: Array, numpy: ModuleType) -> tuple[Array, Array]:
    axes = (numpy.arange(length, dtype=ids.dtype) for length in ids.shape)
    positions = numpy.stack(numpy.meshgrid(*axes, indexing="ij"), axis=-1)
    indices = numpy.where(ids[..., None] >= 0, positions, PADDING)
    return indices.reshape(ids.size, ids.ndim), ids.flatten()


_on_device = on_host(jax.jit(_every_position, static_argnums=1))
