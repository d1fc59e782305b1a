"""One training step on a table, in jsparse and in its peers.

All minimise half the squared distance of summed bags from fixed targets. Each contender owns a copy
of the table and takes the next batch at each call, so that no step finds its rows in the cache.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import jsparse
from benchmarks.inputs import Problem

LEARNING_RATE = 0.01
ADAGRAD_EPS = 0.1  # Large enough that a first step depends on the gradient's size.
# PyTorch adds eps before it corrects the bias, so at the first step this equals its ADAGRAD_EPS.
ADAM_EPS = ADAGRAD_EPS / (1 - 0.999) ** 0.5


class Trainer(NamedTuple):
    step: Callable[[], Any]
    table: Callable[[], Any]


def half_squared_error(pooled: Any, targets: Any) -> Any:
    return 0.5 * ((pooled - targets) ** 2).sum()


def _in_jax(problem: Problem, step: Any, init: Any, convert: Any = jnp.asarray) -> Trainer:
    compiled = jax.jit(step, donate_argnums=(0, 1))
    batches = itertools.cycle([convert(ids) for ids in problem.batches])
    table, targets = jnp.array(problem.table), jnp.asarray(problem.targets)
    state = init(table)

    def run() -> Any:
        nonlocal table, state
        table, state, loss = compiled(table, state, next(batches), targets)
        return table, loss

    return Trainer(run, lambda: table)


def jsparse_loss(table: Any, bags: Any, targets: Any) -> Any:
    return half_squared_error(jsparse.embedding_lookup_sparse(table, bags, combiner="sum"), targets)


def jsparse_step(optimizer: Any) -> Callable[..., Any]:
    def step(table: Any, state: Any, bags: Any, targets: Any) -> Any:
        loss, grads = jsparse.value_and_grad(jsparse_loss)(table, bags, targets)
        return *optimizer.apply(grads, state, table), loss

    return step


def with_jsparse(
    problem: Problem,
    optimizer: Any,
    implementation: Any = None,
    convert: Any = jsparse.SparseTensor.from_padded,
) -> Trainer:
    def step(*arguments: Any) -> Any:
        with jsparse.use_implementation(implementation):
            return jsparse_step(optimizer)(*arguments)

    return _in_jax(problem, step, optimizer.init, convert)


def _wide(array: Any) -> Any:
    """The peers sum and keep state in float32 too. A GPU adds bfloat16 atomically at a crawl."""
    return array.astype(np.float32)


def _plain_gradient(table: Any, ids: Any, targets: Any) -> Any:
    """The loss, the distinct rows and their summed gradients, as one writes them by hand."""
    pooled = _wide(table[ids]).sum(axis=1)
    loss, cotangent = jax.value_and_grad(half_squared_error)(pooled, targets)
    rows, inverse = jnp.unique(
        ids.ravel(), return_inverse=True, size=ids.size, fill_value=len(table)
    )
    sums = jax.ops.segment_sum(jnp.repeat(cotangent, ids.shape[1], axis=0), inverse, ids.size)
    return loss, rows, sums


# Only the row past the table's end repeats, and that is dropped.
_DISTINCT: Any = {"indices_are_sorted": True, "unique_indices": True}


def plain_adagrad_step(table: Any, accumulator: Any, ids: Any, targets: Any) -> Any:
    loss, rows, sums = _plain_gradient(table, ids, targets)
    accumulator = accumulator.at[rows].add(sums * sums, **_DISTINCT)
    change = -LEARNING_RATE * sums / (jnp.sqrt(accumulator[rows]) + ADAGRAD_EPS)
    return table.at[rows].add(change.astype(table.dtype), **_DISTINCT), accumulator, loss


def _plain_adam_step(table: Any, state: Any, ids: Any, targets: Any) -> Any:
    loss, rows, sums = _plain_gradient(table, ids, targets)
    touched = state._replace(mu=state.mu[rows], nu=state.nu[rows])
    direction, new = optax.scale_by_adam(eps=ADAM_EPS).update(sums, touched)
    mu = state.mu.at[rows].set(new.mu, **_DISTINCT)
    nu = state.nu.at[rows].set(new.nu, **_DISTINCT)
    table = table.at[rows].add((-LEARNING_RATE * direction).astype(table.dtype), **_DISTINCT)
    return table, new._replace(mu=mu, nu=nu), loss


def with_plain_xla(problem: Problem, rule: str = "adagrad") -> Trainer:
    if rule == "adam":
        return _in_jax(problem, _plain_adam_step, lambda t: optax.scale_by_adam().init(_wide(t)))
    return _in_jax(problem, plain_adagrad_step, lambda t: jnp.zeros(t.shape, np.float32))


def with_dense_gradient(problem: Problem, optimizer: optax.GradientTransformation) -> Trainer:
    """What `jax.grad` and optax's dense optimiser cost."""

    def step(table: Any, state: Any, ids: Any, targets: Any) -> Any:
        loss_fn = jax.value_and_grad(lambda t: half_squared_error(t[ids].sum(axis=1), targets))
        loss, grads = loss_fn(_wide(table))
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(table, updates), state, loss

    return _in_jax(problem, step, lambda t: optimizer.init(_wide(t)))


def to_torch(array: np.ndarray | jax.Array, device: str = "cpu") -> torch.Tensor:
    """A copy."""
    return torch.from_dlpack(jnp.asarray(array).block_until_ready()).to(device, copy=True)


def _flat_batches(problem: Problem, device: str = "cpu") -> tuple[Any, torch.Tensor, torch.Tensor]:
    """The batches, the offsets of their bags, and the targets."""
    bags, length = problem.batches[0].shape
    batches = itertools.cycle([to_torch(ids.ravel(), device) for ids in problem.batches])
    offsets = torch.arange(bags + 1, dtype=torch.int32, device=device) * length
    return batches, offsets, to_torch(problem.targets, device)


def with_pytorch(problem: Problem, make_optimizer: Any, device: str = "cpu") -> Trainer:
    batches, offsets, targets = _flat_batches(problem, device)
    table = to_torch(problem.table, device)
    bag = torch.nn.EmbeddingBag.from_pretrained(
        table, freeze=False, mode="sum", sparse=True, include_last_offset=True
    )
    optimizer = make_optimizer(bag.parameters(), lr=LEARNING_RATE)
    torch.sparse.check_sparse_tensor_invariants.disable()

    def run() -> None:
        optimizer.zero_grad()
        half_squared_error(bag(next(batches), offsets), targets).backward()
        optimizer.step()

    return Trainer(run, lambda: bag.weight.detach())


pytorch_adagrad = functools.partial(torch.optim.Adagrad, eps=ADAGRAD_EPS)


def with_fbgemm(problem: Problem, rule: str = "EXACT_ADAGRAD") -> Trainer:
    """The table-batched op, whose backward pass holds the Adagrad update."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    batches, offsets, targets = _flat_batches(problem)
    bag = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(*problem.table.shape, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
        optimizer=tbe.OptimType[rule],
        learning_rate=LEARNING_RATE,
        eps=ADAGRAD_EPS,
        bounds_check_mode=tbe.BoundsCheckMode.NONE,
    )
    (table,) = bag.split_embedding_weights()
    table.copy_(torch.from_numpy(problem.table))
    return Trainer(
        lambda: half_squared_error(bag(next(batches), offsets), targets).backward(), lambda: table
    )
