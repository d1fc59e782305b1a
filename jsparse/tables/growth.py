"""Carries what has been trained over to taller tables."""

from collections.abc import Mapping

import jax
import numpy as np
from jax.tree_util import KeyPath

from jsparse._core.aliases import PyTree, SameTree
from jsparse._core.seals import is_sealed
from jsparse.tables.key_index import shards_of
from jsparse.tables.key_shards import KeyState
from jsparse.tables.stacks import Stacked, Tables, is_stacked, unstack_tables, with_own_nodes


def grow(tree: PyTree, like: SameTree) -> SameTree:
    """The values of `tree`, in the taller tables of `like`. No id or key changes its row.

    The arrays pass through the host, so one process must be able to read them whole.

    Args:
        tree: Trained parameters, an optimiser's state, the state of an index, or a pytree of them.
            It may also be what `unstack_tables` made of these. Then first cut off the padding of
            any plain table that was sharded, or it counts as rows.
        like: The same of the larger model, newly initialised, on any mesh. It gives the added rows
            their values. Whatever has not grown, such as a count of steps, comes from `tree`.

    Examples:
        >>> trained = {"table": jnp.array([[1.0], [2.0]]), "steps": jnp.array(5)}
        >>> new = {"table": jnp.zeros((3, 1)), "steps": jnp.array(0)}
        >>> larger = jsparse.tables.grow(trained, new)
        >>> larger["table"].tolist(), int(larger["steps"])
        ([[1.0], [2.0], [0.0]], 5)
    """

    def grown(path: KeyPath, new: PyTree, old: PyTree) -> PyTree:
        name = f"tree{jax.tree_util.keystr(path)}"
        is_alike = type(old) is type(new) or (is_stacked(new) and isinstance(old, Mapping))
        if _is_unit(new) and not (is_alike and _names(old) == _names(new)):
            raise ValueError(
                f"`{name}` is {_described(old)}, but `like` has {_described(new)}. Give both the "
                "same tables: only their numbers of rows may differ."
            )
        if isinstance(new, Tables):
            return _grown_tables(old, new, name)
        if isinstance(new, Stacked):
            return new._restacked(unstack_tables(old))
        if isinstance(new, KeyState):
            return shards_of(new).restored(shards_of(old).portable(old))
        if not hasattr(new, "shape") or is_sealed(new):  # NumPy cannot hold a random key.
            return old
        rows = _joined(old, new, name)
        return jax.device_put(rows, new.sharding) if isinstance(new, jax.Array) else rows

    like, tree = with_own_nodes(like), with_own_nodes(tree)
    return jax.tree.map_with_path(grown, like, tree, is_leaf=_is_unit)


def _is_unit(node: object) -> bool:
    return isinstance(node, Stacked | KeyState)


def _names(node: object) -> set[str]:
    return set(node) if isinstance(node, Mapping) else getattr(node, "_names", set())


def _described(node: object) -> str:
    if isinstance(node, Mapping):
        return f"a dict of {sorted(node)}"
    return repr(node) if isinstance(node, Stacked) else f"a {type(node).__name__}"


def _joined(old: PyTree, new: PyTree, name: str) -> np.ndarray:
    old, new = np.asarray(old), np.array(new)
    if old.shape[1:] != new.shape[1:] or old.ndim != new.ndim or old.shape[:1] > new.shape[:1]:
        raise ValueError(
            f"`{name}` has shape {old.shape}, and there `like` has {new.shape}, but only the "
            "number of rows may grow."
        )
    new[tuple(map(slice, old.shape))] = old
    return new


def _grown_tables(old: Tables | Mapping[str, PyTree], new: Tables, name: str) -> Tables:
    def cut(tables: Tables) -> dict[str, PyTree]:
        """Without the padding of sharded tables."""
        sizes = {x: stack.size(x) for stack in tables.layout for x in stack.names}
        return {
            key: jax.tree.map(lambda x, n=sizes[key]: np.asarray(x)[:n] if x.ndim else x, table)
            for key, table in tables._unstacked().items()
        }

    def joined(path: KeyPath, old: PyTree, new: PyTree) -> np.ndarray:
        return _joined(old, new, name + jax.tree_util.keystr(path))

    given = cut(old) if isinstance(old, Tables) else dict(old)
    return new._restacked(jax.tree.map_with_path(joined, given, cut(new)))
