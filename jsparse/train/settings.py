"""Settings that arrive as 16-bit floats.

`optax.inject_hyperparams` stores them in the parameters' dtype, where a rate such as 0.999 may be
1. A running mean then never moves, and the value that was meant is lost.
"""

import functools
import re
import warnings
from collections.abc import Mapping

import jax
import numpy as np
from jax import Array

from jsparse._core.aliases import PyTree, SameTree
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.failures import guard
from jsparse._core.indexing import is_concrete

# What our rules and optax's call the share of a running mean that a step keeps.
_RATE = re.compile(r"b\d|beta\d|rho|decay|decay_rate|momentum")
_REMEDY = "Give it in float32: pass hyperparam_dtype=jnp.float32 to optax.inject_hyperparams."


def widened_settings(settings: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """The same values, in float32 if they were narrower. Raises if a rate was rounded to 1."""
    return {
        name: _checked(name, x).astype(np.float32) if _is_narrow(x) else x
        for name, x in settings.items()
    }


def with_checked_settings(state: SameTree) -> SameTree:
    """The same state of an optax transformation. Raises if an injected rate was rounded to 1."""

    def is_injected(node: object) -> bool:
        return isinstance(node, tuple) and hasattr(node, "hyperparams")

    def check(node: PyTree) -> PyTree:
        if not is_injected(node):
            return node
        own = {k: _checked(k, x) if _is_narrow(x) else x for k, x in node.hyperparams.items()}
        return node._replace(hyperparams=own, inner_state=with_checked_settings(node.inner_state))

    if not any(map(is_injected, jax.tree.leaves(state, is_injected))):
        return state
    return jax.tree.map(check, state, is_leaf=is_injected)


def _is_narrow(setting: object) -> bool:
    is_array = isinstance(setting, Array | np.ndarray | np.generic)
    return is_array and accumulator_dtype(setting.dtype) != setting.dtype  # type: ignore[attr-defined]


def _checked(name: str, value: Array) -> Array:
    if name == "eps" and is_concrete(value) and not np.any(value):
        warnings.warn(
            f"`eps` is 0 in {value.dtype}, to which a small number may round. {_REMEDY}",
            RuntimeWarning,
            stacklevel=2,
        )
    if not _RATE.fullmatch(name):
        return value
    message = functools.partial(_describe_rounding, name, value.dtype)
    return guard(value, (value == 1).any(), "raise", message)


def _describe_rounding(name: str, dtype: np.dtype) -> str:
    return (
        f"`{name}` is 1 in {dtype}, to which a rate such as 0.999 or 0.9999 rounds, so its running "
        f"mean would never move. {_REMEDY}"
    )
