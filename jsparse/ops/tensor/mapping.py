"""Mapping a function over the first axis of a tensor."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import SameTree
from jsparse._core.capacity import choose_expanded_capacity, take_slots
from jsparse._core.checks import as_sparse, require_rank
from jsparse._core.failures import OnError, guard
from jsparse._core.stacked import as_stacked
from jsparse._core.tensor import SparseTensor, is_sparse
from jsparse.ops.tensor.resizing import trim
from jsparse.ops.tensor.slots import Matches, match, project


def map_fn(
    fn: Callable[[SparseTensor], SameTree],
    elems: SparseTensor,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> SameTree:
    """Calls `fn` on each `elems[i]`, and stacks the results, sparse or dense.

    `fn` is traced once and runs in a loop, so it follows the rules of `jit`. The time grows with
    the number of rows times `capacity`; an op on the whole tensor is faster where there is one.

    Args:
        fn: Takes a tensor of shape `elems.shape[1:]`. Returns a pytree of tensors and arrays.
        elems: A tensor.
        capacity: The number of slots that `fn` gets. By default those of the longest row, and
            under `jit` enough for a full row without repeated coordinates.
        on_error: If a row does not fit: "raise", "nan" or "drop"; see `with_capacity`.

    Examples:
        >>> a = jsparse.SparseTensor([[0, 0], [0, 2], [1, 1]], [1.0, 2.0, 4.0], (2, 3))
        >>> print(jsparse.map_fn(jsparse.reduce_sum, a))
        [3. 4.]
    """
    require_rank(elems := as_sparse(elems, "elems"), "elems", 1)
    rows, longest = _find_rows(elems)
    size = choose_expanded_capacity(longest, math.prod(elems.shape[1:]), elems.capacity, capacity)

    def on_row(row: Array) -> SameTree:
        slots = rows.slots(jnp.full(size, row), jnp.arange(size, dtype=np.int32))
        return fn(project(take_slots(elems, slots), range(1, elems.ndim)))

    def message(needed: np.ndarray) -> str:
        return (
            f"A row has {needed} entries, but capacity is {size}. Pass capacity={needed} or more."
        )

    results = lax.map(on_row, jnp.arange(elems.shape[0], dtype=np.int32))
    if size < elems.capacity:
        results = guard(results, longest > size, on_error, message, longest)
    return jax.tree.map(
        lambda x: trim(as_stacked(x)._joined()) if is_sparse(x) else x, results, is_leaf=is_sparse
    )


@jax.jit
def _find_rows(tensor: SparseTensor) -> tuple[Matches, Array]:
    every_row = jnp.arange(tensor.shape[0], dtype=np.int32)[:, None]
    rows = match(project(tensor, [0]).indices, every_row, tensor.shape[:1])
    return rows, rows.counts.max(initial=0)
