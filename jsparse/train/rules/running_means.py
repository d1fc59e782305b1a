"""Adam and its relatives, which divide by the root of a running mean of squared gradients."""

from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array
from optax import ScalarOrSchedule

from jsparse._core.aliases import DTypeLike
from jsparse.train.optimizer import Optimizer, Options, rule_factory
from jsparse.train.row_rule import RowState, Slot, Step
from jsparse.train.rules.arithmetic import beside_root, under_root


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
        delta = g * jnp.sqrt(state["delta_nu"] + eps) / jnp.sqrt(nu + under_root(eps, g))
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
        descent = step.learning_rate * g / jnp.sqrt(variance + under_root(eps, g))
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
        w = w - rate * direction / (jnp.sqrt(squares) + beside_root(eps * root, g))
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
        w = w - rate * mu / (jnp.sqrt(squares) + beside_root(eps, g))
        return w, {"mu": mu, "nu": nu, "nu_max": nu_max}

    slots = {"mu": Slot(dtype=mu_dtype), "nu": Slot(), "nu_max": Slot()}
    return Optimizer(rule, slots, learning_rate, **options)


def _average(mean: Array, x: Array, decay: float) -> Array:
    return decay * mean + (1 - decay) * x
