"""A step in optax's form, which yields the table's changes, at the cost of a fused one.

The step has both the changes and the changed table as results. Which of them the caller goes on to
use is known only once dead code has been removed, so the work is chosen when it is lowered: without
the changes, it is the plain row update.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jsparse._core.mesh import split_as
from jsparse._core.primitive import TreePrimitive
from jsparse._core.slices import RowTerms
from jsparse.kernels.products.kernel import gather_rows
from jsparse.kernels.row_update.kernel import updated_types
from jsparse.kernels.row_update.rounding import round_rows
from jsparse.kernels.row_update.rule import Operands, RowUpdate, Traced, traced
from jsparse.kernels.row_update.visit import add_rows, touched_ids, visit_rows


def change_rows(
    update: RowUpdate, arrays: Sequence[Array], gradient: RowTerms
) -> tuple[list[Array], RowTerms]:
    """The new arrays and the table's changes. The function's one report is its row's change.

    The changes of a 16-bit table are weakly typed float32, so adding them does not widen it.
    """
    operands, rule = traced(update, arrays, gradient)
    *written, changes = _primitive(operands, rule=rule, used=(True,) * (len(rule.written) + 1))
    new = dict(zip(rule.written, written, strict=True))
    ids = touched_ids(gradient, len(arrays[0]))
    return [new.get(i, x) for i, x in enumerate(arrays)], RowTerms(ids, changes)


def _result_types(
    operands: Operands, *, rule: Traced, used: tuple[bool, ...]
) -> list[jax.ShapeDtypeStruct]:
    updated, (changes,) = updated_types(operands), rule.report_types(operands)
    is_weak = changes.dtype != operands.arrays[0].dtype
    return [*(updated[i] for i in rule.written), changes.update(weak_type=is_weak)]


def _step(operands: Operands, *, rule: Traced, used: tuple[bool, ...]) -> list[Array]:
    (table, *_), gradient, clock, _ = operands
    update = rule.as_update(operands)
    if not used[-1]:
        fused = update._replace(
            function=lambda *rows: update.function(*rows)[:-1],
            only_read=rule.only_read if used[0] else rule.only_read | {0},
        )
        arrays, _ = visit_rows(fused, operands.arrays, gradient)
        (unused,) = rule.report_types(operands)
        return [*(arrays[i] for i in rule.written), jnp.zeros(unused.shape, unused.dtype)]
    reading = update._replace(only_read=rule.only_read | {0})
    arrays, (changes,) = visit_rows(reading, operands.arrays, gradient)
    ids = touched_ids(gradient, len(table))
    if clock.seed is not None:
        old = split_as(gather_rows(table, ids)).astype(changes.dtype)
        changes = round_rows(old + changes, table.dtype, ids, clock.seed).astype(old.dtype) - old
    # Apart from the rest, so that XLA can drop it where JAX has not.
    arrays[0] = add_rows(table, RowTerms(ids, changes))
    return [*(arrays[i] for i in rule.written), changes]


_primitive = TreePrimitive(
    "row_changes",
    result_types=_result_types,
    xla=lambda platform, operands, **params: _step(operands, **params),
)
_primitive.define_pruning()
_primitive.define_derivative_as(_step)
_primitive.define_sharding(lambda run, operands, **params: run(operands, **params))
