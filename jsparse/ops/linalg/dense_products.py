"""Products of dense arrays that skip work: at their zeros, or outside a pattern."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import ArrayLike, DTypeLike, Scalar, Shape
from jsparse._core.checks import as_dense, as_scalar
from jsparse._core.dimensions import as_shape
from jsparse._core.dtypes import accumulator_dtype, product_dtype
from jsparse._core.implementation import Implementation, use_implementation
from jsparse._core.indexing import as_indices, is_concrete
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.skipping.kernel import OperandSpec, skipping_matmul
from jsparse.ops.linalg.matmul import product_shape, sampled_matmul


def sparse_matmul(
    a: ArrayLike,
    b: ArrayLike,
    transpose_a: bool = False,
    transpose_b: bool = False,
    a_is_sparse: bool = False,
    b_is_sparse: bool = False,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """`a @ b` in float32, for dense matrices that may hold many zeros, such as a ReLU's output.

    The last two flags are hints. On the CPU each call estimates the share of zeros in a hinted
    matrix, and skips them if that is faster than the dense product; so does the backward pass.
    For finite inputs only the rounding can differ, and zeros get their true gradient.

    Args:
        a: `[m, k]`, float32 or bfloat16.
        b: `[k, n]`, float32 or bfloat16.
        transpose_a: Use the transpose of `a`.
        transpose_b: Use the transpose of `b`.
        a_is_sparse: `a` may be mostly zeros.
        b_is_sparse: `b` may be mostly zeros.
        implementation: Forces the "xla" or the "native" kernels.

    Examples:
        >>> hidden = jax.nn.relu(jnp.array([[-1.0, 2.0]]))
        >>> print(jsparse.sparse_matmul(hidden, jnp.ones((2, 2)), a_is_sparse=True))
        [[2. 2.]]
    """
    a, b = _as_matrix(a, "a"), _as_matrix(b, "b")
    left = OperandSpec(0 if transpose_a else 1, bool(a_is_sparse))
    right = OperandSpec(1 if transpose_b else 0, bool(b_is_sparse))
    shapes = (
        (a.shape[left.outer], a.shape[left.inner]),
        (b.shape[right.inner], b.shape[right.outer]),
    )
    product_shape(*shapes, "a", "b")
    with use_implementation(implementation):
        return _product(a, b, left, right)


def _as_matrix(value: ArrayLike, name: str) -> Array:
    matrix = as_dense(value, name)
    if matrix.ndim != 2:
        raise ValueError(f"`{name}` has shape {matrix.shape}, but must be a matrix. Use jax.vmap.")
    if matrix.dtype not in (np.float32, jnp.bfloat16):
        raise TypeError(
            f"`{name}` has dtype {matrix.dtype}, but must be float32 or bfloat16. "
            "Convert it with astype, or use jnp.matmul."
        )
    return matrix


_product = jax.jit(skipping_matmul, static_argnums=(2, 3))


def sampled_addmm(
    indices: ArrayLike,
    values: ArrayLike,
    dense_shape: Sequence[int],
    mat1: ArrayLike,
    mat2: ArrayLike,
    beta: Scalar = 1.0,
    alpha: Scalar = 1.0,
    output_type: DTypeLike | None = None,
) -> tuple[Array, Array, tuple[int, ...]]:
    """`beta * matrix + alpha * (mat1 @ mat2)`, only at the entries of a sparse matrix.

    This is TensorFlow's form, on the parts of a matrix; `sampled_matmul` takes a `SparseTensor`.

    Args:
        indices: `[..., slots, 2]` coordinates. Leading axes are a batch, which all arrays share.
        values: `[..., slots]`.
        dense_shape: `(m, n)`.
        mat1: `[..., m, k]`.
        mat2: `[..., k, n]`.
        beta: Scales the matrix.
        alpha: Scales the product, which counts once at a repeated coordinate.
        output_type: The result's dtype. By default that of the inputs; narrow integers widen.

    Returns:
        `(indices, new_values, dense_shape)`.

    Examples:
        >>> x = jnp.array([[1.0, 2.0], [3.0, 4.0]])
        >>> print(jsparse.sampled_addmm([[0, 1]], [0.5], (2, 2), x, x)[1])
        [10.5]
    """
    shape, values = as_shape(dense_shape), as_dense(values, "values", min_rank=1)
    mat1, mat2 = as_dense(mat1, "mat1", min_rank=2), as_dense(mat2, "mat2", min_rank=2)
    batch, checked = values.shape[:-1], as_indices(indices, "indices")
    inner = mat1.shape[-1:]
    expected = [(*values.shape, 2), (*batch, *shape[:1], *inner), (*batch, *inner, *shape[1:])]
    if len(shape) != 2 or [checked.shape, mat1.shape, mat2.shape] != expected:
        raise ValueError(
            f"`indices`, `mat1` and `mat2` have the shapes {checked.shape}, {mat1.shape} and "
            f"{mat2.shape}, but `values` of shape {values.shape} and dense_shape {shape}, which "
            f"must be (m, n), need {expected}."
        )
    if not batch:  # The constructor checks coordinates that come from the host.
        SparseTensor(indices, values, shape)
    dtype = product_dtype(values, mat1, mat2) if output_type is None else np.dtype(output_type)
    scales = as_scalar(beta, "beta"), as_scalar(alpha, "alpha")
    if jnp.issubdtype(dtype, jnp.integer):  # Float scales would round large integers.
        scales = _as_whole(beta, scales[0], dtype), _as_whole(alpha, scales[1], dtype)
    return checked, _addmm(checked, values, mat1, mat2, *scales, shape, dtype), shape


def _as_whole(given: Scalar, scale: Array, dtype: np.dtype) -> Array:
    is_whole = is_concrete(given) and np.isrealobj(given) and float(np.asarray(given)).is_integer()
    return scale.astype(np.int32).astype(dtype) if is_whole else scale


@jax.jit(static_argnums=(6, 7))
def _addmm(
    indices: Array,
    values: Array,
    mat1: Array,
    mat2: Array,
    beta: Array,
    alpha: Array,
    shape: Shape,
    dtype: np.dtype,
) -> Array:
    if values.ndim > 1:
        one = functools.partial(_addmm, beta=beta, alpha=alpha, shape=shape, dtype=dtype)
        return jax.vmap(one)(indices, values, mat1, mat2)
    wide, pattern = accumulator_dtype(dtype), SparseTensor._unchecked(indices, values, shape)
    products = sampled_matmul(mat1.astype(wide), mat2.astype(wide), pattern).values
    values = jnp.where(pattern.entry_mask(), values.astype(wide), 0)
    return (beta * values + alpha * products).astype(dtype)
