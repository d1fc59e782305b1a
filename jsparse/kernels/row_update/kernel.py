"""The row update: sums each touched row's gradients, then applies a rule to that row, in place."""

from collections.abc import Sequence

import jax
from jax import Array

from jsparse._core.capacity import require_countable
from jsparse._core.indexing import accumulator_dtype
from jsparse._core.jaxprs import trace
from jsparse._core.mesh import axes_of, explicit_mesh, result_type
from jsparse._core.slices import RowTerms
from jsparse.kernels.row_update.native import update_natively
from jsparse.kernels.row_update.rule import Operands, RowUpdate, Traced
from jsparse.kernels.row_update.sharded import sharded_update
from jsparse.kernels.row_update.xla import update_differentiably, update_with_xla
from jsparse.kernels.shared.kernel import Kernel


def update_rows(update: RowUpdate, arrays: Sequence[Array], gradient: RowTerms) -> list[Array]:
    """Updates each row that `gradient` touches, once. `arrays` are the table, then its state."""
    require_countable(len(gradient.ids))
    if 0 in (len(gradient.ids), arrays[0].size):
        return list(arrays)
    dtype = accumulator_dtype(arrays[0].dtype)
    ids, values, sources, weights = gradient
    gradient = RowTerms(
        ids,
        values if accumulator_dtype(values.dtype) == dtype else values.astype(dtype),
        None if sources is None else sources.astype(ids.dtype),
        None if weights is None else weights.astype(dtype),
    )
    jaxpr, constants = trace(update.function, *update.row_types(arrays))
    operands = Operands(list(arrays), gradient, update.clock, constants)
    return _kernel(operands, rule=Traced(jaxpr, update.roles))


def _result_types(operands: Operands, *, rule: Traced) -> list[jax.ShapeDtypeStruct]:
    mesh, axes = explicit_mesh(operands), axes_of(operands.arrays[0])
    return [result_type(x.shape, x.dtype, mesh, *axes[: x.ndim]) for x in operands.arrays]


def _with_pallas(platform: str, operands: Operands, *, rule: Traced) -> list[Array]:
    from jsparse.kernels.row_update import pallas  # Importing Pallas takes a while.

    return pallas.update_with_pallas(platform, operands, rule=rule)


_kernel = Kernel(
    "row_update",
    result_types=_result_types,
    xla=update_with_xla,
    native=update_natively,
    pallas=_with_pallas,
)
_kernel.define_derivative_as(update_differentiably)
_kernel.define_sharding(sharded_update)
