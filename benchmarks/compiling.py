"""Tracing and compiling a step on many plain tables, against `jax.grad` with dense optax."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jsparse
from benchmarks.arguments import parse_arguments
from benchmarks.results import Row, print_table
from benchmarks.timing import require_equal

BATCH, WIDTH = 256, 16
ADAGRAD = optax.adagrad(0.1)


def loss_fn(tables: Any, ids: Any) -> Any:
    return (jnp.concatenate([tables[name][ids[name]] for name in tables], axis=1) ** 2).sum()


def compile_step(grad: Callable[..., Any], optimizer: Any, tables: Any, ids: Any) -> Any:
    """The seconds that it took, the program's lines, and the first table after one step."""

    def step(tables: Any, state: Any, ids: Any) -> Any:
        updates, state = optimizer.update(grad(loss_fn)(tables, ids), state, tables)
        return optax.apply_updates(tables, updates), state

    arguments = jax.device_put((tables, jax.tree.map(np.asarray, ADAGRAD.init(tables)), ids))
    jax.clear_caches()
    start = time.perf_counter()
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
    seconds = time.perf_counter() - start
    return seconds, compiled.as_text().count("\n"), compiled(*arguments)[0]["table 0"]


def rows(only: str) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    for count in (30, 300):
        if only not in (work := f"{count} tables"):
            continue
        tables = {f"table {i}": rng.random((1000 + i, WIDTH), np.float32) for i in range(count)}
        ids = {name: rng.integers(0, 1000, BATCH, np.int32) for name in tables}
        ours, lines, sparse = compile_step(jsparse.grad, jsparse.train.lazy(ADAGRAD), tables, ids)
        theirs, _, dense = compile_step(jax.grad, ADAGRAD, tables, ids)
        require_equal({"jsparse": sparse, "dense optax": dense})
        yield Row(work, {"jsparse": ours, "dense optax": theirs}, note=f"{lines:,} lines of HLO")


if __name__ == "__main__":
    print_table("Compiling: tables of different heights", rows(parse_arguments(__doc__).only))
