"""`tensor ** exponent`."""

import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import Scalar
from jsparse._core.checks import as_scalar, require_sparse
from jsparse._core.failures import guard
from jsparse._core.indexing import is_concrete
from jsparse._core.round_sizes import at_round_sizes
from jsparse._core.tensor import SparseTensor
from jsparse.ops.tensor.elementwise import map_values
from jsparse.ops.tensor.ordering import require_sums_fit

_WOULD_BE_DENSE = (
    "The exponent is 0, so every element of the result is one. For that dense array use "
    "jnp.ones(tensor.shape), and for ones at the entries jsparse.map_values(jnp.ones_like, tensor)."
)


def power(tensor: SparseTensor, exponent: Scalar) -> SparseTensor:
    """The entries to a scalar power. As in SciPy, implicit zeros stay, even for a negative one."""
    require_sums_fit(require_sparse(tensor, "the base"), "base")
    scalar = as_scalar(exponent, "the exponent")
    if not is_concrete(exponent):
        values = guard(_raised(tensor, scalar), scalar == 0, "raise", lambda: _WOULD_BE_DENSE)
    elif np.asarray(exponent) == 0:
        raise ValueError(_WOULD_BE_DENSE)
    elif isinstance(exponent, numbers.Integral):  # JAX multiplies these out.
        values = _raised_to_whole(tensor, int(exponent))
    else:
        values = _raised(tensor, scalar)
    return tensor.with_values(values)


def _powers(tensor: SparseTensor, exponent: Array | int) -> Array:
    return map_values(jnp.power, tensor, exponent).values


_raised = at_round_sizes("slots", any_shape=True)(jax.jit(_powers))
_raised_to_whole = at_round_sizes("slots", any_shape=True)(jax.jit(_powers, static_argnums=1))
