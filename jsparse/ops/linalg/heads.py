"""Products with a value for each slot and head. Their dense operands have heads in the middle."""

import jax
from jax import Array

from jsparse._core.dtypes import product_dtype
from jsparse._core.tensor import SparseTensor
from jsparse.ops.linalg.messages import Reduction, dots_by_head, reduce_messages
from jsparse.ops.tensor.ordering import pattern_of


@jax.jit(static_argnums=(3, 4, 5))
def matmul_by_head(
    a: SparseTensor | Array,
    values: Array,
    b: Array,
    adjoint_a: bool,
    adjoint_b: bool,
    reduce: Reduction,
) -> Array:
    """`sparse_dense_matmul` with `head_values`."""
    if not isinstance(a, SparseTensor) or a.ndim != 2:
        raise ValueError(
            f"`head_values` needs `sp_a` to be a sparse matrix, but it is a {type(a).__name__} of "
            f"shape {a.shape}. For a batch of matrices use jax.vmap."
        )
    pattern, (rows, cols) = pattern_of(a), a.shape
    if adjoint_a:
        pattern, rows, cols, values = pattern.transposed(), cols, rows, values.conj()
    b = b.T.conj() if adjoint_b else b
    if b.ndim != 3 or b.shape[0] != cols or values.shape != (a.capacity, b.shape[1]):
        raise ValueError(
            f"`head_values` has shape {values.shape} and `b` has {b.shape} (after any "
            f"transposition), but they must be [{a.capacity}, heads] and [{cols}, heads, n]: a row "
            "for each slot of `sp_a`, and one for each of its columns."
        )
    dtype = product_dtype(values, b)
    return reduce_messages(values, b, pattern, rows, dtype, reduce)


@jax.jit(static_argnums=(3, 4))
def sample_by_head(
    a: Array, b: Array, pattern: SparseTensor, transpose_a: bool, transpose_b: bool
) -> Array:
    """`sampled_matmul` with `heads`."""
    left, right = a.T if transpose_a else a, b if transpose_b else b.T
    shape = (left.shape[0], right.shape[0])
    if left.ndim != 3 or left.shape[1:] != right.shape[1:] or pattern.shape != shape:
        raise ValueError(
            f"`a`, `b` and `pattern` have the shapes {left.shape}, {right.shape[::-1]} and "
            f"{pattern.shape} (after any transposition), but with heads they must be "
            "[m, heads, k], [k, heads, n] and [m, n]. For a `b` of [n, heads, k], pass "
            "transpose_b=True."
        )
    return dots_by_head(left, right, pattern_of(pattern), product_dtype(a, b))
