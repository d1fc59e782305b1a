"""A whole training step and a pooled lookup on the CPU, against FBGEMM, PyTorch and JAX."""

import functools
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental.sparse import BCSR

import jsparse
from benchmarks import steps
from benchmarks.arguments import parse_arguments
from benchmarks.inputs import BAG_LENGTH, BAGS, HEIGHT, Problem, make_problem
from benchmarks.steps import ADAGRAD_EPS, LEARNING_RATE, Trainer
from benchmarks.timing import Row, print_table, race, require_equal, traffic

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


def adagrad_row(work: str, width: int, uniform: bool = False, with_jax: bool = False) -> Row:
    problem = make_problem(width, uniform=uniform)
    trainers = {"jsparse": steps.with_jsparse(problem, ADAGRAD)}
    if width % 4 == 0:  # FBGEMM takes no other widths.
        trainers["FBGEMM"] = steps.with_fbgemm(problem)
    trainers["PyTorch"] = steps.with_pytorch(problem, steps.pytorch_adagrad)
    if with_jax:
        trainers["plain XLA"] = steps.with_plain_xla(problem)
        trainers["dense JAX"] = steps.with_dense_gradient(problem, ADAGRAD)
    seconds = race_steps(problem, trainers)
    return Row(work, seconds, note=traffic(step_bytes(problem, 2), seconds["jsparse"]))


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


def ftrl_row(work: str) -> Row:
    problem = make_problem(64)
    ftrl = jsparse.train.ftrl(LEARNING_RATE, l1=1e-3, l2=1e-3)
    rules = {"jsparse": ftrl, "our Adagrad": ADAGRAD}
    seconds = race({name: steps.with_jsparse(problem, rule).step for name, rule in rules.items()})
    return Row(work, seconds, note=traffic(step_bytes(problem, 3), seconds["jsparse"]))


def growth_row(work: str) -> Row:
    problems = {"jsparse": make_problem(64, 10 * BAGS), "a tenth of the bags": make_problem(64)}
    seconds = race({name: steps.with_jsparse(x, ADAGRAD).step for name, x in problems.items()})
    growth = seconds["jsparse"] / seconds["a tenth of the bags"]
    return Row(work, seconds, note=f"{growth:.1f} times the time")


def xla_row(work: str) -> Row:
    problem = make_problem(64)
    trainers = {
        "jsparse": steps.with_jsparse(problem, ADAGRAD, "xla"),
        "plain XLA": steps.with_plain_xla(problem),
    }
    with jsparse.use_implementation("xla"):
        ours = temporary_megabytes(compile_step(HEIGHT))
    table, ids = jax.ShapeDtypeStruct(problem.table.shape, np.float32), problem.batches[0]
    plain = jax.jit(steps.plain_adagrad_step, donate_argnums=(0, 1))
    theirs = temporary_megabytes(plain.lower(table, table, ids, problem.targets).compile())
    return Row(work, race_steps(problem, trainers), note=f"{ours:.1f} MB against {theirs:.0f} MB")


def lookup_row(work: str, width: int) -> Row:
    problem = make_problem(width)
    table, torch_table = jnp.asarray(problem.table), torch.tensor(problem.table)
    offsets = np.arange(BAGS + 1, dtype=np.int32) * BAG_LENGTH

    def as_bcsr(ids: np.ndarray) -> BCSR:
        arrays = (jnp.ones(ids.size), jnp.asarray(ids.ravel()), jnp.asarray(offsets))
        return BCSR(arrays, shape=(BAGS, HEIGHT))

    def over_batches(lookup: Any, table: Any, convert: Any) -> Any:
        batches = itertools.cycle([convert(ids) for ids in problem.batches])
        return lambda: lookup(table, next(batches))

    ours = functools.partial(jsparse.embedding_lookup_sparse, combiner="sum")
    embedding_bag = functools.partial(_embedding_bag, offsets=torch.from_numpy(offsets))
    contenders = {
        "jsparse": over_batches(jax.jit(ours), table, jsparse.SparseTensor.from_padded),
        "embedding_bag": over_batches(
            embedding_bag, torch_table, lambda x: torch.tensor(x.ravel())
        ),
        "BCSR": over_batches(jax.jit(lambda table, bags: bags @ table), table, as_bcsr),
        "plain XLA": over_batches(jax.jit(lambda t, ids: t[ids].sum(axis=1)), table, jnp.asarray),
    }
    require_equal({name: run() for name, run in contenders.items()})
    seconds = race(contenders)
    return Row(work, seconds, note=traffic(step_bytes(problem, 0), seconds["jsparse"]))


def _embedding_bag(table: Any, ids: Any, offsets: Any) -> Any:
    return torch.nn.functional.embedding_bag(
        ids, table, offsets, mode="sum", include_last_offset=True
    )


def tiny_call_row(work: str) -> Row:
    table, ids = np.ones((10, 8), np.float32), np.array([[1, 2], [3, 4]], np.int32)
    ours = functools.partial(jsparse.embedding_lookup_sparse, combiner="sum")
    arguments = (jnp.asarray(table), jsparse.SparseTensor.from_padded(ids))
    theirs = (torch.tensor(table), torch.tensor(ids.ravel()), torch.tensor([0, 2, 4]).int())
    plain = jax.jit(lambda table, ids: table[ids].sum(axis=1))
    contenders = {
        "jsparse": functools.partial(jax.jit(ours), *arguments),
        "jsparse outside jit": functools.partial(ours, *arguments),
        "plain XLA": functools.partial(plain, jnp.asarray(table), jnp.asarray(ids)),
        "embedding_bag": functools.partial(_embedding_bag, *theirs),
    }
    require_equal({name: run() for name, run in contenders.items()})
    return Row(work, race(contenders))


def compile_step(height: int) -> Any:
    table = jax.ShapeDtypeStruct((height, 64), np.float32)
    bags = jsparse.SparseTensor.from_padded(np.zeros((BAGS, BAG_LENGTH), np.int32))
    targets = jax.ShapeDtypeStruct((BAGS, 64), np.float32)
    step = jax.jit(steps.jsparse_step(ADAGRAD), donate_argnums=(0, 1))
    return step.lower(table, jax.eval_shape(ADAGRAD.init, table), bags, targets).compile()


def temporary_megabytes(compiled: Any) -> float:
    return compiled.memory_analysis().temp_size_in_bytes / 1e6


def print_compile_costs() -> None:
    print()
    for height in (10**5, 10**7):
        start = time.perf_counter()
        megabytes = temporary_megabytes(compile_step(height))
        print(
            f"- At {height:,} rows the step compiles in {time.perf_counter() - start:.2f} s, "
            f"and takes {megabytes:.3f} MB of temporary memory."
        )


def rows(only: str) -> Iterator[Row]:
    partial = functools.partial
    measurements: dict[str, Any] = {
        "Adagrad step, width 64": partial(adagrad_row, width=64, with_jax=True),
        **{f"Adagrad step, width {w}": partial(adagrad_row, width=w) for w in (1, 16, 50, 200)},
        "Adagrad step, uniform ids": partial(adagrad_row, width=64, uniform=True),
        "Adagrad step, ten times the bags": growth_row,
        "Adagrad step, XLA kernels": xla_row,
        "Adam step": adam_row,
        "FTRL step": ftrl_row,
        **{f"pooled lookup, width {w}": partial(lookup_row, width=w) for w in (64, 1, 16, 50, 200)},
        "one tiny lookup": tiny_call_row,
    }
    return (measure(work) for work, measure in measurements.items() if only in work)


if __name__ == "__main__":
    title = (
        f"Training: {HEIGHT:,} rows, {BAGS:,} bags of {BAG_LENGTH} Zipf ids, width 64 by default"
    )
    print_table(title, rows(parse_arguments(__doc__).only))
    print_compile_costs()
