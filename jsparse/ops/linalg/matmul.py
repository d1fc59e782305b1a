"""Products of a sparse and a dense array, and dense products sampled at a pattern."""

import math
from collections.abc import Sequence
from typing import Literal, TypeVar, get_args, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import ArrayLike, PyTree, Shape
from jsparse._core.checks import (
    as_dense,
    as_operand,
    as_sparse,
    is_any_sparse,
    require_choice,
    require_real,
)
from jsparse._core.dtypes import product_dtype, summable_as
from jsparse._core.implementation import Implementation, use_implementation
from jsparse._core.indexing import flatten_coordinates
from jsparse._core.round_sizes import at_round_sizes
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.group.kernel import group
from jsparse.kernels.products.kernel import sddmm
from jsparse.kernels.products.pattern import Pattern
from jsparse.ops.linalg.heads import matmul_by_head, sample_by_head
from jsparse.ops.linalg.messages import Reduction, reduce_messages
from jsparse.ops.tensor.ordering import is_known_sorted, pattern_of, transpose

SameKind = TypeVar("SameKind", SparseTensor, Array)


def sparse_dense_matmul(
    sp_a: SparseTensor | ArrayLike,
    b: SparseTensor | ArrayLike,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    *,
    reduce: Reduction = "sum",
    head_values: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`sp_a @ b` as a dense array, where exactly one of the two is a `SparseTensor`.

    Vectors and batch dimensions work as in `jnp.matmul`. bfloat16 and float16 are summed in
    float32, and narrow integers widen as in `jnp.sum`. Rows of the dense operand that no entry
    refers to are never read. Both operands are differentiable; `jsparse.prepare` speeds up a matrix
    that is used many times.

    Args:
        sp_a: `[..., m, k]` or `[k]`.
        b: `[..., k, n]` or `[k]`.
        adjoint_a: Use the conjugate transpose of `sp_a`.
        adjoint_b: Use the conjugate transpose of `b`.
        reduce: What becomes of the products `value * b[column]` of a row's slots: their "sum",
            "mean", "max" or "min". Each slot counts alone, even a stored zero or a duplicate, and
            an empty row gives zeros. Ties share the gradient equally. If it is `b` that is sparse,
            the slots of each of its columns are reduced.
        head_values: For attention with several heads: `[sp_a.capacity, heads]`, in place of the
            values of the matrix `sp_a`. Each head then has a product of its own: `b` is
            `[k, heads, n]`, and the result is `[m, heads, n]`.
        implementation: Forces the "xla" or the "native" kernels.

    Examples:
        >>> a = jsparse.SparseTensor([[0, 1]], [2.0], (2, 2))
        >>> print(jsparse.sparse_dense_matmul(a, jnp.array([[1.0, 2.0], [3.0, 4.0]])))
        [[6. 8.]
         [0. 0.]]
        >>> edges = jsparse.SparseTensor([[0, 0], [0, 1]], [1.0, 1.0], (2, 2))
        >>> print(jsparse.sparse_dense_matmul(edges, jnp.array([-5.0, -3.0]), reduce="max"))
        [-3.  0.]
    """
    require_choice(reduce, get_args(Reduction), "reduce")
    if is_any_sparse(sp_a) and is_any_sparse(b):
        raise TypeError(
            "`sp_a` and `b` are both sparse, but one must be dense. Use sparse_sparse_matmul."
        )
    sp_a = as_dense(sp_a, "sp_a") if is_any_sparse(b) else as_sparse(sp_a, "sp_a")
    b = as_operand(b, "b")
    values = None if head_values is None else as_dense(head_values, "head_values")
    if reduce in ("max", "min"):
        require_real(*((sp_a, "sp_a") if values is None else (values, "head_values")))
        require_real(b, "b")
    with use_implementation(implementation):
        if values is not None:
            return matmul_by_head(sp_a, values, b, bool(adjoint_a), bool(adjoint_b), reduce)
        product_shape(_flipped(sp_a.shape, adjoint_a), _flipped(b.shape, adjoint_b), "sp_a", "b")
        return _matmul(sp_a, b, bool(adjoint_a), bool(adjoint_b), reduce)


def _flipped(shape: Shape, flip: bool) -> Shape:
    return (*shape[:-2], *shape[-2:][::-1]) if flip else shape


def product_shape(
    left: tuple[int, ...], right: tuple[int, ...], left_name: str, right_name: str
) -> Shape:
    """The shape of `jnp.matmul` for operands of these shapes, or an error that names them."""
    problem = (
        f"Cannot multiply `{left_name}` of shape {left} by `{right_name}` of shape {right} "
        "(both after any transposition)"
    )
    if not left or not right:
        raise ValueError(f"{problem}: a scalar has no matrix product. Use `*`.")
    if left[-1] != right[-2:][0]:
        raise ValueError(f"{problem}: the inner lengths {left[-1]} and {right[-2:][0]} differ.")
    try:
        batch = jnp.broadcast_shapes(left[:-2], right[:-2])
    except ValueError:
        raise ValueError(f"{problem}: their batch dimensions do not broadcast.") from None
    return (*batch, *left[-2:-1], *right[1:][-1:])


def matrix_transpose(x: SameKind, conjugate: bool = False) -> SameKind:
    """Swaps the last two axes of a sparse or dense array. A vector has none to swap."""
    axes = _flipped(tuple(range(x.ndim)), True)
    if isinstance(x, SparseTensor):
        return transpose(x.with_values(x.values.conj()) if conjugate else x, axes)
    return jnp.transpose(x.conj() if conjugate else x, axes)


@at_round_sizes("dense")
@jax.jit(static_argnums=(2, 3, 4))
def _matmul(a: PyTree, b: PyTree, adjoint_a: bool, adjoint_b: bool, reduce: Reduction) -> Array:
    a = matrix_transpose(a, conjugate=True) if adjoint_a else a
    b = matrix_transpose(b, conjugate=True) if adjoint_b else b
    if isinstance(a, SparseTensor):
        return _sparse_times_dense(a, b, reduce)
    product = _sparse_times_dense(matrix_transpose(b), matrix_transpose(a), reduce)
    return matrix_transpose(product) if a.ndim > 1 and b.ndim > 1 else product


def _sparse_times_dense(a: SparseTensor, b: Array, reduce: Reduction) -> Array:
    dtype = product_dtype(a.values, b)
    if a.ndim == 2 and b.ndim <= 2:
        return reduce_messages(a.values, b, pattern_of(a), a.shape[0], dtype, reduce)
    shape = product_shape(a.shape, b.shape, "sp_a", "b")
    if b.ndim <= 2:
        rows = flatten_coordinates(a.indices[:, :-1], a.shape[:-1])
        pattern = Pattern(rows, a.indices[:, -1])
        out = reduce_messages(a.values, b, pattern, math.prod(a.shape[:-1]), dtype, reduce)
        return out.reshape(shape)
    return _batched_product(a, b, dtype, reduce).reshape(shape)


def _batched_product(a: SparseTensor, b: Array, dtype: np.dtype, reduce: Reduction) -> Array:
    """One product for the whole batch. Where only `b` has a batch axis, its rows get wider."""
    rank = max(a.ndim, b.ndim)
    b = jnp.expand_dims(b, tuple(range(rank - b.ndim)))
    shape = (1,) * (rank - a.ndim) + a.shape
    wide = [axis for axis in range(rank - 2) if shape[axis] == 1]
    tall = [axis for axis in range(rank) if axis not in wide][:-1]
    axes = [*tall, *wide, rank - 1]
    x = jax.lax.collapse(b.transpose(axes), 0, len(tall))
    if a.ndim == 2:
        pattern = pattern_of(a)
    else:
        indices = jnp.pad(a.indices, ((0, 0), (rank - a.ndim, 0)))
        rows = flatten_coordinates(indices[:, :-1], shape[:-1])
        pattern = Pattern(rows, _broadcast_rows(indices, rank - 1, (*b.shape[:-1],), wide))
    out = reduce_messages(a.values, x, pattern, math.prod(shape[:-1]), dtype, reduce)
    out = out.reshape(*(shape[axis] for axis in tall), *x.shape[1:])
    return out.transpose(np.argsort(axes).tolist())


def _broadcast_rows(indices: Array, last: int, shape: Shape, skipped: Sequence[int] = ()) -> Array:
    """Each slot's row in a `[*batch, rows]` stack of matrices, whose batch is broadcast.

    The row within a matrix is the coordinate on axis `last`. `skipped` batch axes are not stacked.
    """
    first = indices.shape[1] - len(shape) - 1
    kept = [axis for axis in range(len(shape) - 1) if shape[axis] != 1 and axis not in skipped]
    columns = np.array([*(first + axis for axis in kept), last])
    return flatten_coordinates(indices[:, columns], (*(shape[axis] for axis in kept), shape[-1]))


@overload
def sampled_matmul(
    a: ArrayLike,
    b: ArrayLike,
    pattern: SparseTensor,
    *,
    transpose_a: bool = ...,
    transpose_b: bool = ...,
    heads: Literal[False] = ...,
    implementation: Implementation | None = ...,
) -> SparseTensor: ...
@overload
def sampled_matmul(
    a: ArrayLike,
    b: ArrayLike,
    pattern: SparseTensor,
    *,
    transpose_a: bool = ...,
    transpose_b: bool = ...,
    heads: Literal[True],
    implementation: Implementation | None = ...,
) -> Array: ...
def sampled_matmul(
    a: ArrayLike,
    b: ArrayLike,
    pattern: SparseTensor,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    heads: bool = False,
    implementation: Implementation | None = None,
) -> SparseTensor | Array:
    """`a @ b`, computed only where `pattern` has entries.

    The result has the slots of `pattern`, whose values are ignored. Of several slots with one
    coordinate the first gets the product and the others zero, so that they add up to it.

    Args:
        a: `[..., m, k]`.
        b: `[..., k, n]`. It is fastest to pass `[..., n, k]` with `transpose_b=True`.
        pattern: `[..., m, n]`. The batch dimensions of `a` and `b` broadcast to its own.
        transpose_a: Use the transpose of `a`.
        transpose_b: Use the transpose of `b`.
        heads: `a` and `b` are a matrix for each head, with the heads as their middle axis, and
            `pattern` is a matrix. The result is then an array `[pattern.capacity, heads]`, as
            `graph.attend` takes it. Every slot gets its products, duplicates too; padding gets 0.
        implementation: Forces the "xla" or the "native" kernels.

    Examples:
        >>> nodes = jnp.array([[1.0, 2.0], [3.0, 4.0]])
        >>> edges = jsparse.SparseTensor([[0, 1]], [1.0], (2, 2))
        >>> jsparse.sampled_matmul(nodes, nodes, edges, transpose_b=True)
        SparseTensor(float32[2, 2], capacity=1, {(0, 1): 11.0})
        >>> nodes = nodes[:, :, None]  # Two heads of one number each.
        >>> print(jsparse.sampled_matmul(nodes, nodes, edges, transpose_b=True, heads=True))
        [[3. 8.]]
    """
    a, b = as_dense(a, "a", min_rank=2), as_dense(b, "b", min_rank=2)
    target = (pattern := as_sparse(pattern, "pattern")).shape
    if heads:
        with use_implementation(implementation):
            return sample_by_head(a, b, pattern, bool(transpose_a), bool(transpose_b))
    if len(target) == 2 and a.ndim == b.ndim == 3:
        raise ValueError(
            f"`a` and `b` have the shapes {a.shape} and {b.shape}, but `pattern` is a matrix. If "
            "their middle axis is that of heads, pass heads=True."
        )
    shape = product_shape(_flipped(a.shape, transpose_a), _flipped(b.shape, transpose_b), "a", "b")
    batches = zip(shape[-3::-1], target[-3::-1], strict=False)
    if (
        shape[-2:] != target[-2:]
        or len(shape) > len(target)
        or any(n not in (1, m) for n, m in batches)
    ):
        raise ValueError(f"`a @ b` has shape {shape}, which does not match `pattern`'s {target}.")
    with use_implementation(implementation):
        return pattern.with_values(_sample(a, b, pattern, bool(transpose_a), bool(transpose_b)))


@at_round_sizes("slots")
@jax.jit(static_argnums=(3, 4))
def _sample(
    a: Array, b: Array, pattern: SparseTensor, transpose_a: bool, transpose_b: bool
) -> Array:
    dtype = product_dtype(a, b)
    a = summable_as(a.mT if transpose_a else a, dtype)
    b = summable_as(b if transpose_b else b.mT, dtype)
    rows = _broadcast_rows(pattern.indices, pattern.ndim - 2, a.shape[:-1])
    cols = _broadcast_rows(pattern.indices, pattern.ndim - 1, b.shape[:-1])
    # A prepared pattern is a matrix, so neither operand has a batch.
    slots = pattern_of(pattern) if pattern.is_prepared else Pattern(rows, cols)
    dots = sddmm(jax.lax.collapse(a, 0, a.ndim - 1), jax.lax.collapse(b, 0, b.ndim - 1), slots)
    return jnp.where(_is_first_at_coordinate(pattern), dots, 0).astype(dtype)


def _is_first_at_coordinate(tensor: SparseTensor) -> Array:
    def differs_from_previous(keys: Array) -> Array:
        return (keys != jnp.roll(keys, 1, axis=0)).any(axis=1) | (jnp.arange(keys.shape[0]) == 0)

    if is_known_sorted(tensor):
        return tensor.entry_mask() & differs_from_previous(tensor.indices)
    groups = group(tensor.indices, tensor.shape)
    is_first = (groups.numbers >= 0) & differs_from_previous(groups.numbers[:, None])
    return jnp.zeros_like(is_first).at[groups.order].set(is_first, unique_indices=True)
