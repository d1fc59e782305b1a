"""Keeps a donated table from being copied.

XLA copies a table unless all reads of it are ordered before the update, which they are not when
the loss is linear in the rows or a lookup only feeds `aux`. The update needs the gradient's ids,
so making those depend on every output orders the reads. `lax.optimization_barrier` does not do
this on jax 0.10.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.mesh import varying_axes
from jsparse._core.slices import RowTerms


def after_all_reads(terms: dict[int, RowTerms], outputs: Any) -> dict[int, RowTerms]:
    """The same terms, with ids that depend on the arrays in `terms` and `outputs`."""
    arrays: list[Array] = [x for x in jax.tree.leaves(outputs) if isinstance(x, jax.core.Tracer)]
    arrays += [x for part in terms.values() for x in (part.values, part.weights) if x is not None]
    kinds = (jnp.floating, jnp.integer, np.bool_)
    totals = [
        jnp.sum(x, dtype=np.float32)
        for x in arrays
        if any(jnp.issubdtype(x.dtype, k) for k in kinds)
    ]

    @functools.cache
    def unknown(axes: frozenset[Any]) -> Array:
        return jnp.isnan(sum(x for x in totals if varying_axes(x) <= axes))

    def ordered(ids: Array) -> Array:
        # The ids are never below -1, but XLA cannot know that.
        return jnp.where(unknown(varying_axes(ids)) & (ids < -1), -1, ids)

    return {key: part._replace(ids=ordered(part.ids)) for key, part in terms.items()}
