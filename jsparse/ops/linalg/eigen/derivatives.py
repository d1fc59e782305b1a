"""The derivatives that follow from `A v = w M v`, however the pairs were found."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsparse._core.aliases import PyTree
from jsparse.ops.linalg.eigen.pencil import Pencil, overlaps, product, row_dots
from jsparse.ops.linalg.eigen.spectra import Pairs
from jsparse.ops.linalg.failures import Check, FirstFailure, OnFailure


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def values_of(tol: float, on_error: OnFailure, pencil: Pencil, pairs: Pairs) -> Array:
    """It is separate from `vectors_of`, so that the values' first derivative needs no solve."""
    return pairs.values


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def vectors_of(tol: float, on_error: OnFailure, pencil: Pencil, pairs: Pairs) -> Array:
    return pairs.vectors


def _changes(pencil: Pencil, tangent: Pencil, vectors: Array) -> tuple[Array, Array]:
    """The tangents of `A` and of `M`, times the vectors. The patterns have none."""
    change = jax.tree.map(lambda x, dx: dx if x.dtype == dx.dtype else x, pencil, tangent)
    return change.times_a(vectors), change.times_m(vectors) if pencil.m else jnp.zeros_like(vectors)


@values_of.defjvp
def _values_jvp(
    tol: float, on_error: OnFailure, primals: PyTree, tangents: PyTree
) -> tuple[Array, Array]:
    values, vectors = (of(tol, on_error, *primals) for of in (values_of, vectors_of))
    of_a, of_m = _changes(primals[0], tangents[0], vectors)
    return values, row_dots(vectors, of_a) - values * row_dots(vectors, of_m)


@vectors_of.defjvp
def _vectors_jvp(
    tol: float, on_error: OnFailure, primals: PyTree, tangents: PyTree
) -> tuple[Array, Array]:
    pencil, pairs = primals
    values, vectors = (of(tol, on_error, *primals) for of in (values_of, vectors_of))
    of_a, of_m = _changes(pencil, tangents[0], vectors)
    weighted = pencil.times_m(vectors)

    # Among themselves, the vectors of a repeated eigenvalue do not turn.
    gaps = values[None, :] - values[:, None]
    is_tied = abs(gaps) <= jnp.maximum(pairs.margins[None, :], pairs.margins[:, None])
    rates = jnp.where(is_tied, 0, 1 / jnp.where(is_tied, 1, gaps)).astype(vectors.dtype)
    means = ((values[None, :] + values[:, None]) / 2).astype(vectors.dtype)
    in_a, in_m = overlaps(vectors, of_a), overlaps(vectors, of_m)
    within = product((rates * (in_a - means * in_m) - in_m / 2).T, vectors)

    # This is diagonal, but its own derivative is not, where eigenvalues are repeated.
    small = overlaps(vectors, pencil.times_a(vectors))
    small = jnp.diag(pairs.values.astype(small.dtype)) + small - lax.stop_gradient(small)

    def outside(y: Array) -> Array:
        return y - product(overlaps(weighted, y).T, vectors)

    def outside_of_image(r: Array) -> Array:
        return r - product(overlaps(vectors, r).T, weighted)

    # On the vectors themselves the operator is this multiple of `M`, so that it has an inverse.
    of_a_norm, of_m_norm = lax.stop_gradient(pencil).norms(vectors.shape[1])
    scale = jnp.where(of_a_norm == 0, 1, of_a_norm / of_m_norm).astype(vectors.dtype)

    def operator(y: Array) -> Array:
        rest = outside(y)
        image = pencil.times_a(rest) - product(small.T, pencil.times_m(rest))
        return outside_of_image(image) + scale * pencil.times_m(y - rest)

    def solve(_: object, r: Array) -> Array:
        y, failed = _solve_rest(tol)(pairs, outside_of_image(r))
        check = Check(failed.any(), _describe, failed.argmax(), pairs.values[failed.argmax()])
        along = product(overlaps(vectors, r).T, vectors) / scale
        return FirstFailure.of(check).guard(y + along, on_error)

    def solve_transposed(_: object, r: Array) -> Array:
        return solve(_, r.conj()).conj()

    r = outside_of_image(product(small.T, of_m) - of_a)
    return vectors, within + outside(lax.custom_linear_solve(operator, r, solve, solve_transposed))


def _solve_rest(tol: float) -> PyTree:
    return jax.custom_batching.sequential_vmap(lambda pairs, r: pairs.rest.solve(pairs, r, tol))


def _describe(index: int, value: float) -> str:
    return (
        f"The derivative of eigenvector {index} did not converge. It has none if its eigenvalue, "
        f"{value:.6g}, is repeated beyond the k pairs that were asked for. Choose a k that takes "
        "all of its copies, or none."
    )
