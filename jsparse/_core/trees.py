"""The leaves of a pytree by their paths, and options that are given for each leaf."""

from collections.abc import Callable

import jax
from jax import Array

from jsparse._core.aliases import PyTree, TreeDef
from jsparse._core.slices import is_slices


def by_path(tree: PyTree) -> dict[jax.tree_util.KeyPath, PyTree]:
    """The leaves of a pytree, among which `IndexedSlices` count."""
    return dict(jax.tree.leaves_with_path(tree, is_slices))


def by_name(tree: PyTree) -> dict[tuple[str, ...], Array]:
    """The leaves of a pytree by the names on their way, whatever the kinds of its nodes."""
    return {
        tuple(jax.tree_util.keystr((step,), simple=True) for step in path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def is_function(option: object) -> bool:
    """A model can be called too, but one that is a pytree holds a value for each leaf."""
    return callable(option) and jax.tree_util.all_leaves([option])


def spread_over(option: PyTree, params: PyTree, is_leaf: Callable[[object], bool]) -> list[PyTree]:
    """A value for each leaf, from a prefix of `params` or a function from them to one."""
    prefix = option(params) if is_function(option) else option
    tree: TreeDef
    values, tree = jax.tree.flatten(prefix, lambda x: x is None or is_leaf(x))
    return [
        value
        for value, subtree in zip(values, tree.flatten_up_to(params), strict=True)
        for _ in jax.tree.leaves(subtree, is_leaf)
    ]
