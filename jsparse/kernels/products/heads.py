"""spmm and sddmm with a weight for each slot and head, in one pass for all heads.

The weights are `[slots, heads]` and the dense operands `[rows, heads, depth]`. All have one dtype,
in which the sums are kept.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jsparse._core.aliases import Shaped
from jsparse._core.capacity import require_countable
from jsparse._core.primitive import Version
from jsparse.kernels.products.message_kernel import MessageKernel, as_blocks, rows_on_cpu
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.products.sddmm import sddmm_natively, sddmm_with_xla
from jsparse.kernels.products.spmm import plan_long_rows, spmm_natively, spmm_with_xla
from jsparse.kernels.shared.backends import call_native


def spmm_by_head(weights: Array, x: Array, pattern: Pattern, num_rows: int) -> Array:
    """`out[rows[k], h] += weights[k, h] * x[cols[k], h]`."""
    require_countable(pattern.capacity)
    return _spmm_kernel(weights, x, pattern, num_rows=num_rows, num_cols=x.shape[0])


def sddmm_by_head(a: Array, b: Array, pattern: Pattern) -> Array:
    """`out[k, h] = dot(a[rows[k], h], b[cols[k], h])`, and zero for padding."""
    require_countable(pattern.capacity)
    return _sddmm_kernel(a, b, pattern, num_rows=a.shape[0], num_cols=b.shape[0])


def _spmm_type(
    weights: Shaped, x: Shaped, pattern: Pattern, *, num_rows: int, num_cols: int
) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((num_rows, *x.shape[1:]), x.dtype)


def _sddmm_type(a: Shaped, b: Shaped, pattern: Pattern, **_: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((pattern.capacity, b.shape[1]), b.dtype)


def _plain_spmm(
    version: Version, platform: str, weights: Array, x: Array, pattern: Pattern, **shape: int
) -> Array:
    return version(platform, weights, x, pattern, **shape, dtype=x.dtype, is_rounded=False)


def _heads_as_blocks(
    run: Version, first: Array, second: Array, pattern: Pattern, **shape: int
) -> Array:
    """CUDA has no kernels for heads, but runs those for one head on a block for each."""
    rows, cols = (jnp.broadcast_to(x, (first.shape[1], *x.shape)) for x in pattern.spelled_out())
    arrays = [jnp.moveaxis(x, 1, 0) for x in (first, second)]
    return jnp.moveaxis(as_blocks(run, arrays, Pattern(rows, cols), **shape), 0, 1)


def _spmm_natively(
    platform: str, weights: Array, x: Array, pattern: Pattern, **shape: int
) -> Array:
    if platform != "cpu":
        run = functools.partial(_plain_spmm, spmm_natively, platform)
        return _heads_as_blocks(run, weights, x, pattern, **shape)
    long_row, partials = plan_long_rows(platform, pattern.capacity, x)
    results = [partials, _spmm_type(weights, x, pattern, **shape)]
    operands = (*rows_on_cpu(pattern, **shape), weights, x)
    return call_native(platform, "spmm_by_head", results, *operands, piece_length=long_row)[1]


def _sddmm_natively(platform: str, a: Array, b: Array, pattern: Pattern, **shape: int) -> Array:
    if platform != "cpu":
        return _heads_as_blocks(
            lambda *operands, **_: sddmm_natively(platform, *operands), a, b, pattern, **shape
        )
    out = _sddmm_type(a, b, pattern)
    return call_native(platform, "sddmm_by_head", [out], a, b, *pattern.spelled_out())[0]


def _transpose_spmm(
    which: int, cotangent: Array, weights: Array, x: Array, pattern: Pattern, **_: Any
) -> Array:
    if which == 0:
        return sddmm_by_head(cotangent, x, pattern)
    return spmm_by_head(weights, cotangent, pattern.transposed(), x.shape[0])


def _transpose_sddmm(
    which: int, cotangent: Array, a: Array, b: Array, pattern: Pattern, **_: Any
) -> Array:
    if which == 0:
        return spmm_by_head(cotangent, b, pattern, a.shape[0])
    return spmm_by_head(cotangent, a, pattern.transposed(), b.shape[0])


_spmm_kernel = MessageKernel(
    "spmm_by_head",
    result_types=_spmm_type,
    xla=functools.partial(_plain_spmm, spmm_with_xla),
    native=_spmm_natively,
    has_heads=True,
    platforms=("cpu", "cuda"),
)
_spmm_kernel.define_bilinear(_transpose_spmm)

_sddmm_kernel = MessageKernel(
    "sddmm_by_head",
    result_types=_sddmm_type,
    xla=lambda platform, a, b, pattern, **_: sddmm_with_xla(
        platform, a, b, pattern, has_heads=True
    ),
    native=_sddmm_natively,
    has_heads=True,
    platforms=("cpu", "cuda"),
)
_sddmm_kernel.define_bilinear(_transpose_sddmm)
