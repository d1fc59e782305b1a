"""Trains matrix factorisation on film ratings, updating only the rows that each batch touches.

The default data are 100,004 MovieLens ratings that need no download. Larger sets, whose
ratings.csv can be passed as it is, are at https://grouplens.org/datasets/movielens/.
"""

import argparse
import functools
import time
from pathlib import Path
from typing import Any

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

    (users, user_names), (items, item_names) = map(pd.factorize, (table["user"], table["item"]))
    print(f"{len(table):,} ratings of {len(item_names):,} items by {len(user_names):,} users")
    jsparse.show_config()
    held_out, kept = np.split(np.random.default_rng(0).permutation(len(table)), [len(table) // 10])
    # Standardised, so that the same settings suit any scale of ratings.
    ratings = table["rating"].to_numpy(np.float32)
    mean, scale = ratings[kept].mean(), ratings[kept].std() or 1.0
    targets = (ratings - mean) / scale

    params = initial_params(len(user_names), len(item_names))
    optimizer = OPTIMIZERS[args.optimizer]
    params, speed = train(optimizer, params, users[kept], items[kept], targets[kept], args.epochs)

    def estimate(users: np.ndarray, items: np.ndarray) -> np.ndarray:
        estimates = mean + scale * np.asarray(jax.jit(predict)(params, users, items))
        return estimates.clip(ratings.min(), ratings.max())

    rmse = np.sqrt(np.mean((estimate(users[held_out], items[held_out]) - ratings[held_out]) ** 2))
    baseline = np.sqrt(np.mean((mean - ratings[held_out]) ** 2))
    print(f"held-out RMSE {rmse:.4f} (guessing the mean gives {baseline:.4f})")
    print(f"{speed:,.0f} ratings a second with {args.optimizer}")

    unseen = np.setdiff1d(items, items[users == 0])
    estimates = estimate(np.zeros_like(unseen), unseen)
    titles = table["title"].groupby(items).first()
    print(f"top films that user {user_names[0]} has not rated:")
    for best in np.argsort(-estimates)[:5]:
        print(f"  {estimates[best]:.2f}  {titles[unseen[best]]}")


if __name__ == "__main__":
    main()
