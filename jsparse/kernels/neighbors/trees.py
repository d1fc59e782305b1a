"""A binary tree of sums over the weights of each row.

In a row of `d` entries, node 1 is the root, node `i` holds the sum of nodes `2 i` and `2 i + 1`,
and the nodes from `d` on are the entries. Node 0 is unused. The row's `2 d` numbers stand in pairs
at its own positions, so its position `i` holds the children of node `i`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.indexing import PADDING, take_rows
from jsparse.kernels.compress.kernel import CompressedRows
from jsparse.kernels.products.compressed import rows_of

# Each row's weights are scaled into this range, in which float32 holds their sums and reciprocals.
_LEAST_WEIGHT, _LARGEST_WEIGHT = 2.0**-115, 2.0**64


def sum_trees(compressed: CompressedRows, weights: Array) -> Array:
    """`[slots, 2]` float32, from the weight at each position, which is finite and not negative."""
    rows = rows_of(compressed)
    largest = jax.ops.segment_max(weights, rows, len(compressed.offsets) - 1)
    root = take_rows(_LARGEST_WEIGHT**0.5 * lax.rsqrt(largest), rows)  # Its square could overflow.
    scaled = jnp.maximum(weights * root * root, _LEAST_WEIGHT)
    scaled = jnp.where(weights > 0, scaled, 0).astype(np.float32)
    starts, degrees = extents(compressed, rows[:, None])
    ranks = jnp.arange(len(rows), dtype=np.uint32)[:, None] - starts.astype(np.uint32)
    nodes = jnp.concatenate([2 * ranks, 2 * ranks + 1], axis=1)
    leaves = take_rows(scaled, position_of_leaf(nodes, starts, degrees))
    children = position_of_inner(nodes, starts, degrees)

    def add_level(_: Array, trees: Array) -> Array:
        return leaves + take_rows(trees[:, 0] + trees[:, 1], children)

    depth = 32 - lax.clz(degrees.max(initial=0))
    return lax.fori_loop(np.uint32(0), depth, add_level, leaves)


def extents(compressed: CompressedRows, rows: Array) -> tuple[Array, Array]:
    """Each row's first position, and as uint32 its number of entries. Row -1 has none."""
    starts = take_rows(compressed.offsets, rows)
    ends = take_rows(compressed.offsets, jnp.where(rows >= 0, rows + 1, PADDING))
    return starts, jnp.maximum(ends - starts, 0).astype(np.uint32)


def position_of_inner(nodes: Array, starts: Array, degrees: Array) -> Array:
    """Where each node's children stand; -1 if it has none."""
    return jnp.where((nodes > 0) & (nodes < degrees), starts + nodes.astype(np.int32), PADDING)


def position_of_leaf(nodes: Array, starts: Array, degrees: Array) -> Array:
    """The position of each node's entry; -1 if it is not one."""
    is_leaf = (nodes >= degrees) & (nodes < 2 * degrees)
    return jnp.where(is_leaf, starts + (nodes - degrees).astype(np.int32), PADDING)
