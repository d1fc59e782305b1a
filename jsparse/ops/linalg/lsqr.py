"""Paige and Saunders's LSQR, for each matrix of a batch and each right-hand side at once."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse.ops.linalg.failures import Check
from jsparse.ops.linalg.repeated import in_row_order, multiplier
from jsparse.ops.linalg.systems import Matrix


class _State(NamedTuple):
    """In the paper's letters. Vectors are `[batch, length, systems]`; numbers have length one."""

    steps: Array
    x: Array
    u: Array
    v: Array
    w: Array
    alpha: Array
    rho_bar: Array
    phi_bar: Array  # The norm of the residual.
    norm: Array  # Of the matrix, from below.
    miss: Array  # The lesser of the two measures that `tol` bounds.


@dataclasses.dataclass(frozen=True)
class Lsqr:
    batch: int
    height: int
    width: int
    tol: float | None
    maxiter: int

    def transposed(self) -> "Lsqr":
        return dataclasses.replace(self, height=self.width, width=self.height)

    def solve(self, matrix: Matrix, b: Array) -> tuple[Array, Check]:
        """The shortest least-squares solution, for a block-diagonal matrix, `[n, systems]`."""
        tol = self.tol or (1e-6 if np.finfo(b.dtype).bits == 32 else 1e-13)
        rows, cols = self.batch * self.height, self.batch * self.width
        adjoint = Matrix(matrix.pattern.transposed(), matrix.values.conj())
        forward = multiplier(in_row_order(matrix, rows, cols), rows)
        backward = multiplier(in_row_order(adjoint, cols, rows), cols)

        def blocks(x: Array) -> Array:
            return x.reshape(self.batch, -1, x.shape[-1])

        def step(old: _State) -> _State:
            u, beta = _unit(blocks(forward(old.v.reshape(cols, -1))) - _times(old.alpha, old.u))
            v, alpha = _unit(blocks(backward(u.reshape(rows, -1))) - _times(beta, old.v))
            is_open = old.miss > tol
            rho = jnp.where(is_open, jnp.hypot(old.rho_bar, beta), 1)
            cosine, sine = jnp.where(is_open, old.rho_bar / rho, 0), beta / rho
            x = old.x + _times(cosine * old.phi_bar / rho, old.w)
            w = v - _times(jnp.where(is_open, sine * alpha / rho, 0), old.w)
            rho_bar, phi_bar = -cosine * alpha, jnp.where(is_open, sine, 1) * old.phi_bar
            norm = jnp.maximum(old.norm, jnp.hypot(old.alpha, beta))
            miss = jnp.where(is_open, jnp.minimum(phi_bar, abs(rho_bar) / norm), old.miss)
            return _State(old.steps + 1, x, u, v, w, alpha, rho_bar, phi_bar, norm, miss)

        u, length = _unit(blocks(b))
        v, alpha = _unit(blocks(backward(u.reshape(rows, -1))))
        ones, zeros = jnp.ones_like(alpha), jnp.zeros_like(v)
        start = _State(jnp.int32(0), zeros, u, v, v, alpha, alpha, ones, alpha, jnp.sign(alpha))
        end = lax.while_loop(lambda x: (x.miss > tol).any() & (x.steps < self.maxiter), step, start)
        x = _times(length, end.x).reshape(cols, -1)
        worst = jnp.where(jnp.isfinite(x).all(), end.miss.max(), np.nan)

        def message(_: int, miss: float) -> str:
            if np.isnan(miss):
                return "lstsq did not converge: `a` or the right-hand side is not finite."
            return (
                f"lstsq did not converge in {self.maxiter} iterations: it reached {miss:.3g}, but "
                f"tol is {tol:.3g}. Raise maxiter or tol, pass damp, or scale the columns of `a` "
                "to equal lengths."
            )

        return x, Check(~(worst <= tol), message, number=worst)


def _times(numbers: Array, vectors: Array) -> Array:
    return numbers.astype(vectors.dtype) * vectors


def _unit(vectors: Array) -> tuple[Array, Array]:
    """Vectors of length one, or zero, and their lengths. No square overflows."""
    largest = abs(vectors).max(axis=1, keepdims=True)
    vectors = _times(1 / jnp.where(largest == 0, 1, largest), vectors)
    lengths = jnp.linalg.norm(vectors, axis=1, keepdims=True)
    return _times(1 / jnp.where(lengths == 0, 1, lengths), vectors), largest * lengths
