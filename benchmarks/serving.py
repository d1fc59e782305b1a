"""Quantised lookups against PyTorch and FBGEMM, a mapped table, and the cost of deltas.

FBGEMM runs its table-batched inference op. The error is that of the decoded rows, beside PyTorch's
at the same bits. The time to open the mapped file is taken in a new process, and includes compiling
the lookup. A file is on the disk before its write counts as done, and writing the whole quantised
table includes quantising it.
"""

import functools
import itertools
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jsparse
from benchmarks import steps
from benchmarks.arguments import parse_arguments
from benchmarks.inputs import BAG_LENGTH, BAGS, HEIGHT, make_problem, zipf_ids
from benchmarks.results import Row, print_table
from benchmarks.timing import race, require_equal
from benchmarks.training import ADAGRAD
from jsparse.tables import Changes, QuantizedTable, load, quantize, save

WIDTH, LARGE_HEIGHT = 64, 2**25
OPS = torch.ops.quantized
PREPACK = {8: OPS.embedding_bag_byte_prepack, 4: OPS.embedding_bag_4bit_prepack}
BAG = {8: OPS.embedding_bag_byte_rowwise_offsets, 4: OPS.embedding_bag_4bit_rowwise_offsets}
pooled = jax.jit(functools.partial(jsparse.embedding_lookup_sparse, combiner="sum"))


def fbgemm_bag(packed: np.ndarray, bits: int) -> Callable[..., torch.Tensor]:
    """The table-batched inference op. Its rows start with their scale and offset, in float16."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as tbe

    spec = ("", len(packed), WIDTH, tbe.SparseType[f"INT{bits}"], tbe.EmbeddingLocation.HOST)
    bag = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
        [spec],
        device="cpu",
        output_dtype=tbe.SparseType.FP32,
        bounds_check_mode=tbe.BoundsCheckMode.NONE,
    )
    bag.initialize_weights()
    codes, grids = np.split(packed, [WIDTH * bits // 8], axis=1)
    grids = grids.copy().view(f"f{bits // 2}").astype(np.float16).view(np.uint8)
    for own, given in zip(bag.split_embedding_weights()[0], (codes, grids), strict=True):
        own.copy_(torch.tensor(given))
    return bag


def lookup_rows(bits: int) -> Iterator[Row]:
    problem = make_problem(WIDTH)
    packed = PREPACK[bits](torch.from_numpy(problem.table))
    table, offsets = QuantizedTable.from_packed(packed, bits), torch.arange(BAGS + 1) * BAG_LENGTH

    def over_batches(lookup: Callable[..., Any], convert: Callable[..., Any]) -> Callable[[], Any]:
        batches = itertools.cycle(list(map(convert, problem.batches)))
        return lambda: lookup(next(batches))

    peers = {
        "PyTorch": functools.partial(BAG[bits], packed, include_last_offset=True),
        "FBGEMM": fbgemm_bag(packed.numpy(), bits),
    }
    contenders = {"jsparse": over_batches(functools.partial(pooled, table), jnp.asarray)} | {
        name: over_batches(
            functools.partial(bag, offsets=offsets.int()), lambda ids: torch.tensor(ids.ravel())
        )
        for name, bag in peers.items()
    }
    require_equal({name: run() for name, run in contenders.items()}, 1e-3)
    yield Row(f"pooled lookup, {bits} bits", race(contenders))


def quantizing_rows(bits: int) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    for kind in ("uniform", "normal"):
        rows = getattr(rng, kind)(size=(HEIGHT // 20, WIDTH)).astype(np.float32)
        contenders = {
            "jsparse": functools.partial(quantize, jnp.asarray(rows), bits),
            "PyTorch": functools.partial(PREPACK[bits], torch.from_numpy(rows)),
        }
        tables = contenders["jsparse"](), QuantizedTable.from_packed(contenders["PyTorch"](), bits)
        ours, theirs = (np.linalg.norm(np.asarray(x.dequantize(), float) - rows) for x in tables)
        work = f"quantising {len(rows):,} {kind} rows, {bits} bits"
        yield Row(work, race(contenders, 3), note=f"{ours / theirs:.3f} times the RMS error")


def private_megabytes() -> float:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3


def first_batch(path: Path, ids: np.ndarray) -> tuple[float, float]:
    """The seconds and the added private memory, in a process that has only started JAX."""
    jax.devices()
    start, before = time.perf_counter(), private_megabytes()
    rows = pooled(table := load(path), ids).block_until_ready()
    cost = time.perf_counter() - start, private_megabytes() - before
    require_equal({"jsparse": rows, "NumPy": table[ids].sum(axis=1)})
    return cost


def mapped_rows(folder: Path) -> Iterator[Row]:
    rng, path = np.random.default_rng(0), folder / "large.safetensors"
    save(path, np.broadcast_to(rng.random(WIDTH, np.float32), (LARGE_HEIGHT, WIDTH)))
    ids = zipf_ids(rng, LARGE_HEIGHT, (BAGS, BAG_LENGTH))
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        (cold, megabytes), (warm, _) = (pool.apply(first_batch, (path, ids)) for _ in range(2))
    table = load(path)
    contenders = {
        "jsparse": lambda: jsparse.embedding_lookup_sparse(table, ids, combiner="sum"),
        "NumPy": lambda: table[ids].sum(axis=1),
    }
    note = (
        f"opening it and the first batch: {cold:.2f} s from the disk, {warm:.2f} s from the "
        f"system's cache, {megabytes:.0f} MB of private memory"
    )
    yield Row(
        "pooled lookup in a mapped table of 8.6 GB, outside `jit`", race(contenders), note=note
    )
    path.unlink()


def delta_rows(folder: Path, bits: int | None) -> Iterator[Row]:
    table = jnp.asarray(make_problem(WIDTH).table)
    served = quantize(table, bits) if bits else table
    ids = np.random.default_rng(0).choice(HEIGHT, HEIGHT // 100, replace=False)
    grads = jsparse.IndexedSlices(jnp.ones((len(ids), WIDTH)), ids, table.shape)
    changes = Changes.init(table).save_base(folder / "base", served).record(grads)
    contenders = {
        "jsparse": functools.partial(changes.save_delta, folder / "delta", table + grads),
        "the whole table": lambda: save(folder / "base", quantize(table, bits) if bits else table),
    }
    seconds, (delta, base) = race(contenders, 3), (folder / x for x in ("delta", "base"))
    work = f"writing a delta of 1% of the rows, {f'{bits} bits' if bits else 'float32'}"
    yield Row(
        work, seconds, note=f"1/{base.stat().st_size / delta.stat().st_size:.0f} of the bytes"
    )


def recording_rows() -> Iterator[Row]:
    """Both steps train one table, and take many turns: the difference is smaller than the noise."""

    @functools.partial(jax.jit, donate_argnums=(0, 1, 2))
    def step(table: Any, state: Any, changes: Changes | None, bags: Any, targets: Any) -> Any:
        loss, grads = jsparse.value_and_grad(steps.jsparse_loss)(table, bags, targets)
        return *ADAGRAD.apply(grads, state, table), changes and changes.record(grads), loss

    problem = make_problem(WIDTH)
    table, targets = jnp.array(problem.table), jnp.asarray(problem.targets)
    state, changes = ADAGRAD.init(table), Changes.init(table)
    batches = itertools.cycle(list(map(jnp.asarray, problem.batches)))

    def run(records: bool) -> Any:
        nonlocal table, state, changes
        table, state, new, loss = step(
            table, state, changes if records else None, next(batches), targets
        )
        changes = new or changes
        return table, changes, loss

    contenders = {"jsparse": lambda: run(True), "without it": lambda: run(False)}
    yield Row("Adagrad step with `record`", race(contenders, 101), is_cost=True)


def all_rows(only: str, folder: Path) -> Iterator[Row]:
    groups = {
        "pooled": [lookup_rows(8), lookup_rows(4)],
        "quantising": [quantizing_rows(8), quantizing_rows(4)],
        "mapped": [mapped_rows(folder)],
        "delta": [delta_rows(folder, None), delta_rows(folder, 8)],
        "record": [recording_rows()],
    }
    return (row for name, own in groups.items() if only in name for rows in own for row in rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        title = f"Serving: {HEIGHT:,} rows of width {WIDTH}, {BAGS:,} bags of {BAG_LENGTH} Zipf ids"
        print_table(title, all_rows(parse_arguments(__doc__).only, Path(scratch)))
