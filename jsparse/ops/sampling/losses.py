"""Losses over many classes that read only the rows of the true and of some sampled classes."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import ArrayLike
from jsparse._core.capacity import fit, true_positions
from jsparse._core.checks import as_dense, as_ids, as_size
from jsparse._core.dtypes import accumulator_dtype, float_dtype
from jsparse._core.failures import OnError
from jsparse._core.indexing import PADDING, as_indices, in_range
from jsparse._core.tensor import SparseTensor
from jsparse.ops.embedding.lookups import embedding_lookup
from jsparse.ops.embedding.table import Table, TableLike, as_table
from jsparse.ops.sampling.samplers import (
    Candidates,
    log_uniform_candidate_sampler,
    require_true_classes,
)
from jsparse.ops.tensor.slots import columns_of


def sampled_softmax_loss(
    weights: TableLike,
    biases: ArrayLike | None,
    labels: ArrayLike,
    inputs: ArrayLike,
    num_sampled: int,
    num_classes: int,
    num_true: int = 1,
    sampled_values: Sequence[ArrayLike] | None = None,
    remove_accidental_hits: bool = True,
    *,
    key: Array | None = None,
) -> Array:
    """`[batch]`: the cross-entropy of a softmax over the true and the sampled classes.

    A logit is `inputs @ weights[c] + biases[c] - log(expected_count[c])` (Jean et al., 2015). Time
    and memory do not depend on `num_classes`, and under `jsparse.grad` the gradients of `weights`
    and `biases` are `IndexedSlices`. Narrow floats give a float32 loss.

    Args:
        weights: `[num_classes, dim]`. Any further rows are not used.
        biases: One for each row of `weights`, or None.
        labels: `[batch, num_true]` ids, or `[batch]` if `num_true` is 1. An example's labels share
            a probability of one. A negative label is padding, as is a traced one that is too large,
            and an example without labels has a loss of zero.
        inputs: `[batch, dim]`.
        num_sampled: The number of candidates.
        num_classes: The number of classes.
        num_true: The number of labels of an example.
        sampled_values: What a sampler returned for these labels. By default, distinct candidates
            come from `log_uniform_candidate_sampler`.
        remove_accidental_hits: Whether an example ignores the candidates that are its labels.
        key: A random key, unless `sampled_values` is given.

    Examples:
        >>> weights, inputs, key = jnp.zeros((1000, 4)), jnp.ones((2, 4)), jax.random.key(0)
        >>> def loss_fn(weights):
        ...     loss = jsparse.sampled_softmax_loss(weights, None, [7, 9], inputs, 5, 1000, key=key)
        ...     return loss.mean()
        >>> jsparse.grad(loss_fn)(weights).capacity
        7
    """
    sampling = (num_sampled, num_classes, num_true, sampled_values, remove_accidental_hits, key)
    return _softmax_loss(_checked_logits(weights, biases, labels, inputs, *sampling))


def nce_loss(
    weights: TableLike,
    biases: ArrayLike | None,
    labels: ArrayLike,
    inputs: ArrayLike,
    num_sampled: int,
    num_classes: int,
    num_true: int = 1,
    sampled_values: Sequence[ArrayLike] | None = None,
    remove_accidental_hits: bool = False,
    *,
    key: Array | None = None,
) -> Array:
    """`[batch]`: the loss of noise-contrastive estimation (Gutmann and Hyvärinen, 2010).

    It sums a logistic loss over the true classes, whose targets add up to one, and the sampled
    classes, whose targets are zero. For the logits and arguments see `sampled_softmax_loss`.

    Examples:
        >>> drawn = jsparse.Candidates(jnp.array([1]), jnp.ones(1), jnp.ones(1))
        >>> loss = jsparse.nce_loss(jnp.zeros((3, 4)), None, [2], jnp.ones((1, 4)), 1, 3, 1, drawn)
        >>> print((loss / jnp.log(2)).round(2))
        [2.]
    """
    sampling = (num_sampled, num_classes, num_true, sampled_values, remove_accidental_hits, key)
    return _nce_loss(_checked_logits(weights, biases, labels, inputs, *sampling))


def compute_accidental_hits(
    true_classes: ArrayLike,
    sampled_candidates: ArrayLike,
    num_true: int,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> tuple[Array, Array, Array]:
    """The candidates that are true classes of an example, as `(indices, ids, weights)`.

    `indices` are examples, `ids` are positions among the candidates, and `weights` hold the lowest
    float32, so `logits.at[indices, ids].add(weights)` removes the hits. Padding is `(-1, -1, 0)`.

    Args:
        true_classes: `[batch, num_true]` ids, or `[batch]`. A negative one is padding.
        sampled_candidates: `[num_sampled]` ids.
        num_true: The number of true classes of an example.
        capacity: The length of the results. By default it is exact, and under `jit`
            `batch * num_sampled`.
        on_error: If the hits do not fit: "raise", "nan" or "drop"; see `with_capacity`.

    Examples:
        >>> print(*jsparse.compute_accidental_hits([[4], [7]], [7, 1, 7], 1)[:2])
        [1 1] [0 2]
    """
    classes = as_indices(true_classes, "true_classes")
    require_true_classes(classes, num_true, "true_classes")
    sampled = as_indices(sampled_candidates, "sampled_candidates")
    if sampled.ndim != 1:
        raise ValueError(
            f"`sampled_candidates` has shape {sampled.shape}, but must be [num_sampled]."
        )
    hits, count = _listed_hits(classes.reshape(len(classes), num_true), sampled)
    hits = fit(hits, count, capacity, on_error)
    rows, columns = columns_of(hits.indices)
    return rows, columns, hits.values


def _hits(classes: Array, sampled: Array) -> Array:
    """`[batch, num_sampled]` booleans."""
    with jax.numpy_dtype_promotion("standard"):
        return (classes[:, :, None] == sampled[None, None]).any(axis=1) & (sampled >= 0)[None]


@jax.jit
def _listed_hits(classes: Array, sampled: Array) -> tuple[SparseTensor, Array]:
    hits = _hits(classes, sampled)
    positions = true_positions(hits.ravel(), hits.size)
    indices = jnp.stack(jnp.divmod(positions, len(sampled)), axis=1)
    indices = jnp.where(positions[:, None] >= 0, indices, PADDING)
    weights = jnp.where(positions >= 0, np.finfo(np.float32).min, 0)
    return SparseTensor._unchecked(indices, weights, hits.shape), hits.sum(dtype=np.int32)


class _Logits(NamedTuple):
    """`[batch, num_true + num_sampled]` each."""

    values: Array
    targets: Array
    counted: Array


def _checked_logits(
    weights: TableLike,
    biases: ArrayLike | None,
    labels: ArrayLike,
    inputs: ArrayLike,
    num_sampled: int,
    num_classes: int,
    num_true: int,
    drawn: Sequence[ArrayLike] | None,
    remove_hits: bool,
    key: Array | None,
) -> _Logits:
    weights, inputs = as_table(weights, "weights", min_rank=0), as_dense(inputs, "inputs")
    labels = as_ids(labels, as_size(num_classes, "num_classes"), "labels", "`num_classes`")
    require_true_classes(labels, num_true, "labels")
    if len(weights.shape) != 2 or weights.shape[0] < num_classes:
        raise ValueError(
            f"`weights` has shape {weights.shape}, but must be [num_classes={num_classes}, dim]. "
            "A linear layer's kernel is the transpose of that."
        )
    if inputs.shape != (expected := (labels.shape[0], weights.shape[1])):
        raise ValueError(
            f"`inputs` has shape {inputs.shape}, but `labels` and `weights` need {expected}."
        )
    biases = None if biases is None else as_dense(biases, "biases")
    if biases is not None and biases.shape != weights.shape[:1]:
        raise ValueError(f"`biases` has shape {biases.shape}, but must have {weights.shape[:1]}.")
    if drawn is None:
        if key is None:
            raise ValueError("Pass a random `key`, or a sampler's result as `sampled_values`.")
        drawn = log_uniform_candidate_sampler(
            labels, num_true, num_sampled, True, num_classes, key=key
        )
    sampled, *counts = drawn
    sampled = as_ids(sampled, num_classes, "sampled_values[0]", "`num_classes`")
    drawn = Candidates(sampled, *(as_dense(x, "sampled_values") for x in counts))
    shapes = [x.shape for x in drawn]
    if shapes != (needed := [(num_sampled,), labels.shape, (num_sampled,)]):
        raise ValueError(
            f"`sampled_values` has the shapes {shapes}, but `labels` and `num_sampled` need "
            f"{needed}. Give the sampler the same ones."
        )
    labels = labels.reshape(labels.shape[0], num_true)
    return _logits(weights, biases, labels, inputs, drawn, int(num_classes), bool(remove_hits))


@jax.jit(static_argnames=("num_classes", "remove_hits"))
def _logits(
    weights: Table,
    biases: Array | None,
    labels: Array,
    inputs: Array,
    drawn: Candidates,
    num_classes: int,
    remove_hits: bool,
) -> _Logits:
    with jax.numpy_dtype_promotion("standard"):
        operand_dtype = float_dtype(jnp.result_type(weights.dtype, inputs))
    dtype = accumulator_dtype(operand_dtype)

    def logits_of(ids: Array, expected_count: Array, subscripts: str) -> tuple[Array, Array]:
        is_class = in_range(ids, num_classes)
        ids = jnp.where(is_class, ids, PADDING)
        operands = (x.astype(operand_dtype) for x in (inputs, embedding_lookup(weights, ids)))
        products = jnp.einsum(
            subscripts, *operands, precision="highest", preferred_element_type=dtype
        )
        # A label that the sampler cannot draw has a count of zero, and still a finite logit.
        counts = jnp.maximum(expected_count.reshape(ids.shape).astype(dtype), jnp.finfo(dtype).tiny)
        shifts = -jnp.log(jax.lax.stop_gradient(counts))
        if biases is not None:
            shifts += embedding_lookup(biases, ids).astype(dtype)
        return products + jnp.atleast_2d(jnp.where(is_class, shifts, 0)), jnp.atleast_2d(is_class)

    sampled = drawn.sampled_candidates
    true, is_label = logits_of(labels, drawn.true_expected_count, "bd,btd->bt")
    noise, is_noise = logits_of(sampled, drawn.sampled_expected_count, "bd,sd->bs")
    num_labels = is_label.sum(axis=1, keepdims=True, dtype=dtype)
    is_noise &= num_labels > 0
    if remove_hits:
        is_noise &= ~_hits(labels, sampled)
    targets = is_label.astype(dtype) / jnp.maximum(num_labels, 1)
    return _Logits(
        jnp.concatenate([true, noise], axis=1),
        jnp.pad(targets, ((0, 0), (0, len(sampled)))),
        jnp.concatenate([is_label, is_noise], axis=1),
    )


@jax.jit
def _softmax_loss(logits: _Logits) -> Array:
    # Not minus infinity, which would give NaN for an example without labels.
    values = jnp.where(logits.counted, logits.values, jnp.finfo(logits.values.dtype).min)
    surprises = jnp.where(logits.targets > 0, -jax.nn.log_softmax(values), 0)
    return (logits.targets * surprises).sum(axis=1)


@jax.jit
def _nce_loss(logits: _Logits) -> Array:
    losses = jax.nn.softplus(logits.values) - logits.targets * logits.values
    return jnp.where(logits.counted, losses, 0).sum(axis=1)
