"""Numbers sampled nodes in the order in which they appear."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import Shaped
from jsparse._core.capacity import require_countable, true_positions
from jsparse._core.indexing import PADDING, take_rows
from jsparse.kernels.group.kernel import group
from jsparse.kernels.shared.backends import call_native
from jsparse.kernels.shared.kernel import Kernel


class Numbered(NamedTuple):
    indices: Array  # [neighbours, 2]: each one's row, and its number; -1 for padding.
    added: Array  # [room]: the nodes that were not known, as far as they fit, then -1.
    num_added: Array  # []: their number, whether they fit or not.


def number_nodes(known: Array, neighbors: Array, num_nodes: int, room: int) -> Numbered:
    """A node's number is its first place among the `known` nodes and then the added ones.

    Both arrays have one dtype, and hold ids below `num_nodes`, or -1. Each row of `neighbors` has
    its padding at the end.
    """
    require_countable(len(known) + neighbors.size)
    return _kernel(known, neighbors, num_nodes=num_nodes, room=room)


def _result_types(known: Shaped, neighbors: Shaped, *, num_nodes: int, room: int) -> Numbered:
    shapes, dtypes = [(neighbors.size, 2), (room,), ()], [np.int32, known.dtype, np.int32]
    return Numbered._make(map(jax.ShapeDtypeStruct, shapes, dtypes))


def _with_xla(
    platform: str, known: Array, neighbors: Array, *, num_nodes: int, room: int
) -> Numbered:
    ids, start = jnp.concatenate([known, neighbors.ravel()]), len(known)
    groups = group(ids[:, None], (num_nodes,))
    firsts = take_rows(groups.first_slots(), groups.numbers_by_slot()[start:], PADDING)
    is_added = firsts == jnp.arange(start, len(ids), dtype=np.int32)
    ranks = jnp.cumsum(is_added, dtype=np.int32) - 1
    numbers = jnp.where(firsts < start, firsts, start + take_rows(ranks, firsts - start))
    rows = jax.lax.broadcasted_iota(np.int32, neighbors.shape, 0).ravel()
    indices = jnp.stack([jnp.where(numbers >= 0, rows, PADDING), numbers], axis=1)
    added = take_rows(ids[start:], true_positions(is_added, room), PADDING)
    return Numbered(indices, added, is_added.sum(dtype=np.int32))


def _natively(
    platform: str, known: Array, neighbors: Array, *, num_nodes: int, room: int
) -> Numbered:
    results = jax.tree.leaves(_result_types(known, neighbors, num_nodes=num_nodes, room=room))
    return Numbered(*call_native(platform, "number_nodes", results, known, neighbors))


_kernel = Kernel(
    "number_nodes", result_types=_result_types, xla=_with_xla, native=_natively, platforms=("cpu",)
)
