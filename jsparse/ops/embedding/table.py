"""What lookups and optimisers need of a table, and how an array provides it."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn, Protocol, TypeAlias, runtime_checkable

import jax
import numpy as np
from jax import Array

from jsparse._core.aliases import ArrayLike, PyTree, Shape
from jsparse._core.checks import as_dense
from jsparse._core.dtypes import is_narrow_integer, summable_as
from jsparse._core.slices import IndexedSlices
from jsparse.kernels.pool.kernel import Bags
from jsparse.kernels.products.kernel import gather_rows, spmm
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.row_update.kernel import update_rows
from jsparse.kernels.row_update.rule import RowUpdate, update_all_rows
from jsparse.ops.embedding.mapped import is_mapped, without_a_copy


@runtime_checkable
class Table(Protocol):
    """A pytree that holds rows. Lookups, collections and optimisers take it in place of an array.

    To be trained, it must have exactly one leaf of floats with its own shape: the weights. That
    leaf's gradient is the table's.
    """

    @property
    def shape(self) -> Shape:
        """`[rows, ...]`."""

    @property
    def dtype(self) -> np.dtype:
        """That of the rows that it gives, however it stores them."""

    def read_rows(self, ids: Array, *, fusible: bool = True) -> Array:
        """`[*ids.shape, ...]`, with zeros for ids out of range. For the hint see `gather_rows`."""

    def sum_rows(
        self, ids: Array, bags: Array, weights: Array | None, num_bags: int, dtype: np.dtype
    ) -> Array:
        """`out[bags[k]] += weights[k] * rows[ids[k]]`. An id or a bag out of range adds nothing."""

    def update_rows(
        self, update: RowUpdate, gradient: Array | IndexedSlices, state: Sequence[Array]
    ) -> "tuple[Table | Array, list[Array]]":
        """Updates the touched rows. Returns what takes the table's place, and the new state."""


TableLike: TypeAlias = ArrayLike | Table


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ArrayTable:
    """A plain array as a `Table`."""

    array: Array

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def read_rows(self, ids: Array, *, fusible: bool = True) -> Array:
        return gather_rows(self.array, ids, fusible)

    def sum_rows(
        self, ids: Array | None, bags: Array, weights: Array | None, num_bags: int, dtype: np.dtype
    ) -> Array:
        """`ids` of None reads row k for slot k."""
        rows = self.array
        if ids is not None and is_narrow_integer(self.dtype):  # The cast must not copy the table.
            rows, ids = gather_rows(rows, ids), None
        return spmm(weights, summable_as(rows, dtype), Pattern(bags, ids), num_bags, dtype)

    def update_rows(
        self, update: RowUpdate, gradient: Array | IndexedSlices, state: Sequence[Array]
    ) -> tuple[Array, list[Array]]:
        arrays = [self.array, *state]
        if isinstance(gradient, IndexedSlices):
            arrays = update_rows(update, arrays, gradient._terms)
        elif gradient.ndim:
            arrays = update_all_rows(update, arrays, gradient)
        else:  # A scalar is one row.
            rows = update_all_rows(update, [x[None] for x in arrays], gradient[None])
            arrays = [x[0] for x in rows]
        return arrays[0], arrays[1:]


class EncodedTable(abc.ABC):
    """A `Table` that is a dataclass, and decodes each of its rows from a row of `data`."""

    data: Any

    @abc.abstractmethod
    def _pool(self, bags: Bags, shape: Shape, combiner: str) -> Array | None:
        """Like `pool_in_one_pass`."""

    def update_rows(self, *_: object) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} cannot be trained. Train the array, and quantise that "
            "afterwards. To keep it fixed, pass it apart from the parameters."
        )


def refuse_encoded_tables(params: PyTree) -> None:
    """Their leaves are integers, which would be left untrained in silence."""
    for node in jax.tree.leaves(params, lambda x: isinstance(x, EncodedTable)):
        if isinstance(node, EncodedTable):
            node.update_rows()


def is_table(x: object) -> bool:
    """For `is_leaf`. An array is a leaf anyway."""
    return isinstance(x, Table)


def as_table(value: TableLike, name: str, min_rank: int = 1) -> Table:
    # Checking a protocol is slow beside an eager lookup, so arrays skip it.
    if isinstance(value, Array):
        return ArrayTable(as_dense(value, name, min_rank))
    if isinstance(value, EncodedTable) and is_mapped(value.data):
        return jax.tree.map(without_a_copy, value)
    if is_mapped(value):
        value = without_a_copy(value)
    return value if isinstance(value, Table) else ArrayTable(as_dense(value, name, min_rank))
