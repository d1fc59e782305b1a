"""What one step does to a row, and the dense form of that, which defines it."""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import PyTree, Shaped
from jsparse._core.capacity import require_countable
from jsparse._core.dependencies import after
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.jaxprs import Jaxpr, as_function, trace, type_of, without_dead_equations
from jsparse._core.slices import RowTerms
from jsparse.kernels.row_update.rounding import round_rows

# From a row's summed gradient, its weights and its state, to the new weights and state. Any further
# results are *reports*; see `visit_rows`.
RowFunction = Callable[..., Sequence[Array]]


class Role(enum.Enum):
    """What one of the updated arrays means to the function."""

    # It sees the numbers in the table's accumulator dtype, and its results are rounded back.
    REAL = enum.auto()
    # It sees and returns the integers as they are.
    INTEGER = enum.auto()
    # An int32 a row: the step of its last update. The function sees the steps since, as a real
    # number, and what it returns is ignored.
    LAST_STEP = enum.auto()


class Clock(NamedTuple):
    step: Array  # int32, counted from 1.
    seed: Array | None  # uint32, for stochastic rounding. None rounds to nearest.


class RowUpdate(NamedTuple):
    """One step on some arrays: a table, then its state, of its shape or with one number a row."""

    function: RowFunction
    roles: tuple[Role, ...]  # One for each array.
    clock: Clock
    only_read: frozenset[int] = frozenset()  # Arrays whose new rows are ignored; see `visit_rows`.

    def row_types(self, arrays: Sequence[Shaped]) -> list[jax.ShapeDtypeStruct]:
        """The types of the function's arguments."""
        real = accumulator_dtype(arrays[0].dtype)
        rows = [
            jax.ShapeDtypeStruct(x.shape[1:], x.dtype if role is Role.INTEGER else real)
            for x, role in zip(arrays, self.roles, strict=True)
        ]
        return [rows[0], *rows]

    def seen(self, rows: Sequence[Array]) -> list[Array]:
        """Rows of the arrays, as the function takes them."""
        return [
            (self.clock.step - x if role is Role.LAST_STEP else x).astype(row.dtype)
            for x, role, row in zip(rows, self.roles, self.row_types(rows)[1:], strict=True)
        ]

    def stored(self, role: Role, old: Array, new: Array, ids: Array, reads: PyTree) -> Array:
        """What takes the place of `old`, an array's rows `ids`. `reads` was computed from them."""
        if role is Role.LAST_STEP:
            return after(reads, jnp.full_like(old, self.clock.step))
        return round_rows(new.reshape(old.shape), old.dtype, ids, self.clock.seed)


def update_all_rows(
    update: RowUpdate, rows: Sequence[Array], gradient: Array, ids: Array | None = None
) -> list[Array]:
    """Every row updated, then the reports. `ids` says which rows of a larger table these are."""
    seen = update.seen(rows)
    results = jax.vmap(update.function)(gradient.astype(seen[0].dtype), *seen)
    reads = None if ids is None else results  # Only rows that are written back need an order.
    ids = jnp.arange(len(gradient), dtype=np.uint32) if ids is None else ids
    stored = [
        update.stored(role, old, new, ids, reads)
        for role, old, new in zip(update.roles, rows, results[: len(rows)], strict=True)
    ]
    return [*stored, *results[len(rows) :]]


class Traced(NamedTuple):
    """A `RowUpdate` as the kernel takes it: this part is static, and the rest are `Operands`."""

    jaxpr: Jaxpr
    roles: tuple[Role, ...]
    only_read: frozenset[int] = frozenset()

    @property
    def written(self) -> list[int]:
        """The positions of the arrays that change."""
        return [i for i in range(len(self.roles)) if i not in self.only_read]

    def report_types(self, operands: "Operands") -> list[jax.ShapeDtypeStruct]:
        rows = min(operands.gradient.ids.shape[0], operands.arrays[0].shape[0])
        types = map(type_of, self.jaxpr.outvars[len(self.roles) :])
        return [jax.ShapeDtypeStruct((rows, *x.shape), x.dtype) for x in types]

    def as_update(self, operands: "Operands") -> RowUpdate:
        function = as_function(self.jaxpr, operands.constants)
        return RowUpdate(function, self.roles, operands.clock, self.only_read)


class Operands(NamedTuple):
    arrays: list[Array]
    gradient: RowTerms
    clock: Clock
    constants: list[Array]  # What the function closes over, such as the learning rate.


def traced(
    update: RowUpdate, arrays: Sequence[Array], gradient: RowTerms
) -> tuple[Operands, Traced]:
    """An update as the kernels take it, without the arithmetic that nothing needs."""
    require_countable(len(gradient.ids))
    dtype = accumulator_dtype(arrays[0].dtype)
    ids, values, sources, weights = gradient
    gradient = RowTerms(
        ids,
        values if accumulator_dtype(values.dtype) == dtype else values.astype(dtype),
        None if sources is None else sources.astype(ids.dtype),
        None if weights is None else weights.astype(dtype),
    )

    def function(total: Array, *rows: Array) -> list[Array]:
        results = enumerate(update.function(total, *rows))
        return [rows[i] if i in update.only_read else new for i, new in results]

    jaxpr, constants = without_dead_equations(*trace(function, *update.row_types(arrays)))
    operands = Operands(list(arrays), gradient, update.clock, constants)
    return operands, Traced(jaxpr, update.roles, update.only_read)
