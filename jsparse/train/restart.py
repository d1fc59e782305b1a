"""Finds a table's rows in any optimiser's state, so that some of them can start afresh.

The optimiser is asked for the state of a table of another height. Whatever changes its height with
that table is the table's state, and the answer holds its first values too.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import PyTree, SameTree
from jsparse._core.indexing import PADDING, along_rows, take_rows
from jsparse._core.mesh import whole
from jsparse._core.trees import by_name
from jsparse.kernels.group.kernel import group
from jsparse.train.interop import Init
from jsparse.train.optimizer import LAST_STEP

# Flax keeps a state in other nodes than `init` makes, but under the same names.
_Path: TypeAlias = tuple[str, ...]
# Takes the table and its state, and the same for the fresh rows. Returns the former, changed.
Overwrite: TypeAlias = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]


def restart_rows(
    params: SameTree,
    state: PyTree,
    init: Init,
    table: Array,
    rows: Array,
    fresh_rows: Array,
    overwrite: Overwrite,
) -> tuple[SameTree, PyTree]:
    """Lets `overwrite` replace these `rows` of `table`, which is a leaf of `params`, and its state.

    The fresh rows must differ from the table in height, so one is repeated if they do not.
    """
    if len(fresh_rows) == len(table):
        fresh_rows = jnp.concatenate([fresh_rows, fresh_rows[:1]])

    def params_with(own: Array) -> SameTree:
        return jax.tree.map(lambda x: own if x is table else x, params)

    leaves = by_name(state)
    fresh = by_name(init(params_with(fresh_rows)))
    if fresh.keys() != leaves.keys():
        raise ValueError(
            "`state` is not what the optimiser's `init` makes of these parameters: only one of "
            f"them has {'/'.join(min(fresh.keys() ^ leaves.keys()))}. Pass the optimiser that "
            "made the state, and all the parameters that it got."
        )
    place = next(path for path, x in by_name(params).items() if x is table)
    sources = {
        path: _first_values(path, leaves, x, len(table))
        for path, x in fresh.items()
        if jnp.shape(x) != jnp.shape(leaves[path]) and not {"acc_ids", "acc_grads"} & set(path)
    }
    # `multi_steps` must forget the gradients that it holds for the rows' former keys.
    for path in (x for x in leaves if x[-1 - len(place) :] == ("acc_ids", *place)):
        sums = (*path[: -1 - len(place)], "acc_grads", *place)
        if len(leaves[path]) == len(table):
            sources[path] = jnp.full(len(fresh_rows), PADDING, leaves[path].dtype)
        else:
            is_stale = _is_among(leaves[path], rows, len(table))
            leaves[sums] = jnp.where(along_rows(is_stale, leaves[sums]), 0, leaves[sums])
    new, *states = overwrite(
        [table, *(leaves[x] for x in sources)], [fresh_rows, *sources.values()]
    )
    leaves.update(zip(sources, states, strict=True))
    return params_with(new), jax.tree.unflatten(jax.tree.structure(state), leaves.values())


def _first_values(path: _Path, leaves: dict[_Path, Array], fresh: Array, height: int) -> Array:
    leaf = leaves[path]
    if leaf.shape != (height, *fresh.shape[1:]):
        raise ValueError(
            f"The optimiser's state {'/'.join(path)} has shape {leaf.shape}, which is not a row "
            f"for each of the table's {height}, so a row cannot start afresh. Give a keyed table "
            "one of jsparse's optimisers, or an optax transformation in jsparse.train.lazy."
        )
    for depth in range(len(path)):
        if path[depth : depth + 2] == ("slots", LAST_STEP):  # A new row has no decay to catch up.
            return jnp.full(fresh.shape, leaves[*path[:depth], "count"], leaf.dtype)
    return fresh.astype(leaf.dtype)


def _is_among(ids: Array, rows: Array, height: int) -> Array:
    groups = group(jnp.concatenate(whole([rows.astype(ids.dtype), ids]))[:, None], (height,))
    numbers = groups.numbers_by_slot()[len(rows) :]
    return take_rows(groups.first_slots(), numbers, np.int32(len(rows))) < len(rows)
