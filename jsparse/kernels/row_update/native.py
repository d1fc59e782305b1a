"""The row update in C++ and CUDA, which interpret the rule's program."""

import enum
from typing import Any

import jax
import numpy as np
from jax import Array

from jsparse._core.implementation import requested_implementation
from jsparse._core.indexing import read_rows
from jsparse._core.jaxprs import is_input_used
from jsparse.kernels.group.kernel import Groups, group_natively
from jsparse.kernels.products.spmm import plan_long_rows
from jsparse.kernels.row_update.program import translate
from jsparse.kernels.row_update.rule import Operands, Role, Traced
from jsparse.kernels.row_update.xla import update_in_chunks
from jsparse.kernels.shared.backends import NATIVE_FLOATS, call_native
from jsparse.kernels.shared.kernel import types_of

# The numbers of `Storage` in `rule.h`.
_STORAGES = {
    (Role.REAL, "float32"): 0,
    (Role.REAL, "float64"): 0,
    (Role.REAL, "bfloat16"): 1,
    (Role.LAST_STEP, "int32"): 2,
}
# In the order of `Access` in `rule.h`.
_Access = enum.IntEnum("_Access", "UPDATE READ IGNORE REPORT", start=0)


def update_natively(platform: str, operands: Operands, *, rule: Traced) -> list[Array]:
    updated = run_natively(platform, operands, rule)
    if updated is None:
        return update_in_chunks(platform, operands, rule, _groups(platform, operands))
    return updated


def run_natively(platform: str, operands: Operands, rule: Traced) -> list[Array] | None:
    """The arrays that are written, then the reports; or None if the kernel cannot run the rule."""
    arrays, (_, values, _, _), clock, constants = operands
    reports = rule.report_types(operands)
    kinds = [(role, x.dtype.name) for role, x in zip(rule.roles, arrays, strict=True)]
    kinds += [(Role.REAL, x.dtype.name) for x in reports]
    is_stored = all(x in _STORAGES for x in kinds if x[0] is not Role.INTEGER)
    if not (values.dtype in NATIVE_FLOATS and is_stored and _have_one_accumulator(arrays, rule)):
        return None  # As in every kernel, other dtypes get XLA's version whatever the choice.
    program = None if Role.INTEGER in rule.roles else translate(rule.jaxpr, constants)
    # A rule that gathers a row's columns from other devices always runs in XLA.
    is_gathered = any(x.primitive.name == "all_gather" for x in rule.jaxpr.eqns)
    if program is None and not is_gathered and requested_implementation() == "native":
        raise RuntimeError(
            "implementation='native' cannot run this optimiser's rule, which keeps integers or "
            "over 7 arrays, or has an operation that the kernel lacks; the manual's page on "
            "optimisers lists them. Leave the choice of kernels open, or ask for 'xla'."
        )
    if program is None:
        return None
    terms, room, attributes = (_unsorted_terms if platform == "cpu" else _sorted_terms)(operands)
    buffers = (*terms, program.scalars, clock.step, clock.seed)
    accesses = _accesses(rule)
    results = call_native(
        platform,
        "row_update",
        [*room, *(types_of(arrays[i]) for i in rule.written), *reports],
        *buffers,
        *(None if accesses[i] is _Access.IGNORE else x for i, x in enumerate(arrays)),
        aliases={len(buffers) + i: len(room) + n for n, i in enumerate(rule.written)},
        **attributes,
        program=program.instructions,
        storages=np.array([_STORAGES[x] for x in kinds], np.uint8),
        accesses=np.array(accesses, np.uint8),
        results=program.results,
        num_registers=np.int64(program.num_registers),
        stochastic_rounding=clock.seed is not None,
    )
    return list(results[len(room) :])


# How a kernel takes the gradient: its operands, the results that it works in, and its attributes.
_Terms = tuple[tuple[Array | None, ...], list[jax.ShapeDtypeStruct], dict[str, Any]]


def _unsorted_terms(operands: Operands) -> _Terms:
    """The CPU's kernel sorts them itself."""
    ids, values, sources, weights = operands.gradient
    return (ids, sources, weights, values), [], {"height": np.int64(len(operands.arrays[0]))}


def _sorted_terms(operands: Operands) -> _Terms:
    (ids, values, sources, weights), groups = operands.gradient, _groups("cuda", operands)
    sources = (
        groups.order.astype(ids.dtype) if sources is None else read_rows(sources, groups.order)
    )
    sums = (groups.starts, sources, None if weights is None else groups.order, weights, values)
    long_row, partials = plan_long_rows("cuda", len(ids), values)
    return (*sums, groups.keys, groups.size), [partials], {"piece_length": long_row}


def _groups(platform: str, operands: Operands) -> Groups:
    ids, height = operands.gradient.ids, len(operands.arrays[0])
    return group_natively(platform, ids[:, None], bounds=(height,))


def _have_one_accumulator(arrays: list[Array], rule: Traced) -> bool:
    """The kernel takes all real arrays to be float64 if the table is, and otherwise none."""
    real = (x for x, role in zip(arrays, rule.roles, strict=True) if role is Role.REAL)
    return len({x.dtype == np.float64 for x in real}) == 1


def _accesses(rule: Traced) -> list[_Access]:
    reports = range(len(rule.roles), len(rule.jaxpr.outvars))

    def of_array(position: int) -> _Access:
        if position not in rule.only_read:
            return _Access.UPDATE
        is_used = is_input_used(rule.jaxpr, 1 + position, [*rule.written, *reports])
        return _Access.READ if is_used else _Access.IGNORE

    return [*map(of_array, range(len(rule.roles))), *[_Access.REPORT] * len(reports)]
