"""Failures that depend on data, and so may only show while a compiled function runs."""

from collections.abc import Callable
from typing import Literal, TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import Scalar
from jsparse._core.checks import require_choice
from jsparse._core.indexing import is_concrete
from jsparse._core.mesh import vary_alike
from jsparse._core.raising import raise_if, raise_unless_exported

OnError = Literal["raise", "nan", "drop"]
Result = TypeVar("Result")


def require_on_error(on_error: object) -> None:
    require_choice(on_error, get_args(OnError), "on_error")


def guard(
    result: Result, failed: Array, on_error: OnError, message: Callable[..., str], *details: Scalar
) -> Result:
    """Returns `result`, a pytree, unless the boolean scalar `failed` is true.

    Then "raise" raises `ValueError(message(*details))`, under `jit` through a host callback; "nan"
    makes the floats in `result` NaN; and "drop" returns it as it is.
    """
    require_on_error(on_error)
    if on_error == "drop":
        return result
    if on_error == "nan":
        return _as_nan_if(failed, result)
    return _raising(raise_if, result, failed, message, details)


def report_nans(
    result: Result, failed: Array, message: Callable[..., str], *details: Scalar
) -> Result:
    """Like `guard` with "raise", for a failure that shows as NaN anyway. It can be exported."""
    return _raising(raise_unless_exported, result, failed, message, details)


def _raising(
    raiser: Callable[..., Array],
    result: Result,
    failed: Array,
    message: Callable[..., str],
    details: tuple[Scalar, ...],
) -> Result:
    failed, *values = (lax.stop_gradient(jnp.asarray(x)) for x in (failed, *details))
    if is_concrete(failed, values):
        if failed:
            raise ValueError(message(*map(np.asarray, values)))
        return result
    never = raiser(failed, message, values)
    # JAX would drop a check that no result depends on.
    return jax.tree.map(lambda x: lax.select(*vary_alike([never, _spoiled(x), x])), result)


def _spoiled(x: Array) -> Array:
    """What a result holds if a runtime carries on after the error."""
    return jnp.full_like(x, np.nan if jnp.issubdtype(x.dtype, jnp.inexact) else 0)


def _as_nan_if(failed: Array, result: Result) -> Result:
    def is_float(x: Array) -> bool:
        return jnp.issubdtype(x.dtype, jnp.inexact)

    if not any(is_float(x) and x.size for x in jax.tree.leaves(result)):
        raise ValueError(
            "on_error='nan' needs a result that holds floats, but this one holds none. "
            "Use on_error='raise' or 'drop'."
        )
    # A product, unlike a select, makes the gradients NaN too.
    factor = jnp.where(failed, np.nan, 1.0)
    return jax.tree.map(lambda x: x * factor.astype(x.dtype) if is_float(x) else x, result)
