"""Errors for steps that need a whole table. They name the transformation, and a substitute."""

import re
from typing import NoReturn

import jax

from jsparse._core.aliases import PyTree
from jsparse._core.dataflow import Operation
from jsparse._core.jaxprs import describe, frames_of

_ELSEWHERE = (
    "With optax.partition, keep it for the dense parameters and give the tables another, such as "
    "optax.adam."
)
_ON_GRADIENTS = "Put it first in the chain, where rows without a gradient are zero."
_IN_STEPS = "Use jsparse.train.multi_steps(jsparse.train.lazy(tx), every_k, capacity=...)."
_SUBSTITUTES = {
    "scale_by_trust_ratio": (
        "It is part of lamb, lars and fromage. With optax.partition, keep those for the dense "
        "parameters, and give the tables optax.adamw or optax.sgd."
    ),
    "scale_by_param_block_rms": "Give optax.adafactor multiply_by_parameter_scale=False.",
    "adaptive_grad_clip": "Use optax.clip_by_global_norm or optax.clip.",
    "add_noise": (
        "It is part of noisy_sgd. Add the noise to the looked-up rows, or with optax.masked to the "
        "dense parameters alone."
    ),
    "clip_by_global_norm": _ON_GRADIENTS,
    "clip_by_block_rms": _ON_GRADIENTS,
    "normalize_by_update_norm": _ON_GRADIENTS,
    "flatten": "Leave it out.",
}
# These go through a table row by row, but later move rows that the gradient no longer touches.
_DELAYING_STATES = {
    "MultiStepsState": ("MultiSteps", _IN_STEPS),
    "ApplyEvery": ("apply_every", _IN_STEPS),
    "SAMState": ("sam", _ELSEWHERE),
}
# These take other arguments than a gradient and the parameters.
_DENSELY = "Give it jax.grad's dense gradients, or use optax.adam."
_WHOLE_MODEL_STATES = {
    "LookaheadState": ("lookahead", "For averaged weights, use jsparse.train.ema."),
    "DifferentiallyPrivateAggregateState": (
        "differentially_private_aggregate",
        "It is part of dpsgd. " + _DENSELY,
    ),
    "ScaleByBacktrackingLinesearchState": ("scale_by_backtracking_linesearch", _DENSELY),
    "ScaleByZoomLinesearchState": ("scale_by_zoom_linesearch", "It is part of lbfgs. " + _DENSELY),
    "SophiaState": ("sophia", _DENSELY),
}
_UPDATE_FUNCTION = re.compile(r"_?(\w+)\.<locals>\.(update|update_fn)\b")

# A context in which a transformation gets only some of the tables that it was made for. Functions
# are traced anew for each of its values.
sees_part_of_the_tables = jax.make_user_context(False)


class WholeTableError(ValueError):
    """A step cannot run on just the touched rows."""


def refuse_partial_reduction(operation: Operation) -> None:
    if sees_part_of_the_tables.value:
        raise ValueError(
            f"`{_transformation_of(operation)}` reduces over rows, but a collection gives its "
            "optimiser one stack at a time. Leave the collection without one, and treat its Tables "
            "as parameters of your own jsparse.train.lazy(tx)."
        )


def _transformation_of(operation: Operation) -> str:
    matches = (_UPDATE_FUNCTION.match(x.function) for x in frames_of(operation.origin))
    return next((x[1] for x in matches if x), "")


def refuse(operation: Operation, table: str, reason: str) -> NoReturn:
    name = _transformation_of(operation)
    if name not in _SUBSTITUTES:
        reason += f", in {describe(operation.origin)}"
    _raise(name, table, reason, _SUBSTITUTES.get(name))


def refuse_whole_model_steps(state: PyTree, table: str) -> None:
    for _, (name, substitute) in _states_among(_WHOLE_MODEL_STATES, state):
        _raise(name, table, "works on the whole model", substitute)


def refuse_delayed_updates(state: PyTree, tables_by_path: dict[jax.tree_util.KeyPath, str]) -> None:
    """`tables_by_path` has the name of the table that a leaf of the state belongs to, if any."""
    for prefix, (name, substitute) in _states_among(_DELAYING_STATES, state):
        if own := [x for path, x in tables_by_path.items() if path[: len(prefix)] == prefix]:
            _raise(name, own[0], "moves rows in later steps than those that touch them", substitute)


def refuse_layout(table: str, reason: str) -> NoReturn:
    _raise("", table, reason, None)


def _states_among(
    known: dict[str, tuple[str, str]], state: PyTree
) -> list[tuple[jax.tree_util.KeyPath, tuple[str, str]]]:
    nodes = jax.tree.leaves_with_path(state, lambda x: type(x).__name__ in known)
    return [(path, known[type(x).__name__]) for path, x in nodes if type(x).__name__ in known]


def _raise(name: str, table: str, reason: str, substitute: str | None) -> NoReturn:
    raise WholeTableError(
        f"{f'`{name}`' if name else 'This optimiser'} cannot run on just the touched rows of "
        f"`params{table}`, because it {reason}. {substitute or _ELSEWHERE}"
    )
