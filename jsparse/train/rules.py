"""The optimisers. Each is a rule for one row, in plain JAX."""

import jax.numpy as jnp
from jax import Array
from optax import ScalarOrSchedule

from jsparse.kernels.backends import Implementation
from jsparse.train.optimizer import Optimizer, Slot, Slots, Step


def _divide(numerator: Array, denominator: Array) -> Array:
    """0 / 0 is 0, so that a zero gradient on a fresh row gives no NaN."""
    return numerator / jnp.where(denominator == 0, 1, denominator)


def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: float | None = None,
    nesterov: bool = False,
    *,
    implementation: Implementation | None = None,
) -> Optimizer:
    """Gradient descent: `trace = momentum * trace + g; w -= learning_rate * trace`.

    Example:
        >>> opt, table = jsparse.train.sgd(0.5), jnp.ones(3)
        >>> grads = jsparse.IndexedSlices([1.0], [2], (3,))
        >>> print(opt.apply(grads, opt.init(table), table)[0])
        [1.  1.  0.5]
    """

    def rule(w: Array, g: Array, slots: Slots, step: Step) -> tuple[Array, Slots]:
        if momentum is None:
            return w - step.learning_rate * g, {}
        trace = momentum * slots["trace"] + g
        direction = g + momentum * trace if nesterov else trace
        return w - step.learning_rate * direction, {"trace": trace}

    slots = {} if momentum is None else {"trace": Slot()}
    return Optimizer(rule, slots, learning_rate, implementation)


def adagrad(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: float = 0.1,
    eps: float = 1e-7,
    *,
    implementation: Implementation | None = None,
) -> Optimizer:
    """Adagrad: `accumulator += g**2; w -= learning_rate * g / (sqrt(accumulator) + eps)`.

    Example:
        >>> opt, table = jsparse.train.adagrad(2.5, 16.0, eps=0.0), jnp.ones(3)
        >>> grads = jsparse.IndexedSlices([1.0, 2.0], [1, 1], (3,))
        >>> print(opt.apply(grads, opt.init(table), table)[0])
        [ 1.  -0.5  1. ]
    """

    def rule(w: Array, g: Array, slots: Slots, step: Step) -> tuple[Array, Slots]:
        accumulator = slots["accumulator"] + g * g
        w = w - _divide(step.learning_rate * g, jnp.sqrt(accumulator) + eps)
        return w, {"accumulator": accumulator}

    slots = {"accumulator": Slot(initial_accumulator_value)}
    return Optimizer(rule, slots, learning_rate, implementation)


def ftrl(
    learning_rate: ScalarOrSchedule,
    learning_rate_power: float = -0.5,
    initial_accumulator_value: float = 0.1,
    l1: float = 0.0,
    l2: float = 0.0,
    l2_shrinkage: float = 0.0,
    beta: float = 0.0,
    multiply_linear_by_learning_rate: bool = False,
    *,
    implementation: Implementation | None = None,
) -> Optimizer:
    """FTRL-Proximal (McMahan et al., 2013), whose L1 penalty makes weights exactly zero.

    Example:
        >>> opt, table = jsparse.train.ftrl(1.0, initial_accumulator_value=16.0), jnp.ones(3)
        >>> grads = jsparse.IndexedSlices([3.0], [1], (3,))
        >>> print(opt.apply(grads, opt.init(table), table)[0])
        [ 1.  -0.4  1. ]
    """

    def power(x: Array) -> Array:
        return jnp.sqrt(x) if learning_rate_power == -0.5 else x**-learning_rate_power

    def rule(w: Array, g: Array, slots: Slots, step: Step) -> tuple[Array, Slots]:
        rate = step.learning_rate
        accumulator = slots["accumulator"] + g * g
        root = power(accumulator)
        shift = (root - power(slots["accumulator"])) * w
        shrunk = g + 2 * l2_shrinkage * w if l2_shrinkage else g
        if multiply_linear_by_learning_rate:
            linear = slots["linear"] + rate * shrunk - shift
            excess = jnp.clip(linear, -l1 * rate, l1 * rate) - linear
        else:
            linear = slots["linear"] + shrunk - shift * (1 / rate)
            excess = (jnp.clip(linear, -l1, l1) - linear) * rate
        w = _divide(excess, root + (beta + 2 * l2 * rate))
        return w, {"accumulator": accumulator, "linear": linear}

    slots = {"accumulator": Slot(initial_accumulator_value), "linear": Slot()}
    return Optimizer(rule, slots, learning_rate, implementation)


def adam(
    learning_rate: ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    implementation: Implementation | None = None,
) -> Optimizer:
    """Lazy Adam: the moments of untouched rows do not decay. Otherwise it is `optax.adam`.

    Example:
        >>> opt, table = jsparse.train.adam(0.1), jnp.ones(2)
        >>> grads = jsparse.IndexedSlices([1.0], [0], (2,))
        >>> print(opt.apply(grads, opt.init(table), table)[0].round(2))
        [0.9 1. ]
    """

    def rule(w: Array, g: Array, slots: Slots, step: Step) -> tuple[Array, Slots]:
        mu = b1 * slots["mu"] + (1 - b1) * g
        nu = b2 * slots["nu"] + (1 - b2) * (g * g)
        root = jnp.sqrt(1 - b2**step.count)
        rate = step.learning_rate * root / (1 - b1**step.count)
        return w - _divide(rate * mu, jnp.sqrt(nu) + eps * root), {"mu": mu, "nu": nu}

    return Optimizer(rule, {"mu": Slot(), "nu": Slot()}, learning_rate, implementation)
