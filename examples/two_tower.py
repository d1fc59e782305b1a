"""Trains a two-tower retrieval model in Flax NNX, to guess the film that a user rates next.

One tower sums up a user's recent films, and the other embeds a film. Each user's last film is held
out. The default data are 100,004 MovieLens ratings that need no download. Larger sets, whose
ratings.csv can be passed as it is, are at https://grouplens.org/datasets/movielens/.

The negatives are the other films of the batch, and each film's score is corrected by the logarithm
of its share of the ratings. The held-out film is ranked among all that the user has not rated. With
seeds 0, 1 and 2 it is among the first 50 for 0.268, 0.279 and 0.259 of the users, against 0.118 for
the most popular films. On ml-latest-small the shares are 0.275 and 0.113. With 671 users their
standard error is about 0.02. The settings were checked only with --validate.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from flax import nnx
from ratings import load_movielens, read_ratings
from tqdm import tqdm

import jsparse
import jsparse.nnx

WIDTH, HISTORY, BATCH_SIZE, TOP = 64, 10, 512, 50
DROPOUT, TEMPERATURE, LEARNING_RATE = 0.3, 0.1, 0.01


class Examples(NamedTuple):
    users: np.ndarray
    histories: np.ndarray  # The films that the user rated just before, padded with -1.
    films: np.ndarray

    def take(self, rows: np.ndarray) -> "Examples":
        return Examples(*(x[rows] for x in self))


class TwoTowers(nnx.Module):
    def __init__(self, num_films: int, rngs: nnx.Rngs) -> None:
        self.history = jsparse.nnx.EmbeddingBag(num_films, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(DROPOUT, rngs=rngs)
        self.hidden = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.films = nnx.Embed(num_films, WIDTH, rngs=rngs)

    def __call__(self, histories: jax.Array, films: jax.Array) -> jax.Array:
        """The score of each film for each history."""
        taste = self.dropout(self.history(histories))
        taste += nnx.relu(self.hidden(taste))
        return unit(taste) @ unit(self.films(films)).T / TEMPERATURE


def unit(rows: jax.Array) -> jax.Array:
    return rows * jax.lax.rsqrt((rows**2).sum(axis=1, keepdims=True) + 1e-8)


def loss_fn(model: TwoTowers, batch: Examples, log_shares: jax.Array) -> jax.Array:
    """Each example's negatives are the other films of its batch."""
    # A popular film is a negative more often, which would count against it but for this term.
    logits = model(batch.histories, batch.films) - log_shares[None, :]
    labels = jnp.arange(len(logits))
    is_repeat = (batch.films[:, None] == batch.films) & (labels[:, None] != labels)
    logits = jnp.where(is_repeat, -jnp.inf, logits)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@nnx.jit(donate_argnums=(0, 1))
def train_step(
    model: TwoTowers, optimizer: nnx.Optimizer, batch: Examples, log_shares: jax.Array
) -> jax.Array:
    loss, grads = jsparse.nnx.value_and_grad(loss_fn)(model, batch, log_shares)
    optimizer.update(model, grads)
    return loss


def train(model: TwoTowers, examples: Examples, epochs: int, seed: int) -> None:
    count, rng = len(examples.films), np.random.default_rng(seed)
    size = min(BATCH_SIZE, count)
    schedule = optax.cosine_decay_schedule(LEARNING_RATE, epochs * (count // size))
    chain = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=0.01))
    optimizer = nnx.Optimizer(model, jsparse.train.lazy(chain), wrt=nnx.Param)
    log_shares = np.log(np.bincount(examples.films)[examples.films] / count, dtype=np.float32)

    jsparse.explain(train_step, model, optimizer, examples.take(np.arange(size)), log_shares[:size])
    for _ in (progress := tqdm(range(epochs), desc="training", unit="epoch")):
        batches = rng.permutation(count)[: count // size * size].reshape(-1, size)
        losses = [train_step(model, optimizer, examples.take(x), log_shares[x]) for x in batches]
        progress.set_postfix(loss=np.mean(losses))


def in_order_of_time(table: pd.DataFrame) -> Examples:
    """An example for each rating, by user and then by time."""
    users, films = (pd.factorize(table[x])[0].astype(np.int32) for x in ("user", "item"))
    # Ties fall at random, since the file's order, by film, would give the next one away.
    ties = np.random.default_rng(0).permutation(len(table))
    order = np.lexsort((ties, table["timestamp"], users))
    users, films = users[order], films[order]
    earlier = np.arange(len(table))[:, None] - np.arange(1, HISTORY + 1)
    is_own = earlier >= np.searchsorted(users, users)[:, None]
    return Examples(users, np.where(is_own, films[earlier.clip(0)], -1), films)


def split_off_last(examples: Examples) -> tuple[Examples, Examples]:
    """All but each user's last example, and those. A user's only example is not held out."""
    is_last = np.append(np.diff(examples.users) != 0, True) & (examples.histories[:, 0] >= 0)
    return examples.take(~is_last), examples.take(is_last)


def count_hits(scores: np.ndarray, held_out: Examples, seen: Examples) -> int:
    """How many held-out films are among the top ones that their user has not rated yet."""
    scores = np.array(scores, np.float32)
    own = scores[np.arange(len(scores)), held_out.films]
    rated = seen.take(np.isin(seen.users, held_out.users))
    scores[np.searchsorted(held_out.users, rated.users), rated.films] = -np.inf
    ranks = scores.shape[1] - (scores < own[:, None]).sum(axis=1)  # Ties and NaN count against it.
    return int((ranks <= TOP).sum())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratings", type=Path, help="a CSV file like MovieLens's, with timestamps")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--validate",
        action="store_true",
        help="for tuning: drop the last films, score the previous",
    )
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error("--epochs must be 1 or more")
    try:
        table = read_ratings(args.ratings, with_time=True) if args.ratings else load_movielens()
    except ValueError as error:
        raise SystemExit(error) from None

    examples = in_order_of_time(table)
    num_films = int(examples.films.max()) + 1
    seen, held_out = split_off_last(split_off_last(examples)[0] if args.validate else examples)
    with_history = seen.take(seen.histories[:, 0] >= 0)
    if not len(with_history.films):
        raise SystemExit("No user has enough ratings to train on some and hold one out.")
    print(f"{len(table):,} ratings of {num_films:,} films; {len(held_out.films):,} are held out")

    model = TwoTowers(num_films, nnx.Rngs(args.seed))
    train(model, with_history, args.epochs, args.seed)

    model.eval()
    popularity, hits = np.bincount(seen.films, minlength=num_films), np.zeros(2)
    count = len(held_out.films)
    for rows in np.array_split(np.arange(count), -(-count // 1024)):
        some = held_out.take(rows)
        scores = nnx.jit(TwoTowers.__call__)(model, some.histories, np.arange(num_films))
        hits += [count_hits(x, some, seen) for x in (scores, np.tile(popularity, (len(rows), 1)))]
    print(f"recall at {TOP}: {hits[0] / count:.3f} (popularity gives {hits[1] / count:.3f})")


if __name__ == "__main__":
    main()
