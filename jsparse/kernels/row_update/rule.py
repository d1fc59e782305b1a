"""What one step does to a row, and the dense form of that, which defines it."""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import Shaped
from jsparse._core.dependencies import after
from jsparse._core.indexing import accumulator_dtype
from jsparse._core.jaxprs import Jaxpr
from jsparse._core.slices import RowTerms
from jsparse.kernels.row_update.rounding import round_rows

# From a row's summed gradient, its weights and its state, to the new weights and state.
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

    def stored(self, role: Role, old: Array, new: Array, ids: Array, reads: Array) -> Array:
        """What takes the place of `old`, an array's rows `ids`. `reads` was computed from them."""
        if role is Role.LAST_STEP:
            return after(reads, jnp.full_like(old, self.clock.step))
        return round_rows(new.reshape(old.shape), old.dtype, ids, self.clock.seed)


def update_all_rows(
    update: RowUpdate, rows: Sequence[Array], gradient: Array, ids: Array | None = None
) -> list[Array]:
    """Updates every row. `ids` says which rows of a larger table these are."""
    ids = jnp.arange(len(gradient), dtype=np.uint32) if ids is None else ids
    seen = update.seen(rows)
    results = jax.vmap(update.function)(gradient.astype(seen[0].dtype), *seen)
    return [
        update.stored(role, old, new, ids, reads=results[0])
        for role, old, new in zip(update.roles, rows, results, strict=True)
    ]


class Traced(NamedTuple):
    """A `RowUpdate` as the kernel takes it: this part is static, and the rest are `Operands`."""

    jaxpr: Jaxpr
    roles: tuple[Role, ...]


class Operands(NamedTuple):
    arrays: list[Array]
    gradient: RowTerms
    clock: Clock
    constants: list[Array]  # What the function closes over, such as the learning rate.
