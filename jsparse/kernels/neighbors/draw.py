"""Draws entries of some rows without replacement, in a time that follows the number of draws.

Random numbers are hashes of a seed and a counter, so every version can draw the same entries.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import Shaped
from jsparse._core.capacity import require_countable
from jsparse._core.indexing import PADDING, in_range, take_rows
from jsparse.kernels.compress.kernel import CompressedRows
from jsparse.kernels.neighbors.trees import extents, position_of_inner, position_of_leaf
from jsparse.kernels.shared.backends import call_native
from jsparse.kernels.shared.hashing import scramble
from jsparse.kernels.shared.kernel import Kernel


class Rows(NamedTuple):
    """What is drawn from."""

    compressed: CompressedRows
    trees: Array | None  # From `sum_trees`. None: all entries are equally likely.
    values: Array | None  # [slots]. None: they are not wanted.


class Drawn(NamedTuple):
    """Each is `[rows, fanout]`. A row with too few entries ends in -1, -1 and 0."""

    neighbors: Array
    slots: Array
    values: Array | None


def draw_entries(graph: Rows, rows: Array, seed: Array, fanout: int) -> Drawn:
    """Up to `fanout` entries of each of `rows`. `seed` is two uint32."""
    require_countable(len(rows) * fanout)
    is_row = in_range(rows, len(graph.compressed.offsets) - 1)
    return _kernel(graph, jnp.where(is_row, rows, PADDING).astype(np.int32), seed, fanout=fanout)


def _bits(streams: Array, counters: Array) -> Array:
    return scramble(streams + counters * np.uint32(0x9E3779B9))


def _fractions(streams: Array, counters: Array) -> Array:
    """Strictly between 0 and 1."""
    return ((_bits(streams, counters) >> 9).astype(np.float32) + 0.5) * 2.0**-23


def _uniformly(streams: Array, starts: Array, degrees: Array, fanout: int) -> Array:
    """Floyd's method: each draw allows one more entry, and takes that one in place of a repeat."""
    columns = jnp.arange(fanout, dtype=np.uint32)[None]
    lasts = jnp.maximum(degrees, fanout) - fanout + columns

    def replace_repeat(i: Array, picks: Array) -> Array:
        is_repeat = ((picks == picks[:, i, None]) & (columns < i)).any(axis=1)
        return picks.at[:, i].set(jnp.where(is_repeat, lasts[:, i], picks[:, i]))

    picks = _bits(streams, columns) % (lasts + 1)
    picks = lax.fori_loop(np.uint32(1), np.uint32(fanout), replace_repeat, picks)
    picks = jnp.where(degrees > fanout, picks, columns)
    return jnp.where(columns < degrees, starts + picks.astype(np.int32), PADDING)


def _by_weight(streams: Array, starts: Array, degrees: Array, fanout: int, trees: Array) -> Array:
    """Each entry arrives at a time that is exponential in its weight, and the first are drawn.

    A subtree arrives with its first entry. So one child, chosen by weight, arrives with its parent,
    and the other an exponential time later. Only the `fanout` earliest subtrees need to be opened,
    and no weight is ever subtracted, which would lose the small ones.
    """

    def has_inner(beam: tuple[Array, Array]) -> Array:
        return (position_of_inner(beam[1], starts, degrees) >= 0).any()

    def open_level(beam: tuple[Array, Array]) -> tuple[Array, Array]:
        times, nodes = beam
        positions, lefts = position_of_inner(nodes, starts, degrees), 2 * nodes
        is_inner, sums = positions >= 0, take_rows(trees, positions)
        left, right = sums[..., 0], sums[..., 1]
        goes_right = (_fractions(streams, lefts) * (left + right) >= left) & (right > 0)
        firsts, other = lefts + goes_right.astype(np.uint32), jnp.where(goes_right, left, right)
        later = times - jnp.log(_fractions(streams, lefts + 1)) / other
        times = jnp.concatenate([times, later], axis=1)
        children = [jnp.where(is_inner, firsts, nodes), jnp.where(other > 0, firsts ^ 1, 0)]
        times, nodes = lax.sort([times, jnp.concatenate(children, axis=1)], num_keys=1)
        return times[:, :fanout], nodes[:, :fanout]

    has_root = (degrees > 0) & (take_rows(trees, starts)[..., 1] > 0)
    is_root = has_root & (jnp.arange(fanout)[None] == 0)
    beam = jnp.where(is_root, np.float32(0), np.float32(np.inf)), is_root.astype(np.uint32)
    return position_of_leaf(lax.while_loop(has_inner, open_level, beam)[1], starts, degrees)


def _result_types(graph: Rows, rows: Shaped, seed: Shaped, *, fanout: int) -> Drawn:
    def like(x: Shaped | None) -> jax.ShapeDtypeStruct | None:
        return None if x is None else jax.ShapeDtypeStruct((rows.shape[0], fanout), x.dtype)

    return Drawn._make(map(like, (graph.compressed.sources, rows, graph.values)))


def _with_xla(platform: str, graph: Rows, rows: Array, seed: Array, *, fanout: int) -> Drawn:
    streams = scramble(scramble(seed[0] + jnp.arange(len(rows), dtype=np.uint32)) ^ seed[1])
    by_row = streams[:, None], *extents(graph.compressed, rows[:, None])
    if fanout == 0:
        positions = jnp.zeros((len(rows), 0), np.int32)
    elif graph.trees is None:
        positions = _uniformly(*by_row, fanout)
    else:
        positions = _by_weight(*by_row, fanout, graph.trees)
    _, sources, slots = graph.compressed
    slots = positions if slots is None else take_rows(slots, positions, PADDING)
    values = None if graph.values is None else take_rows(graph.values, slots)
    return Drawn(take_rows(sources, positions, PADDING), slots, values)


def _values_afterwards(graph: Rows, rows: Array, seed: Array, *, fanout: int) -> Drawn:
    drawn = _kernel(graph._replace(values=None), rows, seed, fanout=fanout)
    values = None if graph.values is None else take_rows(graph.values, drawn.slots)
    return drawn._replace(values=values)


def _natively(platform: str, graph: Rows, rows: Array, seed: Array, *, fanout: int) -> Drawn:
    compressed, trees, values = graph
    if values is not None and (values.dtype != np.float32 or values.size == 0):
        return _values_afterwards(graph, rows, seed, fanout=fanout)
    types = _result_types(graph, rows, seed, fanout=fanout)
    results = jax.tree.leaves([*types[:2], types.values or jax.ShapeDtypeStruct((0,), np.float32)])
    operands = (*compressed, trees, values, rows, seed)
    drawn = Drawn(*call_native(platform, "draw_neighbors", results, *operands))
    return drawn._replace(values=None) if values is None else drawn


_kernel = Kernel(
    "draw_neighbors",
    result_types=_result_types,
    xla=_with_xla,
    native=_natively,
    platforms=("cpu",),
)
_kernel.define_derivative_as(_values_afterwards)
