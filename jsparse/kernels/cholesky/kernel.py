"""The numeric Cholesky factorisation, with derivatives of any order, and solves by its factor."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import Shaped
from jsparse.kernels.cholesky import with_numpy
from jsparse.kernels.cholesky.panels import Panels, coordinates
from jsparse.kernels.products.kernel import sum_by_row
from jsparse.kernels.shared.backends import call_native
from jsparse.kernels.shared.callbacks import batch_as_more_systems, host_kernel
from jsparse.kernels.shared.kernel import type_of_first, types_of
from jsparse.kernels.spgemm.kernel import Patterns, planned_product


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def factorize(
    entries: Array, places: Array, panels: Panels, order: int, size: int
) -> tuple[Array, Array, Array]:
    """Factors the Hermitian matrix whose lower triangle is the sum of `entries` at `places`.

    Returns the factor's `size` numbers, the matrix's diagonal and the pivots, which are the squares
    of the factor's diagonal. The last two have no derivative. A bad pivot spoils what follows it.
    """
    return _factor_kernel(entries, places, panels, order=order, stored=size)


@factorize.defjvp
def _factorize_jvp(
    order: int,
    size: int,
    primals: tuple[Array, Array, Panels],
    tangents: tuple[Array, Array, Panels],
) -> tuple[tuple[Array, Array, Array], tuple[Array, Array, Array]]:
    _, places, panels = primals
    factor, diagonal, pivots = factorize(*primals, order, size)

    def tangent_of_matrix(tangent: Array) -> Array:
        """Of `L L^H`. Only derivatives beyond the first run this."""
        lower = coordinates(panels, size)
        patterns, shape = Patterns(lower, lower.transposed(), lower), (order, order, order)
        first = planned_product(tangent, factor.conj(), patterns, shape)
        return first + planned_product(factor, tangent.conj(), patterns, shape)

    def invert(_: object, change: Array) -> Array:
        return _derivative_kernel(factor, change, panels, order=order, adjoint=False)

    def invert_transpose(_: object, change: Array) -> Array:
        return _derivative_kernel(factor, change.conj(), panels, order=order, adjoint=True).conj()

    change = sum_by_row(tangents[0], places, size)
    tangent = lax.custom_linear_solve(tangent_of_matrix, change, invert, invert_transpose)
    return (factor, diagonal, pivots), (tangent, jnp.zeros_like(diagonal), jnp.zeros_like(pivots))


def solve_factored(factor: Array, panels: Panels, b: Array) -> Array:
    """Solves `L L^H x = b` for `[order, systems]`. It has no derivative."""
    return _solve_kernel(b, factor, panels)


def _factor_types(
    entries: Shaped, places: Shaped, panels: Panels, *, order: int, stored: int
) -> Sequence[jax.ShapeDtypeStruct]:
    real = jax.ShapeDtypeStruct((order,), np.finfo(entries.dtype).dtype)
    return jax.ShapeDtypeStruct((stored,), entries.dtype), real, real


def _factor_natively(
    platform: str, entries: Array, places: Array, panels: Panels, **sizes: int
) -> Sequence[Array]:
    types = _factor_types(entries, places, panels, **sizes)
    return call_native(platform, "cholesky", types, entries, places, *panels)


def _derivative_natively(
    platform: str, factor: Array, change: Array, panels: Panels, *, order: int, adjoint: bool
) -> Sequence[Array]:
    types = [types_of(change)]
    return call_native(
        platform,
        "cholesky_derivative",
        types,
        factor,
        change,
        *panels,
        aliases={1: 0},
        order=np.int64(order),
        adjoint=adjoint,
    )


def _solve_natively(platform: str, b: Array, factor: Array, panels: Panels) -> Sequence[Array]:
    types = [types_of(b)]
    return call_native(platform, "cholesky_solve", types, factor, b, *panels, aliases={1: 0})


_factor_kernel = host_kernel("cholesky", _factor_types, with_numpy.factorize, _factor_natively)
_derivative_kernel = host_kernel(
    "cholesky_derivative", type_of_first, with_numpy.derivative, _derivative_natively
)
_solve_kernel = host_kernel("cholesky_solve", type_of_first, with_numpy.solve, _solve_natively)
batch_as_more_systems(_solve_kernel)
