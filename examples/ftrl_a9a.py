"""Trains logistic regression with FTRL, whose L1 penalty sets useless weights to exactly zero.

Get a9a and a9a.t (UCI Adult, as prepared by J. Platt) from
https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary.html#a9a. Any other pair of SVMlight
files with two classes and indices from 1 works too.

On a9a the accuracy is 0.850, and 0.36 of the weights are exactly zero.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import tqdm

import jsparse

Rows = tuple[jsparse.SparseTensor, np.ndarray]  # Features and labels.


def read_split(paths: list[Path]) -> list[Rows]:
    """For each file, a matrix of features, all of one width, and labels of 0 or 1."""
    files = [jsparse.io.read_svmlight(path, zero_based=False, multilabel=False) for path in paths]
    classes = np.unique(np.concatenate([labels for _, labels in files]))
    if len(classes) != 2:
        raise ValueError(f"The files must have two labels, but have {classes[:9].tolist()}.")
    width = max(features.shape[1] for features, _ in files)
    return [
        (jsparse.reset_shape(features, (len(labels), width)), (labels == classes[1]).astype("f4"))
        for features, labels in files
    ]


def loss_fn(weights: jax.Array, bias: jax.Array, batch: jsparse.io.Batch) -> jax.Array:
    features, labels = batch.data
    losses = optax.sigmoid_binary_cross_entropy(features @ weights + bias, labels)
    return (losses * batch.mask).sum()


@jax.jit
def score(
    weights: jax.Array, bias: jax.Array, features: jsparse.SparseTensor, labels: np.ndarray
) -> tuple[jax.Array, jax.Array]:
    """The accuracy, and the share of weights that are exactly zero."""
    return ((features @ weights + bias > 0) == labels).mean(), (weights == 0).mean()


def train(training: Rows, test: Rows, l1: float, epochs: int) -> np.ndarray:
    """Returns `score` on the test set after each epoch."""
    optimizer = jsparse.train.ftrl(0.1, l1=l1, beta=1.0)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, batch: jsparse.io.Batch) -> tuple[Any, Any]:
        grads = jsparse.grad(loss_fn, argnums=(0, 1))(*params, batch)
        return optimizer.apply(grads, state, params)

    params = (jnp.zeros(training[0].shape[1]), jnp.zeros(()))
    state, scores = optimizer.init(params), []
    batches = jsparse.io.batches(training, 256, seed=0, epochs=epochs)
    for number, batch in enumerate(tqdm(batches, desc="training", unit="batch"), 1):
        params, state = step(params, state, batch)
        if number % (len(batches) // epochs) == 0:
            scores.append(score(*params, *test))
    return np.array(scores)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="a9a")
    parser.add_argument("test", type=Path, help="a9a.t")
    parser.add_argument("--l1", type=float, default=30.0, help="the penalty, on the summed loss")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--plot", type=Path, default="ftrl_a9a.png", help="where to save the plot")
    args = parser.parse_args(argv)
    if args.epochs < 1 or args.l1 < 0:
        parser.error("--epochs must be 1 or more, and --l1 0 or more")
    try:
        training, test = read_split([args.train, args.test])
    except (OSError, ValueError) as error:
        raise SystemExit(error) from None

    scores = train(training, test, args.l1, args.epochs)
    accuracy, zeros = scores[-1]
    print(
        f"test accuracy {accuracy:.2%}; {zeros:.1%} of {test[0].shape[1]} weights are exactly zero"
    )

    figure = Figure(layout="constrained")
    for axes, column, name in zip(
        figure.subplots(2, sharex=True), scores.T, ["test accuracy", "zero weights"], strict=True
    ):
        axes.plot(np.arange(1, args.epochs + 1), 100 * column, marker="o")
        axes.set(xlabel="epoch", ylabel=f"{name}, %")
    figure.savefig(args.plot)
    print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
