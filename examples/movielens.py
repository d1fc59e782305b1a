"""Trains matrix factorisation on film ratings, updating only the rows that each batch touches.

The default data are 100,004 MovieLens ratings that need no download. Larger sets, whose
ratings.csv can be passed as it is, are at https://grouplens.org/datasets/movielens/.

A file of your own needs the columns userId, movieId and rating. With the default data and options,
the RMSE on a held-out tenth is 0.875.
"""

import argparse
import functools
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from ratings import load_movielens, read_ratings
from tqdm import tqdm

import jsparse

RANK, BATCH_SIZE, PENALTY = 32, 1024, 0.1
OPTIMIZERS = {
    "sgd": jsparse.train.sgd(0.01),
    "adagrad": jsparse.train.adagrad(0.1, initial_accumulator_value=3.0),
    "ftrl": jsparse.train.ftrl(0.1, initial_accumulator_value=3.0),
    "adam": jsparse.train.adam(0.005),
}
Params = dict[str, jax.Array]


class Split(NamedTuple):
    """Ratings by number, of which a tenth is held out."""

    users: np.ndarray
    items: np.ndarray
    ratings: np.ndarray
    held_out: np.ndarray
    kept: np.ndarray

    @classmethod
    def of(cls, table: pd.DataFrame) -> "Split":
        users, items = (pd.factorize(table[name])[0] for name in ("user", "item"))
        parts = np.split(np.random.default_rng(0).permutation(len(table)), [len(table) // 10])
        return cls(users, items, table["rating"].to_numpy(np.float32), *parts)

    def examples(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The targets are standardised, so that the same settings suit any scale of ratings."""
        mean, scale = self.moments()
        return self.users[rows], self.items[rows], (self.ratings[rows] - mean) / scale

    def moments(self) -> tuple[float, float]:
        return self.ratings[self.kept].mean(), self.ratings[self.kept].std() or 1.0

    def as_ratings(self, predictions: Any) -> np.ndarray:
        mean, scale = self.moments()
        return (mean + scale * np.asarray(predictions)).clip(self.ratings.min(), self.ratings.max())

    def rmse(self, predictions: Any) -> float:
        """Of predictions for the held-out ratings."""
        return np.sqrt(np.mean((self.as_ratings(predictions) - self.ratings[self.held_out]) ** 2))


def initial_params(num_users: int, num_items: int) -> Params:
    user_key, item_key = jax.random.split(jax.random.key(0))
    return {
        "users": 0.05 * jax.random.normal(user_key, (num_users, RANK)),
        "items": 0.05 * jax.random.normal(item_key, (num_items, RANK)),
        "user_bias": jnp.zeros(num_users),
        "item_bias": jnp.zeros(num_items),
    }


def predict(params: Params, users: np.ndarray, items: np.ndarray) -> jax.Array:
    affinity = (params["users"][users] * params["items"][items]).sum(axis=-1)
    return affinity + params["user_bias"][users] + params["item_bias"][items]


def loss_fn(params: Params, users: np.ndarray, items: np.ndarray, targets: np.ndarray) -> jax.Array:
    errors = predict(params, users, items) - targets
    norms = (params["users"][users] ** 2).sum() + (params["items"][items] ** 2).sum()
    return (errors**2).sum() + PENALTY * norms


def train(
    optimizer: jsparse.train.Optimizer,
    params: Params,
    users: np.ndarray,
    items: np.ndarray,
    targets: np.ndarray,
    epochs: int,
) -> tuple[Params, float]:
    """Returns the trained parameters, and the ratings a second in the median epoch."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Params, state: Any, *batch: np.ndarray) -> tuple[Params, Any]:
        grads = jsparse.grad(loss_fn)(params, *batch)  # Holds only the rows that were looked up.
        return optimizer.apply(grads, state, params)

    state, rng = optimizer.init(params), np.random.default_rng(0)
    size = min(BATCH_SIZE, len(targets))
    speeds = []
    for _ in tqdm(range(epochs), desc="training", unit="epoch"):
        start = time.perf_counter()
        batches = rng.permutation(len(targets))[: len(targets) // size * size].reshape(-1, size)
        for rows in batches:
            params, state = step(params, state, users[rows], items[rows], targets[rows])
        jax.block_until_ready(params)
        speeds.append(batches.size / (time.perf_counter() - start))
    return params, np.median(speeds)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratings", type=Path, help="a CSV file with userId, movieId and rating")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adagrad")
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error("--epochs must be 1 or more")
    try:
        table = read_ratings(args.ratings) if args.ratings else load_movielens()
    except ValueError as error:
        raise SystemExit(error) from None

    split = Split.of(table)
    users, items = split.users, split.items
    print(f"{len(table):,} ratings of {items.max() + 1:,} items by {users.max() + 1:,} users")
    jsparse.show_config()

    params = initial_params(users.max() + 1, items.max() + 1)
    optimizer = OPTIMIZERS[args.optimizer]
    params, speed = train(optimizer, params, *split.examples(split.kept), args.epochs)
    rmse = split.rmse(jax.jit(predict)(params, users[split.held_out], items[split.held_out]))
    baseline = split.rmse(0.0)
    print(f"held-out RMSE {rmse:.4f} (guessing the mean gives {baseline:.4f})")
    print(f"{speed:,.0f} ratings a second with {args.optimizer}")

    unseen = np.setdiff1d(items, items[users == 0])
    estimates = split.as_ratings(jax.jit(predict)(params, np.zeros_like(unseen), unseen))
    titles = table["title"].groupby(items).first()
    print(f"top films that user {table['user'].iloc[0]} has not rated:")
    for best in np.argsort(-estimates)[:5]:
        print(f"  {estimates[best]:.2f}  {titles[unseen[best]]}")


if __name__ == "__main__":
    main()
