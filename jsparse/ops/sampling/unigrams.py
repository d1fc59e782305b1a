"""`Unigrams`: counts of classes, as a tree of sums that is quick to draw from and to add to."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import ArrayLike
from jsparse._core.checks import as_size, is_any_sparse
from jsparse._core.indexing import in_range, is_concrete, take_rows
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.group.kernel import group
from jsparse.ops.tensor.dense import to_dense

# Checkpoints depend on this.
_FAN_OUT = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Unigrams:
    """The weights of classes, prepared for the unigram samplers. Make it with `from_counts`.

    It is a pytree of about one float32 a class. A draw takes time in the logarithm of the number
    of classes, and rare classes keep their precision, which they would lose in a cumulative sum.

    Examples:
        >>> print(jsparse.Unigrams.from_counts([1, 9, 16], distortion=0.5).weights)
        [1. 3. 4.]
    """

    # Each level is `[nodes, _FAN_OUT]`, and holds the row sums of the one before it.
    levels: tuple[Array, ...]
    num_classes: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_counts(
        cls, counts: ArrayLike | SparseTensor, distortion: float = 1.0, num_reserved_ids: int = 0
    ) -> Self:
        """Gives class `num_reserved_ids + i` the weight `counts[i] ** distortion`.

        Reserved ids, and classes with a count of zero, are never drawn.
        """
        reserved = as_size(num_reserved_ids, "num_reserved_ids")
        if is_any_sparse(counts):
            counts = to_dense(counts)
        is_known = is_concrete(counts)
        counts = (np if is_known else jnp).asarray(counts, np.float32)
        if counts.ndim != 1 or counts.size == 0:
            raise ValueError(f"The counts have shape {counts.shape}, but must be [classes].")
        if is_known and not (np.isfinite(counts).all() and counts.min() >= 0 and counts.any()):
            raise ValueError(
                f"The counts run from {counts.min()} to {counts.max()}, but must be finite, not "
                "negative, and not all zero."
            )
        levels = _levels(counts, distortion, reserved)
        if is_concrete(levels) and not 0 < (total := float(levels[-1].sum())) < np.inf:
            raise ValueError(
                f"With `distortion`={distortion} the weights add up to {total} in float32, but "
                "must have a finite, positive sum. Divide the counts by the largest of them."
            )
        return cls(levels, reserved + len(counts))

    @property
    def weights(self) -> Array:
        """`[num_classes]`. A class is drawn in proportion to its weight."""
        return self.levels[0].ravel()[: self.num_classes]


@jax.jit(static_argnames="reserved")
def _levels(counts: Array, distortion: float, reserved: int) -> tuple[Array, ...]:
    weights = jnp.where(counts > 0, counts ** jnp.asarray(distortion, counts.dtype), 0)
    weights = jnp.pad(weights, (reserved, 0))
    levels: list[Array] = []
    while not levels or len(weights) > 1:
        levels.append(jnp.pad(weights, (0, -len(weights) % _FAN_OUT)).reshape(-1, _FAN_OUT))
        weights = levels[-1].sum(axis=1)
    return tuple(levels)


def probabilities(unigrams: Unigrams, ids: Array) -> Array:
    return take_rows(unigrams.levels[0].ravel(), ids) / unigrams.levels[-1].sum()


def draw(unigrams: Unigrams, key: Array, count: int) -> Array:
    """Walks down the tree, with a fresh random number at each level."""
    nodes = jnp.zeros(count, np.int32)
    fractions = jax.random.uniform(key, (len(unigrams.levels), count, 1), np.float32)
    children = jnp.arange(_FAN_OUT, dtype=np.int32)[None]
    for level, fraction in zip(unigrams.levels[::-1], fractions, strict=True):
        weights = take_rows(level, nodes)
        ends = jnp.cumsum(weights, axis=1)
        # The last child that starts below the target, so that rounding cannot pick a weight of 0.
        starts = jnp.pad(ends[:, :-1], ((0, 0), (1, 0)))
        is_reached = (starts <= fraction * ends[:, -1:]) & (weights > 0)
        nodes = nodes * _FAN_OUT + jnp.where(is_reached, children, 0).max(axis=1)
    return nodes


def with_counted(unigrams: Unigrams, ids: Array) -> Unigrams:
    """Adds one for each id. Sums are taken anew, since adding one to a large float is lost."""
    groups = group(ids[:, None], (unigrams.num_classes,))
    nodes = groups.distinct_keys()[:, 0]
    is_class = in_range(nodes, unigrams.num_classes)
    weights = take_rows(unigrams.levels[0].ravel(), nodes)
    weights += jnp.diff(groups.starts).astype(weights.dtype)
    levels: list[Array] = []
    for level in unigrams.levels:
        nodes, children = jnp.divmod(nodes, _FAN_OUT)
        places = level.at[jnp.where(is_class, nodes, len(level)), children]
        levels.append(places.set(weights, mode="drop"))
        weights = take_rows(levels[-1], nodes).sum(axis=1)
    return Unigrams(tuple(levels), unigrams.num_classes)
