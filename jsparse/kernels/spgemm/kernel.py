"""The product `c = a @ b` of two sparse matrices, whose `shape` is `(rows, inner, columns)`."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import PyTree, Shaped
from jsparse._core.indexing import PADDING
from jsparse.kernels.compress.kernel import CompressedRows
from jsparse.kernels.products.compressed import NATIVE_SCALARS, compressed_rows
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.shared.backends import call_native
from jsparse.kernels.shared.kernel import Kernel
from jsparse.kernels.spgemm import xla

ProductShape = tuple[int, int, int]


class Patterns(NamedTuple):
    """In `c`, no entry comes twice, and those of a row or of a column come in ascending order."""

    a: Pattern
    b: Pattern
    c: Pattern

    def transposed(self) -> "Patterns":
        return Patterns(self.b.transposed(), self.a.transposed(), self.c.transposed())

    def compressed(
        self, shape: ProductShape
    ) -> tuple[CompressedRows, CompressedRows, CompressedRows]:
        a, b = _compress_factors(self.a, self.b, shape)
        return a, b, compressed_rows(self.c, shape[0], shape[2])


def product_offsets(a: Pattern, b: Pattern, shape: ProductShape) -> Array:
    """`[rows + 1]`: where each row of the product starts. They stop growing at `2**31 - 1`."""
    if 0 in (a.capacity, b.capacity, *shape):
        return jnp.zeros(shape[0] + 1, np.int32)
    return _offsets_kernel(*_compress_factors(a, b, shape), columns=shape[2])


def product_entries(
    a_values: Array,
    b_values: Array,
    a: Pattern,
    b: Pattern,
    offsets: Array,
    shape: ProductShape,
    capacity: int,
) -> tuple[Array, Array]:
    """The indices and the values of the product's first entries, in row-major order."""
    if 0 in (a.capacity, b.capacity, *shape, capacity):
        return jnp.full((capacity, 2), PADDING, np.int32), jnp.zeros(capacity, a_values.dtype)
    return _entries_kernel(a_values, b_values, a, b, offsets, shape=shape, capacity=capacity)


def planned_product(
    a_values: Array, b_values: Array, patterns: Patterns, shape: ProductShape
) -> Array:
    """The product's value at each slot of `patterns.c`."""
    if 0 in (*(pattern.capacity for pattern in patterns), *shape):
        return jnp.zeros(patterns.c.capacity, a_values.dtype)
    return _planned_kernel(a_values, b_values, patterns, shape=shape, sampled=False)


def _compress_factors(
    a: Pattern, b: Pattern, shape: ProductShape
) -> tuple[CompressedRows, CompressedRows]:
    return compressed_rows(a, *shape[:2]), compressed_rows(b, *shape[1:])


def _offsets_type(a: CompressedRows, b: CompressedRows, *, columns: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(a.offsets.shape, np.int32)


def _offsets_natively(
    platform: str, a: CompressedRows, b: CompressedRows, *, columns: int
) -> Sequence[Array]:
    types = [_offsets_type(a, b, columns=columns)]
    return call_native(platform, "spgemm_offsets", types, *a, *b, columns=np.int64(columns))


_offsets_kernel = Kernel(
    "spgemm_offsets",
    result_types=_offsets_type,
    xla=xla.offsets,
    native=_offsets_natively,
    platforms=("cpu",),
)


def _entries_types(
    values: Shaped, *_: object, shape: ProductShape, capacity: int
) -> Sequence[jax.ShapeDtypeStruct]:
    indices = jax.ShapeDtypeStruct((capacity, 2), np.int32)
    return indices, jax.ShapeDtypeStruct((capacity,), values.dtype)


def _values_at(indices: Array, operands: PyTree, shape: ProductShape) -> Array:
    a_values, b_values, a, b, offsets = operands
    rows, cols = indices.T
    c = Pattern(rows, cols, CompressedRows(jnp.minimum(offsets, indices.shape[0]), cols, None))
    return planned_product(a_values, b_values, Patterns(a, b, c), shape)


def _entries_with_xla(
    platform: str, *operands: PyTree, shape: ProductShape, capacity: int
) -> Sequence[Array]:
    a, b = operands[2:4]
    indices = xla.indices(*_compress_factors(a, b, shape), shape[2], capacity)
    return indices, _values_at(indices, operands, shape)


def _entries_natively(
    platform: str, *operands: PyTree, shape: ProductShape, capacity: int
) -> Sequence[Array]:
    a_values, b_values, a, b, offsets = operands
    if a_values.dtype not in NATIVE_SCALARS:
        ones = (jnp.ones(values.shape[0], np.float32) for values in (a_values, b_values))
        indices, _ = _entries_kernel(*ones, a, b, offsets, shape=shape, capacity=capacity)
        return indices, _values_at(indices, operands, shape)
    types = _entries_types(a_values, shape=shape, capacity=capacity)
    left, right = _compress_factors(a, b, shape)
    buffers = (*left, *right, a_values, b_values, offsets)
    return call_native(platform, "spgemm_entries", types, *buffers, columns=np.int64(shape[2]))


def _entries_in_two_steps(*operands: PyTree, shape: ProductShape, capacity: int) -> Sequence[Array]:
    indices, _ = _entries_kernel(*lax.stop_gradient(operands), shape=shape, capacity=capacity)
    return indices, _values_at(indices, operands, shape)


_entries_kernel = Kernel(
    "spgemm_entries",
    result_types=_entries_types,
    xla=_entries_with_xla,
    native=_entries_natively,
    platforms=("cpu",),
)
_entries_kernel.define_derivative_as(_entries_in_two_steps)


# The sum of a[i, k] * b[k, j] * c[i, j] is linear in each of the three. The planned kernel is its
# gradient in c, or if `sampled` that in a. That in b is the one in a of the transposed product.


def _planned_type(
    given: Shaped, b: Shaped, patterns: Patterns, *, shape: ProductShape, sampled: bool
) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(((patterns.a if sampled else patterns.c).capacity,), given.dtype)


def _planned_with_xla(
    platform: str, given: Array, b: Array, patterns: Patterns, *, shape: ProductShape, sampled: bool
) -> Array:
    return xla.planned(given, b, *patterns.compressed(shape), sampled)


def _planned_natively(
    platform: str, given: Array, b: Array, patterns: Patterns, *, shape: ProductShape, sampled: bool
) -> Array:
    if given.dtype not in NATIVE_SCALARS:
        return _planned_with_xla(platform, given, b, patterns, shape=shape, sampled=sampled)
    types = [_planned_type(given, b, patterns, shape=shape, sampled=sampled)]
    buffers = [array for compressed in patterns.compressed(shape) for array in compressed]
    return call_native(
        platform,
        "spgemm_planned",
        types,
        *buffers,
        given,
        b,
        columns=np.int64(shape[2]),
        sampled=sampled,
    )[0]


def _transpose_planned(
    which: int,
    cotangent: Array,
    given: Array,
    b: Array,
    patterns: Patterns,
    *,
    shape: ProductShape,
    sampled: bool,
) -> Array:
    if which == 0:
        return _planned_kernel(cotangent, b, patterns, shape=shape, sampled=not sampled)
    c, a = (given, cotangent) if sampled else (cotangent, given)
    return _planned_kernel(c, a, patterns.transposed(), shape=shape[::-1], sampled=True)


_planned_kernel = Kernel(
    "spgemm_planned",
    result_types=_planned_type,
    xla=_planned_with_xla,
    native=_planned_natively,
    platforms=("cpu",),
)
_planned_kernel.define_bilinear(_transpose_planned)
