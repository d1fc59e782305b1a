"""The operator whose outermost eigenvalues are the wanted ones, and the factor that it needs."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import PyTree
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.cholesky.kernel import factorize
from jsparse.kernels.lu.kernel import solve_by_lu
from jsparse.kernels.products.pattern import Pattern
from jsparse.ops.linalg.analysis import Structure
from jsparse.ops.linalg.direct import Cholesky
from jsparse.ops.linalg.eigen.pencil import Pencil, hermitian_part, overlaps
from jsparse.ops.linalg.factors import lower_entries
from jsparse.ops.linalg.matrices import diagonal_of
from jsparse.ops.linalg.probes import scattered_numbers
from jsparse.ops.linalg.repeated import in_row_order, multiplier
from jsparse.ops.linalg.systems import Matrix
from jsparse.ops.tensor.ordering import sum_duplicates

# A shift that is an eigenvalue moves by so many rounding errors of the matrix. For LU, which works
# in double precision, it moves by at least a share of the norm, and if need be once more.
_ROUNDINGS = 8
_LEAST_MOVE_FOR_LU = 1e-11
_FURTHER = 8


class Analysed(NamedTuple):
    """The pencil that is to be factored, in the slots of a Cholesky analysis."""

    structure: Structure
    a: SparseTensor
    m_values: Array | None  # None is the identity.


class _Inverse(NamedTuple):
    """Of `A - shift M`: by Cholesky if `sign` times it is positive definite, and else by LU."""

    shift: Array
    rounding: Array  # Bounds the change in an eigenvalue that a solve's errors amount to.
    sign: Array  # Zero for LU.
    cholesky: PyTree  # None if the pattern is not known.
    lu: tuple[Array, Array, Array]

    @classmethod
    def of(
        cls, pencil: Pencil, analysed: Analysed | None, sigma: Array, scale: Array, order: int
    ) -> "_Inverse":
        nudge = _ROUNDINGS * float(np.finfo(scale.dtype).eps) * scale
        first_move = jnp.maximum(nudge, _LEAST_MOVE_FOR_LU * scale)
        own = jnp.arange(order, dtype=np.int32)
        a, dtype = hermitian_part(pencil.a), pencil.a.values.dtype
        identity = Matrix(Pattern(own, own), jnp.ones(order, dtype))
        m = identity if pencil.m is None else hermitian_part(pencil.m)
        rows, cols = map(jnp.append, a.pattern.spelled_out(), m.pattern.spelled_out())

        def entries(shift: Array) -> tuple[Array, Array, Array]:
            return rows, cols, jnp.append(a.values, -shift.astype(dtype) * m.values)

        def is_unfit(move: Array) -> Array:
            is_fit = _solves_evenly(entries(sigma - move), order, analysed is None)
            return ~is_fit & (move < _FURTHER * first_move)

        def shift_for_lu() -> Array:
            def further(move: Array) -> Array:
                return jnp.maximum(first_move, _FURTHER * move)

            return sigma - lax.while_loop(is_unfit, further, jnp.zeros_like(sigma))

        if analysed is None:
            shift = shift_for_lu()
            return cls(shift, nudge, jnp.zeros_like(shift), None, entries(shift))
        trace_of_a, trace_of_m = (
            diagonal_of(*x, order).real.sum() for x in (pencil.a, pencil.m or identity)
        )
        sign = jnp.where(trace_of_a < sigma * trace_of_m, -1, 1).astype(sigma.dtype)
        shift, is_definite, state = _try_cholesky(analysed, sign, sigma, nudge)
        shift = lax.cond(is_definite, lambda: shift, shift_for_lu)
        return cls(shift, nudge, jnp.where(is_definite, sign, 0), state, entries(shift))

    def __call__(self, b: Array) -> Array:
        def by_lu() -> Array:
            return solve_by_lu(*self.lu, b, False, may_be_definite=self.cholesky is None)[0]

        def by_cholesky() -> Array:
            return self.sign.astype(b.dtype) * Cholesky().solve(self.cholesky, b, False)[0]

        return by_lu() if self.cholesky is None else lax.cond(self.sign == 0, by_lu, by_cholesky)


def _solves_evenly(entries: tuple[Array, Array, Array], order: int, may_be_definite: bool) -> Array:
    """Whether LU's inverse is Hermitian. Next to a repeated eigenvalue, rounding makes it not."""
    dtype, limits = entries[2].dtype, np.finfo(entries[2].dtype)
    probes = (scattered_numbers(3 * order, limits.dtype) - 0.5).reshape(3, order).astype(dtype)
    small = overlaps(probes, solve_by_lu(*entries, probes.T, False, may_be_definite)[0].T)
    return abs(small - small.conj().T).max() <= float(limits.eps) ** 0.25 * abs(small).max()


def _try_cholesky(
    analysed: Analysed, sign: Array, sigma: Array, nudge: Array
) -> tuple[Array, Array, PyTree]:
    """Factors `sign (A - shift M)`. Returns the shift, whether that worked, and the solver's state.

    A factor that is nearly singular is welcome: it only makes one eigenvalue stand out the more.
    """
    structure, a, m_values = analysed
    order = len(structure.order)

    def attempt(state: PyTree) -> PyTree:
        tries, *_ = state
        shift = jnp.where(tries == 0, sigma, sigma - sign * nudge)
        weight, places = shift.astype(a.dtype), structure.places
        if m_values is None:
            entries = jnp.append(lower_entries(a.values, structure), jnp.full(order, -weight))
            places = jnp.append(places, structure.diagonal)
        else:
            entries = lower_entries(a.values - weight * m_values, structure)
        entries = sign.astype(a.dtype) * entries
        factor, _, pivots = factorize(entries, places, structure.panels, order, structure.size)
        return tries + 1, shift, (pivots > 0).all(), factor

    start = (0, sigma, jnp.asarray(False), jnp.empty(structure.size, a.dtype))
    _, shift, worked, factor = lax.while_loop(lambda x: (x[0] < 2) & ~x[2], attempt, start)
    return shift, worked, (factor, structure.panels, structure.order, structure.ranks)


class Transform(NamedTuple):
    """`M^-1 A` or, with a shift, `(A - shift M)^-1 M`. It is Hermitian in `M`'s inner product.

    Its eigenvalue for the pencil's `w` is `w` itself, or `1 / (w - shift)`.
    """

    a: Matrix | None  # None with a shift, where only the factor is needed.
    m: Matrix | None
    inverse: _Inverse | None

    @classmethod
    def of(
        cls, pencil: Pencil, analysed: Analysed | None, sigma: Array | None, order: int
    ) -> "Transform":
        m = pencil.m and _for_products(pencil.m, order)
        invert = functools.partial(_Inverse.of, analysed=analysed, order=order)
        if sigma is not None:
            of_a, of_m = pencil.norms(order)
            scale = of_a / of_m + abs(sigma)
            return cls(None, m, invert(pencil, sigma=sigma, scale=jnp.where(scale == 0, 1, scale)))
        zero = jnp.zeros((), np.finfo(pencil.a.values.dtype).dtype)
        inverse = pencil.m and invert(Pencil(pencil.m, None), sigma=zero, scale=zero)
        return cls(_for_products(pencil.a, order), m, inverse)

    @property
    def shift(self) -> Array | None:
        return self.inverse.shift if self.inverse and self.a is None else None

    def __call__(self, x: Array) -> Array:
        return self.divide(_times(self.a or self.m, x))

    def divide(self, x: Array) -> Array:
        return x if self.inverse is None else self.inverse(x.T).T

    def weigh(self, x: Array) -> Array:
        return _times(self.m, x)


def _times(matrix: Matrix | None, x: Array) -> Array:
    return x if matrix is None else multiplier(matrix, x.shape[1])(x.T).T


def _for_products(matrix: Matrix, order: int) -> Matrix:
    pattern, values = hermitian_part(matrix)
    both = SparseTensor._unchecked(jnp.stack(pattern.spelled_out(), axis=1), values, (order, order))
    return in_row_order(Matrix.of(sum_duplicates(both)[0]), order, order)
