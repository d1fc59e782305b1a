"""Adagrad and its relatives, which divide by the root of a sum of squared gradients."""

from typing import Unpack

import jax.numpy as jnp
from jax import Array
from optax import ScalarOrSchedule

from jsparse.train.optimizer import Optimizer, Options, rule_factory
from jsparse.train.row_rule import RowState, Slot, Step
from jsparse.train.rules.arithmetic import beside_root, shrink


@rule_factory
def adagrad(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: float = 0.1,
    eps: float = 1e-7,
    **options: Unpack[Options],
) -> Optimizer:
    """Adagrad: `accumulator += g**2; w -= learning_rate * g / (sqrt(accumulator) + eps)`.

    Args:
        learning_rate: A scalar or an optax schedule.
        initial_accumulator_value: Where the sum of squared gradients starts.
        eps: Added outside the root, as in TensorFlow and PyTorch. optax adds it inside.
        **options: Weight decay, bounds and the other keyword arguments of `Optimizer`.

    Examples:
        >>> opt, table = jsparse.train.adagrad(2.5, 16.0, eps=0.0), jnp.ones(3)
        >>> grads = jsparse.IndexedSlices([1.0, 2.0], [1, 1], (3,))
        >>> print(opt.apply(grads, opt.init(table), table)[0])
        [ 1.  -0.5  1. ]
    """

    def rule(w: Array, g: Array, state: RowState, step: Step) -> tuple[Array, RowState]:
        accumulator = state["accumulator"] + g * g
        w = w - step.learning_rate * g / (jnp.sqrt(accumulator) + beside_root(eps, g))
        return w, {"accumulator": accumulator}

    slots = {"accumulator": Slot(initial_accumulator_value)}
    return Optimizer(rule, slots, learning_rate, **options)


@rule_factory
def rowwise_adagrad(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: float = 0.0,
    eps: float = 1e-8,
    **options: Unpack[Options],
) -> Optimizer:
    """Adagrad with one accumulator a row, which adds `mean(g**2)`. The defaults are FBGEMM's.

    Args:
        learning_rate: A scalar or an optax schedule.
        initial_accumulator_value: Where the sum of squared gradients starts.
        eps: Added outside the root.
        **options: Weight decay, bounds and the other keyword arguments of `Optimizer`.

    Examples:
        >>> opt, table = jsparse.train.rowwise_adagrad(2.5), jnp.ones((3, 2))
        >>> grads = jsparse.IndexedSlices([[1.0, 7.0]], [1], (3, 2))
        >>> table, state = opt.apply(grads, opt.init(table), table)
        >>> print(table[1], state.slots["accumulator"])
        [ 0.5 -2.5] [ 0. 25.  0.]
    """

    def rule(w: Array, g: Array, state: RowState, step: Step) -> tuple[Array, RowState]:
        accumulator = state["accumulator"] + jnp.mean(g * g)
        rate = step.learning_rate / (jnp.sqrt(accumulator) + beside_root(eps, g))
        return w - rate * g, {"accumulator": accumulator}

    slots = {"accumulator": Slot(initial_accumulator_value, per_row=True)}
    return Optimizer(rule, slots, learning_rate, **options)


@rule_factory
def proximal_adagrad(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: float = 0.1,
    l1: float = 0.0,
    l2: float = 0.0,
    **options: Unpack[Options],
) -> Optimizer:
    """`proximal_sgd` at Adagrad's rate for each weight, `learning_rate / sqrt(accumulator)`.

    Args:
        learning_rate: A scalar or an optax schedule.
        initial_accumulator_value: Where the sum of squared gradients starts.
        l1: The strength of the L1 penalty, which makes small weights exactly zero.
        l2: The strength of the L2 penalty.
        **options: Weight decay, bounds and the other keyword arguments of `Optimizer`.

    Examples:
        >>> opt, table = jsparse.train.proximal_adagrad(2.5, 16.0, l1=0.5), jnp.ones(3)
        >>> grads = jsparse.IndexedSlices([1.0, 2.0], [1, 1], (3,))
        >>> print(opt.apply(grads, opt.init(table), table)[0].round(2))
        [ 1.   -0.25  1.  ]
    """

    def rule(w: Array, g: Array, state: RowState, step: Step) -> tuple[Array, RowState]:
        rate = step.learning_rate
        accumulator = state["accumulator"] + g * g
        root = jnp.sqrt(accumulator) + beside_root(0, g)
        w = shrink(root * w - rate * g, rate * l1) / (root + rate * l2)
        return w, {"accumulator": accumulator}

    slots = {"accumulator": Slot(initial_accumulator_value)}
    return Optimizer(rule, slots, learning_rate, **options)


@rule_factory
def adagrad_da(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: float = 0.1,
    l1: float = 0.0,
    l2: float = 0.0,
    **options: Unpack[Options],
) -> Optimizer:
    """Adagrad with dual averaging, for sparse linear models.

    At step t, from 1, the sum of a weight's gradients moves towards zero by `t * l1`, giving s, and
    `w = -learning_rate * s / (sqrt(accumulator) + learning_rate * t * l2)`. So a touched row
    forgets its initial weights.

    Args:
        learning_rate: A scalar or an optax schedule.
        initial_accumulator_value: Where the sum of squared gradients starts.
        l1: The strength of the L1 penalty, which makes small weights exactly zero.
        l2: The strength of the L2 penalty.
        **options: Weight decay, bounds and the other keyword arguments of `Optimizer`.

    Examples:
        >>> opt, table = jsparse.train.adagrad_da(1.25, 16.0, l1=1.0), jnp.ones(3)
        >>> grads = jsparse.IndexedSlices([1.0, 2.0], [1, 1], (3,))
        >>> print(opt.apply(grads, opt.init(table), table)[0])
        [ 1.  -0.5  1. ]
    """

    def rule(w: Array, g: Array, state: RowState, step: Step) -> tuple[Array, RowState]:
        rate = step.learning_rate
        linear, accumulator = state["linear"] + g, state["accumulator"] + g * g
        root = jnp.sqrt(accumulator) + beside_root(rate * step.count * l2, g)
        w = rate * shrink(-linear, step.count * l1) / root
        return w, {"accumulator": accumulator, "linear": linear}

    slots = {"accumulator": Slot(initial_accumulator_value), "linear": Slot(decays=True)}
    return Optimizer(rule, slots, learning_rate, **options)


@rule_factory
def ftrl(
    learning_rate: ScalarOrSchedule,
    learning_rate_power: float = -0.5,
    initial_accumulator_value: float = 0.1,
    l1: float = 0.0,
    l2: float = 0.0,
    l2_shrinkage: float = 0.0,
    beta: float = 0.0,
    multiply_linear_by_learning_rate: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """FTRL-Proximal (McMahan et al., 2013), as TensorFlow defines it.

    A touched row's weights are derived from the slots "linear" and "accumulator", so even a zero
    gradient resets a fresh row. A step whose learning rate is zero leaves the weights alone.

    Args:
        learning_rate: A scalar or an optax schedule.
        learning_rate_power: A weight's rate is `learning_rate * accumulator**learning_rate_power`.
            Zero or less. -0.5, a square root, is the fastest.
        initial_accumulator_value: Where the sum of squared gradients starts.
        l1: The strength of the L1 penalty, which makes small weights exactly zero.
        l2: The strength of the L2 penalty.
        l2_shrinkage: Adds `2 * l2_shrinkage * w` to the gradient, except in the accumulator.
        beta: Added to the accumulator's root, which damps the first steps.
        multiply_linear_by_learning_rate: Whether "linear" is stored times the learning rate. This
            suits schedules that come near zero.
        **options: Weight decay, bounds and the other keyword arguments of `Optimizer`.

    Examples:
        >>> opt, table = jsparse.train.ftrl(1.0, initial_accumulator_value=16.0), jnp.ones(3)
        >>> grads = jsparse.IndexedSlices([1.0, 2.0], [1, 1], (3,))
        >>> print(opt.apply(grads, opt.init(table), table)[0])
        [ 1.  -0.4  1. ]
    """

    def power(x: Array) -> Array:
        return jnp.sqrt(x) if _is_constant(learning_rate_power, -0.5) else x**-learning_rate_power

    def rule(w: Array, g: Array, state: RowState, step: Step) -> tuple[Array, RowState]:
        rate = step.learning_rate
        accumulator = state["accumulator"] + g * g
        root = power(accumulator)
        shift = (root - power(state["accumulator"])) * w
        shrunk = g if _is_constant(l2_shrinkage, 0) else g + 2 * l2_shrinkage * w
        if multiply_linear_by_learning_rate:
            linear = state["linear"] + rate * shrunk - shift
            excess = jnp.clip(linear, -l1 * rate, l1 * rate) - linear
        else:
            linear = state["linear"] + shrunk - shift * (1 / jnp.where(rate == 0, jnp.inf, rate))
            excess = (jnp.clip(linear, -l1, l1) - linear) * rate
        quadratic = root + (beta + 2 * l2 * rate)
        new = excess / jnp.where(quadratic == 0, 1, quadratic)
        return jnp.where(rate == 0, w, new), {"accumulator": accumulator, "linear": linear}

    slots = {"accumulator": Slot(initial_accumulator_value), "linear": Slot(decays=True)}
    return Optimizer(rule, slots, learning_rate, **options)


def _is_constant(setting: Array | float, value: float) -> bool:
    return not isinstance(setting, Array) and setting == value
