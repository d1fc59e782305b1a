"""The optimisers. Each is a rule for one row, in plain JAX. Checkpoints name their state."""

from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array
from optax import ScalarOrSchedule

from jsparse._core.aliases import DTypeLike
from jsparse.train.optimizer import Optimizer, Options, rule_factory
from jsparse.train.row_rule import RowState, Slot, Step


def _under_root(eps: Array | float, like: Array) -> Array:
    """`eps`, but at least the smallest normal number, so that a zero gradient gives no 0 / 0."""
    return jnp.maximum(jnp.asarray(eps, like.dtype), jnp.finfo(like.dtype).tiny)


def _beside_root(eps: Array | float, like: Array) -> Array:
    """The same for an `eps` that is added to a root. It covers squares that underflow too."""
    return jnp.maximum(jnp.asarray(eps, like.dtype), jnp.sqrt(jnp.finfo(like.dtype).tiny))


def _average(mean: Array, x: Array, decay: float) -> Array:
    return decay * mean + (1 - decay) * x


def _shrink(x: Array, amount: Array | float) -> Array:
    """Moves `x` towards zero by `amount`, and no further."""
    return x - jnp.clip(x, -amount, amount)


def _is_constant(setting: Array | float, value: float) -> bool:
    return not isinstance(setting, Array) and setting == value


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
        return _shrink(w - rate * g, rate * l1) / (1 + rate * l2), {}

    return Optimizer(rule, {}, learning_rate, **options)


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
        w = w - step.learning_rate * g / (jnp.sqrt(accumulator) + _beside_root(eps, g))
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
        rate = step.learning_rate / (jnp.sqrt(accumulator) + _beside_root(eps, g))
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
        root = jnp.sqrt(accumulator) + _beside_root(0, g)
        w = _shrink(root * w - rate * g, rate * l1) / (root + rate * l2)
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
        root = jnp.sqrt(accumulator) + _beside_root(rate * step.count * l2, g)
        w = rate * _shrink(-linear, step.count * l1) / root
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


@rule_factory
def adadelta(
    learning_rate: ScalarOrSchedule,
    rho: float = 0.9,
    eps: float = 1e-6,
    **options: Unpack[Options],
) -> Optimizer:
    """Adadelta: `delta = g * sqrt(delta_nu + eps) / sqrt(nu + eps); w -= learning_rate * delta`.

    Args:
        learning_rate: A scalar or an optax schedule.
        rho: The decay of "nu" and "delta_nu", the running means of `g**2` and `delta**2`.
        eps: Added inside both roots. It sets the size of the first steps.
        **options: Weight decay, bounds and the other keyword arguments of `Optimizer`.

    Examples:
        >>> opt, table = jsparse.train.adadelta(1.0, rho=0.0, eps=16.0), jnp.ones(3)
        >>> grads = jsparse.IndexedSlices([1.0, 2.0], [1, 1], (3,))
        >>> print(opt.apply(grads, opt.init(table), table)[0].round(2))
        [ 1.  -1.4  1. ]
    """

    def rule(w: Array, g: Array, state: RowState, step: Step) -> tuple[Array, RowState]:
        nu = _average(state["nu"], g * g, rho)
        delta = g * jnp.sqrt(state["delta_nu"] + eps) / jnp.sqrt(nu + _under_root(eps, g))
        delta_nu = _average(state["delta_nu"], delta * delta, rho)
        return w - step.learning_rate * delta, {"nu": nu, "delta_nu": delta_nu}

    return Optimizer(rule, {"nu": Slot(), "delta_nu": Slot()}, learning_rate, **options)


@rule_factory
def rmsprop(
    learning_rate: ScalarOrSchedule,
    decay: float = 0.9,
    eps: float = 1e-8,
    initial_scale: float = 0.0,
    *,
    centered: bool = False,
    momentum: float | None = None,
    nesterov: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """RMSProp: `w -= learning_rate * g / sqrt(nu + eps)`, where nu is the running mean of `g**2`.

    Args:
        learning_rate: A scalar or an optax schedule.
        decay: The decay of the running means.
        eps: Added inside the root.
        initial_scale: Where "nu" starts. TensorFlow 1 starts it at 1.
        centered: Whether to use the variance `nu - mu**2`, with "mu" the running mean of `g`.
        momentum: The decay of "trace", a running sum of the steps. With None there is no such slot.
        nesterov: Whether that momentum is Nesterov's.
        **options: Weight decay, bounds and the other keyword arguments of `Optimizer`.

    Examples:
        >>> opt, table = jsparse.train.rmsprop(0.25, decay=0.75), jnp.ones(3)
        >>> grads = jsparse.IndexedSlices([1.0, 2.0], [1, 1], (3,))
        >>> print(opt.apply(grads, opt.init(table), table)[0].round(2))
        [1.  0.5 1. ]
    """

    def rule(w: Array, g: Array, state: RowState, step: Step) -> tuple[Array, RowState]:
        state["nu"] = variance = _average(state["nu"], g * g, decay)
        if centered:
            state["mu"] = mu = _average(state["mu"], g, decay)
            variance = jnp.maximum(variance - mu * mu, 0)  # Rounding can take it below zero.
        descent = step.learning_rate * g / jnp.sqrt(variance + _under_root(eps, g))
        if momentum is not None:
            state["trace"] = trace = momentum * state["trace"] + descent
            descent = descent + momentum * trace if nesterov else trace
        return w - descent, state

    slots = {"nu": Slot(initial_scale)}
    if centered:
        slots["mu"] = Slot()
    if momentum is not None:
        slots["trace"] = Slot()
    return Optimizer(rule, slots, learning_rate, **options)


@rule_factory
def adam(
    learning_rate: ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    eps_root: float | None = None,
    mu_dtype: DTypeLike | None = None,
    nesterov: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """Lazy Adam: untouched rows do not move, and their moments "mu" and "nu" do not decay.

    The bias correction counts all steps. With `lazy=False` it is `optax.adam`.

    Args:
        learning_rate: A scalar or an optax schedule.
        b1: The decay of the gradient's running mean.
        b2: The decay of the squared gradient's running mean.
        eps: Added to the root in the denominator.
        eps_root: Added under that root.
        mu_dtype: How "mu" is stored; see `Slot`.
        nesterov: Whether to use Nesterov's momentum, as `optax.nadam` does.
        **options: Weight decay, bounds and the other keyword arguments of `Optimizer`.

    Examples:
        >>> opt, table = jsparse.train.adam(0.1), jnp.ones(3)
        >>> grads = jsparse.IndexedSlices([1.0, 2.0], [1, 1], (3,))
        >>> print(opt.apply(grads, opt.init(table), table)[0].round(2))
        [1.  0.9 1. ]
    """

    def rule(w: Array, g: Array, state: RowState, step: Step) -> tuple[Array, RowState]:
        mu, nu = _average(state["mu"], g, b1), _average(state["nu"], g * g, b2)
        root = jnp.sqrt(1 - b2**step.count)
        rate = step.learning_rate * root / (1 - b1**step.count)
        direction = mu
        if nesterov:  # The mean is corrected for the next step.
            ahead = b1 * (1 - b1**step.count) / (1 - b1 ** (step.count + 1))
            direction = ahead * mu + (1 - b1) * g
        squares = nu if eps_root is None else nu + eps_root * root**2
        w = w - rate * direction / (jnp.sqrt(squares) + _beside_root(eps * root, g))
        return w, {"mu": mu, "nu": nu}

    return Optimizer(rule, {"mu": Slot(dtype=mu_dtype), "nu": Slot()}, learning_rate, **options)


@rule_factory
def adamw(
    learning_rate: ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    eps_root: float | None = None,
    mu_dtype: DTypeLike | None = None,
    weight_decay: ScalarOrSchedule = 1e-4,
    nesterov: bool = False,
    **options: Any,
) -> Optimizer:
    """`adam`, with the weight decay that `optax.adamw` has by default.

    Args:
        learning_rate: A scalar or an optax schedule.
        b1: The decay of the gradient's running mean.
        b2: The decay of the squared gradient's running mean.
        eps: Added to the root in the denominator.
        eps_root: Added under that root.
        mu_dtype: How "mu" is stored; see `Slot`.
        weight_decay: A touched row loses the fraction `learning_rate * weight_decay`.
        nesterov: Whether to use Nesterov's momentum, as `optax.nadam` does.
        **options: The decay's `mask`, bounds and the other keyword arguments of `Optimizer`.

    Examples:
        >>> opt, table = jsparse.train.adamw(0.1, weight_decay=2.0), jnp.ones(3)
        >>> grads = jsparse.IndexedSlices([1.0, 2.0], [1, 1], (3,))
        >>> print(opt.apply(grads, opt.init(table), table)[0].round(2))
        [1.  0.7 1. ]
    """
    options |= {"eps_root": eps_root, "mu_dtype": mu_dtype, "nesterov": nesterov}
    return adam(learning_rate, b1, b2, eps, weight_decay=weight_decay, **options)


@rule_factory
def amsgrad(
    learning_rate: ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    eps_root: float | None = None,
    mu_dtype: DTypeLike | None = None,
    **options: Unpack[Options],
) -> Optimizer:
    """`adam`, dividing by the largest bias-corrected "nu" so far, "nu_max", as optax does.

    Args:
        learning_rate: A scalar or an optax schedule.
        b1: The decay of the gradient's running mean.
        b2: The decay of the squared gradient's running mean.
        eps: Added to the root in the denominator.
        eps_root: Added under that root.
        mu_dtype: How "mu" is stored; see `Slot`.
        **options: Weight decay, bounds and the other keyword arguments of `Optimizer`.

    Examples:
        >>> opt, table = jsparse.train.amsgrad(0.1), jnp.ones(3)
        >>> grads = jsparse.IndexedSlices([1.0, 2.0], [1, 1], (3,))
        >>> print(opt.apply(grads, opt.init(table), table)[0].round(2))
        [1.  0.9 1. ]
    """

    def rule(w: Array, g: Array, state: RowState, step: Step) -> tuple[Array, RowState]:
        mu, nu = _average(state["mu"], g, b1), _average(state["nu"], g * g, b2)
        nu_max = jnp.maximum(state["nu_max"], nu * (1 / (1 - b2**step.count)))
        rate = step.learning_rate / (1 - b1**step.count)
        squares = nu_max if eps_root is None else nu_max + eps_root
        w = w - rate * mu / (jnp.sqrt(squares) + _beside_root(eps, g))
        return w, {"mu": mu, "nu": nu, "nu_max": nu_max}

    slots = {"mu": Slot(dtype=mu_dtype), "nu": Slot(), "nu_max": Slot()}
    return Optimizer(rule, slots, learning_rate, **options)
