"""A whole training step with each optimiser, against Adagrad's, and row-wise against FBGEMM's.

A rule's time mostly follows the number of passes that it makes over a row, reading or writing the
table and its state.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import steps
from benchmarks.arguments import parse_arguments
from benchmarks.inputs import BAG_LENGTH, BAGS, HEIGHT, Problem, make_problem
from benchmarks.results import Row, print_table
from benchmarks.steps import ADAGRAD_EPS, LEARNING_RATE
from benchmarks.timing import race
from benchmarks.training import ADAGRAD, race_steps
from jsparse import train

PENALTIES = {"l1": 1e-3, "l2": 1e-3}
DECAY = {"weight_decay": 1e-2, "catch_up_decay": True}
BOUNDS = {"gradient_bounds": (-1.0, 1.0), "weight_bounds": (-1.0, 1.0)}
ROWWISE = train.rowwise_adagrad(LEARNING_RATE, eps=ADAGRAD_EPS)


RULES = {
    "sgd": train.sgd(1e-5),
    "sgd, Nesterov": train.sgd(1e-5, 0.9, nesterov=True),
    "keras_momentum": train.keras_momentum(1e-5),
    "proximal_sgd": train.proximal_sgd(1e-5, **PENALTIES),
    "rowwise_adagrad": ROWWISE,
    "rowwise_adagrad, catch-up decay": train.rowwise_adagrad(LEARNING_RATE, **DECAY),
    "adagrad, catch-up decay and bounds": train.adagrad(LEARNING_RATE, **DECAY, **BOUNDS),
    "proximal_adagrad": train.proximal_adagrad(LEARNING_RATE, **PENALTIES),
    "adagrad_da": train.adagrad_da(LEARNING_RATE, **PENALTIES),
    "ftrl": train.ftrl(LEARNING_RATE, **PENALTIES),
    "ftrl, power -0.3": train.ftrl(LEARNING_RATE, -0.3, **PENALTIES),
    "adadelta": train.adadelta(LEARNING_RATE),
    "rmsprop": train.rmsprop(LEARNING_RATE),
    "rmsprop, centred, momentum": train.rmsprop(LEARNING_RATE, centered=True, momentum=0.9),
    "adam": train.adam(LEARNING_RATE),
    "adamw": train.adamw(LEARNING_RATE),
    "amsgrad": train.amsgrad(LEARNING_RATE),
}


def count_passes(optimizer: Any, problem: Problem) -> float:
    """The lookup reads a row once; the update reads and writes it in the table and in the state."""
    state = jax.eval_shape(optimizer.init, problem.table)
    return 3 + 2 * sum(x.size for x in jax.tree.leaves(state)) / problem.table.size


def rows(only: str) -> Iterator[Row]:
    problem = make_problem(64)
    adagrad = steps.with_jsparse(problem, ADAGRAD).step

    def against_adagrad(optimizer: Any, problem: Problem = problem) -> dict[str, float]:
        ours = steps.with_jsparse(problem, optimizer).step
        return race({"jsparse": ours, "our Adagrad": adagrad}, rounds=5)

    for work, optimizer in RULES.items():
        if only in work:
            seconds, passes = against_adagrad(optimizer), count_passes(optimizer, problem)
            expected = seconds["our Adagrad"] * passes / count_passes(ADAGRAD, problem)
            note = (
                f"{passes:.0f} passes over a row, each {seconds['jsparse'] / expected:.2f}x as long"
            )
            yield Row(work, seconds, note=note)
    if only in (work := "adagrad, bfloat16 with stochastic rounding"):
        narrow = problem._replace(table=problem.table.astype(jnp.bfloat16))
        rounding = train.adagrad(LEARNING_RATE, stochastic_rounding=True)
        yield Row(work, against_adagrad(rounding, narrow))
    if only in (work := "rowwise_adagrad against FBGEMM"):
        trainers = {
            "jsparse": steps.with_jsparse(problem, ROWWISE),
            "FBGEMM": steps.with_fbgemm(problem, "EXACT_ROWWISE_ADAGRAD"),
        }
        yield Row(work, race_steps(problem, trainers))


if __name__ == "__main__":
    title = f"Optimisers: {HEIGHT:,} x 64, {BAGS:,} bags of {BAG_LENGTH} Zipf ids"
    print_table(title, rows(parse_arguments(__doc__).only))
