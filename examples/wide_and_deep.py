"""Predicts clicks in Criteo's logs with a Wide & Deep model (Cheng et al., 2016).

FTRL trains the wide part, sparse Adagrad the embeddings, and optax's Adam the dense layers. Get
train.txt of the Display Advertising Challenge, or a day of the Terabyte Click Logs, from
https://ailab.criteo.com/ressources/.

It has been run only on a sample of 7,200 rows, with the last tenth held out. Its AUC was 0.740 and
its log loss 0.447, against 0.736 and 0.445 for scikit-learn's logistic regression. That sample is
too small to rank the two.
"""

import argparse
import functools
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import scipy.sparse
import scipy.special
from criteo import CATEGORIES, COUNTS, read_log
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV
from tqdm import tqdm

import jsparse

FIELDS = COUNTS + CATEGORIES
CROSSES = [("C14", "C17"), ("C17", "C23"), ("C6", "C20"), ("I6", "I13"), ("I7", "I11")]
BUCKETS, WIDTH, HIDDEN, BATCH_SIZE = 2**18, 8, 64, 128
Clicks = dict[str, np.ndarray]
Params = dict[str, Any]


def read_clicks(path: Path, rows: int) -> Clicks:
    """The first rows of a log, as labels, scaled counts, and an id for each field and cross."""
    table = read_log(path, rows)
    logs = np.log1p(table[COUNTS].clip(lower=0))
    table[COUNTS] = (2 * logs).fillna(-1).astype(int).astype(str)  # Bins.
    ids = {name: jsparse.io.hash_bucket(f"{name}=" + table[name], BUCKETS) for name in FIELDS}
    crosses = [
        jsparse.cross_hashed([ids[a][:, None], ids[b][:, None]], BUCKETS, padding=-1)
        for a, b in CROSSES
    ]
    return {
        "label": table["label"].to_numpy(np.float32),
        "counts": logs.fillna(0).to_numpy(np.float32) / 4,
        "ids": np.column_stack([*ids.values(), *(cross.values for cross in crosses)]),
    }


def initial_params() -> Params:
    glorot, keys = jax.nn.initializers.glorot_uniform(), jax.random.split(jax.random.key(0), 4)
    sizes = itertools.pairwise([len(FIELDS) * WIDTH + len(COUNTS), HIDDEN, HIDDEN, 1])
    layers = [
        (glorot(key, size), jnp.zeros(size[1])) for key, size in zip(keys[1:], sizes, strict=True)
    ]
    table = 0.01 * jax.random.normal(keys[0], (BUCKETS, WIDTH))
    return {"wide": jnp.zeros(BUCKETS), "deep": {"table": table, "layers": layers}}


def predict(params: Params, clicks: Clicks) -> jax.Array:
    """The logits."""
    wide = jsparse.embedding_lookup(params["wide"], clicks["ids"]).sum(axis=1)
    rows = jsparse.embedding_lookup(params["deep"]["table"], clicks["ids"][:, : len(FIELDS)])
    x = jnp.concatenate([rows.reshape(len(rows), -1), clicks["counts"]], axis=1)
    *hidden, (last_weights, last_bias) = params["deep"]["layers"]
    for weights, bias in hidden:
        x = jax.nn.relu(x @ weights + bias)
    return wide + (x @ last_weights + last_bias)[:, 0]


def loss_fn(params: Params, batch: jsparse.io.Batch) -> jax.Array:
    losses = optax.sigmoid_binary_cross_entropy(predict(params, batch.data), batch.data["label"])
    return (losses * batch.mask).sum()


def train(training: Clicks, epochs: int, folder: Path) -> Iterator[tuple[int, Params]]:
    """Yields the epoch and the parameters: at the start or the last checkpoint, then after each."""
    batches = jsparse.io.batches(training, BATCH_SIZE, seed=0, epochs=epochs)
    params, per_epoch = initial_params(), len(batches) // epochs
    grads = jax.eval_shape(jsparse.grad(loss_fn), params, batches[0])
    optimizers = {
        "wide": jsparse.train.ftrl(0.05, l1=1.0, beta=1.0),
        "deep": jsparse.train.Combined(
            jsparse.train.adagrad(0.01), optax.adam(1e-3), grads["deep"]
        ),
    }
    state = {part: optimizer.init(params[part]) for part, optimizer in optimizers.items()}

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Params, state: Any, batch: jsparse.io.Batch) -> tuple[Params, Any]:
        grads = jsparse.grad(loss_fn)(params, batch)
        for part, optimizer in optimizers.items():
            params[part], state[part] = optimizer.apply(grads[part], state[part], params[part])
        return params, state

    options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
    with ocp.CheckpointManager(folder.resolve(), options=options) as checkpoints:
        if done := checkpoints.latest_step() or 0:
            params, state = checkpoints.restore(
                done, args=ocp.args.StandardRestore((params, state))
            )
            print(f"resumed after epoch {done} from {folder}")
        yield done, params
        for epoch in range(done, epochs):
            for batch in tqdm(batches[epoch * per_epoch :][:per_epoch], f"epoch {epoch + 1}"):
                params, state = step(params, state, batch)
            checkpoints.save(epoch + 1, args=ocp.args.StandardSave((params, state)))
            yield epoch + 1, params


def logistic_regression(training: Clicks, test: Clicks) -> np.ndarray:
    """scikit-learn's logits from the same features, with its penalty cross-validated."""

    def matrix(clicks: Clicks) -> scipy.sparse.csr_array:
        ids = clicks["ids"]
        rows = np.arange(len(ids), dtype=np.int32).repeat(ids.shape[1])
        one_hot = scipy.sparse.coo_array(
            (np.ones(ids.size), (rows, ids.ravel())), (len(ids), BUCKETS)
        )
        return scipy.sparse.hstack([one_hot, clicks["counts"]], "csr")

    model, penalties = LogisticRegression(solver="newton-cg"), np.array([3.0, 10, 30, 100])
    # scikit-learn 1.10 replaces C with its inverse.
    grid = {"alpha": penalties} if hasattr(model, "alpha") else {"C": 1 / penalties}
    search = GridSearchCV(model, grid, scoring="neg_log_loss", cv=3)
    return search.fit(matrix(training), training["label"]).decision_function(matrix(test))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="a log, plain or gzip")
    parser.add_argument(
        "--test", type=Path, help="a log with labels; by default, train's last tenth"
    )
    parser.add_argument("--rows", type=int, default=200_000, help="the most to read from a file")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--checkpoints", type=Path, help="a folder to save in, and to resume from")
    parser.add_argument("--plot", type=Path, default="wide_and_deep.png", help="where to save it")
    args = parser.parse_args(argv)
    if min(args.epochs, args.rows) < 1:
        parser.error("--epochs and --rows must be 1 or more")
    training = read_clicks(args.train, args.rows)
    if args.test:
        test = read_clicks(args.test, args.rows)
    else:
        cut = len(training["label"]) * 9 // 10
        test = {name: column[cut:] for name, column in training.items()}
        training = {name: column[:cut] for name, column in training.items()}
    if any(np.bincount(x["label"].astype(int), minlength=2).min() < 3 for x in (training, test)):
        raise SystemExit("The training and the test rows each need 3 clicks and 3 others, or more.")

    def score(logits: Any) -> tuple[float, float]:
        chances = scipy.special.expit(np.asarray(logits, np.float64))
        return roc_auc_score(test["label"], chances), log_loss(test["label"], chances)

    with tempfile.TemporaryDirectory() as scratch:
        history = {
            epoch: score(jax.jit(predict)(params, test))
            for epoch, params in train(training, args.epochs, args.checkpoints or Path(scratch))
        }
    ours, theirs = history[max(history)], score(logistic_regression(training, test))
    print(f"{len(training['label']):,} training rows, {len(test['label']):,} test rows")
    for name, (auc, loss) in {"Wide & Deep": ours, "logistic regression": theirs}.items():
        print(f"{name:20} AUC {auc:.4f}, log loss {loss:.4f}")

    figure = Figure(layout="constrained")
    for i, (axes, name) in enumerate(zip(figure.subplots(2), ["AUC", "log loss"], strict=True)):
        axes.plot(list(history), [x[i] for x in history.values()], "o-", label="Wide & Deep")
        axes.axhline(theirs[i], color="grey", label="logistic regression")
        axes.set(xlabel="epoch", xticks=list(history), ylabel=f"test {name}")
        axes.legend()
    figure.savefig(args.plot)
    print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
