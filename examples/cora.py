"""Reads the Cora citation graph, and trains and scores a model on the whole of it."""

import argparse
import collections
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
from matplotlib.figure import Figure
from tqdm import tqdm

import jsparse

SOURCE = "https://github.com/kimiyoung/planetoid/tree/master/data"
FORMATS = (
    f"a folder with the files ind.cora.* from {SOURCE}; or a .npz file with x_data, x_indices, "
    "x_indptr, x_shape, edge_index, labels, train_idx, val_idx and test_idx"
)
VALIDATION_NODES = 500


class Graph(NamedTuple):
    features: jsparse.SparseTensor  # [papers, words]; each row sums to 1.
    edges: jsparse.SparseTensor  # [papers, papers]; ones, in both directions and on the diagonal.
    labels: jax.Array
    train: jax.Array
    validation: jax.Array
    test: jax.Array


Init = Callable[[jax.Array, int, int], Any]  # Takes a key and the numbers of words and classes.
Predict = Callable[[Any, Graph, jax.Array | None], jax.Array]


class _DataUnpickler(pickle.Unpickler):
    """Builds arrays and containers only, so that a downloaded file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "csr_matrix": scipy.sparse.csr_matrix,
            "_reconstruct": np.empty(0).__reduce__()[0],
            "ndarray": np.ndarray,
            "dtype": np.dtype,
            "defaultdict": collections.defaultdict,
            "list": list,
            "encode": str.encode,
        }
        if name not in allowed:
            raise pickle.UnpicklingError(f"it holds a {module}.{name}, which is not data")
        return allowed[name]


def _read_planetoid(folder: Path) -> tuple[Any, ...]:
    def load(suffix: str) -> Any:
        with open(folder / f"ind.cora.{suffix}", "rb") as file:
            return _DataUnpickler(file, encoding="latin1").load()  # Python 2 wrote them.

    neighbours, other_labels, test_labels = load("graph"), load("ally"), load("ty")
    test = np.loadtxt(folder / "ind.cora.test.index", np.int32, ndmin=1, encoding="utf-8-sig")
    # The test papers come after the others, but in the order of `test.index`.
    first, count = len(other_labels), len(test_labels)
    if not np.array_equal(np.sort(test), first + np.arange(count)):
        raise ValueError(f"ind.cora.test.index must list {first} to {first + count - 1}, each once")
    order = np.argsort(np.concatenate([np.arange(first), test]))
    features = scipy.sparse.vstack([load("allx"), load("tx")], format="csr")[order]
    labels = np.vstack([other_labels, test_labels]).argmax(axis=1)[order]
    citations = np.array([(a, b) for a, others in neighbours.items() for b in others]).T
    train, validation, _ = np.split(
        np.arange(first), len(load("y")) + np.array([0, VALIDATION_NODES])
    )
    return features, citations, labels, train, validation, test


def _read_npz(path: Path) -> tuple[Any, ...]:
    with np.load(path) as file:
        arrays = (file["x_data"], file["x_indices"], file["x_indptr"])
        features = scipy.sparse.csr_array(arrays, shape=file["x_shape"])
        names = ["edge_index", "labels", "train_idx", "val_idx", "test_idx"]
        return features, *(file[name] for name in names)


def read_cora(path: Path) -> Graph:
    features, citations, *nodes = (
        _read_npz(path) if path.suffix == ".npz" else _read_planetoid(path)
    )
    size = features.shape[0]
    features = scipy.sparse.diags_array(1 / np.ravel(features.sum(axis=1)).clip(1e-12)) @ features
    edges = scipy.sparse.coo_array((np.ones(citations.shape[1]), tuple(citations)), (size, size))
    edges = (edges + edges.T + scipy.sparse.eye_array(size)) > 0
    # Prepared once, so that no product in training has to sort.
    matrices = (jsparse.SparseTensor.from_scipy(x.astype(np.float32)) for x in (features, edges))
    return Graph(*map(jsparse.prepare, matrices), *(jnp.asarray(x, np.int32) for x in nodes))


def read_or_exit(path: Path) -> Graph:
    try:
        graph = read_cora(path)
    except (OSError, EOFError, KeyError, ValueError, pickle.UnpicklingError) as error:
        raise SystemExit(f"Cannot read {path}: {error}\nCora is at {SOURCE}") from None
    print(f"{len(graph.labels):,} papers, of which {len(graph.train)} are labelled for training")
    return graph


def split(key: jax.Array | None, count: int) -> list[Any]:
    """Models are scored with a key of None, which turns dropout off."""
    return [None] * count if key is None else list(jax.random.split(key, count))


def dropout(key: jax.Array | None, x: Any, rate: float) -> Any:
    """Works on dense and sparse arrays."""
    if key is None:
        return x
    if isinstance(x, jsparse.SparseTensor):
        return x.with_values(dropout(key, x.values, rate))
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def train(
    graph: Graph,
    init: Init,
    predict: Predict,
    optimizer: optax.GradientTransformation,
    seeds: int,
    epochs: int,
) -> np.ndarray:
    """The validation and the test accuracy after each epoch, as `[seeds, epochs, 2]`."""

    def loss_fn(params: Any, graph: Graph, key: jax.Array) -> jax.Array:
        logits, labels = predict(params, graph, key)[graph.train], graph.labels[graph.train]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def step(params: Any, state: Any, key: jax.Array, graph: Graph) -> tuple[Any, ...]:
        key, dropout_key = jax.random.split(key)
        updates, state = optimizer.update(
            jax.grad(loss_fn)(params, graph, dropout_key), state, params
        )
        params = optax.apply_updates(params, updates)
        is_right = predict(params, graph, None).argmax(axis=1) == graph.labels
        scores = jnp.stack([is_right[graph.validation].mean(), is_right[graph.test].mean()])
        return params, state, key, scores

    accuracies = np.zeros((seeds, epochs, 2))
    with tqdm(total=seeds * epochs, desc="training", unit="epoch") as progress:
        for seed in range(seeds):
            key, init_key = jax.random.split(jax.random.key(seed))
            params = init(init_key, graph.features.shape[1], int(graph.labels.max()) + 1)
            state = optimizer.init(params)
            for epoch in range(epochs):
                params, state, key, accuracies[seed, epoch] = step(params, state, key, graph)
                progress.update()
    return accuracies


def plot(validation: np.ndarray, path: Path) -> None:
    figure = Figure()
    axes = figure.add_subplot(xlabel="epoch", ylabel="validation accuracy")
    axes.plot(validation.T, color="lightgrey")
    axes.plot(validation.mean(axis=0), label=f"mean of {len(validation)} seeds")
    axes.legend()
    figure.savefig(path)


def run(
    name: str,
    description: str | None,
    init: Init,
    predict: Predict,
    optimizer: optax.GradientTransformation,
    epochs: int,
    argv: list[str] | None = None,
) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help=FORMATS)
    parser.add_argument("--seeds", type=int, default=10, help="default: %(default)s")
    parser.add_argument("--epochs", type=int, default=epochs, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, default=f"{name}.png", help="default: %(default)s")
    args = parser.parse_args(argv)
    if min(args.seeds, args.epochs) < 1:
        parser.error("--seeds and --epochs must be 1 or more")
    graph = read_or_exit(args.data)
    accuracies = train(graph, init, predict, optimizer, args.seeds, args.epochs)
    validation, test = accuracies[..., 0], accuracies[..., 1]
    # Each seed is scored at the epoch that was best on the validation papers.
    scores = test[np.arange(args.seeds), validation.argmax(axis=1)]
    print(f"test accuracy {scores.mean():.2%} ± {scores.std():.2%} over {args.seeds} seeds")
    plot(validation, args.plot)
    print(f"wrote {args.plot}")
