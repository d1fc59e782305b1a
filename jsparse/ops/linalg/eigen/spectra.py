"""Two ways to the eigenpairs, each with the solve that the derivatives of the vectors need.

That solve finds, for each eigenvalue `w[i]`, the `y[i]` that is orthogonal to all the vectors and
has `(A - w[i] M) y[i] = r[i]`. It fails where `w[i]` has a further vector that was not asked for.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import PyTree
from jsparse.ops.linalg.eigen.lanczos import Lanczos
from jsparse.ops.linalg.eigen.pencil import Pencil, overlaps, product, row_dots, scaled
from jsparse.ops.linalg.eigen.selection import most_wanted_first, relative_resolution
from jsparse.ops.linalg.eigen.transform import Analysed, Transform


class _AllOthers(NamedTuple):
    """The eigenpairs that were not asked for."""

    values: Array
    vectors: Array

    def solve(self, pairs: "Pairs", r: Array, tol: float) -> tuple[Array, Array]:
        gaps = self.values[:, None] - pairs.values[None, :]
        shares, is_tied = overlaps(self.vectors, r), abs(gaps) <= pairs.margins[None, :]
        y = product((shares / jnp.where(is_tied, 1, gaps).astype(r.dtype)).T, self.vectors)
        return y, is_tied.any(axis=0) & (r != 0).any(axis=1)


class _ByTransform(NamedTuple):
    """Away from its outermost eigenvectors, the transform less such an eigenvalue is definite."""

    transform: Transform
    values: Array  # The transform's own.

    def solve(self, pairs: "Pairs", r: Array, tol: float) -> tuple[Array, Array]:
        """By conjugate gradients in `M`'s inner product."""
        transform, weighted = self.transform, self.transform.weigh(pairs.vectors)
        # With a shift the equation is (1 - T / t) y = divide(r); without, (T - t) y = divide(r).
        slopes, offsets, least = jnp.ones_like(self.values), -self.values, pairs.margins
        is_shift_clear = jnp.asarray(True)
        if transform.shift is not None:
            slopes, offsets, least = -1 / self.values, slopes, least * abs(self.values)
            is_shift_clear = least < 0.5

        def project(x: Array) -> Array:
            return x - product(overlaps(weighted, x).T, pairs.vectors)

        def squares(x: Array) -> Array:
            return row_dots(x, transform.weigh(x))

        b = project(transform.divide(r))
        largest = abs(b).max(axis=1)
        largest = jnp.where(largest == 0, 1, largest)
        b, bound = scaled(1 / largest, b), jnp.linalg.norm(scaled(1 / largest, r), axis=1)
        first = squares(b)
        aim = max(tol, 4 * float(np.finfo(r.dtype).eps)) ** 2 * first

        def meets_a_tie(y: Array) -> Array:
            """Whether `y` grows along a vector whose eigenvalue is within the margin.

            The transform shows that soonest, unless the shift is within the margin too.
            """
            image = transform.weigh(y)
            is_flat = (abs(row_dots(b, image)) < least * row_dots(y, image)) & is_shift_clear
            return is_flat | (abs(scaled(pairs.margins, image)).max(axis=1) > bound)

        def step(state: PyTree) -> PyTree:
            steps, is_open, y, residual, direction, left = state
            image = scaled(slopes, transform(direction)) + scaled(offsets, direction)
            length = jnp.where(is_open, left / row_dots(transform.weigh(direction), image), 0)
            residual = project(residual - scaled(length, image))
            now = squares(residual)
            turned = residual + scaled(jnp.where(is_open, now / left, 0), direction)
            y += scaled(length, direction)
            return steps + 1, is_open & (now > aim) & ~meets_a_tie(y), y, residual, turned, now

        start, most = (0, first > aim, jnp.zeros_like(b), b, b, first), min(10 * r.shape[1], 2**30)
        _, is_open, y, *_ = lax.while_loop(lambda x: (x[0] < most) & x[1].any(), step, start)
        failed = is_open | meets_a_tie(y)
        return scaled(largest, y), failed


class Pairs(NamedTuple):
    values: Array  # Ascending.
    vectors: Array  # Orthonormal in `M`'s inner product.
    margins: Array  # How far each value may be from one that is equal but for rounding.
    rest: _AllOthers | _ByTransform


def of_dense_matrices(pencil: Pencil, sigma: Array | None, search: Lanczos, order: int) -> Pairs:
    """For matrices that are no larger than the basis of Lanczos would be."""
    identity = jnp.eye(order, dtype=pencil.a.values.dtype)
    matrix, undo = pencil.times_a(identity).T, identity
    if pencil.m is not None:
        factor = jnp.linalg.cholesky(pencil.times_m(identity).T)
        undo = jax.scipy.linalg.solve_triangular(factor, identity, lower=True).conj().T
        matrix = product(undo.conj().T, product(matrix, undo))
    values, columns = jnp.linalg.eigh(matrix)
    vectors = product(undo, columns).T
    ranked = most_wanted_first(values if sigma is None else 1 / (values - sigma), search.which)
    wanted, others = jnp.sort(ranked[: search.k]), ranked[search.k :]
    margins = jnp.full(search.k, relative_resolution(values.dtype, 0) * abs(values).max())
    return Pairs(
        values[wanted], vectors[wanted], margins, _AllOthers(values[others], vectors[others])
    )


def by_lanczos(
    pencil: Pencil,
    analysed: Analysed | None,
    sigma: Array | None,
    v0: Array | None,
    search: Lanczos,
    order: int,
) -> tuple[Pairs, Array]:
    """Also returns whether the search came to its end."""
    transform, dtype = Transform.of(pencil, analysed, sigma, order), pencil.a.values.dtype
    found = search.find(transform, v0, order, dtype)
    # Many restarts leave the vectors slightly crooked, and let the values drift.
    gram = overlaps(found.vectors, transform.weigh(found.vectors))
    vectors = 1.5 * found.vectors - 0.5 * product(gram.T, found.vectors)
    if transform.shift is None:
        values = own = row_dots(vectors, pencil.times_a(vectors))
        margins = relative_resolution(dtype, search.tol) * abs(values)
        margins = jnp.maximum(margins, relative_resolution(dtype, 0) * found.norm)
    else:
        values, own = transform.shift + 1 / found.values, found.values
        # The factor is that of a matrix with other rounding errors in its entries.
        magnitudes, sizes = pencil.magnitudes(), abs(vectors)
        bounds = magnitudes.times_a(sizes) + abs(transform.shift) * magnitudes.times_m(sizes)
        margins = relative_resolution(dtype, search.tol) / abs(own)
        margins += max(4 * float(np.finfo(dtype).eps), 1e-13) * row_dots(sizes, bounds)
    ascending = jnp.argsort(values)
    rest = _ByTransform(transform, own[ascending])
    return Pairs(values[ascending], vectors[ascending], margins[ascending], rest), found.is_complete
