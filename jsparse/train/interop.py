"""What makes sparse changes work, and work fast, in the hands of optax, Flax and Equinox."""

import functools
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Self, TypeAlias

import jax
import numpy as np
import optax
from jax import Array

from jsparse._core.aliases import PyTree, SameTree, TreeDef
from jsparse._core.slices import is_slices
from jsparse._core.trees import by_name, by_path
from jsparse.train.branches import fitted_to_branch

# `step(grads, state, params, **extra_args)` gives the changes, the changed parameters and the new
# state. Whichever of the first two goes unused costs nothing. `params` may be None, and a leaf that
# stays as it is may be returned as None.
FullStep: TypeAlias = Callable[..., tuple[PyTree, PyTree, PyTree]]
Init: TypeAlias = Callable[[PyTree], PyTree]


class Picklable(optax.GradientTransformationExtraArgs):
    """`init` and `update` are local functions, so a pickle holds the call that made them."""

    _call: Callable[[], "Picklable"]

    def _made_by(self, maker: Callable[..., "Picklable"], *args: object, **kwargs: object) -> Self:
        self._call = functools.partial(maker, *args, **kwargs)
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return self._call, ()

    def __deepcopy__(self, memo: object = None) -> Self:
        return self  # One that is made anew would be unequal, and a step would compile again.

    __copy__ = __deepcopy__


class Transformation(Picklable):
    """optax's `init` and `update`, and the fused step `apply(grads, state, params)`."""

    apply: Callable[..., tuple[PyTree, PyTree]]


def as_transformation(
    init: Init, step: FullStep, check: Callable[[PyTree], None] = lambda grads: None
) -> Transformation:
    """`check` sees the caller's own gradients, before they pass into `jit`."""
    unchecked = as_update(init, step)
    fused = jit_of_arrays(lambda *args, **extra: step(*args, **extra)[1:])

    def apply(
        grads: PyTree, state: PyTree, params: SameTree, **extra_args: object
    ) -> tuple[SameTree, PyTree]:
        check(grads)
        changed, state = fused(grads, state, params, **extra_args)
        return jax.tree.map(lambda old, new: old if new is None else new, params, changed), state

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, PyTree]:
        check(updates)
        return unchecked(updates, state, params, **extra_args)

    transformation = Transformation(init, update)
    transformation.apply = apply
    return transformation


def as_update(init: Init, step: FullStep) -> Callable[..., tuple[PyTree, PyTree]]:
    """optax's `update`. Under `jit`, adding its result to `params` yields the fused step's."""

    def full_step(grads: PyTree, state: PyTree, params: PyTree, **extra: object) -> PyTree:
        return step(grads, _with_own_nodes(state, init, params), params, **extra)

    whole = jit_of_arrays(full_step)
    only_changes = jit_of_arrays(lambda *args, **extra: full_step(*args, **extra)[::2])

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, PyTree]:
        _show_equinox_the_leaves()
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(params)):
            changes, new_params, state = whole(updates, state, params, **extra_args)
            _record_sums(changes, params, new_params)
        else:
            changes, state = only_changes(updates, state, params, **extra_args)
        changes = fitted_to_branch(changes, updates)
        _mark_as_updates(changes, updates)
        return changes, state

    return update


def _mark_as_updates(changes: PyTree, grads: PyTree) -> None:
    averaged = {path for path, x in by_path(grads).items() if is_slices(x) and x._is_averaged}
    for path, change in by_path(changes).items():
        if is_slices(change):
            object.__setattr__(change, "_is_update", True)
            object.__setattr__(change, "_is_averaged", path in averaged)


def refuse_earlier_average(grads: PyTree, what: str) -> None:
    """For a step that moves other rows than those of the gradient that `ema` has just seen."""
    if any(is_slices(x) and x._is_averaged for x in jax.tree.leaves(grads, is_slices)):
        raise ValueError(
            f"jsparse.train.ema comes before {what}, which moves rows that the gradient does not "
            "touch, so the average would miss their moves. Put ema last in the chain."
        )


def jit_of_arrays(function: Callable[..., SameTree]) -> Callable[..., SameTree]:
    """Like `jax.jit`, but leaves that are no numbers are static: models and optax have such."""

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def run(tree: TreeDef, others: tuple[Hashable, ...], arrays: list[Array | None]) -> SameTree:
        leaves = [x if other is None else other for x, other in zip(arrays, others, strict=True)]
        args, kwargs = tree.unflatten(leaves)
        return function(*args, **kwargs)

    def call(*args: PyTree, **kwargs: PyTree) -> SameTree:
        leaves, tree = jax.tree.flatten((args, kwargs))
        others = tuple(None if _is_numeric(x) else x for x in leaves)
        return run(tree, others, [x if _is_numeric(x) else None for x in leaves])

    return call


def _is_numeric(leaf: object) -> bool:
    is_number = isinstance(leaf, int | float | complex) and not isinstance(leaf, bool)
    return is_number or isinstance(leaf, Array | np.ndarray | np.generic)


def _with_own_nodes(state: PyTree, init: Init, params: PyTree) -> PyTree:
    """Flax's optimiser stores the state of a `SparseTensor` or of `Tables` as a mapping of its own.

    If that is all that differs from what `init` makes, this undoes it.
    """

    def is_foreign(node: object) -> bool:
        return isinstance(node, Mapping) and not isinstance(node, dict)

    is_of_arrays = params is not None and all(map(_is_numeric, jax.tree.leaves(params)))
    if not is_of_arrays or not any(map(is_foreign, jax.tree.leaves(state, is_foreign))):
        return state
    expected = jax.eval_shape(init, params)
    given, names = by_name(state), by_name(expected)
    if given.keys() != names.keys():
        return state
    return jax.tree.unflatten(jax.tree.structure(expected), map(given.get, names))


def _record_sums(changes: PyTree, params: PyTree, new_params: PyTree) -> None:
    old, new = by_path(params), by_path(new_params)
    for path, change in by_path(changes).items():
        if is_slices(change) and path in old:
            object.__setattr__(change, "_known_sum", (old[path], new[path]))


def _show_equinox_the_leaves() -> None:
    """`equinox.apply_updates` would look for the parts of `IndexedSlices` inside the model's array.

    It has no argument for what counts as a leaf, so its own test of that is replaced.
    """
    if module := sys.modules.get("equinox._update"):
        vars(module)["_is_none"] = _is_one_update


def _is_one_update(node: object) -> bool:
    return node is None or is_slices(node)
