"""The derivative of a prepared product by its weights and its dense operand together.

JAX transposes each linear operation by itself. So the product's tangent is one operation here,
whose transpose yields both gradients, and on a CPU takes them from one pass.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from jsparse._core.aliases import PyTree, Shaped
from jsparse._core.dimensions import exceeds
from jsparse._core.mesh import explicit_mesh
from jsparse._core.primitive import TreePrimitive
from jsparse.kernels.products.kernel import sddmm, spmm, spmm_kernel
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.products.spmm import plan_long_rows, weights_in_order
from jsparse.kernels.shared.backends import call_native
from jsparse.kernels.shared.kernel import Kernel, types_of

# Of the weights, and of the dense operand.
_Pair = tuple[Array, Array]


def _jvp(operands: PyTree, tangents: PyTree, **params: PyTree) -> _Pair | None:
    (weights, x, pattern), (of_weights, of_x, _) = operands, tangents
    if of_weights is None or of_x is None or pattern.by_col is None or explicit_mesh(operands):
        return None
    is_plain = x.dtype == params["dtype"] in (np.float32, np.float64) and not params["is_rounded"]
    # With fewer entries, `x` is a table, whose rows `jsparse.grad` reads one by one.
    reads_rows_often = exceeds(
        pattern.capacity, 2 * jax.core.max_dim(x.shape[0], params["num_rows"])
    )
    if not (is_plain and reads_rows_often and x.size and params["num_rows"]):
        return None
    tangent = _tangent((of_weights, of_x), weights, x, pattern, num_rows=params["num_rows"])
    return spmm_kernel(weights, x, pattern, **params), tangent


def _two_products(
    tangents: _Pair, weights: Array, x: Array, pattern: Pattern, *, num_rows: int
) -> Array:
    return spmm(tangents[0], x, pattern, num_rows) + spmm(weights, tangents[1], pattern, num_rows)


def _tangent_type(
    tangents: PyTree, weights: Shaped, x: Shaped, pattern: Pattern, *, num_rows: int
) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((num_rows, *x.shape[1:]), x.dtype)


def _transpose_tangent(cotangent: Array, _: PyTree, *fixed: PyTree, num_rows: int) -> _Pair:
    return gradients_kernel(cotangent, *fixed, used=(True, True))


_tangent = TreePrimitive(
    "spmm_tangent",
    result_types=_tangent_type,
    xla=lambda platform, *operands, **params: _two_products(*operands, **params),
)
_tangent.define_transpose(_transpose_tangent)
_tangent.define_derivative_as(_two_products)
_tangent.define_batching_as(_two_products)
spmm_kernel.define_special_derivative(_jvp)


def _one_by_one(
    cotangent: Array, weights: Array, x: Array, pattern: Pattern, *, used: Sequence[bool]
) -> _Pair:
    return sddmm(cotangent, x, pattern), spmm(weights, cotangent, pattern.transposed(), x.shape[0])


def _gradient_types(
    cotangent: Shaped, weights: Shaped, x: Shaped, pattern: Pattern, *, used: Sequence[bool]
) -> tuple[jax.ShapeDtypeStruct, ...]:
    return types_of((weights, x))


def _natively(
    platform: str, cotangent: Array, weights: Array, x: Array, pattern: Pattern, *, used: PyTree
) -> _Pair:
    by_col = pattern.by_col
    # XLA drops the product that is not used.
    if not all(used) or by_col is None or by_col.sources.dtype != np.int32:
        return _one_by_one(cotangent, weights, x, pattern, used=used)
    long_row, partials = plan_long_rows(platform, pattern.capacity, x)
    results = [partials, types_of(weights), types_of(x)]
    operands = (weights_in_order(weights, by_col), cotangent, x)
    _, of_weights, of_x = call_native(
        platform, "spmm_gradients", results, *by_col, *operands, piece_length=long_row
    )
    return of_weights, of_x


def _transpose_gradients(pair: _Pair, cotangent: Shaped, *fixed: PyTree, used: PyTree) -> Array:
    return _tangent(pair, *fixed, num_rows=cotangent.shape[0])


gradients_kernel = Kernel(
    "spmm_gradients",
    result_types=_gradient_types,
    xla=lambda platform, *operands, **params: _one_by_one(*operands, **params),
    native=_natively,
    platforms=("cpu",),
)
gradients_kernel.define_pruning()
gradients_kernel.define_transpose(_transpose_gradients)
gradients_kernel.define_derivative_as(_one_by_one)
gradients_kernel.define_batching_as(_one_by_one)
