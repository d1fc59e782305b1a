"""Compares hashed buckets with keyed tables on Criteo's clicks, for each number of rows.

One table holds the values of all 26 categorical fields, and feeds a factorisation machine. Get
train.txt of the Display Advertising Challenge, or a day of the Terabyte Click Logs, from
https://ailab.criteo.com/ressources/.

It has been run only on a sample of 7,200 rows, with 29,220 distinct ids in training and 1,440 rows
held out. For tables of 256, 1,024, 4,096, 16,384 and 65,536 rows, the mean log losses over three
seeds were 0.4691, 0.4638, 0.4598, 0.4582 and 0.4577 with buckets; 0.4689, 0.4680, 0.4637, 0.4587
and 0.4587 with LRU; and 0.4691, 0.4603, 0.4595, 0.4595 and 0.4595 with LFU and admit_after=2. So
keys won only where rows were scarce and rare ids were kept out. The differences are small for such
a sample, and the plot leaves out the memory of the key index.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from criteo import CATEGORIES, COUNTS, read_log
from matplotlib.figure import Figure

import jsparse
from jsparse.tables import FeatureConfig, KeyIndex, TableCollection, TableConfig

WIDTH, BATCH_SIZE = 8, 64
# The options of each kind of table's `KeyIndex`.
KINDS: dict[str, dict[str, Any] | None] = {
    "hashed buckets": None,
    "keyed, LRU": {},
    "keyed, LFU after 2": {"evict": "lfu", "admit_after": 2},
}
Clicks = dict[str, np.ndarray]


def read_clicks(path: Path, rows: int) -> Clicks:
    """The raw ids are strings, each with its field's name."""
    log = read_log(path, rows)
    return {
        "label": log["label"].to_numpy(np.float32),
        "counts": np.log1p(log[COUNTS].clip(lower=0)).fillna(0).to_numpy(np.float32) / 4,
        "ids": np.column_stack([f"{name}=" + log[name] for name in CATEGORIES]),
    }


def held_out_loss(
    training: Clicks, test: Clicks, num_rows: int, options: dict[str, Any] | None, seeds: int
) -> float:
    """The mean over the seeds, after one pass over the training rows in their order."""
    is_keyed, small = options is not None, jax.nn.initializers.normal(0.01)
    keyed = False if options is None else KeyIndex(num_rows, **options)
    table = TableConfig(num_rows, 1 + WIDTH, small, name="values", keyed=keyed)
    collection = TableCollection({"ids": FeatureConfig(table, len(CATEGORIES))})
    optimizer = jsparse.train.adagrad(0.03, initial_accumulator_value=1.0)

    def encoded(clicks: Clicks) -> Clicks:
        ids = clicks["ids"]
        ids = jsparse.io.as_keys(ids) if is_keyed else jsparse.io.hash_bucket(ids, num_rows)
        return clicks | {"ids": ids}

    def losses(params: Any, ids: Any, clicks: Clicks) -> jax.Array:
        rows = collection.lookup(params["tables"], ids)["ids"]
        linear, factors = rows[..., 0].sum(axis=1), rows[..., 1:]
        pairs = 0.5 * (factors.sum(axis=1) ** 2 - (factors**2).sum(axis=1)).sum(axis=1)
        logits = params["bias"] + clicks["counts"] @ params["counts"] + linear + pairs
        return optax.sigmoid_binary_cross_entropy(logits, clicks["label"])

    @functools.partial(jax.jit, donate_argnums=(0, 1, 2))
    def step(index: Any, params: Any, state: Any, batch: jsparse.io.Batch) -> Any:
        ids, index, params, state = collection.assign(
            index, {"ids": batch.data["ids"]}, params, state, optimizer=optimizer
        )
        grads = jsparse.grad(lambda p: (losses(p, ids, batch.data) * batch.mask).sum())(params)
        return index, *optimizer.apply(grads, state, params)

    @jax.jit
    def evaluate(index: Any, params: Any, clicks: Clicks) -> jax.Array:
        return losses(params, collection.find(index, {"ids": clicks["ids"]}), clicks).mean()

    batches, test, results = jsparse.io.batches(encoded(training), BATCH_SIZE), encoded(test), []
    for key in jax.random.split(jax.random.key(0), seeds):
        dense = {"bias": jnp.zeros(()), "counts": jnp.zeros(len(COUNTS))}
        params = dense | {"tables": collection.init(key)}
        index, state = collection.init_index(key), optimizer.init(params)
        for batch in batches:
            index, params, state = step(index, params, state, batch)
        results.append(evaluate(index, params, test))
    return float(np.mean(results))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="plain or gzip; its last fifth is held out")
    parser.add_argument("--rows", type=int, default=200_000, help="the most to read from it")
    parser.add_argument(
        "--heights", type=int, nargs="+", default=[2**8, 2**10, 2**12, 2**14, 2**16]
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path, default="keyed_clicks.png", help="where to save it")
    args = parser.parse_args(argv)
    if min(args.rows, args.seeds, *args.heights) < 1:
        parser.error("--rows, --heights and --seeds must be 1 or more")
    clicks, heights = read_clicks(args.log, args.rows), sorted(args.heights)
    if (cut := len(clicks["label"]) * 4 // 5) == 0:
        raise SystemExit("The log needs a row to train on and a row to hold out.")
    training = {name: column[:cut] for name, column in clicks.items()}
    test = {name: column[cut:] for name, column in clicks.items()}
    distinct = len(set(training["ids"].flat))
    print(f"{cut:,} training rows with {distinct:,} distinct ids, {len(test['label']):,} held out")
    print(f"{'rows of the table':20}", *(f"{x:>7,}" for x in heights))

    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="rows of the table", ylabel="held-out log loss")
    for kind, options in KINDS.items():
        curve = [held_out_loss(training, test, x, options, args.seeds) for x in heights]
        print(f"{kind:20}", *(f"{x:7.4f}" for x in curve))
        axes.plot(heights, curve, "o-", label=kind)
    axes.legend()
    figure.savefig(args.plot)
    print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
