"""The row update: sums each touched row's gradients, then applies a rule to that row, in place."""

from collections.abc import Sequence

import jax
from jax import Array

from jsparse._core.mesh import axes_of, explicit_mesh, result_type
from jsparse._core.slices import RowTerms
from jsparse.kernels.row_update.native import update_natively
from jsparse.kernels.row_update.rule import Operands, RowUpdate, Traced, traced
from jsparse.kernels.row_update.sharded import sharded_update
from jsparse.kernels.row_update.xla import update_differentiably, update_with_xla
from jsparse.kernels.shared.kernel import Kernel


def update_rows(update: RowUpdate, arrays: Sequence[Array], gradient: RowTerms) -> list[Array]:
    """Updates each row that `gradient` touches, once. `arrays` are the table, then its state."""
    if 0 in (len(gradient.ids), arrays[0].size):
        return list(arrays)
    operands, rule = traced(update, arrays, gradient)
    return _kernel(operands, rule=rule)


def updated_types(operands: Operands, **_: object) -> list[jax.ShapeDtypeStruct]:
    """State is sharded like its table."""
    mesh, axes = explicit_mesh(operands), axes_of(operands.arrays[0])
    return [result_type(x.shape, x.dtype, mesh, *axes[: x.ndim]) for x in operands.arrays]


def _with_pallas(platform: str, operands: Operands, *, rule: Traced) -> list[Array]:
    from jsparse.kernels.row_update import pallas  # Importing Pallas takes a while.

    return pallas.update_with_pallas(platform, operands, rule=rule)


_kernel = Kernel(
    "row_update",
    result_types=updated_types,
    xla=update_with_xla,
    native=update_natively,
    pallas=_with_pallas,
)
_kernel.define_derivative_as(update_differentiably)
_kernel.define_sharding(sharded_update)
