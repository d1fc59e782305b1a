"""A moving average of the parameters, in which a row catches up only when it is about to change."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jsparse._core.aliases import PyTree, SameTree, Scalar, TreeDef
from jsparse._core.dependencies import after
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.indexing import along_rows, is_concrete
from jsparse._core.slices import IndexedSlices, is_slices
from jsparse.kernels.products.kernel import gather_rows
from jsparse.kernels.row_update.rule import Clock, Role, RowUpdate
from jsparse.ops.embedding.table import ArrayTable
from jsparse.train import leaves
from jsparse.train.interop import Picklable, as_update
from jsparse.train.settings import widened_settings


class EmaState(NamedTuple):
    """The state of `ema`. Checkpoints store its field names."""

    count: Array  # type: ignore[assignment]
    """The number of steps taken."""
    average: PyTree
    """Each row's average as it was after its `last_step`."""
    last_step: PyTree
    """For each row, the last step that moved it."""


class Ema(Picklable):
    """optax's `init` and `update`, and `read(state, params)`."""

    read: Callable[[PyTree, SameTree], SameTree]


def ema(decay: Scalar) -> Ema:
    """Keeps `average = decay * average + (1 - decay) * params` at the cost of the touched rows.

    The average starts at the initial parameters, and takes in those after each step. A row that
    sits still is brought up to date when it next moves or is read, so reading it is exact. Unlike
    `optax.ema` it averages the parameters, not their updates, which it passes on unchanged.

    Put it last in an `optax.chain`, where the updates tell it which rows are about to move.

    It is faster before the optimiser, as in `grads, average = ema.update(grads, average, params)`,
    because the updates are then not written out. That is right only if the optimiser moves no rows
    but the gradient's. So `multi_steps` and an optimiser with `lazy=False` raise if they are given
    what `ema` has passed on, though they cannot tell if a `jit` stands in between.

    Args:
        decay: A scalar from 0 to 1.

    Returns:
        An optax transformation. Its `read(state, params)` gives the averaged parameters, in their
        own dtypes. `state` may be that of the whole chain. Reading takes a pass over each table.

    Examples:
        >>> import optax
        >>> ema = jsparse.train.ema(0.5)
        >>> tx, table = optax.chain(jsparse.train.sgd(1.0), ema), jnp.zeros(3)
        >>> state = tx.init(table)
        >>> for row in [0, 1]:
        ...     updates, state = tx.update(jsparse.IndexedSlices([-4.0], [row], (3,)), state, table)
        ...     table = optax.apply_updates(table, updates)
        >>> print(ema.read(state, table))
        [3. 2. 0.]
    """
    if (
        callable(decay)
        or jnp.ndim(decay)
        or (is_concrete(decay) and not 0 <= np.asarray(decay) <= 1)
    ):
        raise ValueError(f"`decay` is {decay!r}, but must be a number from 0 to 1.")
    decay = widened_settings({"decay": decay})["decay"]

    def caught_up(average: Array, weights: Array, steps: Array) -> Array:
        kept = jnp.asarray(decay, average.dtype) ** steps.astype(average.dtype)
        return weights + (average - weights) * kept

    def function(change: Array, weights: Array, average: Array, steps: Array) -> list[Array]:
        return [weights + change, caught_up(average, weights, steps), steps]

    def step(updates: PyTree, state: EmaState, params: PyTree, **_: object) -> tuple[PyTree, ...]:
        if params is None:
            raise ValueError("`params` is None, but is what `ema` averages. Pass it to `update`.")
        roles = (Role.REAL, Role.REAL, Role.LAST_STEP)
        update = RowUpdate(function, roles, Clock(state.count, None))
        tree: TreeDef
        own, tree = jax.tree.flatten(params)
        others = map(tree.flatten_up_to, (updates, state.average, state.last_step))
        results = [_step_leaf(update, *x) for x in zip(own, *others, strict=True)]
        updates, params, *new = (tree.unflatten([x[i] for x in results]) for i in range(4))
        return updates, params, EmaState(jnp.asarray(optax.safe_increment(state.count)), *new)

    @jax.jit
    def read_leaf(param: Array, average: Array, steps: Array) -> Array:
        weights = param.astype(average.dtype)
        return caught_up(average, weights, along_rows(steps, average)).astype(param.dtype)

    def read(state: PyTree, params: SameTree) -> SameTree:
        # By order, since Flax wraps the leaves of a state in other nodes than those of parameters.
        (count,), averages, last_steps = map(jax.tree.leaves, _find_state(state))
        trained = [x.shape for x in jax.tree.leaves(params) if leaves.is_trained(x)]
        if trained != (averaged := [x.shape for x in averages]):
            raise ValueError(
                f"`params` has arrays of shapes {trained}, but `state` has averages of {averaged}. "
                "Pass the parameters that the last `update` led to."
            )
        pairs = zip(averages, (count - x for x in last_steps), strict=True)
        return jax.tree.map(
            lambda x: read_leaf(x, *next(pairs)) if leaves.is_trained(x) else x, params
        )

    unmarked = as_update(_init, step)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, PyTree]:
        updates, state = unmarked(updates, state, params, **extra_args)
        for slices in filter(is_slices, jax.tree.leaves(updates, is_slices)):
            object.__setattr__(slices, "_is_averaged", True)
        return updates, state

    transformation = Ema(_init, update)._made_by(ema, decay)
    transformation.read = read
    return transformation


def _init(params: PyTree) -> EmaState:
    def of_trained(make: Callable[[Array], Array]) -> PyTree:
        return jax.tree.map(
            lambda x: make(jnp.asarray(x)) if leaves.is_trained(x) else None, params
        )

    return EmaState(
        jnp.zeros((), np.int32),
        of_trained(lambda x: jnp.array(x, accumulator_dtype(x.dtype))),
        of_trained(lambda x: leaves.filled(x, 0, np.int32, per_row=True)),
    )


def _step_leaf(
    update: RowUpdate, param: Array, change: PyTree, average: Array | None, last_step: Array
) -> tuple[PyTree, ...]:
    """The same change, the changed parameter, and its two arrays of state."""
    if change is None or average is None:
        return change, param if hasattr(param, "dtype") else None, average, last_step
    if not is_slices(change):
        new, state = ArrayTable(param).update_rows(update, change, [average, last_step])
        return change, new, *state
    with_change = update._replace(function=lambda *rows: [*update.function(*rows), rows[0]])
    _, new, (average, last_step) = leaves.change_slices(
        with_change, param, [average, last_step], change
    )
    # Whatever goes on to write the rows must wait until they have been read here.
    terms = change._terms
    terms = terms._replace(ids=after(gather_rows(average, terms.ids[:1]), terms.ids))
    return IndexedSlices._from_terms(terms, change.shape), new, average, last_step


def _find_state(state: PyTree) -> EmaState:
    nodes = jax.tree.leaves(state, lambda x: isinstance(x, EmaState))
    found = [x for x in nodes if isinstance(x, EmaState)]
    if len(found) != 1:
        raise ValueError(
            f"`state` holds the states of {len(found)} averages, but must hold one. Pass this "
            "average's own part of the optimiser's state."
        )
    return found[0]
