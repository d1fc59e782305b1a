"""A whole training step and a pooled lookup on the CPU, against FBGEMM, PyTorch and JAX.

A step is the lookup, the loss, its gradient and the update. "Plain XLA" is a sparse step written by
hand in JAX, and "dense JAX" is `jax.grad` with optax's optimiser. GB/s counts once each byte that
must move.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import jsparse
from benchmarks import peers, steps
from benchmarks.arguments import parse_arguments
from benchmarks.inputs import BAG_LENGTH, BAGS, HEIGHT, Problem, make_problem
from benchmarks.results import Row, print_table
from benchmarks.steps import ADAGRAD_EPS, LEARNING_RATE, Trainer
from benchmarks.timing import race, require_equal, traffic

WIDTHS = (16, 48, 64, 128, 200)
ADAGRAD = jsparse.train.adagrad(LEARNING_RATE, 0.0, ADAGRAD_EPS)


def race_steps(problem: Problem, trainers: Mapping[str, Trainer]) -> dict[str, float]:
    """Times them, once their first steps have been seen to make the same changes."""
    touched = np.unique(problem.batches[0])
    for trainer in trainers.values():
        trainer.step()
    changes = {
        name: np.asarray(trainer.table())[touched] - problem.table[touched]
        for name, trainer in trainers.items()
    }
    require_equal(changes, tolerance=1e-3)
    return race({name: trainer.step for name, trainer in trainers.items()})


def step_bytes(problem: Problem, arrays: int) -> int:
    """The lookup reads each distinct row once; the update reads and writes it in each array."""
    return len(np.unique(problem.batches[0])) * problem.table[0].nbytes * (1 + 2 * arrays)


def adagrad_row(work: str, width: int, uniform: bool = False, with_all: bool = False) -> Row:
    problem = make_problem(width, uniform=uniform)
    trainers = {"jsparse": steps.with_jsparse(problem, ADAGRAD)}
    if width % 4 == 0:  # FBGEMM takes no other widths.
        trainers["FBGEMM"] = steps.with_fbgemm(problem)
    if with_all or width % 4:
        trainers["PyTorch"] = steps.with_pytorch(problem, steps.pytorch_adagrad)
    if with_all:
        trainers["plain XLA"] = steps.with_plain_xla(problem)
    seconds = race_steps(problem, trainers)
    return Row(work, seconds, note=traffic(step_bytes(problem, 2), seconds["jsparse"]))


def optax_row(work: str) -> Row:
    problem, adagrad = make_problem(64), optax.adagrad(LEARNING_RATE)
    trainers = {
        "jsparse": steps.with_jsparse(problem, jsparse.train.lazy(adagrad), convert=jnp.asarray),
        "dense JAX": steps.with_dense_gradient(problem, adagrad),
    }
    return Row(work, race_steps(problem, trainers))


def hot_id_row(work: str) -> Row:
    problem = make_problem(64)
    hot = problem._replace(batches=[np.where(ids % 10, 7, ids) for ids in problem.batches])
    sgd = jsparse.train.sgd(1e-9)
    problems = {"jsparse": hot, "Zipf ids": problem}
    seconds = race({name: steps.with_jsparse(x, sgd).step for name, x in problems.items()})
    return Row(work, seconds, is_cost=True)


def adam_row(work: str) -> Row:
    problem = make_problem(64)
    ours = jsparse.train.adam(LEARNING_RATE, eps=steps.ADAM_EPS)
    theirs = functools.partial(torch.optim.SparseAdam, eps=ADAGRAD_EPS)
    trainers = {
        "jsparse": steps.with_jsparse(problem, ours),
        "PyTorch": steps.with_pytorch(problem, theirs),
    }
    seconds = race_steps(problem, trainers)
    return Row(work, seconds, note=traffic(step_bytes(problem, 3), seconds["jsparse"]))


def growth_row(work: str) -> Row:
    problems = {"jsparse": make_problem(64, 10 * BAGS), "a tenth of the bags": make_problem(64)}
    seconds = race({name: steps.with_jsparse(x, ADAGRAD).step for name, x in problems.items()})
    return Row(work, seconds, is_cost=True)


def xla_row(work: str) -> Row:
    problem = make_problem(64)
    trainers = {
        "jsparse": steps.with_jsparse(problem, ADAGRAD, "xla"),
        "plain XLA": steps.with_plain_xla(problem),
    }
    with jsparse.use_implementation("xla"):
        ours = temporary_megabytes(compile_step())
    table, ids = jax.ShapeDtypeStruct(problem.table.shape, np.float32), problem.batches[0]
    plain = jax.jit(steps.plain_adagrad_step, donate_argnums=(0, 1))
    theirs = temporary_megabytes(plain.lower(table, table, ids, problem.targets).compile())
    return Row(work, race_steps(problem, trainers), note=f"{ours:.1f} MB against {theirs:.0f} MB")


def lookup_rows(width: int, combiner: str = "sum") -> Iterator[Row]:
    problem = make_problem(width)
    table, torch_table = jnp.asarray(problem.table), torch.tensor(problem.table)
    offsets = torch.arange(BAGS + 1, dtype=torch.int32) * BAG_LENGTH

    def over_batches(lookup: Any, table: Any, convert: Any) -> Any:
        batches = itertools.cycle([convert(ids) for ids in problem.batches])
        return lambda: lookup(table, next(batches))

    lookup = jax.jit(functools.partial(jsparse.embedding_lookup_sparse, combiner=combiner))
    forms = {"padded": jnp.asarray, "SparseTensor": jsparse.SparseTensor.from_padded}
    ours = {form: over_batches(lookup, table, convert) for form, convert in forms.items()}
    theirs = {
        name: over_batches(
            functools.partial(bag, offsets=offsets),
            torch_table,
            lambda ids: torch.tensor(ids.ravel()),
        )
        for name, bag in peers.embedding_bags(combiner).items()
    }
    plain = jax.jit(lambda table, ids: getattr(table[ids], combiner)(axis=1))
    theirs["plain XLA"] = over_batches(plain, table, jnp.asarray)
    require_equal({name: run() for name, run in (ours | theirs).items()})
    seconds = race(ours | theirs)
    for form in forms:
        work = f"pooled {'lookup' if combiner == 'sum' else combiner}, {form}, width {width}"
        yield Row(work, {"jsparse": seconds[form]} | {name: seconds[name] for name in theirs})


def tiny_call_row(work: str) -> Row:
    table, ids = np.ones((10, 8), np.float32), np.array([[1, 2], [3, 4]], np.int32)
    ours = functools.partial(jsparse.embedding_lookup_sparse, combiner="sum")
    arguments = (jnp.asarray(table), jnp.asarray(ids))
    theirs = (torch.tensor(table), torch.tensor(ids.ravel()), torch.tensor([0, 2, 4]).int())
    plain = jax.jit(lambda table, ids: table[ids].sum(axis=1))
    contenders = {
        "jsparse": functools.partial(jax.jit(ours), *arguments),
        "jsparse outside jit": functools.partial(ours, *arguments),
        "plain XLA": functools.partial(plain, jnp.asarray(table), jnp.asarray(ids)),
        "embedding_bag": functools.partial(peers.embedding_bag, *theirs),
    }
    require_equal({name: run() for name, run in contenders.items()})
    return Row(work, race(contenders))


def compile_step() -> Any:
    table = jax.ShapeDtypeStruct((HEIGHT, 64), np.float32)
    bags = jsparse.SparseTensor.from_padded(np.zeros((BAGS, BAG_LENGTH), np.int32))
    targets = jax.ShapeDtypeStruct((BAGS, 64), np.float32)
    step = jax.jit(steps.jsparse_step(ADAGRAD), donate_argnums=(0, 1))
    return step.lower(table, jax.eval_shape(ADAGRAD.init, table), bags, targets).compile()


def temporary_megabytes(compiled: Any) -> float:
    return compiled.memory_analysis().temp_size_in_bytes / 1e6


def step_rows(only: str) -> Iterator[Row]:
    partial = functools.partial
    measurements: dict[str, Any] = {
        **{
            f"Adagrad step, width {w}": partial(adagrad_row, width=w, with_all=w == 64)
            for w in (1, *WIDTHS)
        },
        "Adagrad step, uniform ids": partial(adagrad_row, width=64, uniform=True),
        "optax's Adagrad in `lazy`": optax_row,
        "Adam step": adam_row,
        "Adagrad step, ten times the bags": growth_row,
        "SGD step, one id in most slots": hot_id_row,
        "Adagrad step, XLA kernels": xla_row,
    }
    return (measure(work) for work, measure in measurements.items() if only in work)


def all_lookup_rows(only: str) -> Iterator[Row]:
    for width in (1, *WIDTHS):
        if only in f"pooled lookup, width {width}":
            yield from lookup_rows(width)
    if only in "pooled mean":
        yield from lookup_rows(64, "mean")
    if only in (work := "one tiny lookup"):
        yield tiny_call_row(work)


if __name__ == "__main__":
    chosen = parse_arguments(__doc__).only
    problem = f"{HEIGHT:,} rows, {BAGS:,} bags of {BAG_LENGTH} Zipf ids, width 64 by default"
    print_table(f"Training: {problem}", step_rows(chosen))
    print_table(f"Lookups: {problem}", all_lookup_rows(chosen))
