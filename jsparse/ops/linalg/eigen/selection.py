"""Which eigenvalues are wanted, and which can be told apart."""

import functools
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import DTypeLike, Scalar

Which = Literal["LM", "SM", "LA", "SA", "BE"]

# For each end of the spectrum that is wanted, what is largest there.
_SCORES = {
    "LM": (jnp.abs,),
    "SM": (lambda x: -jnp.abs(x),),
    "LA": (jnp.positive,),
    "SA": (jnp.negative,),
    "BE": (jnp.positive, jnp.negative),
}


def count_ends(which: Which) -> int:
    return len(_SCORES[which])


def most_wanted_first(values: Array, which: Which, bonus: Scalar = 0) -> Array:
    """An order of `values`, in which two ends take turns. `bonus` counts in a value's favour."""
    ranks = [jnp.argsort(jnp.argsort(-(score(values) + bonus))) for score in _SCORES[which]]
    turns = [len(ranks) * rank + end for end, rank in enumerate(ranks)]
    return jnp.argsort(functools.reduce(jnp.minimum, turns))


def relative_resolution(dtype: DTypeLike, tol: float) -> float:
    """Eigenvalues that differ by less than this share are taken for one that is repeated."""
    return max(tol, float(np.finfo(dtype).eps) ** 0.75)
