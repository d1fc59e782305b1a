"""Dependencies that change no value, for XLA's sake.

XLA copies a donated array unless every read of it is ordered before the write in place. A read that
the write does not need, such as a lookup that only feeds a metric, has no such order. So something
that the write does need is made to wait for it. `lax.optimization_barrier` cannot do this on jax
0.10, which drops the barrier first.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import PyTree, SameTree
from jsparse._core.mesh import vary_alike, varying_axes


def never(x: Array) -> Array:
    """False for each element, NaN too, though XLA takes it to depend on them."""
    return (x < 0) & (x > 0)


def gate_of(reads: list[Array]) -> Array:
    """False, once all of `reads` have been computed."""
    totals = [jnp.sum(x, dtype=np.float32) for x in reads]
    # XLA would copy a chain of additions into every kernel that waits for it, but not a reduction.
    return never(jnp.stack(vary_alike(totals)).sum() if totals else jnp.float32(0))


def after(
    reads: PyTree, values: SameTree, make_gate: Callable[[list[Array]], Array] = gate_of
) -> SameTree:
    """The same arrays, which XLA cannot compute before it has computed all of `reads`."""
    pending = [x for x in jax.tree.leaves(reads) if _is_pending(x)]

    @functools.cache
    def gate(axes: frozenset[str]) -> Array:
        # In `shard_map`, a value that all devices share must not come to differ between them.
        return make_gate([x for x in pending if varying_axes(x) <= axes])

    return jax.tree.map(lambda x: jnp.where(gate(varying_axes(x)), jnp.zeros_like(x), x), values)


def is_widened_in_loops(dtype: np.dtype) -> bool:
    """Whether XLA, on a CPU, converts all of an array that a loop reads a few rows of."""
    return dtype == jnp.bfloat16 and jax.__version_info__ < (0, 11)


def kept_narrow(x: Array, ids: Array) -> tuple[Array, Array]:
    """The same arrays, tied together so that XLA cannot move a widening of `x` out of a loop."""
    return lax.optimization_barrier((x, ids)) if is_widened_in_loops(x.dtype) else (x, ids)


def _is_pending(x: object) -> bool:
    kinds = (jnp.floating, jnp.integer, np.bool_)
    return isinstance(x, jax.core.Tracer) and any(jnp.issubdtype(x.dtype, k) for k in kinds)
