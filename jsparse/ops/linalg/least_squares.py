"""Least squares, as a product with the pseudoinverse, whose derivatives are more such products."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsparse._core.aliases import ArrayLike, PyTree, Shape, Shaped
from jsparse._core.checks import as_scalar, require_real
from jsparse._core.dtypes import float_dtype, working_dtype
from jsparse._core.indexing import PADDING
from jsparse._core.primitive import TreePrimitive
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.products.kernel import spmm
from jsparse.kernels.shared.callbacks import batch_as_more_systems
from jsparse.ops.linalg.failures import FirstFailure, OnFailure, require_on_failure
from jsparse.ops.linalg.lsqr import Lsqr
from jsparse.ops.linalg.matrices import as_matrix, as_maxiter, as_tolerance, block_diagonal_shape
from jsparse.ops.linalg.systems import Matrix, as_right_side


def lstsq(
    a: SparseTensor,
    b: ArrayLike,
    *,
    damp: ArrayLike | None = None,
    tol: float | None = None,
    maxiter: int | None = None,
    on_error: OnFailure = "raise",
) -> Array:
    """The `x` that minimises `norm(a @ x - b)`; of several, the shortest.

    The method is LSQR, which runs on the device. Derivatives in `b`, `damp` and the values of `a`
    are implicit, and cost up to three more solves. They assume that the rank of `a` stays the same.

    Args:
        a: `[..., m, n]`, of any rank.
        b: `[..., m]`, or `[..., m, k]` for `k` right-hand sides.
        damp: Adds `(damp * norm(x)) ** 2` to the squared residual, as ridge regression does.
        tol: The residual `r` must be within this of zero, relative to `b`; or `a^H r` must be,
            relative to `a` and `r`. By default 1e-6 in single precision and 1e-13 in double.
        maxiter: The most iterations; by default `20 * min(m, n)`.
        on_error: If a solve does not converge: "raise", under `jit` too, or give "nan".

    Returns:
        `x` alone, of shape `[..., n]` or `[..., n, k]`.

    Examples:
        >>> a = jsparse.from_dense(jnp.array([[1.0, 0.0], [1.0, 0.0], [0.0, 2.0]]))
        >>> print(jsparse.lstsq(a, jnp.array([1.0, 2.0, 6.0])).round(4))
        [1.5 3. ]
    """
    require_on_failure(on_error)
    b = as_right_side(a := as_matrix(a), b, "b")
    if damp is not None:
        require_real(damp := as_scalar(damp, "damp"), "damp")
    options = as_tolerance(tol), as_maxiter(maxiter, default=20 * min(a.shape[-2:]))
    if b.size == 0 or a.shape[-1] == 0:
        return jnp.zeros(_solution_shape(a, b), float_dtype(jnp.result_type(a.values, b)))
    x, failure = _lstsq(options, on_error, a, b, damp)
    return failure.guard(x, on_error)


def _solution_shape(a: SparseTensor, b: Array) -> Shape:
    return (*a.shape[:-2], a.shape[-1], *b.shape[a.ndim - 1 :])


@jax.jit(static_argnums=(0, 1))
def _lstsq(
    options: tuple[float | None, int],
    on_error: OnFailure,
    a: SparseTensor,
    b: Array,
    damp: Array | None,
) -> tuple[Array, FirstFailure]:
    dtype, shape = float_dtype(jnp.result_type(a.values, b)), _solution_shape(a, b)
    a = a.with_values(a.values.astype(working_dtype(dtype)))
    if damp is not None:
        a, b = _with_damping_rows(a, b, damp)
    matrix = Matrix.of(a)
    columns = b.astype(a.dtype).reshape(block_diagonal_shape(a.shape)[0], -1)
    method = Lsqr(math.prod(a.shape[:-2]), a.shape[-2], a.shape[-1], *options)
    x, check = method.solve(*lax.stop_gradient((matrix, columns)))
    x = _as_solution(_Pseudoinverse(method, on_error), x, columns, matrix)
    return x.reshape(shape).astype(dtype), FirstFailure.of(check)


def _with_damping_rows(a: SparseTensor, b: Array, damp: Array) -> tuple[SparseTensor, Array]:
    """Puts `damp` times the identity below each matrix, and zeros below `b`."""
    *batch, height, width = a.shape
    *leading, cols = jnp.indices((*batch, width), a.indices.dtype).reshape(a.ndim - 1, -1)
    own = jnp.where(a.entry_mask()[:, None], a.indices, PADDING)  # Padding must stay out of range.
    indices = jnp.concatenate([own, jnp.stack([*leading, cols + height, cols], axis=1)])
    values = jnp.append(a.values, jnp.full(len(cols), damp.astype(a.dtype)))
    padding = [(0, width * (axis == a.ndim - 2)) for axis in range(b.ndim)]
    taller = SparseTensor._unchecked(indices, values, (*batch, height + width, width))
    return taller, jnp.pad(b, padding)


@dataclasses.dataclass(frozen=True)
class _Pseudoinverse:
    method: Lsqr
    on_error: OnFailure

    def __call__(self, b: Array, matrix: Matrix) -> Array:
        return _primitive(b, matrix, inverse=self)

    def of_transpose(self, b: Array, matrix: Matrix) -> Array:
        return _Pseudoinverse(self.method.transposed(), self.on_error)(b, matrix.transposed())

    def change(self, x: Array, b: Array, matrix: Matrix, tangents: PyTree) -> Array:
        """The tangent of `x`, which is the product with `b`. A tangent of None is zero."""
        of_b, of_values = tangents[0], tangents[1].values
        if of_values is None:
            return self(of_b, matrix)
        pattern, values = matrix

        def times(values: Array, y: Array) -> Array:
            return spmm(values, y, pattern, len(b))

        def adjoint_times(values: Array, y: Array) -> Array:
            return spmm(values.conj(), y, pattern.transposed(), len(x))

        def of_adjoint(y: Array) -> Array:
            return self.of_transpose(y.conj(), matrix).conj()

        # The range turns towards the residual, and the null space towards `x`.
        from_range = of_adjoint(adjoint_times(of_values, b - times(values, x)))
        from_null_space = adjoint_times(of_values, of_adjoint(x))
        right = from_range - times(of_values, x) - times(values, from_null_space)
        return self(right if of_b is None else right + of_b, matrix) + from_null_space


def _result_type(b: Shaped, matrix: Matrix, *, inverse: _Pseudoinverse) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((inverse.method.batch * inverse.method.width, b.shape[1]), b.dtype)


def _solve(platform: str, b: Array, matrix: Matrix, *, inverse: _Pseudoinverse) -> Array:
    x, check = inverse.method.solve(matrix, b)
    return FirstFailure.of(check).guard(x, inverse.on_error)


def _jvp(operands: PyTree, tangents: PyTree, *, inverse: _Pseudoinverse) -> tuple[Array, Array]:
    b, matrix = operands
    x = inverse(b, matrix)
    return x, inverse.change(x, b, matrix, tangents)


# `lax.custom_linear_solve` would differentiate it as the inverse of a square matrix.
_primitive = TreePrimitive("pseudoinverse", result_types=_result_type, xla=_solve, calls_host=True)
_primitive.define_special_derivative(_jvp)
_primitive.define_transpose(lambda y, _, matrix, *, inverse: inverse.of_transpose(y, matrix))
batch_as_more_systems(_primitive)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_solution(inverse: _Pseudoinverse, x: Array, b: Array, matrix: Matrix) -> Array:
    """`x`, with the derivatives of the product, which an eager call could not raise from."""
    return x


@functools.partial(_as_solution.defjvp, symbolic_zeros=True)
def _as_solution_jvp(inverse: _Pseudoinverse, primals: PyTree, tangents: PyTree) -> PyTree:
    (_, b, matrix), zero = primals, jax.custom_derivatives.SymbolicZero
    x = _as_solution(inverse, *primals)
    given = jax.tree.map(lambda x: None if isinstance(x, zero) else x, tangents[1:])
    return x, inverse.change(x, b, matrix, given)
