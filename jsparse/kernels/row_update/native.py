"""The row update in C++ and CUDA, which interpret the rule's program."""

import numpy as np
from jax import Array

from jsparse._core.indexing import read_rows
from jsparse.kernels.group.kernel import group_natively
from jsparse.kernels.products.spmm import plan_long_rows
from jsparse.kernels.row_update.program import translate
from jsparse.kernels.row_update.rule import Operands, Role, Traced
from jsparse.kernels.row_update.xla import update_in_chunks
from jsparse.kernels.shared.backends import NATIVE_FLOATS, call_native
from jsparse.kernels.shared.callbacks import same_type

# The numbers of `Storage` in `rule.h`.
_STORAGES = {
    (Role.REAL, "float32"): 0,
    (Role.REAL, "float64"): 0,
    (Role.REAL, "bfloat16"): 1,
    (Role.LAST_STEP, "int32"): 2,
}


def update_natively(platform: str, operands: Operands, *, rule: Traced) -> list[Array]:
    arrays, (ids, values, sources, weights), clock, constants = operands
    groups = group_natively(platform, ids[:, None], bounds=(len(arrays[0]),))
    kinds = [(role, x.dtype.name) for role, x in zip(rule.roles, arrays, strict=True)]
    is_supported = values.dtype in NATIVE_FLOATS and all(x in _STORAGES for x in kinds)
    program = translate(rule.jaxpr, constants) if is_supported else None
    if program is None:
        return update_in_chunks(platform, operands, rule, groups)
    sources = (
        groups.order.astype(ids.dtype) if sources is None else read_rows(sources, groups.order)
    )
    sums = (groups.starts, sources, None if weights is None else groups.order, weights, values)
    buffers = (*sums, groups.keys, groups.size, program.scalars, clock.step, clock.seed)
    long_row, partials = plan_long_rows(platform, len(ids), values)
    _, *updated = call_native(
        platform,
        "row_update",
        [partials, *map(same_type, arrays)],
        *buffers,
        *arrays,
        aliases={len(buffers) + i: 1 + i for i in range(len(arrays))},
        piece_length=long_row,
        program=program.instructions,
        storages=np.array([_STORAGES[x] for x in kinds], np.uint8),
        results=program.results,
        num_registers=np.int64(program.num_registers),
        stochastic_rounding=clock.seed is not None,
    )
    return updated
