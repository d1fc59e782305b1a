"""Flax's `grad` and `value_and_grad`, with sparse results."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx

from jsparse import autodiff
from jsparse._core.aliases import PyTree, TreeDef
from jsparse._core.trees import is_function
from jsparse.autodiff.api import argument_positions, without_value

_Argnums = int | nnx.DiffState | Sequence[int | nnx.DiffState]
# Flax matches the objects inside a transform with those outside by a tag.
_TAG = "jsparse.grad"


def value_and_grad(
    f: Callable[..., PyTree] | None = None,
    *,
    argnums: _Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    require_sparse: PyTree = False,
) -> Callable[..., Any]:
    """`nnx.value_and_grad`, but a table that is only looked up gets an `IndexedSlices`.

    Whatever `f` changes in the modules and `Rngs` among its arguments is kept, such as the
    statistics of `BatchNorm` and the counter of `Dropout`. See `jsparse.value_and_grad` for what
    counts as a lookup.

    Args:
        f: A function that returns a scalar, or `(scalar, aux)`. Without it, this is a decorator.
        argnums: Which arguments to differentiate. A module is differentiated in its `nnx.Param`s,
            or in the variables that an `nnx.DiffState` selects.
        has_aux: Whether `f` returns a pair.
        holomorphic: Whether `f` is promised to be holomorphic.
        allow_int: Whether integer variables may be differentiated.
        graph: As in Flax. If this or `graph_updates` is false, a module is differentiated in all
            its arrays, and its gradient is a module instead of an `nnx.State`.
        graph_updates: As in Flax.
        require_sparse: Which gradients must be sparse: a class of variables, a filter such as
            `nnx.PathContains("embedding")`, or anything that `jsparse.value_and_grad` takes.

    Examples:
        >>> from flax import nnx
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.Embed(1000, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        >>> loss_fn = lambda model, ids: model(ids).sum()
        >>> loss, grads = jsparse.nnx.value_and_grad(loss_fn)(model, jnp.array([3, 7]))
        >>> grads["layers"][0]["embedding"].get_value()
        IndexedSlices(float32[1000, 4], capacity=2, indices=[3, 7])
        >>> print(model.layers[1].rngs.count[...])
        1
    """
    options: dict[str, Any] = {"holomorphic": holomorphic, "allow_int": allow_int}
    if f is None:
        options |= {"graph": graph, "graph_updates": graph_updates, "has_aux": has_aux}
        return functools.partial(
            value_and_grad, argnums=argnums, require_sparse=require_sparse, **options
        )
    if isinstance(getattr(f, "__self__", None), nnx.Module):
        raise ValueError(
            "`f` is a bound method, so its module is no argument and would get no gradient. Pass "
            "the class's function, and then the module: grad(Model.loss)(model, ...)."
        )
    gives_state = (nnx.set_graph_mode.current_value() if graph is None else graph) and (
        nnx.set_graph_updates.current_value() if graph_updates is None else graph_updates
    )
    is_single = not isinstance(argnums, Sequence)
    requests = list(argnums) if isinstance(argnums, Sequence) else [argnums]

    @functools.wraps(f)
    def wrapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        args, kwargs = _by_position(f, args, kwargs)
        filters = _filters_by_position(requests, len(args), nnx.Param if gives_state else ...)

        def loss_and_state(params: PyTree) -> PyTree:
            chosen = dict(zip(filters, [params] if is_single else params, strict=True))
            own = [_with_selected(x, chosen[i]) if i in chosen else x for i, x in enumerate(pure)]
            inputs = nnx.from_tree((own, pure_kwargs), ctxtag=_TAG, is_inner=True)
            nodes = _nodes_in(inputs)
            result = f(*inputs[0], **inputs[1])
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(
                    f"With has_aux=True `f` must return (loss, aux), but returned a "
                    f"{type(result).__name__}. Return a pair, or leave has_aux out."
                )
            loss, aux = result if has_aux else (result, None)
            return loss, untouched.remove(nnx.to_tree((nodes, aux), ctxtag=_TAG))

        with nnx.update_context(_TAG):
            prefix = (tuple(filters.get(i) for i in range(len(args))), None)
            pure, pure_kwargs = nnx.to_tree(
                (args, kwargs), prefix=prefix, split_fn=_split_selected, ctxtag=_TAG
            )
            untouched = _Untouched((pure, pure_kwargs))
            selected = tuple(_selected(pure[i]) for i in filters)
            (loss, changed), grads = autodiff.value_and_grad(
                loss_and_state, has_aux=True, require_sparse=_as_flags(require_sparse), **options
            )(selected[0] if is_single else selected)
            _, aux = nnx.from_tree(untouched.restore(changed), ctxtag=_TAG, is_inner=False)
        if not gives_state:
            pairs = zip(filters, [grads] if is_single else grads, strict=True)
            modules = nnx.from_tree(tuple(_with_selected(pure[i], x) for i, x in pairs))
            grads = modules[0] if is_single else modules
        return (loss, aux) if has_aux else loss, grads

    return wrapped


def grad(
    f: Callable[..., PyTree] | None = None,
    *,
    argnums: _Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    require_sparse: PyTree = False,
) -> Callable[..., Any]:
    """`nnx.grad`, but a table that is only looked up gets an `IndexedSlices`.

    See `value_and_grad`. With `has_aux` it returns `(gradient, aux)`.

    Examples:
        >>> from flax import nnx
        >>> @jsparse.nnx.grad(require_sparse=nnx.PathContains("embedding"))
        ... def gradient(model, ids):
        ...     return model(ids).sum()
        >>> grads = gradient(nnx.Embed(1000, 4, rngs=nnx.Rngs(0)), jnp.array([3, 7]))
        >>> print(grads["embedding"].get_value().indices)
        [3 7]
    """
    differentiate = value_and_grad(
        argnums=argnums,
        has_aux=has_aux,
        holomorphic=holomorphic,
        allow_int=allow_int,
        graph=graph,
        graph_updates=graph_updates,
        require_sparse=require_sparse,
    )

    def decorate(f: Callable[..., PyTree]) -> Callable[..., PyTree]:
        return without_value(differentiate(f), has_aux)

    return decorate if f is None else decorate(f)


def _by_position(
    f: Callable[..., PyTree], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> tuple[tuple[PyTree, ...], dict[str, PyTree]]:
    """In Flax, `argnums` also counts the arguments that are passed by name or left out."""
    if isinstance(f, functools.partial):
        return args, kwargs
    bound = inspect.signature(f).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.args, bound.kwargs


def _filters_by_position(
    requests: Sequence[int | nnx.DiffState], count: int, default: nnx.filterlib.Filter
) -> dict[int, nnx.DiffState]:
    own = [x if isinstance(x, nnx.DiffState) else nnx.DiffState(x, default) for x in requests]
    positions = argument_positions([x.argnum for x in own], count)
    # Without their numbers they are equal, which lets two arguments share a variable.
    return {i: nnx.DiffState(0, x.filter) for i, x in zip(positions, own, strict=True)}


def _split_selected(
    context: Any, path: object, request: nnx.DiffState | None, node: object
) -> nnx.NodeStates:
    """A node as a pytree, whose first state is what is differentiated."""
    is_whole = request is None or isinstance(node, nnx.Variable) or request.filter is ...
    filters = () if request is None or is_whole else (request.filter, ...)
    return nnx.NodeStates.from_split(*context.split(node, *filters))


def _is_split(x: object) -> bool:
    return isinstance(x, nnx.NodeStates)


def _selected(pure: PyTree) -> PyTree:
    """What is differentiated in an argument, in the form that its gradient has."""
    return jax.tree.map(lambda x: x.states[0] if _is_split(x) else x, pure, is_leaf=_is_split)


def _with_selected(pure: PyTree, selected: PyTree) -> PyTree:
    def replace(old: PyTree, new: PyTree) -> PyTree:
        return old.replace(states=(new, *old.states[1:])) if _is_split(old) else new

    return jax.tree.map(replace, pure, selected, is_leaf=_is_split)


def _nodes_in(tree: PyTree) -> list[PyTree]:
    def is_node(x: object) -> bool:
        return isinstance(x, nnx.Variable) or nnx.graphlib.is_graph_node(x)

    return [x for x in jax.tree.leaves(tree, is_node) if is_node(x)]


class _Untouched:
    """Keeps the arrays that the loss did not change out of its results, and puts them back later.

    An update waits for all that the loss returns, so it would read each such array whole.
    """

    def __init__(self, inputs: PyTree) -> None:
        self._inputs = {id(x): x for x in jax.tree.leaves(inputs)}

    def remove(self, outputs: PyTree) -> PyTree:
        self._tree: TreeDef
        leaves, self._tree = jax.tree.flatten(outputs)
        self._removed = [self._inputs.get(id(x)) for x in leaves]
        return self._tree.unflatten([None if id(x) in self._inputs else x for x in leaves])

    def restore(self, outputs: PyTree) -> PyTree:
        pairs = zip(self._tree.flatten_up_to(outputs), self._removed, strict=True)
        return self._tree.unflatten([old if new is None else new for new, old in pairs])


def _as_flags(require_sparse: PyTree) -> PyTree:
    """Turns one of Flax's filters into what `jsparse.grad` takes, and leaves anything else."""
    is_filter = isinstance(require_sparse, type | str) or (
        is_function(require_sparse) and len(inspect.signature(require_sparse).parameters) == 2
    )
    if not is_filter:
        return require_sparse
    matches = nnx.filterlib.to_predicate(require_sparse)

    def flags(params: PyTree) -> PyTree:
        found = jax.tree.map_with_path(
            lambda path, x: matches(nnx.graphlib.jax_to_nnx_path(path), x),
            params,
            is_leaf=lambda x: isinstance(x, nnx.Variable),
        )
        if not any(jax.tree.leaves(found)):
            raise ValueError(
                f"`require_sparse` is {require_sparse}, which selects none of the variables that "
                "are differentiated. Name a table, as in nnx.PathContains('embedding')."
            )
        return found

    return flags
