"""Segment reductions of selected rows: a gather and a segment sum in one pass."""

import jax
from jax import Array

from jsparse._core.aliases import ArrayLike
from jsparse._core.checks import as_ids
from jsparse._core.implementation import Implementation, use_implementation
from jsparse._core.mesh import split_as
from jsparse.ops.embedding.pooling import pool
from jsparse.ops.embedding.segments import as_segments
from jsparse.ops.embedding.table import TableLike, as_table


def sparse_segment_sum(
    data: TableLike,
    indices: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    sparse_gradient: bool = False,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """`segment_sum(data[indices], segment_ids)`, without writing out `data[indices]`.

    This is `tf.sparse.segment_sum`. A segment without rows is zero.

    Args:
        data: `[rows, ...]`.
        indices: `[n]` rows of `data`. A negative one is padding. A too-large one raises, or
            reads as zero if it is traced.
        segment_ids: `[n]` segments, in any order. A negative one is padding.
        num_segments: Static. By default the largest id plus one, which is unknown under `jit`.
        sparse_gradient: Has no effect: `jsparse.grad` gives a sparse gradient, `jax.grad` a dense.
        implementation: Forces the "xla" or the "native" kernels.

    Examples:
        >>> print(jsparse.sparse_segment_sum([1.0, 2.0, 4.0], [2, 2, 0], [0, 0, 2], 4))
        [8. 0. 1. 0.]
    """
    return _reduce("sum", data, indices, segment_ids, num_segments, implementation)


def sparse_segment_mean(
    data: TableLike,
    indices: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    sparse_gradient: bool = False,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """`segment_mean(data[indices], segment_ids)`. See `sparse_segment_sum`.

    Examples:
        >>> print(jsparse.sparse_segment_mean([1.0, 2.0, 4.0], [1, 2], [0, 0], 2))
        [3. 0.]
    """
    return _reduce("mean", data, indices, segment_ids, num_segments, implementation)


def sparse_segment_sqrt_n(
    data: TableLike,
    indices: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    sparse_gradient: bool = False,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """`segment_sqrt_n(data[indices], segment_ids)`. See `sparse_segment_sum`.

    Examples:
        >>> print(jsparse.sparse_segment_sqrt_n([1.0, 3.0], [0, 0, 0, 1], [0, 0, 0, 0], 1))
        [3.]
    """
    return _reduce("sqrtn", data, indices, segment_ids, num_segments, implementation)


def _reduce(
    combiner: str,
    data: TableLike,
    indices: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None,
    implementation: Implementation | None,
) -> Array:
    table = as_table(data, "data")
    ids = as_ids(indices, table.shape[0], "indices", "the number of rows of `data`")
    segments, count = as_segments(segment_ids, num_segments)
    if ids.ndim != 1 or ids.shape != segments.shape:
        raise ValueError(
            f"`indices` has shape {ids.shape} and `segment_ids` has shape {segments.shape}, but "
            "they must be vectors of one length."
        )
    with use_implementation(implementation):
        return split_as(_pool(table, ids, segments, None, count, combiner))


_pool = jax.jit(pool, static_argnums=(4, 5))
