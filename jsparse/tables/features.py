"""Looks several features up in one stack of tables, with one kernel call."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import Shape
from jsparse._core.dimensions import is_symbolic
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.indexing import PADDING, flatten_coordinates
from jsparse._core.mesh import split_like, whole
from jsparse._core.tensor import SparseTensor
from jsparse.ops.embedding.pooling import pool
from jsparse.ops.embedding.table import Table
from jsparse.tables.stacks import Stack


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Feature:
    """One feature's ids for a batch."""

    ids: SparseTensor | Array  # Of rank 2 or more. The last axis runs along a bag.
    weights: Array | None  # Shaped like the array, or the tensor's values.
    table: int = dataclasses.field(metadata={"static": True})  # Its number in the stack.
    sequence_length: int = dataclasses.field(metadata={"static": True})  # 0: pooled.

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.ids, SparseTensor)

    @property
    def array(self) -> Array:
        """The ids themselves."""
        return self.ids.values if isinstance(self.ids, SparseTensor) else self.ids

    @property
    def shape(self) -> Shape:
        """The shape of its result, less the width."""
        return (*self.ids.shape[:-1], *([self.sequence_length] if self.sequence_length else []))

    @property
    def bag_length(self) -> int:
        return 1 if self.sequence_length else self.ids.shape[-1]

    @property
    def is_plain(self) -> bool:
        """Whether each row of its result is just a row of the table, whatever the combiner."""
        return not self.is_sparse and self.weights is None and self.bag_length == 1


@jax.jit(static_argnames=("stack", "combiner"))
def look_up(stack: Stack, table: Table, features: Sequence[Feature], combiner: str) -> list[Array]:
    """The results of features with one batch size.

    They are the columns of one `[batch, columns * width]` array, so that XLA drops the splitting
    when the model concatenates them again.
    """
    features = list(map(_as_tensor_if_symbolic, features))
    batch, width = features[0].shape[0], table.shape[1]
    counts = [math.prod(x.shape[1:]) for x in features]
    firsts, columns = itertools.accumulate(counts, initial=0), sum(counts)
    is_weighted = any(x.weights is not None for x in features)
    dtype = accumulator_dtype(table.dtype) if is_weighted else None
    placed = list(zip(whole(list(features)), firsts, strict=False))
    # The kernel is quickest when the bags are numbered in the order of their slots. Those of
    # tensors come feature by feature, and those of arrays example by example.
    is_by_feature = all(x.is_sparse for x in features)
    strides = (1, batch) if is_by_feature else (columns, 1)
    parts = [_sparse_slots(stack, x, first, strides, dtype) for x, first in placed if x.is_sparse]
    if dense := [(x, first) for x, first in placed if not x.is_sparse]:
        parts.append(_dense_slots(stack, dense, columns, dtype))
    rows, bags, weights = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)
    if all(x.is_plain for x in features):
        joined = table.read_rows(rows, fusible=False)
    else:
        joined = pool(table, rows, bags, weights, batch * columns, combiner)
    joined = whole(joined)
    if is_by_feature:
        joined = joined.reshape(columns, batch, width).swapaxes(0, 1)
    joined = joined.reshape(batch, columns * width)
    results = jax.lax.split(joined, [count * width for count in counts], axis=1)
    return [
        split_like(result.reshape(*x.shape, width), x.array)
        for result, x in zip(results, features, strict=True)
    ]


def _as_tensor_if_symbolic(feature: Feature) -> Feature:
    """The slots of an array's example are numbered while tracing, so their number must be known."""
    if feature.is_sparse or not is_symbolic(*feature.array.shape[1:]):
        return feature
    ids, weights = SparseTensor.from_padded(feature.array), jax.tree.map(jnp.ravel, feature.weights)
    return dataclasses.replace(feature, ids=ids, weights=weights)


# For each slot: its row in the stack, its row in the result, and its weight.
_Slots = tuple[Array, Array, Array | None]


def _weights(feature: Feature, ids: Array, dtype: np.dtype | None) -> Array:
    given = feature.weights
    return jnp.ones(ids.shape, dtype) if given is None else given.astype(dtype)


def _sparse_slots(
    stack: Stack, feature: Feature, first: int, strides: tuple[int, int], dtype: np.dtype | None
) -> _Slots:
    """`strides` are the result's rows from one example to the next, and from one column."""
    tensor, shape = cast(SparseTensor, feature.ids), feature.shape
    inner = flatten_coordinates(tensor.indices[:, 1 : len(shape)], shape[1:])
    bags = tensor.indices[:, 0] * strides[0] + (first + inner) * strides[1]
    bags = jnp.where(tensor.entry_mask() & (inner >= 0), bags, PADDING).astype(np.int32)
    weights = None if dtype is None else _weights(feature, tensor.values, dtype)
    return stack.rows_of(tensor.values, feature.table), bags, weights


def _dense_slots(
    stack: Stack, placed: list[tuple[Feature, int]], columns: int, dtype: np.dtype | None
) -> _Slots:
    """Example by example, which is the order of the result, so the kernel need not sort."""
    ids, weights, tables, bags = [], [], [], []
    for feature, first in placed:
        ids.append(_by_example(feature, feature.array, PADDING))
        if dtype is not None:
            weights.append(_by_example(feature, _weights(feature, feature.array, dtype), 0))
        tables += [feature.table] * ids[-1].shape[1]
        bags += [first + slot // feature.bag_length for slot in range(ids[-1].shape[1])]
    with jax.numpy_dtype_promotion("standard"):
        rows = stack.rows_of(jnp.concatenate(ids, axis=1), np.array([tables], int))
    examples = jnp.arange(rows.shape[0], dtype=np.int32)[:, None]
    return (
        rows.ravel(),
        (examples * columns + np.array([bags], np.int32)).ravel(),
        jnp.concatenate(weights, axis=1).ravel() if weights else None,
    )


def _by_example(feature: Feature, array: Array, padding: int) -> Array:
    """`[batch, slots]`, with a sequence cut or padded to its length."""
    if length := feature.sequence_length:
        widths = [(0, 0, 0)] * (array.ndim - 1) + [(0, length - array.shape[-1], 0)]
        array = jax.lax.pad(array, jnp.asarray(padding, array.dtype), widths)
    return jax.lax.collapse(array, 1)
