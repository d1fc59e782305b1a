"""JAX's iterative solvers, with the checks that they lack; see `systems.Method`."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import PyTree, Shape
from jsparse._core.tensor import SparseTensor
from jsparse.ops.linalg.failures import Check
from jsparse.ops.linalg.matrices import block_diagonal_shape
from jsparse.ops.linalg.repeated import Linear, in_row_order, multiplier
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

    def prepare(self, a: SparseTensor, given: PyTree) -> tuple[PyTree, list[Check]]:
        (guess, preconditioner), order = given, block_diagonal_shape(a.shape)[0]
        guess = None if guess is None else guess.astype(a.dtype).reshape(order, -1)
        preconditioner, checks = preconditioner.prepared(a)
        return (self.matrix(a), preconditioner, guess), checks

    def solve(self, state: PyTree, b: Array, transposed: bool) -> tuple[Array, list[Check]]:
        matrix, preconditioner, guess = state

        def precondition(x: Array) -> Array:
            if not transposed:
                return preconditioner(x)
            if self.name == "cg":  # It must be Hermitian then, and need not be differentiable.
                return preconditioner(x.conj()).conj()
            return jax.vjp(preconditioner, jnp.zeros_like(x))[1](x)[0]

        matrix = in_row_order(matrix.transposed() if transposed else matrix, len(b), len(b))
        tol = self.tol or (1e-5 if np.finfo(b.dtype).bits == 32 else 1e-10)
        solve_one = functools.partial(self._solve_one, matrix, precondition, tol)
        if b.shape[1] == 1:
            x, miss = solve_one(b[:, 0], None if guess is None else guess[:, 0])
        else:
            x, miss = jax.vmap(solve_one, in_axes=1, out_axes=(1, 0))(b, guess)

        def message(_: int, residual: float) -> str:
            return (
                f"{self.name} did not converge in {self.maxiter} iterations: the residual is "
                f"{residual:.3g} of the right-hand side, but tol is {tol:.3g}. Raise maxiter or "
                "tol, or use another preconditioner or method; 'cg' needs a Hermitian positive "
                "definite matrix."
            )

        return x.reshape(b.shape), [Check((miss != 0).any(), message, number=miss.max())]

    def _solve_one(
        self, matrix: Matrix, precondition: Linear, tol: float, b: Array, guess: Array | None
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
            x = x + self._iterate(matrix, precondition, residual, aim)
            rounding = 2 * float(np.finfo(b.dtype).eps) * self._norms(magnitudes @ jnp.abs(x))
            return rounds + 1, x, b - matrix @ x, rounding

        start = (0, x, residual, jnp.zeros_like(self._norms(residual)))
        _, x, residual, rounding = lax.while_loop(is_unfinished, improve, start)
        return x * scales, misses(residual, rounding).max()

    def _iterate(self, matrix: Matrix, precondition: Linear, b: Array, aim: Array) -> Array:
        solver = functools.partial(getattr(jax.scipy.sparse.linalg, self.name), tol=0, atol=aim)
        multiply = multiplier(matrix, len(b))
        if self.name != "gmres":
            return solver(multiply, b, maxiter=self.maxiter, M=precondition)[0]
        # On the right, so that the residual that it minimises is the true one.
        restart = max(1, min(self.restart, self.maxiter, len(b)))
        cycles = math.ceil(self.maxiter / restart)
        options = {"restart": restart, "maxiter": cycles, "solve_method": "incremental"}
        operator = _passing_as_linear(lambda y: multiply(precondition(y)))
        return precondition(solver(operator, b, **options)[0])

    def _blocks(self, x: Array) -> Array:
        return jnp.abs(x).reshape(-1, self.shape[-1])

    def _norms(self, x: Array) -> Array:
        return jnp.linalg.norm(self._blocks(x), axis=1)

    def _spread(self, scales: Array, like: Array) -> Array:
        """From a scale for each matrix to one for each row, with one for zero."""
        return jnp.repeat(jnp.where(scales == 0, 1, scales), self.shape[-1]).astype(like.dtype)


def _passing_as_linear(function: Linear) -> Linear:
    """JAX's GMRES traces its operator's transpose, which it never runs and a kernel may lack."""
    return lambda x: lax.custom_linear_solve(
        lambda y: y, x, lambda _, y: function(y), symmetric=True
    )
