"""What `grad` must know of a Flax NNX module, which changes its own state when it is called.

`grad` gives the loss a copy of its arguments, so such a change would be lost with the copy. Only
adapters import a framework, so Flax's classes are known here by their names.
"""

from collections.abc import Callable, Sequence

import jax
from jax import Array

from jsparse._core.aliases import PyTree
from jsparse._core.jaxprs import only_moves

_REMEDY = (
    "Use jsparse.nnx.grad or value_and_grad, which keep the state of modules that are arguments."
)


def is_flax_node(x: object) -> bool:
    """Whether this is a module, a variable or another object that Flax changes in place."""
    return _is_flax(x, "Pytree", "Variable")


def _is_flax(x: object, *names: str) -> bool:
    return any(c.__name__ in names and c.__module__.startswith("flax.") for c in type(x).__mro__)


def call_without_losing_state(call: Callable[[PyTree], PyTree], params: PyTree) -> PyTree:
    """`call(params)`, which must return any state of a module in `params` that it changes."""
    old, (leaves, tree) = _state_in(params), jax.tree.flatten(params)
    try:
        result = call(params)
    except Exception as error:
        if _is_flax(error, "TraceContextError"):  # It changed a module that is not in `params`.
            error.add_note(_REMEDY)
        raise
    new = _state_in(params) if old else {}
    changed = [name for name in old if name in new and new[name] is not old[name]]
    if not changed:
        return result
    # State that is returned may have been averaged over devices first, so its kind counts too.
    returned = {id(x) for x in jax.tree.leaves(result)}
    kinds = {kind for _, kind in _state_in(result) if kind is not None}
    lost = [key for key in changed if id(new[key]) not in returned and key[1] not in kinds]

    def new_state(old_state: list[Array]) -> list[Array]:
        given = {id(old[key]): x for key, x in zip(lost, old_state, strict=True)}
        copy = jax.tree.unflatten(tree, [given.get(id(x), x) for x in leaves])
        call(copy)
        state = _state_in(copy)
        return [state[key] for key in lost]

    # Flax's own transforms, such as `nnx.remat`, write back even what has not changed.
    try:
        is_kept = not lost or only_moves(new_state, [old[key] for key in lost])
    except jax.errors.ConcretizationTypeError:  # The loss branches in Python, so cannot be traced.
        is_kept = False
    if not is_kept:
        raise ValueError(
            f"The loss changes the state of a Flax module, such as {lost[0][0]}, and jsparse.grad "
            f"would lose that change. {_REMEDY} Or return the new state, with has_aux=True."
        )
    return result


def _state_in(tree: PyTree) -> dict[tuple[str, type | None], Array]:
    """The arrays of its modules and variables, by path and kind of variable.

    Parameters are not state: a loss may well cast or normalise its own copy of them.
    """
    state = {}
    for outer, node in jax.tree.leaves_with_path(tree, is_flax_node):
        if not is_flax_node(node):
            continue
        for middle, owner in jax.tree.leaves_with_path(node, lambda x: _is_flax(x, "Variable")):
            kind = type(owner) if is_flax_node(owner) else None
            for inner, x in () if _is_flax(owner, "Param") else jax.tree.leaves_with_path(owner):
                state[jax.tree_util.keystr((*outer, *middle, *inner)), kind] = x
    return state


def without_parameters(aux: PyTree, arrays: Sequence[Array]) -> list[PyTree]:
    """The leaves of `aux`, less the parameters that a loss hands back with its model's state.

    An update waits for `aux` by summing it, which must not come to read a whole table.
    """
    given = {id(x) for x in arrays}
    leaves = jax.tree.leaves(aux, lambda x: _is_flax(x, "Param"))
    return [x for x in leaves if id(x) not in given and not _is_flax(x, "Param")]
