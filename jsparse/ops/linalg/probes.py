"""Fixed vectors without a pattern, with which checks and iterations probe a matrix."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import DTypeLike
from jsparse.kernels.products.kernel import spmm
from jsparse.kernels.products.pattern import Pattern

# The two triangles are averaged, unless they differ by more than this share of the diagonal.
GROSS_ASYMMETRY = 0.01


def scattered_numbers(length: int, dtype: DTypeLike, seed: Array | int = 0) -> Array:
    """Numbers from 0 to 1 without a pattern. They compile much sooner than `jax.random`'s."""
    mixed = jnp.arange(1, length + 1, dtype=np.uint32) * np.uint32(0x9E3779B9)
    mixed = (mixed ^ mixed >> 15 ^ seed * np.uint32(0x27D4EB2F)) * np.uint32(0x85EBCA6B)
    mixed = (mixed ^ mixed >> 13) * np.uint32(0xC2B2AE35)
    return (mixed >> 8).astype(dtype) / 2**24


def probe(length: int, dtype: DTypeLike) -> Array:
    """A positive vector, as the null vectors of most matrices are."""
    return scattered_numbers(length, dtype) + 0.125


def asymmetries(pattern: Pattern, values: Array, sizes: Array) -> Array:
    """Compares `A z` and `A^H z` row by row, with `A` scaled to rows whose `sizes` are one."""
    scales, order = lax.rsqrt(jnp.abs(sizes)), len(sizes)
    z = scales * probe(order, scales.dtype)
    # A is Hermitian just if the real matrix Re A + Im A is the transpose of Re A - Im A.
    plus, minus = values, values
    if jnp.iscomplexobj(values):
        plus, minus = values.real + values.imag, values.real - values.imag
    skew = spmm(plus, z, pattern, order) - spmm(minus, z, pattern.transposed(), order)
    errors = jnp.abs(skew) * scales
    return jnp.where(jnp.isfinite(errors), errors, 0)  # Other checks speak of those.
