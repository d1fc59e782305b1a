"""Trains on MovieLens, serves the quantised model from a second process, and keeps it up to date.

The server gets an exported function and a file of tables. The trainer then learns from ratings
that it has not seen, and sends only the rows that those changed.

The RMSE is 0.8760 in float32 and at 8 bits, and 0.8762 at 4 bits.
"""

import argparse
import functools
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from movielens import BATCH_SIZE, OPTIMIZERS, Params, Split, initial_params, loss_fn, predict
from ratings import load_movielens

import jsparse
from jsparse.tables import Changes, Replica, quantize

OPTIMIZER = OPTIMIZERS["adagrad"]


@functools.partial(jax.jit, donate_argnums=(0, 1, 2))
def step(params: Params, state: Any, changes: Changes, *batch: np.ndarray) -> Any:
    grads = jsparse.grad(loss_fn)(params, *batch)
    return *OPTIMIZER.apply(grads, state, params), changes.record(grads)


def quantized(params: Params, bits: int) -> dict[str, Any]:
    """A bias is one number a row, which a scale and an offset would only make larger."""
    return {name: quantize(x, bits) if x.ndim > 1 else x for name, x in params.items()}


def export_model(path: Path, tables: dict[str, Any]) -> None:
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch"), np.int32)
    path.write_bytes(jax.export.export(jax.jit(predict))(tables, ids, ids).serialize())


@functools.cache
def server(folder: Path) -> tuple[Any, Replica]:
    """This and the next two functions run in the second process."""
    model = jax.export.deserialize(bytearray((folder / "model.jax").read_bytes()))
    return jax.jit(model.call), Replica(folder / "base.safetensors")


def answer(folder: Path, users: np.ndarray, items: np.ndarray) -> np.ndarray:
    model, replica = server(folder)
    return np.asarray(model(replica.tables, users, items))


def refresh(folder: Path) -> None:
    server(folder)[1].apply(folder / "delta.safetensors")


def run(folder: Path, bits: int, epochs: int, remote: ProcessPoolExecutor) -> None:
    split, rng = Split.of(load_movielens()), np.random.default_rng(0)
    later, earlier = np.split(split.kept, [BATCH_SIZE])
    queries = split.examples(split.held_out)[:2]
    params = initial_params(split.users.max() + 1, split.items.max() + 1)
    state, changes = OPTIMIZER.init(params), Changes.init(params)

    def report(when: str) -> None:
        served = remote.submit(answer, folder, *queries).result()
        np.testing.assert_allclose(served, predict(quantized(params, bits), *queries), atol=1e-5)
        exact = split.rmse(predict(params, *queries))
        print(f"{when}: RMSE {split.rmse(served):.4f} served, {exact:.4f} in float32")

    for _ in range(epochs):
        rows = rng.permutation(earlier)[: len(earlier) // BATCH_SIZE * BATCH_SIZE]
        for batch in zip(*(x.reshape(-1, BATCH_SIZE) for x in split.examples(rows)), strict=True):
            params, state, changes = step(params, state, changes, *batch)
    tables = quantized(params, bits)
    changes = changes.save_base(folder / "base.safetensors", tables)
    export_model(folder / "model.jax", tables)
    report(f"the base, at {bits} bits")

    params, state, changes = step(params, state, changes, *split.examples(later))
    changes = changes.save_delta(folder / "delta.safetensors", params)
    remote.submit(refresh, folder).result()
    report(f"after a delta of {len(later):,} ratings")

    print(f"the parameters take {sum(x.nbytes for x in params.values()):,} bytes in float32")
    for path in sorted(folder.iterdir()):
        print(f"  {path.stat().st_size:9,}  {path.name}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, choices=(8, 4), default=8)
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args(argv)
    # JAX's threads do not survive a fork.
    remote = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as folder, remote:
        run(Path(folder), args.bits, args.epochs, remote)


if __name__ == "__main__":
    main()
