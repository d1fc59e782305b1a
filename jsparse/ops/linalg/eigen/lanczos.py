"""Block Lanczos with thick restarts, in rounds.

A block of `b` random vectors finds at most `b` copies of a repeated eigenvalue. And beside a huge
eigenvalue, as a shift next to one gives, the others drown in rounding. So each round *locks* what
it has found well, and where something may be missing, another searches the rest of the space.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jsparse._core.aliases import PyTree
from jsparse.ops.linalg.eigen.pencil import overlaps, product, scaled
from jsparse.ops.linalg.eigen.selection import (
    Which,
    count_ends,
    most_wanted_first,
    relative_resolution,
)
from jsparse.ops.linalg.eigen.transform import Transform
from jsparse.ops.linalg.probes import scattered_numbers

# A factor solves for four vectors almost as soon as for one, and needs few steps. Mere products
# need many, and then one vector in two rounds takes fewer than a block in one.
_BLOCK_WITH_SHIFT = 4
_FEWEST_VECTORS = 32
_MOST_PROJECTIONS = 4


class Found(NamedTuple):
    """The eigenpairs of the transform that are locked."""

    values: Array
    vectors: Array
    is_filled: Array
    norm: Array  # The largest magnitude of an eigenvalue that was met.
    cycles: Array
    is_complete: Array


class _Basis(NamedTuple):
    vectors: Array  # The locked vectors, those of Lanczos, and the block that comes next.
    matrix: Array  # The lower triangle of the transform, in the basis of the last two parts.


class _Ritz(NamedTuple):
    """The best that the basis offers, the most wanted first."""

    values: Array
    coefficients: Array  # A column for each.
    allowed: Array  # The residual that counts as converged.
    is_wanted: Array  # Whether it deserves a place among the locked.
    is_sound: Array  # Whether it is clear of the rounding of larger ones.
    have_converged: Array


@dataclasses.dataclass(frozen=True)
class Lanczos:
    k: int
    which: Which
    has_shift: bool
    ncv: int | None
    maxiter: int
    tol: float

    @property
    def width(self) -> int:
        return min(self.k, _BLOCK_WITH_SHIFT) if self.has_shift else 1

    @property
    def size(self) -> int:
        """The number of Lanczos vectors: whole blocks, with room for four beside the wanted."""
        asked = self.ncv or max(_FEWEST_VECTORS, 2 * self.k + 16)
        return self.width * math.ceil(max(asked, self.k + 4 * self.width) / self.width)

    @property
    def kept(self) -> int:
        """How many of them a restart keeps."""
        return self.size - (self.size - self.k) // (2 * self.width) * self.width

    @property
    def room(self) -> int:
        """How many vectors are held at once. The matrix must be larger."""
        return self.k + self.size + self.width

    def find(self, transform: Transform, v0: Array | None, order: int, dtype: np.dtype) -> Found:
        zeros = jnp.zeros(self.k, np.finfo(dtype).dtype)
        vectors = jnp.zeros((self.k, order), dtype)
        nothing = Found(zeros, vectors, zeros > 0, zeros[0], jnp.int32(0), jnp.asarray(False))
        return lax.while_loop(
            lambda found: ~found.is_complete & (found.cycles < self.maxiter),
            functools.partial(self._round, transform, v0),
            nothing,
        )

    def _round(self, transform: Transform, v0: Array | None, found: Found) -> Found:
        basis = self._start(transform, v0, found)
        step = functools.partial(self._step, transform)

        def cycle(state: PyTree) -> PyTree:
            basis, ritz, cycles = state
            is_first = cycles == found.cycles
            basis = lax.cond(is_first, lambda basis, _: basis, self._restart, basis, ritz)
            first = jnp.where(is_first, 0, self.kept // self.width).astype(np.int32)
            last = np.int32(self.size // self.width)
            basis = lax.fori_loop(first, last, functools.partial(step, cycles), basis)
            return basis, self._ritz(transform, basis, found, cycles - found.cycles), cycles + 1

        values, flags = jnp.zeros(self.size, found.values.dtype), jnp.zeros(self.size, bool)
        blank = _Ritz(values, basis.matrix[: self.size], values, flags, flags, flags[0])
        basis, ritz, cycles = lax.while_loop(
            lambda state: ~state[1].have_converged & (state[2] < self.maxiter),
            cycle,
            (basis, blank, found.cycles),
        )
        copies = self.width if v0 is None else max(self.width - 1, 1)
        return self._lock(transform, basis, ritz, found._replace(cycles=cycles), copies)

    def _start(self, transform: Transform, v0: Array | None, found: Found) -> _Basis:
        block = _noise(found.vectors[: self.width], found.cycles, self.size)
        if v0 is not None:
            largest = abs(v0).max()
            is_used = (found.cycles == 0) & (largest > 0)
            block = block.at[0].set(jnp.where(is_used, v0 / largest.astype(v0.dtype), block[0]))
        block = _orthonormal(transform, block, found.vectors, self.k)
        vectors = jnp.pad(jnp.concatenate([found.vectors, block]), ((0, self.size), (0, 0)))
        return _Basis(vectors, jnp.zeros((self.size + self.width, self.size), block.dtype))

    def _step(self, transform: Transform, cycles: Array, number: Array, basis: _Basis) -> _Basis:
        """Extends the basis by the image of its block `number`."""
        width, column = self.width, number * self.width
        end = self.k + column + width
        # Only rounding and restarts put anything of the blocks before these two into the image.
        recent = lax.dynamic_slice_in_dim(basis.vectors, end - 2 * width, 2 * width)
        image = transform(recent[width:])
        shares = overlaps(recent, transform.weigh(image))
        rest = image - product(shares.T, recent)
        # Where nothing is left, the search goes on in new directions.
        largest = abs(image).max(axis=1)
        faint = float(np.finfo(rest.dtype).eps) / math.sqrt(rest.shape[1])
        block = scaled(1 / jnp.where(largest > 0, largest, 1), rest)
        block += faint * _noise(block, cycles, number)
        block = _orthonormal(transform, block, basis.vectors, end)
        entries = jnp.concatenate([shares[width:], overlaps(block, transform.weigh(rest))])
        return _Basis(
            lax.dynamic_update_slice_in_dim(basis.vectors, block, end, 0),
            lax.dynamic_update_slice(basis.matrix, entries, (column, column)),
        )

    def _ritz(self, transform: Transform, basis: _Basis, found: Found, restarts: Array) -> _Ritz:
        square, below = basis.matrix[: self.size], basis.matrix[self.size :]
        values, coefficients = jnp.linalg.eigh(square, symmetrize_input=False)
        order = most_wanted_first(values, self.which)
        values, coefficients = values[order], coefficients[:, order]
        residuals = abs(product(below, coefficients)).sum(axis=0)
        chosen = self._choose(found, values, jnp.ones(self.size, bool))
        is_wanted = jnp.zeros(self.k + self.size, bool).at[chosen].set(True)[self.k :]
        # The best must converge, less closely if it is not wanted, to show that nothing is missing.
        matters = is_wanted | (jnp.arange(self.size) < count_ends(self.which))
        eps, sizes = float(np.finfo(values.dtype).eps), abs(values)
        is_sound = ~(sizes < eps**0.25 * jnp.where(matters, sizes, 0).max())
        is_sound |= not self.has_shift
        floor = _least_residual(transform, sizes.max(), restarts)
        allowed = jnp.maximum(self.tol * sizes, floor)
        distances = abs(values[:, None] - found.values[None, :]).min(axis=1)
        is_rough = residuals > jnp.maximum(allowed, jnp.where(is_wanted, 0, eps**0.5 * distances))
        have_converged = ~(matters & is_sound & is_rough).any()
        return _Ritz(values, coefficients, allowed, is_wanted, is_sound, have_converged)

    def _restart(self, basis: _Basis, ritz: _Ritz) -> _Basis:
        coefficients = ritz.coefficients[:, : self.kept]
        kept = product(self._as_mixing(coefficients), basis.vectors)
        following = basis.vectors[self.k + self.size :]
        vectors = basis.vectors.at[self.k : self.k + self.kept + self.width].set(
            jnp.concatenate([kept, following])
        )
        diagonal = jnp.diag(ritz.values[: self.kept].astype(kept.dtype))
        corner = jnp.concatenate([diagonal, product(basis.matrix[self.size :], coefficients)])
        return _Basis(vectors, jnp.pad(corner, (0, self.size - self.kept)))

    def _as_mixing(self, coefficients: Array) -> Array:
        """Rows that combine all the vectors of a basis, which XLA would copy to slice them."""
        return jnp.pad(coefficients.T, ((0, 0), (self.k, self.width)))

    def _lock(
        self, transform: Transform, basis: _Basis, ritz: _Ritz, found: Found, copies: int
    ) -> Found:
        is_new = ritz.is_wanted & ritz.is_sound
        chosen = self._choose(found, ritz.values, is_new)
        is_filled = jnp.append(found.is_filled, is_new)[chosen]
        locked = jnp.eye(self.k, self.room, dtype=basis.vectors.dtype)
        mixing = jnp.concatenate([locked, self._as_mixing(ritz.coefficients)])[chosen]
        vectors = product(jnp.where(is_filled[:, None], mixing, 0), basis.vectors)
        values = jnp.where(is_filled, jnp.append(found.values, ritz.values)[chosen], 0)
        if self.has_shift:
            strongest_other = jnp.where(ritz.is_wanted, 0, abs(ritz.values)).max()
            gains = is_filled & (chosen >= self.k) & (abs(values) >= strongest_other / 2)
            vectors = _purified(transform, vectors, values, gains, found.vectors)

        margins = 4 * jnp.maximum(self._margins(ritz.values, ritz.values), ritz.allowed)
        are_equal = abs(ritz.values[:, None] - ritz.values[None, :]) <= margins[:, None]
        most_equal = (are_equal & is_new[:, None] & is_new[None, :]).sum(axis=1).max()
        may_lack = (ritz.is_wanted & ~ritz.is_sound).any()
        may_lack |= (most_equal >= copies) & (copies < self.k)
        return Found(
            values,
            vectors,
            is_filled,
            jnp.maximum(found.norm, abs(ritz.values).max()),
            found.cycles,
            ritz.have_converged & ~may_lack,
        )

    def _choose(self, found: Found, values: Array, counted: Array) -> Array:
        """The best `k` of the locked values followed by these. A tie goes to a locked one."""
        margins = self._margins(found.values, values)
        of_locked = jnp.where(found.is_filled, margins, -np.inf)
        bonus = jnp.append(of_locked, jnp.where(counted, jnp.zeros_like(values), -np.inf))
        return most_wanted_first(jnp.append(found.values, values), self.which, bonus)[: self.k]

    def _margins(self, values: Array, spectrum: Array) -> Array:
        """How far each value may be from an equal one."""
        floor = 0 if self.has_shift else abs(spectrum).max()
        return relative_resolution(values.dtype, self.tol) * jnp.maximum(abs(values), floor)


def _least_residual(transform: Transform, largest: Array, restarts: Array) -> Array:
    """Solves blur a repeated eigenvalue, so a round that drags on settles for what they allow."""
    eps = float(np.finfo(largest.dtype).eps)
    if transform.inverse is None:
        return 4 * eps * largest
    blur = jnp.maximum(4 * eps**0.75, transform.inverse.rounding * largest)
    power = jnp.maximum(1 - restarts.astype(largest.dtype) / 64, 0.25)
    return jnp.minimum(4 * eps**power, blur) * largest


def _purified(
    transform: Transform, vectors: Array, values: Array, is_picked: Array, locked: Array
) -> Array:
    """Applies the transform to some vectors, which removes what solves near singularity leave."""
    images = scaled(1 / jnp.where(is_picked, values, 1), transform(vectors))
    images -= product(overlaps(locked, transform.weigh(images)).T, locked)
    vectors = jnp.where(is_picked[:, None], images, vectors)
    # In order, so that each vector loses what it has gained of stronger ones. Zeros stay.
    gram = overlaps(vectors, transform.weigh(vectors))
    gram += jnp.diag(jnp.diagonal(gram) == 0).astype(gram.dtype)
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    mixing = solve_triangular(jnp.linalg.cholesky(gram), identity, lower=True)
    return product(mixing.conj(), vectors)


def _noise(like: Array, cycles: Array, number: Array | int) -> Array:
    seed = cycles.astype(np.uint32) * np.uint32(2**16 + 1) + jnp.asarray(number).astype(np.uint32)
    numbers = scattered_numbers(like.size, np.finfo(like.dtype).dtype, seed) - 0.5
    return numbers.reshape(like.shape).astype(like.dtype)


def _orthonormal(transform: Transform, block: Array, vectors: Array, count: Array | int) -> Array:
    """An orthonormal basis of what `block` holds besides the first `count` of `vectors`."""
    is_counted = (jnp.arange(len(vectors), dtype=np.int32) < count)[:, None]

    def project(state: PyTree) -> PyTree:
        block, _, passes = state
        shares = jnp.where(is_counted, overlaps(vectors, transform.weigh(block)), 0)
        return *_whitened(transform, block - product(shares.T, vectors)), passes + 1

    # A projection that shortens a vector much leaves it crooked.
    block, least = _whitened(transform, block)
    start = block, jnp.zeros_like(least), 0
    return lax.while_loop(lambda x: (x[1] < 0.25) & (x[2] < _MOST_PROJECTIONS), project, start)[0]


def _whitened(transform: Transform, block: Array) -> tuple[Array, Array]:
    """Orthonormal rows with the same span, and a bound on the least square singular value."""
    gram, limits = overlaps(block, transform.weigh(block)), np.finfo(block.dtype)
    squares = jnp.maximum(jnp.diagonal(gram).real, limits.tiny)
    scales = lax.rsqrt(squares)
    values, vectors = jnp.linalg.eigh(scaled(scales, scaled(scales, gram).T).T)
    mixing = scaled(lax.rsqrt(jnp.maximum(values, limits.eps)), scaled(scales, vectors).T)
    return product(mixing, block), values[0] * squares.min()
