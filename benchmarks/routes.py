"""The ways in which users take a step, against the fused `apply` of our own Adam.

"Ours" is `train.adam`, and "lazy" is `train.lazy(optax.adam(...))`. The notes give XLA's temporary
memory at 100,000, 1,000,000 and 10,000,000 rows. A step that keeps a row for each id needs less at
the first, which has fewer rows than a batch has ids. `ema` adds three passes over a row to Adam's
seven. Clipping inside `lazy` needs the norm before any row moves, which takes one more pass over
the gradient.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState

import jsparse
import jsparse.nnx
from benchmarks.arguments import parse_arguments
from benchmarks.inputs import BAG_LENGTH, BAGS, HEIGHT, Problem, make_problem
from benchmarks.results import Row, print_table
from benchmarks.timing import race, require_equal
from jsparse import train

# At this `eps`, a first step depends on the gradient's size.
SETTINGS = {"learning_rate": 0.1, "eps": 1.0}
OURS, LAZY = train.adam(**SETTINGS), train.lazy(optax.adam(**SETTINGS))
# No norm reaches this limit, so results stay comparable. The work is the same as if one did.
NEVER_REACHED = 1e9
CLIPPED = train.lazy(optax.chain(optax.clip_by_global_norm(NEVER_REACHED), optax.adam(**SETTINGS)))
OURS_CLIPPED = optax.chain(train.clip_by_global_norm(NEVER_REACHED), OURS)
MICRO_BATCHES = 4
HEIGHTS = 10**5, 10**6, 10**7  # At which the temporary memory is shown.
BASELINE = "our Adam's apply"


class Route(NamedTuple):
    start: Callable[[Any], Any]  # From the table to all that a step changes.
    step: Callable[[Any, Any, Any], Any]  # From that, the bags and the targets, to its new value.
    table: Callable[[Any], Any] = lambda carry: carry[0]
    dtype: Any = np.float32
    tolerance: float | None = 1e-3  # Of the first step against the baseline's. None: it stays put.
    calls: int = 1  # In one round of its work.


def loss_fn(table: Any, bags: Any, targets: Any, dtype: Any = None) -> Any:
    table = table if dtype is None else table.astype(dtype)
    pooled = jsparse.embedding_lookup_sparse(table, bags, combiner="sum")
    return 0.5 * ((pooled.astype(np.float32) - targets) ** 2).sum()


def by_apply(tx: Any, computed_in: Any = None, **fields: Any) -> Route:
    def step(carry: Any, bags: Any, targets: Any) -> Any:
        table, state = carry
        return tx.apply(jsparse.grad(loss_fn)(table, bags, targets, computed_in), state, table)

    return Route(lambda table: (table, tx.init(table)), step, **fields)


def by_update(tx: Any, **fields: Any) -> Route:
    def step(carry: Any, bags: Any, targets: Any) -> Any:
        table, state, _ = carry
        loss, grads = jsparse.value_and_grad(loss_fn)(table, bags, targets)
        updates, state = tx.update(grads, state, table)
        return optax.apply_updates(table, updates), state, loss

    return Route(lambda table: (table, tx.init(table), jnp.zeros(())), step, **fields)


def by_train_state(tx: Any) -> Route:
    def start(table: Any) -> Any:
        return TrainState.create(apply_fn=loss_fn, params={"table": table}, tx=tx)

    def step(state: Any, bags: Any, targets: Any) -> Any:
        grads = jsparse.grad(lambda params: loss_fn(params["table"], bags, targets))(state.params)
        return state.apply_gradients(grads=grads)

    return Route(start, step, lambda state: state.params["table"])


class Model(nnx.Module):
    def __init__(self, table: Any) -> None:
        self.table = nnx.Param(table)


def by_nnx(tx: Any) -> Route:
    def start(table: Any) -> Any:
        model = Model(table)
        return nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))

    def step(carry: Any, bags: Any, targets: Any) -> Any:
        model, optimizer = nnx.merge(*carry)
        grads = jsparse.nnx.grad(lambda x: loss_fn(x.table.get_value(), bags, targets))(model)
        optimizer.update(model, grads)
        return nnx.split((model, optimizer))

    return Route(start, step, lambda carry: nnx.merge(*carry)[0].table.get_value())


def averaged_before_apply() -> Route:
    ema = train.ema(0.99)

    def step(carry: Any, bags: Any, targets: Any) -> Any:
        table, state, average = carry
        grads, average = ema.update(jsparse.grad(loss_fn)(table, bags, targets), average, table)
        return *OURS.apply(grads, state, table), average

    return Route(lambda table: (table, OURS.init(table), ema.init(table)), step)


def routes() -> Iterator[tuple[str, Route]]:
    yield "lazy, apply", by_apply(LAZY)
    yield "lazy and clipped, apply", by_apply(CLIPPED)
    optimizers = {"ours": OURS, "lazy": LAZY, "lazy and clipped": CLIPPED}
    for name, tx in (optimizers | {"ours and clipped": OURS_CLIPPED}).items():
        yield f"{name}, optax.apply_updates", by_update(tx)
    for name, tx in optimizers.items():
        yield f"{name}, TrainState", by_train_state(tx)
        yield f"{name}, nnx.Optimizer", by_nnx(tx)
    narrow = {"dtype": jnp.bfloat16, "tolerance": 0.05}
    for name, tx in {"ours": OURS, "lazy": LAZY}.items():
        yield f"{name}, bfloat16 table, optax.apply_updates", by_update(tx, **narrow)
    yield "ours, mixed precision", by_apply(OURS, jnp.bfloat16, tolerance=0.05)
    yield "frozen by set_to_zero", by_update(optax.set_to_zero(), tolerance=None)
    yield "lazy, frozen by set_to_zero", by_update(train.lazy(optax.set_to_zero()), tolerance=None)
    yield "ema, last in a chain", by_update(optax.chain(OURS, train.ema(0.99)))
    yield "ema, before apply", averaged_before_apply()
    waiting = train.multi_steps(OURS, MICRO_BATCHES, capacity=BAGS * BAG_LENGTH)
    yield "multi_steps, a micro-batch", by_update(waiting, tolerance=None, calls=MICRO_BATCHES)
    yield "ours in optax.apply_if_finite", by_update(optax.apply_if_finite(OURS, 3))
    yield (
        "lazy apply_if_finite",
        by_update(train.lazy(optax.apply_if_finite(optax.adam(**SETTINGS), 3))),
    )


def started(route: Route, problem: Problem) -> tuple[Callable[[], Any], np.ndarray]:
    """A function that does a round of work, and the change that its first call made."""
    compiled = jax.jit(route.step, donate_argnums=0)
    batches = itertools.cycle([*map(jsparse.SparseTensor.from_padded, problem.batches)])
    targets, touched = jnp.asarray(problem.targets), np.unique(problem.batches[0])
    table = jnp.array(problem.table, route.dtype)
    before = np.asarray(table[touched], np.float32)
    carry = compiled(route.start(table), next(batches), targets)

    def run() -> Any:
        nonlocal carry
        for _ in range(route.calls):
            carry = compiled(carry, next(batches), targets)
        return carry

    return run, np.asarray(route.table(carry)[touched], np.float32) - before


def temporary_megabytes(route: Route, problem: Problem, height: int) -> float:
    table = jax.ShapeDtypeStruct((height, problem.table.shape[1]), route.dtype)
    bags = jsparse.SparseTensor.from_padded(problem.batches[0])
    arguments = (jax.eval_shape(route.start, table), bags, problem.targets)
    compiled = jax.jit(route.step, donate_argnums=0).lower(*arguments).compile()
    return compiled.memory_analysis().temp_size_in_bytes / 1e6


def rows(only: str) -> Iterator[Row]:
    problem = make_problem(64)
    baseline, expected = started(by_apply(OURS), problem)
    for work, route in routes():
        if only not in work:
            continue
        run, change = started(route, problem)
        if route.tolerance is None:
            np.testing.assert_array_equal(change, 0)
        else:
            require_equal({BASELINE: expected, work: change}, route.tolerance)
        seconds = race({"jsparse": run, BASELINE: baseline}, rounds=5)
        seconds["jsparse"] /= route.calls
        memory = ", ".join(f"{temporary_megabytes(route, problem, x):.1f}" for x in HEIGHTS)
        yield Row(work, seconds, note=f"{memory} MB", is_cost=True)


if __name__ == "__main__":
    title = f"Routes: {HEIGHT:,} x 64, {BAGS:,} bags of {BAG_LENGTH} Zipf ids"
    print_table(title, rows(parse_arguments(__doc__).only))
