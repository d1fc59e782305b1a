"""What the kernels that pass messages along a pattern share: their batching, and their limits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import PyTree
from jsparse._core.dimensions import is_symbolic
from jsparse._core.indexing import PADDING, in_range
from jsparse._core.mesh import axes_of_batch, split_as, whole
from jsparse._core.primitive import Version
from jsparse.kernels.compress.kernel import CompressedRows, compress_natively
from jsparse.kernels.products.pattern import Pattern, fold_batch, with_batch
from jsparse.kernels.shared.kernel import Kernel


class MessageKernel(Kernel):
    """A kernel that takes arrays and then a pattern, with the parameters `num_rows` and `num_cols`.

    Each array and each result has a row for every slot, row or column of the pattern. If the kernel
    `has_heads`, their second axis is that of the heads. The first array's dtype is that of all
    numbers. The native version gets float32 or float64, int32 ids, and nothing empty.
    """

    def __init__(
        self,
        name: str,
        *,
        result_types: Callable[..., PyTree],
        xla: Version,
        native: Version,
        has_heads: bool = False,
        platforms: Sequence[str] = ("cpu",),
    ) -> None:
        native = functools.partial(_where_possible, native, xla)
        super().__init__(
            name, result_types=result_types, xla=xla, native=native, platforms=platforms
        )
        self._has_heads = has_heads
        self.define_batching(self._batch)

    def _batch(self, size: int, operands: PyTree, batched: PyTree, **params: Any) -> PyTree:
        if size == 0:
            return self._batch_in_a_loop(size, operands, batched, **params)
        results = self._as_one(size, whole(operands), batched, **params)
        return jax.tree.map(lambda x: split_as(x, axes_of_batch(operands, batched)), results)

    def _as_one(self, size: int, operands: PyTree, batched: PyTree, **params: Any) -> PyTree:
        """A batch becomes more heads of a pattern that it shares, or else a block-diagonal one."""
        pattern, in_pattern = operands[-1], batched[-1]
        arrays = jax.tree.map(functools.partial(with_batch, size=size), operands[:-1], batched[:-1])
        if self._has_heads and not any(jax.tree.leaves(in_pattern)):
            wide = jax.tree.map(lambda x: lax.collapse(jnp.moveaxis(x, 0, 1), 1, 3), arrays)
            results = self(*wide, pattern, **params)
            return jax.tree.map(lambda x: jnp.moveaxis(_split(x, 1, size), 1, 0), results)
        rows, cols = (with_batch(pattern[i], in_pattern[i], size) for i in range(2))
        return as_blocks(self, arrays, Pattern(rows, cols), **params)


def as_blocks(
    run: Callable[..., PyTree],
    arrays: PyTree,
    pattern: Pattern,
    *,
    num_rows: int,
    num_cols: int,
    **params: Any,
) -> PyTree:
    """Runs a batch, which is the first axis of everything, as one block-diagonal matrix."""
    rows, cols = pattern.spelled_out()
    size = rows.shape[0]
    results = run(
        *jax.tree.map(lambda x: lax.collapse(x, 0, 2), arrays),
        Pattern(fold_batch(rows, num_rows), fold_batch(cols, num_cols)),
        num_rows=size * num_rows,
        num_cols=size * num_cols,
        **params,
    )
    return jax.tree.map(lambda x: _split(x, 0, size), results)


def _split(x: Array, axis: int, size: int) -> Array:
    return x.reshape(*x.shape[:axis], size, x.shape[axis] // size, *x.shape[axis + 1 :])


def _where_possible(
    native: Version, xla: Version, platform: str, *operands: PyTree, **params: Any
) -> PyTree:
    *arrays, pattern = operands
    shape = params["num_rows"], params["num_cols"]
    is_empty = 0 in (pattern.capacity, *shape, *(x.size for x in jax.tree.leaves(arrays)))
    is_unbounded = is_symbolic(*shape) or max(shape) >= 2**31 - 1
    if is_empty or is_unbounded or arrays[0].dtype not in (np.float32, np.float64):
        return xla(platform, *operands, **params)
    return native(platform, *arrays, _with_int32(pattern, *shape), **params)


def _with_int32(pattern: Pattern, num_rows: int, num_cols: int) -> Pattern:
    def narrowed(ids: Array, bound: int) -> Array:
        if ids.dtype == np.int32:
            return ids
        return jnp.where(in_range(ids, bound), ids, PADDING).astype(np.int32)

    by_row = pattern.by_row
    by_row = by_row and by_row._replace(sources=narrowed(by_row.sources, num_cols))
    rows, cols = pattern.spelled_out()
    return Pattern(narrowed(rows, num_rows), narrowed(cols, num_cols), by_row)


def rows_on_cpu(pattern: Pattern, num_rows: int, num_cols: int) -> CompressedRows:
    """The compressed rows, for a native version. XLA sorts once for all that share a pattern."""
    return pattern.by_row or compress_natively(
        "cpu", *pattern.spelled_out(), num_rows=num_rows, num_cols=num_cols
    )
