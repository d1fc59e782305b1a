"""A product of dense matrices that, on the CPU, skips the zeros of one if that is faster."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import PyTree, Shaped
from jsparse._core.dimensions import is_symbolic
from jsparse.kernels.shared.backends import call_native
from jsparse.kernels.shared.kernel import Kernel

_LEAST_DEPTH = 64  # The same number stands in `skipping.h`.
_WIDEST_PANEL = 128
# The native kernel's costs, in multiply-adds of the dense product.
_COST_OF_A_TERM = 1.6
_COST_OF_AN_ELEMENT = 85
_COST_OF_A_CALL = 4e6
# Processors with bfloat16 instructions run the dense product at least this much faster.
_BFLOAT16_SPEED = 2
# A prime, so that the sample is unlikely to fall in step with a pattern in the rows.
_SAMPLED_EVERY = 13


class OperandSpec(NamedTuple):
    """How a matrix takes part in a product."""

    inner: int  # The axis that is summed over.
    is_sparse: bool  # Whether it is worth looking for zeros.

    @property
    def outer(self) -> int:
        return 1 - self.inner


def skipping_matmul(a: Array, b: Array, left: OperandSpec, right: OperandSpec) -> Array:
    """The float32 product of float32 or bfloat16 matrices."""
    return _kernel(a, b, left=left, right=right)


def _result_type(
    a: Shaped, b: Shaped, *, left: OperandSpec, right: OperandSpec
) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((a.shape[left.outer], b.shape[right.outer]), np.float32)


def _with_xla(platform: str, a: Array, b: Array, *, left: OperandSpec, right: OperandSpec) -> Array:
    if a.dtype != b.dtype:
        a, b = a.astype(np.float32), b.astype(np.float32)
    axes: lax.DotDimensionNumbers = (([left.inner], [right.inner]), ([], []))
    # By default a GPU would round float32 to TF32, and a TPU to bfloat16.
    return lax.dot_general(a, b, axes, lax.Precision.HIGHEST, preferred_element_type=np.float32)


def _natively(platform: str, a: Array, b: Array, *, left: OperandSpec, right: OperandSpec) -> Array:
    (m, n), k = _result_type(a, b, left=left, right=right).shape, a.shape[left.inner]
    if is_symbolic(m, k, n):
        return _with_xla(platform, a, b, left=left, right=right)
    ways = [functools.partial(_with_xla, platform, left=left, right=right)]
    is_narrow = np.float32 not in (a.dtype, b.dtype)
    costs: list[Array | float] = [dense_cost := 1 / _BFLOAT16_SPEED if is_narrow else 1.0]
    for is_right, (x, factor, rows, columns) in enumerate([(a, left, m, n), (b, right, n, m)]):
        if factor.is_sparse and m * k * n and _cost(0, rows, k, columns) < dense_cost:
            density = _density(x)
            costs.append(_cost(density, rows, k, columns))
            ways.append(functools.partial(_skipping, left, right, bool(is_right), density))
    return lax.switch(jnp.argmin(jnp.array(costs, np.float32)), ways, a, b)


def _cost(density: Array | float, m: int, k: int, n: int) -> Array | float:
    """The time with the zeros of the `[m, k]` factor skipped, over that of the dense product."""
    terms = _COST_OF_A_TERM * math.ceil(n / _WIDEST_PANEL) * _WIDEST_PANEL / n
    fixed = (_COST_OF_AN_ELEMENT * (m * k + k * n + m * n) + _COST_OF_A_CALL) / (m * k * n)
    return fixed + terms * density


def _density(x: Array) -> Array:
    """About which share of the elements is not zero."""
    sample = x[::_SAMPLED_EVERY] if len(x) > _SAMPLED_EVERY**2 else x
    return (sample != 0).mean(dtype=np.float32)


def _skipping(
    left: OperandSpec, right: OperandSpec, skips_right: bool, density: Array, a: Array, b: Array
) -> Array:
    out = _result_type(a, b, left=left, right=right)
    if skips_right:
        a, b, left, right = b, a, right, left
    items = jax.ShapeDtypeStruct((*a.shape, 2), np.uint32)
    blocks = math.ceil(a.shape[left.inner] / _LEAST_DEPTH)
    ends = jax.ShapeDtypeStruct((blocks, a.shape[left.outer]), np.uint32)
    return call_native(
        "cpu",
        "skipping_matmul",
        [out, items, ends],
        a,
        b,
        density,
        left_is_transposed=left.inner == 0,
        right_is_transposed=right.inner == 1,
        out_is_transposed=skips_right,
    )[0]


def _transpose(
    which: int, cotangent: Array, a: Array, b: Array, left: OperandSpec, right: OperandSpec
) -> Array:
    own, factor, other, partner = (a, left, b, right) if which == 0 else (b, right, a, left)
    # A ReLU after the product puts zeros in the cotangent too.
    operands = [
        (cotangent, OperandSpec(1 - which, left.is_sparse or right.is_sparse)),
        (other, partner._replace(inner=partner.outer)),
    ]
    (x, left), (y, right) = operands if factor.inner == 1 else operands[::-1]
    return skipping_matmul(x, y, left, right).astype(own.dtype)


def _batch(
    size: int, operands: PyTree, batched: PyTree, *, left: OperandSpec, right: OperandSpec
) -> Array:
    """A batch of one factor makes it longer. For a batch of both, the product is dense."""
    a, b = operands
    if all(batched):
        return jax.vmap(functools.partial(_with_xla, "", left=left, right=right))(a, b)

    def lengthened(x: Array, factor: OperandSpec) -> Array:
        return lax.collapse(jnp.moveaxis(x, 0, factor.outer), factor.outer, factor.outer + 2)

    m, n = a.shape[left.outer - 2], b.shape[right.outer - 2]
    if batched[0]:
        return skipping_matmul(lengthened(a, left), b, left, right).reshape(size, m, n)
    return skipping_matmul(a, lengthened(b, right), left, right).reshape(m, size, n).swapaxes(0, 1)


_kernel = Kernel(
    "skipping_matmul",
    result_types=_result_type,
    xla=_with_xla,
    native=_natively,
    platforms=("cpu",),
)
_kernel.define_bilinear(_transpose)
_kernel.define_batching(_batch)
