"""A key index against TorchRec's managed collision module and pandas, and in a training step.

Five times as many keys can come as there are rows, so that a full index goes on evicting.

TorchRec runs its `MCHManagedCollisionModule` with LRU, since its newer hashing module cannot add
keys on a CPU. It does our work when it admits keys after every batch; if it waits for 16, new keys
share one row meanwhile. It is optional, and must be installed without its dependency on FBGEMM for
CUDA. The contenders number their rows differently, so the check is that each key has a row of its
own. The step with plain ids folds them into as many rows as the index has.
"""

import collections
import functools
import importlib.util
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import torch

import jsparse
from benchmarks.arguments import parse_arguments
from benchmarks.inputs import BAG_LENGTH, BAGS, HEIGHT, zipf_ids
from benchmarks.results import Row, print_table
from benchmarks.steps import LEARNING_RATE, half_squared_error
from benchmarks.timing import race
from jsparse.io import as_keys
from jsparse.tables import FeatureConfig, KeyIndex, TableCollection, TableConfig

NUM_IDS, WIDTH = 5 * HEIGHT, 64
# Enough that a key which comes only once has been evicted when its batch comes round again.
NUM_BATCHES = 192
# In each batch of the drifting stream, this many new ids become the most frequent.
DRIFT = 20

Run = Callable[[], Any]


@functools.cache
def make_ids() -> np.ndarray:
    """`[batches, slots]` numbers below `NUM_IDS`."""
    return zipf_ids(np.random.default_rng(0), NUM_IDS, (NUM_BATCHES, BAGS * BAG_LENGTH))


def at_random(ids: np.ndarray) -> np.ndarray:
    """A random 62-bit integer for each id."""
    return np.random.default_rng(1).integers(0, 2**62, NUM_IDS)[ids]


def assigning(index: KeyIndex, batches: np.ndarray, implementation: Any = None) -> tuple[Run, Run]:
    """A step, and the state after it."""
    keys = itertools.cycle([jnp.asarray(as_keys(x)) for x in batches])
    state = index.init(as_keys(np.unique(batches)[: index.capacity]))
    with jsparse.use_implementation(implementation):
        assign = jax.jit(index.assign, donate_argnums=0).lower(state, next(keys)).compile()

    def run() -> Any:
        nonlocal state
        rows, _, state = assign(state, next(keys))
        return rows

    for _ in batches:
        jax.block_until_ready(run())
    return run, lambda: state


def with_torchrec(batches: np.ndarray, interval: int) -> Run:
    """`interval` batches. Keys that are new share one row until it has seen that many."""
    from torchrec.modules import mc_modules
    from torchrec.sparse.jagged_tensor import JaggedTensor

    module = mc_modules.MCHManagedCollisionModule(
        HEIGHT, torch.device("cpu"), mc_modules.LRU_EvictionPolicy(), interval
    )
    lengths = torch.full((BAGS,), BAG_LENGTH)
    features = itertools.cycle(
        [{"ids": JaggedTensor(torch.from_numpy(x), lengths=lengths)} for x in batches]
    )

    def run() -> Any:
        for _ in range(interval):
            given = next(features)
            rows = module(given)["ids"].values()
            module.evict()
        return given["ids"].values(), rows

    while module.open_slots().item() > 0:
        run()
    require_own_rows(*(x.numpy() for x in run()))
    return run


def require_own_rows(keys: np.ndarray, rows: np.ndarray) -> None:
    """The rows themselves cannot be compared, since each contender numbers them in its own way."""
    pairs = np.unique(np.stack([keys, rows]), axis=1)
    assert pairs.shape[1] == len(np.unique(keys)) == len(np.unique(rows))


def assign_row(name: str, **options: Any) -> Row:
    index, batches = KeyIndex(HEIGHT, **options), at_random(make_ids())
    run, state = assigning(index, batches)
    evictions = int(state().evictions)
    rows = np.asarray(run())
    require_own_rows(batches[1][rows >= 0], rows[rows >= 0])
    row_bytes = sum(x.nbytes for x in jax.tree.leaves(state())) / HEIGHT
    note = f"{int(state().evictions) - evictions:,} evictions a batch; {row_bytes:.1f} bytes a row"
    if options:
        seconds = race({"jsparse": run, "LRU": assigning(KeyIndex(HEIGHT), batches)[0]})
        return Row(name, seconds, note=note, is_cost=True)
    runs = {"jsparse": run, "our XLA kernels": assigning(index, batches, "xla")[0]}
    if not importlib.util.find_spec("torchrec"):
        return Row(name, race(runs), note=note)
    late = "TorchRec admitting every 16th batch"
    seconds = race(runs | {"TorchRec": with_torchrec(batches, 1), late: with_torchrec(batches, 16)})
    return Row(name, seconds | {late: seconds[late] / 16}, "TorchRec", note)


def pattern_row(name: str, spread: Callable[[np.ndarray], np.ndarray]) -> Row:
    streams = {"jsparse": spread(make_ids().astype(np.int64)), "random keys": at_random(make_ids())}
    runs = {label: assigning(KeyIndex(HEIGHT), x)[0] for label, x in streams.items()}
    return Row(name, race(runs), is_cost=True)


def finding_row(name: str, make: Callable[[np.ndarray, np.ndarray], Run]) -> Row:
    batches = at_random(make_ids())
    known = pd.unique(batches[NUM_BATCHES // 4 :].ravel())[:HEIGHT]
    ours, theirs = make(known, batches[:16]), pd.Index(known)
    turns = itertools.cycle(batches[:16])
    runs = {"jsparse": ours, "pandas": lambda: theirs.get_indexer(next(turns))}
    np.testing.assert_array_equal(*(run() for run in runs.values()))
    return Row(name, race(runs))


def with_find(known: np.ndarray, batches: np.ndarray) -> Run:
    index, keys = KeyIndex(HEIGHT), itertools.cycle([jnp.asarray(as_keys(x)) for x in batches])
    state, find = index.init(as_keys(known)), jax.jit(index.find)
    return lambda: find(state, next(keys))


def with_vocabulary(known: np.ndarray, batches: np.ndarray) -> Run:
    vocabulary, turns = jsparse.io.Vocabulary(known, 0), itertools.cycle(batches)
    return lambda: vocabulary.lookup(next(turns))


def training(keyed: bool, num_ids: int) -> Run:
    """The plain table has as many rows, which the ids share as hashed ones do."""
    table = TableConfig(HEIGHT, WIDTH, combiner="sum", name="items", keyed=keyed)
    optimizer = jsparse.train.adagrad(LEARNING_RATE)
    collection = TableCollection({"ids": FeatureConfig(table)}, optimizer)
    tables = collection.init(jax.random.key(0))
    parts = collection.init_index(jax.random.key(1)), tables, collection.init_state(tables)
    ids = make_ids().reshape(NUM_BATCHES, BAGS, BAG_LENGTH) % num_ids
    batches = itertools.cycle(map(jnp.asarray, as_keys(at_random(ids)) if keyed else ids % HEIGHT))
    targets = jax.random.normal(jax.random.key(2), (BAGS, WIDTH))

    @functools.partial(jax.jit, donate_argnums=0)
    def step(parts: Any, batch: Any, targets: Any) -> Any:
        ids, index, tables, state = collection.assign(parts[0], {"ids": batch}, *parts[1:])
        loss, grads = jsparse.value_and_grad(
            lambda tables: half_squared_error(collection.lookup(tables, ids)["ids"], targets)
        )(tables)
        return (index, *collection.apply(grads, state, tables)), loss

    def run() -> Any:
        nonlocal parts
        parts, loss = step(parts, next(batches), targets)
        return parts, loss

    for _ in range(2 * NUM_BATCHES):
        jax.block_until_ready(run())
    assert not keyed or (parts[0]["items"].evictions > HEIGHT) == (num_ids > HEIGHT)
    return run


def step_row(name: str, num_ids: int) -> Row:
    runs = {"jsparse": training(True, num_ids), "plain ids": training(False, num_ids)}
    return Row(name, race(runs, rounds=21), is_cost=True)


def hit_rate_row(name: str) -> Row:
    """A tenth of the rows and of the batch, so that the keys turn over many times.

    A key that is new counts as one miss, however often its batch has it.
    """
    ranks = np.argsort(np.argsort(-np.bincount(make_ids().ravel(), minlength=NUM_IDS)))[make_ids()]
    count, slots = 10 * NUM_BATCHES, BAGS * BAG_LENGTH // 10
    ranks = ranks.ravel()[: count * slots].reshape(count, slots)
    stream = ranks + DRIFT * np.arange(count)[::-1, None]
    index, recent, exact_misses = KeyIndex(HEIGHT // 10), collections.OrderedDict[int, bool](), 0
    state, assign = index.init(), jax.jit(index.assign, donate_argnums=0)
    seconds = {"jsparse": 0.0, "exact LRU in Python": 0.0}
    assign(index.init(), as_keys(stream[0]))
    for batch in stream:
        start = time.perf_counter()
        state = jax.block_until_ready(assign(state, as_keys(batch))[2])
        middle = time.perf_counter()
        for key in batch.tolist():
            exact_misses += recent.pop(key, True)
            recent[key] = False
            if len(recent) > index.capacity:
                recent.popitem(last=False)
        seconds["jsparse"] += (middle - start) / count
        seconds["exact LRU in Python"] += (time.perf_counter() - middle) / count
    assert state.evictions > 10 * index.capacity
    ours, exact = (1 - misses / (count * slots) for misses in (int(state.admissions), exact_misses))
    return Row(name, seconds, note=f"hit rate {ours:.2%}, against {exact:.2%}")


ROWS: dict[str, Callable[[str], Row]] = {
    "`assign`": assign_row,
    "`assign`, LFU and `admit_after=2`": functools.partial(assign_row, evict="lfu", admit_after=2),
    "`assign`, keys that differ only in the high word": functools.partial(
        pattern_row, spread=lambda ids: ids << 32
    ),
    "`assign`, multiples of the capacity": functools.partial(
        pattern_row, spread=lambda ids: ids * HEIGHT
    ),
    "`assign`, a drifting stream, a tenth of the size": hit_rate_row,
    "`find`": functools.partial(finding_row, make=with_find),
    "`Vocabulary.lookup` of integers": functools.partial(finding_row, make=with_vocabulary),
    "Adagrad step, keyed, evicting": functools.partial(step_row, num_ids=NUM_IDS),
    "Adagrad step, keyed, with room for all": functools.partial(step_row, num_ids=HEIGHT),
}


def rows(only: str) -> Iterator[Row]:
    return (make(name) for name, make in ROWS.items() if only in name)


if __name__ == "__main__":
    title = f"Keys: {BAGS * BAG_LENGTH:,} a batch, {HEIGHT:,} rows"
    print_table(title, rows(parse_arguments(__doc__).only))
