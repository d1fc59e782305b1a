"""JAX's iterative solvers, with the checks that they lack; see `systems.Method`."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import PyTree, Shape
from jsparse._core.indexing import PADDING, take_rows
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.products.compressed import compressed_rows, values_of
from jsparse.kernels.products.pattern import Pattern
from jsparse.ops.linalg.failures import Check
from jsparse.ops.linalg.matrices import block_diagonal_shape, diagonal_of
from jsparse.ops.linalg.systems import Matrix, Method

# The residual that a solver keeps drifts from the true one, by rounding. Where that can explain a
# miss, the solver starts again from the true residual.
_MOST_ROUNDS = 3
_MOST_DRIFT = 1000
# A residual that rounding explains is accepted up to this share of `b`.
_WORST_ROUNDING = 0.05


@dataclasses.dataclass(frozen=True)
class Krylov(Method):
    name: str
    shape: Shape
    tol: float | None
    maxiter: int
    restart: int
    jacobi: bool

    def prepare(self, a: SparseTensor, given: Array | None) -> tuple[PyTree, list[Check]]:
        matrix, order = self.matrix(a), block_diagonal_shape(a.shape)[0]
        guess = None if given is None else given.astype(a.dtype).reshape(order, -1)
        if not self.jacobi:
            return (matrix, None, guess), []
        diagonal = diagonal_of(*matrix, order)
        return (matrix, 1 / jnp.where(diagonal == 0, 1, diagonal), guess), []

    def solve(self, state: PyTree, b: Array, transposed: bool) -> tuple[Array, list[Check]]:
        matrix, inverse, guess = state
        matrix = _in_row_order(matrix.transposed() if transposed else matrix, len(b))
        tol = self.tol or (1e-5 if np.finfo(b.dtype).bits == 32 else 1e-10)
        solve_one = functools.partial(self._solve_one, matrix, inverse, tol)
        if b.shape[1] == 1:
            x, miss = solve_one(b[:, 0], None if guess is None else guess[:, 0])
        else:
            x, miss = jax.vmap(solve_one, in_axes=1, out_axes=(1, 0))(b, guess)

        def message(_: int, residual: float) -> str:
            return (
                f"{self.name} did not converge in {self.maxiter} iterations: the residual is "
                f"{residual:.3g} of the right-hand side, but tol is {tol:.3g}. Raise maxiter or "
                "tol, or use another method; 'cg' needs a Hermitian positive definite matrix."
            )

        return x.reshape(b.shape), [Check((miss != 0).any(), message, number=miss.max())]

    def _solve_one(
        self, matrix: Matrix, inverse: Array | None, tol: float, b: Array, guess: Array | None
    ) -> tuple[Array, Array]:
        """The solution, and the relative residual if that is too large, else zero."""
        # With each matrix's `b` of length one, no square overflows and no matrix is neglected.
        scales = self._spread(self._blocks(b).max(axis=1), b)
        scales = scales * self._spread(self._norms(b / scales), b)
        b = b / scales
        x, residual = jnp.zeros_like(b), b
        if guess is not None:  # Derivatives solve for other right-hand sides, where it is no help.
            left = b - matrix @ (guess / scales)
            helps = self._norms(left).max() < 1
            x, residual = jnp.where(helps, guess / scales, x), jnp.where(helps, left, residual)
        magnitudes = Matrix(matrix.pattern, jnp.abs(matrix.values))

        def misses(residual: Array, rounding: Array) -> Array:
            norms = self._norms(residual)
            allowed = jnp.maximum(tol, jnp.minimum(rounding, _WORST_ROUNDING))
            return jnp.where(norms <= allowed, 0, norms)

        def is_unfinished(state: PyTree) -> Array:
            rounds, _, residual, rounding = state
            miss = misses(residual, rounding)
            drifted = (miss != 0).any() & (miss <= _MOST_DRIFT * rounding).all()
            return (rounds == 0) | (drifted & (rounds < _MOST_ROUNDS))

        def improve(state: PyTree) -> PyTree:
            rounds, x, residual, rounding = state
            aim = jnp.maximum(0.9 * tol, rounding.min() / 8)
            x = x + self._iterate(matrix, inverse, residual, aim)
            rounding = 2 * float(np.finfo(b.dtype).eps) * self._norms(magnitudes @ jnp.abs(x))
            return rounds + 1, x, b - matrix @ x, rounding

        start = (0, x, residual, jnp.zeros_like(self._norms(residual)))
        _, x, residual, rounding = lax.while_loop(is_unfinished, improve, start)
        return x * scales, misses(residual, rounding).max()

    def _iterate(self, matrix: Matrix, inverse: Array | None, b: Array, aim: Array) -> Array:
        solver = functools.partial(getattr(jax.scipy.sparse.linalg, self.name), tol=0, atol=aim)

        def precondition(x: Array) -> Array:
            return x if inverse is None else inverse * x

        multiply = _multiplier(matrix)
        if self.name != "gmres":
            return solver(multiply, b, maxiter=self.maxiter, M=precondition)[0]
        # On the right, so that the residual that it minimises is the true one.
        restart = max(1, min(self.restart, self.maxiter, len(b)))
        cycles = math.ceil(self.maxiter / restart)
        options = {"restart": restart, "maxiter": cycles, "solve_method": "incremental"}
        return precondition(solver(lambda y: multiply(precondition(y)), b, **options)[0])

    def _blocks(self, x: Array) -> Array:
        return jnp.abs(x).reshape(-1, self.shape[-1])

    def _norms(self, x: Array) -> Array:
        return jnp.linalg.norm(self._blocks(x), axis=1)

    def _spread(self, scales: Array, like: Array) -> Array:
        """From a scale for each matrix to one for each row, with one for zero."""
        return jnp.repeat(jnp.where(scales == 0, 1, scales), self.shape[-1]).astype(like.dtype)


def _in_row_order(matrix: Matrix, order: int) -> Matrix:
    """The form in which products are fastest."""
    compressed = compressed_rows(matrix.pattern, order, order)
    if compressed.slots is None:
        return matrix
    rows = take_rows(matrix.pattern.spelled_out()[0], compressed.slots, PADDING)
    pattern = Pattern(rows, compressed.sources, compressed._replace(slots=None))
    return Matrix(pattern, values_of(compressed, matrix.values))


def _multiplier(matrix: Matrix) -> Callable[[Array], Array]:
    """The native products are real, and two of them beat a complex one in XLA."""
    if not jnp.iscomplexobj(matrix.values):
        return matrix.__matmul__
    real, imag = (Matrix(matrix.pattern, part) for part in (matrix.values.real, matrix.values.imag))

    def multiply(x: Array) -> Array:
        parts = jnp.stack([x.real, x.imag], axis=1)
        (real_real, real_imag), (imag_real, imag_imag) = (real @ parts).T, (imag @ parts).T
        return lax.complex(real_real - imag_imag, real_imag + imag_real)

    return multiply
