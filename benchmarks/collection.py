"""A whole training step on 26 tables of Criteo's shape, against FBGEMM's table-batched op.

Both look every feature up, put the rows side by side, and minimise half their squared distance
from fixed targets.
"""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

import jsparse
from benchmarks.arguments import parse_arguments
from benchmarks.inputs import zipf_ids
from benchmarks.results import Row, print_table
from benchmarks.steps import ADAGRAD_EPS, LEARNING_RATE, Trainer, half_squared_error
from benchmarks.timing import race, require_equal
from jsparse.train import FeatureConfig, TableCollection, TableConfig

SIZES = {f"C{i + 1}": round(size) for i, size in enumerate(np.geomspace(10, 2_000_000, 26))}
BATCH, NUM_BATCHES = 2048, 16
RULES = {
    "Adagrad": (jsparse.train.adagrad, tbe.OptimType.EXACT_ADAGRAD),
    "row-wise Adagrad": (jsparse.train.rowwise_adagrad, tbe.OptimType.EXACT_ROWWISE_ADAGRAD),
}


class Problem(NamedTuple):
    width: int
    ids: np.ndarray  # [batches, tables, batch, bag length]
    targets: np.ndarray

    def table(self, name: str) -> np.ndarray:
        rng = np.random.default_rng(SIZES[name])
        return 0.1 * rng.random((SIZES[name], self.width), np.float32)


def make_problem(width: int, bag_length: int, uniform: bool) -> Problem:
    rng = np.random.default_rng(0)
    shape = (NUM_BATCHES, BATCH, bag_length)
    ids = [
        rng.integers(0, size, shape, np.int32) if uniform else zipf_ids(rng, size, shape)
        for size in SIZES.values()
    ]
    targets = rng.standard_normal((BATCH, len(SIZES) * width), np.float32)
    return Problem(width, np.stack(ids, axis=1), targets)


def with_jsparse(problem: Problem, rule: Any, convert: Callable[..., Any]) -> tuple[Trainer, float]:
    """Also returns the seconds that tracing and compiling the step took."""
    features = {
        name: FeatureConfig(TableConfig(size, problem.width, combiner="sum", name=name))
        for name, size in SIZES.items()
    }
    collection = TableCollection(features, rule(LEARNING_RATE, 0.0, ADAGRAD_EPS))
    like = jax.eval_shape(collection.init, jax.random.key(0))
    tables = jsparse.train.stack_tables({name: problem.table(name) for name in SIZES}, like)
    state, targets = collection.init_state(tables), jnp.asarray(problem.targets)
    batches = itertools.cycle(
        [dict(zip(SIZES, map(convert, ids), strict=True)) for ids in problem.ids]
    )

    def loss_fn(tables: Any, ids: Any, targets: Any) -> Any:
        rows = collection.lookup(tables, ids)
        return half_squared_error(jnp.concatenate(list(rows.values()), axis=1), targets)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(tables: Any, state: Any, ids: Any, targets: Any) -> Any:
        loss, grads = jsparse.value_and_grad(loss_fn)(tables, ids, targets)
        return *collection.apply(grads, state, tables), loss

    def run() -> Any:
        nonlocal tables, state
        tables, state, loss = step(tables, state, next(batches), targets)
        return tables, loss

    first = dict(zip(SIZES, map(convert, problem.ids[0]), strict=True))
    start = time.perf_counter()
    step.lower(tables, state, first, targets).compile()
    seconds = time.perf_counter() - start
    return Trainer(run, lambda: map(jsparse.train.unstack_tables(tables).get, SIZES)), seconds


def with_fbgemm(problem: Problem, rule: Any) -> Trainer:
    place = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
    bags = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(size, problem.width, *place) for size in SIZES.values()],
        optimizer=rule,
        learning_rate=LEARNING_RATE,
        eps=ADAGRAD_EPS,
        bounds_check_mode=tbe.BoundsCheckMode.NONE,
    )
    for name, table in zip(SIZES, bags.split_embedding_weights(), strict=True):
        table.copy_(torch.from_numpy(problem.table(name)))
    batches = itertools.cycle([torch.from_numpy(ids.ravel()) for ids in problem.ids])
    offsets = torch.arange(len(SIZES) * BATCH + 1, dtype=torch.int32) * problem.ids.shape[-1]
    targets = torch.from_numpy(problem.targets)

    def run() -> None:
        half_squared_error(bags(next(batches), offsets), targets).backward()

    return Trainer(run, bags.split_embedding_weights)


def step_row(
    work: str,
    width: int,
    rule: str = "Adagrad",
    bag_length: int = 1,
    uniform: bool = False,
    convert: Callable[..., Any] = lambda ids: jnp.asarray(ids.squeeze()),
) -> Row:
    problem = make_problem(width, bag_length, uniform)
    ours, seconds = with_jsparse(problem, RULES[rule][0], convert)
    trainers = {"jsparse": ours, "FBGEMM": with_fbgemm(problem, RULES[rule][1])}

    def touched_rows(trainer: Trainer) -> np.ndarray:
        pairs = zip(trainer.table(), problem.ids[0], strict=True)
        return np.stack([np.asarray(table)[ids[:, 0]] for table, ids in pairs])

    before = touched_rows(trainers["FBGEMM"])
    for trainer in trainers.values():
        trainer.step()
    require_equal({name: touched_rows(x) - before for name, x in trainers.items()}, tolerance=1e-3)
    times = race({name: trainer.step for name, trainer in trainers.items()})
    return Row(work, times, note=f"compiles in {seconds:.1f} s")


def rows(only: str) -> Iterator[Row]:
    forms: dict[str, dict[str, Any]] = {
        "width 16": {"width": 16},
        "width 64": {"width": 64},
        "uniform ids": {"width": 16, "uniform": True},
        "padded bags of 8": {"width": 16, "bag_length": 8},
        "SparseTensor bags of 8": {
            "width": 16,
            "bag_length": 8,
            "convert": jsparse.SparseTensor.from_padded,
        },
    }
    cases = {f"{rule}, {form}": forms[form] | {"rule": rule} for rule in RULES for form in forms}
    return (step_row(work, **options) for work, options in cases.items() if only in work)


if __name__ == "__main__":
    title = (
        f"Collection: {len(SIZES)} tables of 10 to 2,000,000 rows, batch {BATCH:,}; by default one "
        "Zipf id a feature, Adagrad and width 16"
    )
    print_table(title, rows(parse_arguments(__doc__).only))
