"""Maxima and minima as SciPy takes them, in which implicit zeros count."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.capacity import compact, fit
from jsparse._core.checks import require_real, require_sparse
from jsparse._core.known_patterns import keeps_constants
from jsparse._core.round_sizes import at_round_sizes
from jsparse._core.tensor import SparseTensor
from jsparse.ops.tensor.dense import to_dense
from jsparse.ops.tensor.ordering import require_sums_fit, sum_in_place
from jsparse.ops.tensor.reductions import Axes, reduce_max, reduce_min, reduce_sum

_OPS = {"max": (reduce_max, jnp.maximum), "min": (reduce_min, jnp.minimum)}


def extreme(tensor: SparseTensor, kind: str, axes: Axes, explicit: bool) -> SparseTensor | Array:
    """The "max" or "min" over these axes: a scalar, or a tensor whose entries are not zero."""
    require_real(require_sums_fit(require_sparse(tensor, "the tensor"), "tensor"), "the tensor")
    result, count = _extremes(tensor, kind, axes, explicit)
    return fit(result, count, None) if result.ndim else to_dense(result)


@at_round_sizes("entries")
@keeps_constants
@jax.jit(static_argnums=(1, 2, 3))
def _extremes(
    tensor: SparseTensor, kind: str, axes: Axes, explicit: bool
) -> tuple[SparseTensor, Array]:
    reduce, pick = _OPS[kind]
    result = reduce(tensor, axes, output_is_sparse=True)
    if not explicit:
        with_zero = pick(result.values, jnp.zeros_like(result.values))
        result = result.with_values(jnp.where(_are_full(tensor, axes), result.values, with_zero))
    return compact(result, result.values.astype(bool) if result.ndim else None)


def _are_full(tensor: SparseTensor, axes: Axes) -> Array | bool:
    """For each slot of a reduction's sparse result, whether its slice has no implicit zero."""
    if (size := math.prod(tensor.shape[axis] for axis in axes)) > tensor.capacity:
        return False
    distinct = tensor.with_values(sum_in_place(tensor)[1].astype(np.int32))
    return reduce_sum(distinct, axes, output_is_sparse=True).values == size
