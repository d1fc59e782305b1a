"""spmm and sddmm on an explicit mesh.

A table stays where it is. Each device takes the entries that touch its rows, treating the others
as padding, and the partial results are summed. So skewed ids cost time, but never entries.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import DTypeLike, Shaped
from jsparse._core.dimensions import exceeds
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.mesh import (
    MeshAxes,
    axes_of,
    count_shards,
    explicit_mesh,
    on_each_device,
    own_rows,
    result_type,
    spec_of,
)
from jsparse.kernels.products.pattern import Pattern


class _Split(NamedTuple):
    """The mesh axes that split each dimension of a product. No axis splits two of them."""

    rows: MeshAxes
    cols: MeshAxes
    slots: MeshAxes
    width: list[MeshAxes]

    def of_rows(self, pattern: Pattern) -> list[MeshAxes]:
        """How the dense array that the pattern's rows refer to is split."""
        return [self.slots if pattern.rows is None else self.rows, *self.width]

    def of_cols(self, pattern: Pattern) -> list[MeshAxes]:
        return [self.slots if pattern.cols is None else self.cols, *self.width]

    def usable(self, pattern: Pattern) -> Pattern:
        """Compressed rows describe the whole pattern, so serve only devices that have all of it."""
        is_split = self.rows or self.cols or self.slots
        return Pattern(pattern.rows, pattern.cols) if is_split else pattern

    def own(self, pattern: Pattern, num_rows: int, num_cols: int) -> Pattern:
        rows = None if pattern.rows is None else own_rows(pattern.rows, self.rows, num_rows)
        cols = None if pattern.cols is None else own_rows(pattern.cols, self.cols, num_cols)
        return pattern._replace(rows=rows, cols=cols)


def _choose_split(pattern: Pattern, row_axes: MeshAxes, x: Shaped) -> _Split:
    """Where two dimensions want one axis, the later one is gathered: the entries come last."""
    taken: set[str] = set()

    def take(axes: MeshAxes) -> MeshAxes:
        free = tuple(name for name in axes if name not in taken)
        taken.update(free)
        return free

    col_axes, *width = axes_of(x)
    wishes = [axes_of(ids)[0] for ids in (pattern.rows, pattern.cols) if ids is not None]
    wishes += [row_axes] if pattern.rows is None else [col_axes] if pattern.cols is None else []
    rows = take(() if pattern.rows is None else row_axes)
    width = [take(axes) for axes in width]
    cols = take(() if pattern.cols is None else col_axes)
    return _Split(rows, cols, take(max(wishes, key=len)), width)


def spmm_type(
    weights: Shaped | None,
    x: Shaped,
    pattern: Pattern,
    *,
    num_rows: int,
    dtype: DTypeLike,
    row_axes: MeshAxes,
    **_: object,
) -> jax.ShapeDtypeStruct:
    dimensions = _choose_split(pattern, row_axes, x).of_rows(pattern)
    mesh = explicit_mesh(weights, x, pattern)
    return result_type((num_rows, *x.shape[1:]), dtype, mesh, *dimensions)


def sharded_spmm(
    run: Callable[..., Array],
    weights: Array | None,
    x: Array,
    pattern: Pattern,
    *,
    num_rows: int,
    dtype: DTypeLike,
    row_axes: MeshAxes,
    **params: object,
) -> Array:
    split = _choose_split(pattern, row_axes, x)
    result = split.of_rows(pattern)
    num_rows //= count_shards(explicit_mesh(weights, x, pattern), result[0])
    summed = split.cols if pattern.rows is None else split.cols + split.slots
    # A gathered row comes from one device alone, so needs no wider sum.
    partial = accumulator_dtype(dtype) if summed and pattern.rows is not None else np.dtype(dtype)

    def local(weights: Array | None, x: Array, pattern: Pattern) -> Array:
        pattern = split.own(pattern, num_rows, len(x))
        out = run(weights, x, pattern, num_rows=num_rows, dtype=partial, row_axes=(), **params)
        return lax.psum(out, summed).astype(dtype)

    specs = (spec_of(split.slots), spec_of(*split.of_cols(pattern)), spec_of(split.slots))
    return on_each_device(local, specs, spec_of(*result), weights, x, split.usable(pattern))


def _split_sddmm(a: Shaped, b: Shaped, pattern: Pattern) -> _Split:
    """Where the two collide, the shorter one gives way."""
    if not exceeds(b.shape[0], a.shape[0]):
        return _choose_split(pattern, axes_of(a)[0], b)
    cols, rows, slots, width = _choose_split(pattern.transposed(), axes_of(b)[0], a)
    return _Split(rows, cols, slots, width)


def sddmm_type(a: Shaped, b: Shaped, pattern: Pattern) -> jax.ShapeDtypeStruct:
    mesh, slots = explicit_mesh(a, b, pattern), _split_sddmm(a, b, pattern).slots
    return result_type((pattern.capacity,), accumulator_dtype(b.dtype), mesh, slots)


def sharded_sddmm(run: Callable[..., Array], a: Array, b: Array, pattern: Pattern) -> Array:
    split = _split_sddmm(a, b, pattern)
    summed = sum(split.width, split.rows + split.cols)

    def local(a: Array, b: Array, pattern: Pattern) -> Array:
        return lax.psum(run(a, b, split.own(pattern, len(a), len(b))), summed)

    slots = spec_of(split.slots)
    specs = (spec_of(*split.of_rows(pattern)), spec_of(*split.of_cols(pattern)), slots)
    return on_each_device(local, specs, slots, a, b, split.usable(pattern))
