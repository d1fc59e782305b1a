"""What a row rule is, and the options that all rules share, added around one."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import DTypeLike, Scalar, Shaped
from jsparse._core.jaxprs import only_adds_to
from jsparse.kernels.row_update.rule import Role, RowFunction


@dataclasses.dataclass(frozen=True)
class Slot:
    """State that a rule of your own keeps for each weight. See `Optimizer`.

    Attributes:
        initial: The scalar that fills it at first.
        per_row: Whether it holds one number for each row instead.
        decays: Whether weight decay shrinks it too. Set this if the rule derives the weights from
            the slot, as FTRL does, since decay would otherwise be undone at once.
        dtype: How it is stored: by default as float32, or float64 for a table of those. The rule
            sees other floats, such as bfloat16, in that default. It sees and returns integers as
            they are, and then runs on the XLA kernels.

    Examples:
        >>> jsparse.train.rowwise_adagrad(0.1).slots
        {'accumulator': Slot(initial=0.0, per_row=True, decays=False, dtype=None)}
    """

    initial: Scalar = 0.0
    _: dataclasses.KW_ONLY
    per_row: bool = False
    decays: bool = False
    dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        if self.dtype is None or self._role is Role.REAL:
            return
        if not jnp.issubdtype(self.dtype, jnp.integer):
            raise ValueError(
                f"`dtype` is {np.dtype(self.dtype)}, but must be one of integers or real floats."
            )
        if self.decays or np.asarray(self.initial) % 1:
            raise ValueError(
                f"`initial` is {self.initial} and `decays` is {self.decays}, but state of integers "
                "starts at a whole number and cannot decay. Leave `dtype` out for real numbers."
            )

    @property
    def _role(self) -> Role:
        is_real = self.dtype is None or jnp.issubdtype(self.dtype, jnp.floating)
        return Role.REAL if is_real else Role.INTEGER


class Step(NamedTuple):
    """The scalars that a rule may use. See `Optimizer`."""

    learning_rate: Array
    """The rate of this step, if it has a schedule."""
    count: Array  # type: ignore[assignment]
    """The number of this step, from 1, as a float."""


RowState = dict[str, Array]
# From one row's weights, summed gradient and state, to its new weights and state.
Rule = Callable[[Array, Array, RowState, Step], tuple[Array, RowState]]
# The least and the greatest value. None leaves that side open.
Bounds = tuple[float | None, float | None]


def as_row_function(rule: Rule, slots: Mapping[str, Slot], step: Step) -> RowFunction:
    """The rule in the form that the row update takes, with its results checked."""

    def function(gradient: Array, weights: Array, *own: Array) -> list[Array]:
        old = (weights, dict(zip(slots, own, strict=True)))
        new = rule(weights, gradient, dict(old[1]), step)
        found, expected = (jax.tree.map(jnp.shape, x) for x in (new, old))
        if found != expected:
            raise ValueError(
                f"`rule` returned shapes {found}, but must return the row's weights and a dict of "
                f"all its slots, with shapes {expected}."
            )
        for name, slot in slots.items():
            is_real = jnp.issubdtype(jnp.result_type(new[1][name]), jnp.inexact)
            if is_real and slot._role is Role.INTEGER:
                raise TypeError(
                    f"`rule` returned floats for {name!r}, whose `Slot` declares "
                    f"{np.dtype(slot.dtype)}. Round and convert them, or leave its dtype out."
                )
        results = zip((new[0], *map(new[1].get, slots)), (weights, *own), strict=True)
        return [jnp.asarray(x, like.dtype) for x, like in results]

    return function


def only_adds(function: RowFunction, gradient: Shaped, *rows: Shaped) -> bool:
    """Whether the new weights are the old ones plus something that does not depend on them."""
    return only_adds_to(1, function, gradient, *rows)


def with_decay(
    function: RowFunction, slots: Mapping[str, Slot], rate: Array, catches_up: bool
) -> RowFunction:
    """Takes the fraction `rate` off the weights first.

    If it catches up, it takes one more array: the steps since the row's last update.
    """

    def decayed(gradient: Array, weights: Array, *own: Array) -> list[Array]:
        own, elapsed = own[: len(slots)], own[len(slots) :]
        lost = -jnp.expm1(elapsed[0] * jnp.log1p(-jnp.minimum(rate, 1))) if catches_up else rate
        kept = [x - lost * x if s.decays else x for s, x in zip(slots.values(), own, strict=True)]
        if not only_adds(function, gradient, weights, *kept):
            return [*function(gradient, weights - lost * weights, *kept), *elapsed]
        # Usual decays are below the weights' precision, and survive only as part of the step.
        change, *new = function(gradient, -lost * weights, *kept)
        return [weights + change, *new, *elapsed]

    return decayed


def with_bounds(
    function: RowFunction, of_gradient: Bounds | None, of_weights: Bounds | None
) -> RowFunction:
    """Clips the summed gradient before `function`, and the weights after it."""

    def clip(x: Array, bounds: Bounds | None) -> Array:
        return x if bounds is None else jnp.clip(x, *bounds).astype(x.dtype)

    def bounded(gradient: Array, *rows: Array) -> list[Array]:
        weights, *own = function(clip(gradient, of_gradient), *rows)
        return [clip(weights, of_weights), *own]

    return bounded
