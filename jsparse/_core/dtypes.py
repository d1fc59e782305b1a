"""The dtypes in which sums, quotients and products are computed and returned."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import DTypeLike


def accumulator_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which sums of `dtype` are kept: float32 for narrower floats."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4
    return np.dtype(np.float32 if is_narrow else dtype)


def is_narrow_integer(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.integer) and np.dtype(dtype).itemsize < 4


def widened_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype of a sum of `dtype`. Booleans are counted; narrow integers widen as in JAX."""
    if is_narrow_integer(dtype):
        is_unsigned = jnp.issubdtype(dtype, jnp.unsignedinteger)
        return jax.dtypes.canonicalize_dtype(np.uint64 if is_unsigned else np.int64)
    return np.dtype(np.int32 if dtype == bool else dtype)


def summable_as(x: Array, dtype: np.dtype) -> Array:
    """Casts only if it must: a bfloat16 table can give float32 sums without a copy."""
    return x if accumulator_dtype(x.dtype) == accumulator_dtype(dtype) else x.astype(dtype)


def float_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype of a quotient of values of `dtype`."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.dtype(dtype)
    return np.dtype(np.float64 if np.dtype(dtype).itemsize == 8 else np.float32)


def working_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which values of `dtype` are divided and summed."""
    return accumulator_dtype(float_dtype(dtype))


def product_dtype(*operands: Array) -> np.dtype:
    """The dtype of a sum of products of these arrays."""
    return widened_dtype(jnp.result_type(*operands))
