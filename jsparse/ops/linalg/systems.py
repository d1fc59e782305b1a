"""What all solvers share: a solution's derivative is another solve, by the same method."""

import dataclasses
import functools
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import ArrayLike, PyTree
from jsparse._core.checks import as_dense
from jsparse._core.dtypes import float_dtype, working_dtype
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.products.kernel import spmm
from jsparse.kernels.products.pattern import Pattern
from jsparse.ops.linalg.failures import Check, FirstFailure, OnFailure, require_on_failure
from jsparse.ops.linalg.matrices import block_diagonal_pattern, block_diagonal_shape


class Matrix(NamedTuple):
    """A matrix, or a batch as a block-diagonal one. `@` takes it to be square."""

    pattern: Pattern
    values: Array

    @classmethod
    def of(cls, a: SparseTensor) -> "Matrix":
        return cls(block_diagonal_pattern(a), a.values)

    def __matmul__(self, x: Array) -> Array:
        return spmm(self.values, x, self.pattern, len(x))

    def transposed(self) -> "Matrix":
        return Matrix(self.pattern.transposed(), self.values)


class Method(Protocol):
    """A hashable way to solve. Only `matrix` is ever differentiated."""

    def matrix(self, a: SparseTensor) -> Matrix:
        """The matrix of the system."""
        return Matrix.of(a)

    def prepare(self, a: SparseTensor, given: PyTree) -> tuple[PyTree, list[Check]]:
        """A state, such as a factor, from the matrix and whatever else the caller gave."""

    def solve(self, state: PyTree, b: Array, transposed: bool) -> tuple[Array, list[Check]]:
        """Solves `A x = b`, or `A^T x = b`, for `[n, systems]`."""


def solve_system(
    method: Method, a: SparseTensor, b: ArrayLike, given: PyTree, on_error: OnFailure
) -> Array:
    require_on_failure(on_error)
    b = as_right_side(a, b, "b")
    if b.size == 0:
        return b.astype(float_dtype(jnp.result_type(a.values, b)))
    x, failure = _solve(method, on_error, a, b, given)
    return failure.guard(x, on_error)


def as_right_side(a: SparseTensor, b: ArrayLike, name: str) -> Array:
    b, vector = as_dense(b, name), a.shape[:-1]
    if vector not in (b.shape, b.shape[:-1]):
        raise ValueError(
            f"`{name}` has shape {b.shape}, but for `a` of shape {a.shape} it must be {vector}, or "
            "have one more axis after those, for many right-hand sides. Otherwise use jax.vmap."
        )
    return b


@jax.jit(static_argnums=(0, 1))
def _solve(
    method: Method, on_error: OnFailure, a: SparseTensor, b: Array, given: PyTree
) -> tuple[Array, FirstFailure]:
    dtype = float_dtype(jnp.result_type(a.values, b))
    solver, checks = Solver.of(method, on_error, a, given, dtype)
    x, more = solver.solve(b.astype(dtype))
    return x, FirstFailure.of(*checks, *more)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solver:
    """A matrix with what a method prepared from it, as a function from `b` to the solution."""

    a: SparseTensor  # In the working dtype. Derivatives come from it alone.
    state: PyTree
    method: Method = dataclasses.field(metadata={"static": True})
    on_error: OnFailure = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, method: Method, on_error: OnFailure, a: SparseTensor, given: PyTree, dtype: np.dtype
    ) -> tuple["Solver", list[Check]]:
        a = a.with_values(a.values.astype(working_dtype(dtype)))
        if 0 in a.shape:
            return cls(a, None, method, on_error, dtype), []
        state, checks = method.prepare(*lax.stop_gradient((a, given)))
        return cls(a, state, method, on_error, dtype), checks

    def solve(self, b: Array) -> tuple[Array, list[Check]]:
        if jnp.iscomplexobj(b) and not jnp.iscomplexobj(self.a.values):
            (real, checks), (imag, _) = self.solve(b.real), self.solve(b.imag)
            return lax.complex(real, imag), checks
        dtype = jnp.result_type(self.dtype, b)
        if b.size == 0:
            return b.astype(dtype), []
        columns = b.astype(self.a.dtype).reshape(block_diagonal_shape(self.a.shape)[0], -1)
        state, matrix = lax.stop_gradient(self.state), self.method.matrix(self.a)
        x, checks = self.method.solve(state, lax.stop_gradient(columns), transposed=False)
        x = _as_solution(self.method, self.on_error, x, matrix, columns, state)
        return x.reshape(b.shape).astype(dtype), checks

    def __call__(self, b: ArrayLike) -> Array:
        x, failure = _solve_again(self, as_right_side(self.a, b, "b"))
        return x if failure is None else failure.guard(x, self.on_error)


def kept_solver(method: Method, a: SparseTensor, given: PyTree, on_error: OnFailure) -> Solver:
    require_on_failure(on_error)
    solver, failure = _prepare(method, on_error, a, given)
    if failure is None:
        return solver
    return dataclasses.replace(solver, state=failure.guard(solver.state, on_error))


@jax.jit(static_argnums=(0, 1))
def _prepare(
    method: Method, on_error: OnFailure, a: SparseTensor, given: PyTree
) -> tuple[Solver, FirstFailure | None]:
    solver, checks = Solver.of(method, on_error, a, given, float_dtype(a.dtype))
    checks += solver.solve(jnp.zeros(a.shape[:-1], solver.dtype))[1]  # LU factors only when asked.
    return solver, FirstFailure.of(*checks) if checks else None


@jax.jit
def _solve_again(solver: Solver, b: Array) -> tuple[Array, FirstFailure | None]:
    x, checks = solver.solve(b)
    return x, FirstFailure.of(*checks) if checks else None


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _as_solution(
    method: Method, on_error: OnFailure, x: Array, matrix: Matrix, b: Array, state: PyTree
) -> Array:
    """`x`, with the derivatives that follow from `matrix @ x == b`."""
    return x


@_as_solution.defjvp
def _as_solution_jvp(
    method: Method, on_error: OnFailure, primals: PyTree, tangents: PyTree
) -> tuple[Array, Array]:
    (_, matrix, _, state), (_, matrix_tangent, b_tangent, _) = primals, tangents
    x = _as_solution(method, on_error, *primals)

    def solve(_: object, b: Array, transposed: bool = False) -> Array:
        solution, checks = method.solve(state, b, transposed)
        return FirstFailure.of(*checks).guard(solution, on_error) if checks else solution

    change = b_tangent - Matrix(matrix.pattern, matrix_tangent.values) @ x
    solve_transposed = functools.partial(solve, transposed=True)
    return x, lax.custom_linear_solve(matrix.__matmul__, change, solve, solve_transposed)
