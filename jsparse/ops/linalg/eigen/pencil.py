"""The two matrices of `A x = w M x`. Throughout this folder, vectors are the rows of an array."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jsparse.kernels.products.pattern import Pattern
from jsparse.ops.linalg.systems import Matrix


def product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def overlaps(x: Array, y: Array) -> Array:
    """`[len(x), len(y)]`: how much of `x[i]` there is in `y[j]`. The larger should be `x`."""
    return product(x, y.conj().T).conj()


def row_dots(x: Array, y: Array) -> Array:
    return (x.conj() * y).real.sum(axis=1)


def scaled(factors: Array, x: Array) -> Array:
    return factors.astype(x.dtype)[:, None] * x


def hermitian_part(matrix: Matrix) -> Matrix:
    """`(A + A^H) / 2`, in twice the slots."""
    (rows, cols), values = matrix.pattern.spelled_out(), matrix.values
    pattern = Pattern(jnp.append(rows, cols), jnp.append(cols, rows))
    return Matrix(pattern, jnp.append(values, values.conj()) / 2)


class Pencil(NamedTuple):
    """Each matrix stands for its Hermitian part."""

    a: Matrix
    m: Matrix | None  # None is the identity.

    def times_a(self, x: Array) -> Array:
        return _hermitian_product(self.a, x)

    def times_m(self, x: Array) -> Array:
        return x if self.m is None else _hermitian_product(self.m, x)

    def magnitudes(self) -> "Pencil":
        a, m = self
        return Pencil(a._replace(values=abs(a.values)), m and m._replace(values=abs(m.values)))

    def norms(self, order: int) -> tuple[Array, Array]:
        """Bounds on the norms of both matrices."""
        magnitudes = self.magnitudes()
        ones = jnp.ones((1, order), magnitudes.a.values.dtype)
        return magnitudes.times_a(ones).max(), magnitudes.times_m(ones).max()


def _hermitian_product(matrix: Matrix, x: Array) -> Array:
    return (matrix @ x.T + (matrix.transposed() @ x.conj().T).conj()).T / 2
