"""Sums of gradients over micro-batches, in a fixed number of rows."""

import dataclasses
import functools
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jsparse._core.aliases import PyTree, Scalar, TreeDef
from jsparse._core.checks import as_size, require_choice
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.failures import OnError, guard
from jsparse._core.indexing import PADDING, along_rows, in_range, take_rows
from jsparse._core.slices import IndexedSlices, RowTerms, is_slices
from jsparse.kernels.group.kernel import group
from jsparse.ops.tensor.ordering import coalesce
from jsparse.train import leaves
from jsparse.train.leaves import Gradient

Reduction = Literal["mean", "sum"]


class AccumulatorState(NamedTuple):
    """The state of an `Accumulator`. Checkpoints store its field names."""

    step: Array
    """How often the gradients have been taken. Gradients of an earlier step are stale."""
    count: Array  # type: ignore[assignment]
    """The number of gradients accepted since they were last taken."""
    sums: PyTree
    """A pytree like the gradients, in float32 or wider. Its `IndexedSlices` have distinct ids."""
    row_counts: PyTree
    """For each slot of those `IndexedSlices`, the number of gradients that touched its row."""


@dataclasses.dataclass(frozen=True)
class Accumulator:
    """Adds up gradients over micro-batches: TensorFlow's `SparseConditionalAccumulator`, pure.

    Sparse gradients stay sparse, and the state has fixed shapes, so it can be a `scan` carry.

    Args:
        capacity: The most distinct rows that a table's gradients may touch between two `take`s: an
            integer, or a pytree of them that is a prefix of the gradients.
        reduction: "sum", or "mean", which divides each row by the number of gradients that touched
            it, as TensorFlow does. For the gradient of the mean loss over all micro-batches, use
            "sum" and divide each micro-batch's loss by their number.
        on_error: If the rows do not fit: "raise", under `jit` too; make the sums "nan"; or "drop"
            the rows with the highest ids. The last two need no host callback.

    Examples:
        >>> first = jsparse.IndexedSlices([1.0, 5.0], [1, 2], (3,))
        >>> second = jsparse.IndexedSlices([3.0], [1], (3,))
        >>> accumulator = jsparse.train.Accumulator(capacity=2)
        >>> state = accumulator.init(first)
        >>> state = accumulator.add(second, accumulator.add(first, state))
        >>> grads, state = accumulator.take(state)
        >>> print(jsparse.to_dense(grads), state.step)
        [0. 2. 5.] 1
    """

    capacity: int | PyTree
    reduction: Reduction = "mean"
    _: dataclasses.KW_ONLY
    on_error: OnError = "raise"

    def __post_init__(self) -> None:
        jax.tree.map(lambda x: as_size(x, "capacity"), self.capacity, is_leaf=lambda x: x is None)
        require_choice(self.reduction, get_args(Reduction), "reduction")
        require_choice(self.on_error, get_args(OnError), "on_error")

    def init(self, grads: PyTree) -> AccumulatorState:
        """An empty state, at step 0.

        Args:
            grads: A gradient like those to come. Only shapes are read, so
                `jax.eval_shape(jsparse.grad(loss_fn), params, batch)` will do.
        """

        def zeros(capacity: int, grads: PyTree) -> PyTree:
            return jax.tree.map(functools.partial(_zeros, capacity), grads, is_leaf=is_slices)

        return _empty(jnp.zeros((), np.int32), jax.tree.map(zeros, self.capacity, grads))

    def add(
        self, grads: PyTree, state: AccumulatorState, step: Scalar | None = None
    ) -> AccumulatorState:
        """The state with one more gradient in it.

        Args:
            grads: The gradient of one micro-batch.
            state: The state so far.
            step: `state.step` at the time of the parameters that gave the gradient. If that is
                past, the gradient is stale and is dropped. None accepts it.
        """
        is_fresh = jnp.asarray(True if step is None else state.step <= step)
        if is_fresh.ndim:
            raise ValueError(f"`step` has shape {is_fresh.shape}, but must be a scalar.")
        tree: TreeDef
        paths_and_sums, tree = jax.tree.flatten_with_path(state.sums, _is_sum)
        others = map(tree.flatten_up_to, (state.row_counts, grads))
        pairs = [
            self._add(jax.tree_util.keystr(path), total, counts, grad, is_fresh)
            for (path, total), counts, grad in zip(paths_and_sums, *others, strict=True)
        ]
        sums, row_counts = (tree.unflatten([pair[i] for pair in pairs]) for i in range(2))
        count = state.count + is_fresh.astype(np.int32)
        return AccumulatorState(state.step, count, sums, row_counts)

    def take(self, state: AccumulatorState) -> tuple[PyTree, AccumulatorState]:
        """The reduced gradient, and an empty state at the next step.

        It does not wait as TensorFlow's does: `state.count` says how many gradients there are.
        """

        def mean(total: Gradient, counts: Array) -> Gradient:
            if isinstance(total, IndexedSlices):
                return total._map_values(lambda values: _divided(values, counts))
            return _divided(total, state.count)

        grads = state.sums
        if self.reduction == "mean":
            grads = jax.tree.map(mean, state.sums, state.row_counts, is_leaf=is_slices)
        return grads, _empty(jnp.asarray(optax.safe_increment(state.step)), state.sums)

    def _add(
        self,
        path: str,
        total: Gradient | None,
        counts: Array | None,
        grad: Gradient | None,
        is_fresh: Array,
    ) -> tuple[Gradient | None, Array | None]:
        if grad is None or total is None:
            return total, counts
        grad = leaves.widened(grad)
        leaves.check_gradient(grad, total, f"grads{path}", f"state.sums{path}")
        if not isinstance(total, IndexedSlices):
            added = total + leaves.densified(grad).astype(total.dtype)
            return jnp.where(is_fresh, added, total), None
        if not isinstance(grad, IndexedSlices):
            raise TypeError(
                f"`grads{path}` is dense, but `init` was given IndexedSlices for it. "
                "jsparse.grad's `require_sparse` says why a gradient is dense."
            )
        capacity = total.capacity
        new, counts, needed = _add_rows(total, counts, grad, is_fresh)
        if capacity >= total.shape[0]:
            return new, counts

        def message(needed: np.ndarray) -> str:
            return (
                f"The sum of `grads{path}` touches {needed} rows, but `capacity` is {capacity}. "
                f"Make the Accumulator with capacity={needed} or more."
            )

        return guard(new, needed > capacity, self.on_error, message, needed), counts


@jax.jit
def _add_rows(
    total: IndexedSlices, counts: Array, grad: IndexedSlices, is_fresh: Array
) -> tuple[IndexedSlices, Array, Array]:
    """The new sum, its rows' counts, and how many rows it would have if all fitted."""
    capacity, terms = total.capacity, grad._terms
    ids = jnp.where(is_fresh & in_range(terms.ids, total.shape[0]), terms.ids, PADDING)
    terms = terms._replace(
        ids=ids.astype(total.indices.dtype), values=terms.values.astype(total.dtype)
    )
    both = total + IndexedSlices._from_terms(terms, total.shape)
    # In a group, the row's old slot comes first and the new gradient's slots come last.
    groups = group(both.indices[:, None], total.shape[:1])
    begins, ends = groups.starts[:capacity], groups.starts[1 : capacity + 1]
    is_touched = (ends > begins) & (take_rows(groups.order, ends - 1) >= capacity)
    earlier = take_rows(counts, jnp.where(ends > begins, take_rows(groups.order, begins), PADDING))
    summed = coalesce(both, capacity=capacity, on_error="drop")
    return summed, earlier + is_touched.astype(np.int32), groups.size


def _is_sum(x: object) -> bool:
    return x is None or is_slices(x)  # None stands for a leaf that is not trained.


def _zeros(capacity: int, grad: Gradient) -> Gradient | None:
    if is_slices(grad) and not leaves.is_trained(grad):
        raise TypeError(f"`grads` holds IndexedSlices of {grad.dtype}. Give them float values.")
    if not leaves.is_trained(grad):
        return None
    dtype = accumulator_dtype(grad.dtype)
    if not isinstance(grad, IndexedSlices):
        return jnp.zeros(grad.shape, dtype)
    slots = min(capacity, grad.shape[0])
    ids = jnp.full(slots, PADDING, leaves.id_dtype(grad.shape[0]))
    terms = RowTerms(ids, jnp.zeros((slots, *grad.shape[1:]), dtype))
    return IndexedSlices._from_terms(terms, grad.shape)


def _empty(step: Array, like: PyTree) -> AccumulatorState:
    def row_counts(total: Gradient) -> Array | None:
        return jnp.zeros(total.capacity, np.int32) if isinstance(total, IndexedSlices) else None

    sums = jax.tree.map(jnp.zeros_like, like)  # The zeros of sealed ids are padding.
    counts = jax.tree.map(row_counts, sums, is_leaf=is_slices)
    return AccumulatorState(step, jnp.zeros((), np.int32), sums, counts)


def _divided(values: Array, counts: Array) -> Array:
    return values / along_rows(jnp.maximum(counts, 1).astype(values.dtype), values)
