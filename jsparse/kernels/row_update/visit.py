"""The row update in its general form, which only reads some arrays, and reports on each row."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.dependencies import after
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.indexing import along_rows
from jsparse._core.mesh import explicit_mesh, whole
from jsparse._core.slices import RowTerms
from jsparse.kernels.group.kernel import group
from jsparse.kernels.products.kernel import gather_rows
from jsparse.kernels.products.terms import sum_terms
from jsparse.kernels.row_update.kernel import update_rows, updated_types
from jsparse.kernels.row_update.native import run_natively
from jsparse.kernels.row_update.rule import (
    Clock,
    Operands,
    Role,
    RowUpdate,
    Traced,
    traced,
    update_all_rows,
)
from jsparse.kernels.shared.kernel import Kernel


def touched_ids(gradient: RowTerms, height: int) -> Array:
    """The distinct ids in order, then padding. There are no more slots than the table has rows."""
    return group(gradient.ids[:, None], (height,)).distinct_keys()[:height, 0]


def visit_rows(
    update: RowUpdate, arrays: Sequence[Array], gradient: RowTerms
) -> tuple[list[Array], list[Array]]:
    """The arrays after the update, and its function's reports.

    A report has a row for each of the `touched_ids`, which holds zeros for padding.
    """
    operands, rule = traced(update, arrays, gradient)
    reports = rule.report_types(operands)
    if 0 in (len(gradient.ids), arrays[0].size) or not (reports or rule.written):
        return list(arrays), [jnp.zeros(x.shape, x.dtype) for x in reports]
    if not reports and not update.only_read:
        return update_rows(update, arrays, gradient), []
    results = iter(_kernel(operands, rule=rule))
    return [x if i in update.only_read else next(results) for i, x in enumerate(arrays)], [*results]


def addition() -> RowUpdate:
    """Adds each row's summed terms to it."""
    clock = Clock(jnp.zeros((), np.int32), None)
    return RowUpdate(lambda total, row: [row + total], (Role.REAL,), clock)


def add_rows(table: Array, terms: RowTerms) -> Array:
    """`table + terms`, summed in float32 or wider and in the table's own dtype and memory."""
    return update_rows(addition(), [table], terms)[0]


def _result_types(operands: Operands, *, rule: Traced) -> list[jax.ShapeDtypeStruct]:
    updated = updated_types(operands)
    return [*(updated[i] for i in rule.written), *rule.report_types(operands)]


def _in_stages(operands: Operands, *, rule: Traced) -> list[Array]:
    """Sums, gathers, computes and writes all rows at once. Each stage works on a mesh."""
    arrays, gradient, clock, _ = operands
    height = len(arrays[0])
    groups, size = group(gradient.ids[:, None], (height,)), min(len(gradient.ids), height)
    ids, sums, *_ = sum_terms(gradient, groups, size, accumulator_dtype(gradient.values.dtype))
    sums, *rows = whole([sums, *(gather_rows(x, ids) for x in arrays)])
    results = update_all_rows(rule.as_update(operands), rows, sums, ids)
    reports = [
        jnp.where(along_rows(ids >= 0, x), x, jnp.zeros_like(x)) for x in results[len(arrays) :]
    ]
    ids = after(([results[i] for i in rule.written], reports), ids)
    types = updated_types(operands)
    written = [
        _set_rows(arrays[i], types[i], rule.roles[i], ids, results[i], clock) for i in rule.written
    ]
    return [*written, *reports]


def _set_rows(
    array: Array, like: jax.ShapeDtypeStruct, role: Role, ids: Array, rows: Array, clock: Clock
) -> Array:
    array = jax.reshard(array, like.sharding) if like.sharding else array
    if role is Role.REAL:
        replace = RowUpdate(lambda new, old: [new], (role,), clock._replace(seed=None))
        return update_rows(replace, [array], RowTerms(ids, rows))[0]
    sharding = jax.typeof(array).sharding if explicit_mesh(array) else None
    return array.at[ids].set(rows, mode="drop", wrap_negative_indices=False, out_sharding=sharding)


def _with_xla(platform: str, operands: Operands, *, rule: Traced) -> list[Array]:
    return _in_stages(operands, rule=rule)


def _natively(platform: str, operands: Operands, *, rule: Traced) -> list[Array]:
    results = run_natively(platform, operands, rule)
    return _in_stages(operands, rule=rule) if results is None else results


_kernel = Kernel("row_visit", result_types=_result_types, xla=_with_xla, native=_natively)
_kernel.define_derivative_as(_in_stages)
_kernel.define_sharding(lambda run, operands, rule: _in_stages(operands, rule=rule))
