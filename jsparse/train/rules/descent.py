"""Gradient descent: plain, with momentum, or with L1 and L2 penalties."""

from typing import Unpack

from jax import Array
from optax import ScalarOrSchedule

from jsparse._core.aliases import DTypeLike
from jsparse.train.optimizer import Optimizer, Options, rule_factory
from jsparse.train.row_rule import RowState, Slot, Step
from jsparse.train.rules.arithmetic import shrink


@rule_factory
def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: float | None = None,
    nesterov: bool = False,
    *,
    accumulator_dtype: DTypeLike | None = None,
    **options: Unpack[Options],
) -> Optimizer:
    """Gradient descent: `trace = momentum * trace + g; w -= learning_rate * trace`.

    Args:
        learning_rate: A scalar or an optax schedule.
        momentum: The decay of the slot "trace". With None there is no slot.
        nesterov: Whether to step along `g + momentum * trace` instead.
        accumulator_dtype: How "trace" is stored; see `Slot`.
        **options: Weight decay, bounds and the other keyword arguments of `Optimizer`.

    Examples:
        >>> opt, table = jsparse.train.sgd(0.5), jnp.ones(3)
        >>> grads = jsparse.IndexedSlices([1.0, 2.0], [1, 1], (3,))
        >>> print(opt.apply(grads, opt.init(table), table)[0])
        [ 1.  -0.5  1. ]
    """

    def rule(w: Array, g: Array, state: RowState, step: Step) -> tuple[Array, RowState]:
        if momentum is None:
            return w - step.learning_rate * g, {}
        trace = momentum * state["trace"] + g
        direction = g + momentum * trace if nesterov else trace
        return w - step.learning_rate * direction, {"trace": trace}

    slots = {} if momentum is None else {"trace": Slot(dtype=accumulator_dtype)}
    return Optimizer(rule, slots, learning_rate, **options)


@rule_factory
def keras_momentum(
    learning_rate: ScalarOrSchedule,
    momentum: float = 0.9,
    nesterov: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """Keras's momentum: `velocity = momentum * velocity - learning_rate * g; w += velocity`.

    It differs from `sgd` only when the learning rate changes.

    Args:
        learning_rate: A scalar or an optax schedule.
        momentum: The decay of the slot "velocity".
        nesterov: Whether to step by `momentum * velocity - learning_rate * g` instead.
        **options: Weight decay, bounds and the other keyword arguments of `Optimizer`.

    Examples:
        >>> opt, table = jsparse.train.keras_momentum(0.5), jnp.ones(3)
        >>> grads = jsparse.IndexedSlices([1.0, 2.0], [1, 1], (3,))
        >>> print(opt.apply(grads, opt.init(table), table)[0])
        [ 1.  -0.5  1. ]
    """

    def rule(w: Array, g: Array, state: RowState, step: Step) -> tuple[Array, RowState]:
        descent = step.learning_rate * g
        velocity = momentum * state["velocity"] - descent
        return w + (momentum * velocity - descent if nesterov else velocity), {"velocity": velocity}

    return Optimizer(rule, {"velocity": Slot()}, learning_rate, **options)


@rule_factory
def proximal_sgd(
    learning_rate: ScalarOrSchedule, l1: float = 0.0, l2: float = 0.0, **options: Unpack[Options]
) -> Optimizer:
    """Gradient descent, then the proximal step of the L1 and L2 penalties (FOBOS).

    `w - learning_rate * g` moves towards zero by `learning_rate * l1`, and is then divided by
    `1 + learning_rate * l2`.

    Args:
        learning_rate: A scalar or an optax schedule.
        l1: The strength of the L1 penalty, which makes small weights exactly zero.
        l2: The strength of the L2 penalty.
        **options: Weight decay, bounds and the other keyword arguments of `Optimizer`.

    Examples:
        >>> opt, table = jsparse.train.proximal_sgd(0.5, l1=1.0), jnp.ones(3)
        >>> grads = jsparse.IndexedSlices([1.0, 2.0], [1, 1], (3,))
        >>> print(opt.apply(grads, opt.init(table), table)[0])
        [1. 0. 1.]
    """

    def rule(w: Array, g: Array, state: RowState, step: Step) -> tuple[Array, RowState]:
        rate = step.learning_rate
        return shrink(w - rate * g, rate * l1) / (1 + rate * l2), {}

    return Optimizer(rule, {}, learning_rate, **options)
