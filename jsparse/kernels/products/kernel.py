"""spmm and sddmm as primitives. They are each other's transposes, which gives every derivative."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import DTypeLike, PyTree
from jsparse._core.capacity import require_countable
from jsparse._core.dimensions import exceeds
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.mesh import MeshAxes, axes_of, axes_of_batch, explicit_mesh, split_as
from jsparse.kernels.compress.kernel import CompressedRows
from jsparse.kernels.products.heads import sddmm_by_head, spmm_by_head
from jsparse.kernels.products.pattern import Pattern, fold_batch, with_batch
from jsparse.kernels.products.sddmm import sddmm_natively, sddmm_with_xla
from jsparse.kernels.products.sharded import sddmm_type, sharded_sddmm, sharded_spmm, spmm_type
from jsparse.kernels.products.spmm import spmm_natively, spmm_with_xla
from jsparse.kernels.shared.kernel import Kernel


def spmm(
    weights: Array | None,
    x: Array,
    pattern: Pattern,
    num_rows: int,
    dtype: DTypeLike | None = None,
    row_axes: MeshAxes = (),
    is_rounded: bool = False,
) -> Array:
    """`out[rows[k]] += weights[k] * x[cols[k]]`, of shape `[num_rows, *x.shape[1:]]`.

    Padding adds nothing. `weights` of None means ones. Sums are kept in the accumulator dtype of
    `x`; `dtype` is any that has the same accumulator, and by default that of `x`. On a mesh,
    `row_axes` split the result's rows. If it `is_rounded`, a float32 `x` is read as if it had been
    cast to bfloat16.
    """
    require_countable(pattern.capacity)
    if weights is not None:
        weights = weights.astype(accumulator_dtype(x.dtype))
    dtype = np.dtype(x.dtype if dtype is None else dtype)
    pattern = pattern.with_one_dtype()
    params = {"num_rows": num_rows, "dtype": dtype, "row_axes": row_axes, "is_rounded": is_rounded}
    return spmm_kernel(weights, x, pattern, **params)


def sddmm(a: Array, b: Array, pattern: Pattern) -> Array:
    """`out[k] = sum(a[rows[k]] * b[cols[k]])`, in the accumulator dtype that `a` and `b` share."""
    require_countable(pattern.capacity)
    return sddmm_kernel(a, b, pattern.with_one_dtype())


def gather_rows(x: Array, ids: Array, fusible: bool = True) -> Array:
    """`x[ids]`, with zeros for ids out of range. Its gradient is summed by spmm.

    XLA fuses its own gather into the consumers, which is slow if they merge the result's axes.
    Unless it is `fusible`, the native kernel runs instead; that skips the ids out of range.
    """
    flat = split_as(ids, *axes_of(ids)[:1]).reshape(ids.size)
    compressed = None
    if not fusible:
        compressed = CompressedRows(jnp.arange(ids.size + 1, dtype=np.int32), flat, None)
    rows = spmm(None, x, Pattern(None, flat, compressed), ids.size)
    return rows.reshape(*ids.shape, *x.shape[1:])


def sum_by_row(x: Array, rows: Array, num_rows: int, dtype: DTypeLike | None = None) -> Array:
    """`out[rows[k]] += x[k]`."""
    return spmm(None, x, Pattern(rows, None), num_rows, dtype)


def _transpose_spmm(
    which: int,
    cotangent: Array,
    weights: Array | None,
    x: Array,
    pattern: Pattern,
    *,
    is_rounded: bool,
    **_: object,
) -> Array:
    if which == 0:
        return sddmm(cotangent, x.astype(jnp.bfloat16) if is_rounded else x, pattern)
    return spmm(weights, cotangent, pattern.transposed(), x.shape[0], x.dtype, axes_of(x)[0])


def _transpose_sddmm(which: int, cotangent: Array, a: Array, b: Array, pattern: Pattern) -> Array:
    if which == 0:
        return spmm(cotangent, b, pattern, a.shape[0], a.dtype, axes_of(a)[0])
    return spmm(cotangent, a, pattern.transposed(), b.shape[0], b.dtype, axes_of(b)[0])


# Under `vmap` the examples' entries are put end to end, or become heads if they share a pattern.
# An unbatched table is never copied.


def _are_heads(pattern: Pattern, in_pattern: Pattern, *arrays: Array) -> bool:
    """Whether these batches go through one pattern, which reads enough of them to move the axis."""
    is_shared = not any(jax.tree.leaves(in_pattern))
    if not is_shared or pattern.rows is None or pattern.cols is None or explicit_mesh(arrays):
        return False
    return all(exceeds(pattern.capacity + 1, x.shape[1]) for x in arrays)


def _as_heads(x: Array) -> Array:
    """`[rows, batch, depth]`, in the dtype of its sums."""
    flat = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    return jnp.moveaxis(flat, 0, 1).astype(accumulator_dtype(x.dtype))


def _fold_side(
    size: int, x: Array, x_batched: bool, ids: Array | None, ids_batched: bool
) -> tuple[Array, Array | None]:
    """A dense operand and the ids that read it, with the batch folded into the entries."""
    if ids is None and x_batched:
        return lax.collapse(x, 0, 2), None
    if ids is None:
        return x, jnp.tile(jnp.arange(x.shape[0], dtype=np.int32), size)
    ids = with_batch(ids, ids_batched, size)
    if x_batched:
        return lax.collapse(x, 0, 2), fold_batch(ids, x.shape[1])
    return x, ids.reshape(ids.size)


def _batch_spmm(
    size: int,
    operands: PyTree,
    batched: PyTree,
    *,
    num_rows: int,
    dtype: DTypeLike,
    row_axes: MeshAxes,
    is_rounded: bool,
) -> Array:
    (weights, x, pattern), (weights_batched, x_batched, in_pattern) = operands, batched
    shares_matrix = not weights_batched and not any(jax.tree.leaves(in_pattern))
    # Wider rows are cheaper than more entries.
    if shares_matrix and exceeds(pattern.capacity + 1, x.shape[1]):
        wide = spmm(weights, jnp.moveaxis(x, 0, 1), pattern, num_rows, dtype, row_axes, is_rounded)
        return jnp.moveaxis(wide, 1, 0)
    if weights_batched and x_batched and not is_rounded and _are_heads(pattern, in_pattern, x):
        out = jnp.moveaxis(spmm_by_head(weights.T, _as_heads(x), pattern, num_rows), 1, 0)
        return out.reshape(size, num_rows, *x.shape[2:]).astype(dtype)
    if weights is not None:
        weights = lax.collapse(with_batch(weights, weights_batched, size), 0, 2)
    x, cols = _fold_side(size, x, x_batched, pattern.cols, in_pattern.cols)
    rows = pattern.rows
    if rows is not None:
        rows = fold_batch(with_batch(rows, in_pattern.rows, size), num_rows)
    out = spmm(weights, x, Pattern(rows, cols), size * num_rows, dtype, is_rounded=is_rounded)
    out = out.reshape(size, num_rows, *x.shape[1:])
    others = [row_axes or axes_of(out)[1], *axes_of(out)[2:]]
    free = tuple(name for name in axes_of_batch(operands, batched) if name not in sum(others, ()))
    return split_as(out, free, *others)


def _batch_sddmm(size: int, operands: PyTree, batched: PyTree) -> Array:
    (a, b, pattern), (a_batched, b_batched, in_pattern) = operands, batched
    if a_batched and b_batched and _are_heads(pattern, in_pattern, a, b):
        return sddmm_by_head(_as_heads(a), _as_heads(b), pattern).T
    a, rows = _fold_side(size, a, a_batched, pattern.rows, in_pattern.rows)
    b, cols = _fold_side(size, b, b_batched, pattern.cols, in_pattern.cols)
    return sddmm(a, b, Pattern(rows, cols)).reshape(size, pattern.capacity)


spmm_kernel = Kernel("spmm", result_types=spmm_type, xla=spmm_with_xla, native=spmm_natively)
spmm_kernel.define_bilinear(_transpose_spmm)
spmm_kernel.define_batching(_batch_spmm)
spmm_kernel.define_sharding(sharded_spmm)

sddmm_kernel = Kernel("sddmm", result_types=sddmm_type, xla=sddmm_with_xla, native=sddmm_natively)
sddmm_kernel.define_bilinear(_transpose_sddmm)
sddmm_kernel.define_batching(_batch_sddmm)
sddmm_kernel.define_sharding(sharded_sddmm)
