"""Candidate samplers: a few classes to stand for all of them, with their expected counts."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import ArrayLike, DTypeLike
from jsparse._core.capacity import true_positions
from jsparse._core.checks import as_ids, as_size
from jsparse._core.dependencies import after
from jsparse._core.indexing import PADDING, in_range, is_concrete, take_rows
from jsparse._core.mesh import whole
from jsparse.kernels.group.kernel import group
from jsparse.ops.sampling import unigrams as tree
from jsparse.ops.sampling.unigrams import Unigrams

# The search for distinct classes goes in rounds, and ends even if too few can be drawn.
_FEWEST_DRAWS_A_ROUND = 256
_MOST_ROUNDS = 1024
# A log-uniform draw takes this many leading bits from a float32, and the rest uniformly.
_LEADING_BITS = 10


class Candidates(NamedTuple):
    """What a sampler returns, and the sampled losses take as `sampled_values`."""

    sampled_candidates: Array
    """`[num_sampled]` classes, which the whole batch shares."""
    true_expected_count: Array
    """How often each true class is expected among the candidates, in the shape of the classes."""
    sampled_expected_count: Array
    """`[num_sampled]`: the same for each candidate."""


def uniform_candidate_sampler(
    true_classes: ArrayLike,
    num_true: int,
    num_sampled: int,
    unique: bool,
    range_max: int,
    *,
    key: Array,
) -> Candidates:
    """Draws classes that are all equally likely.

    Args:
        true_classes: `[batch, num_true]` ids, or `[batch]` if `num_true` is 1. A negative one is
            padding, with an expected count of zero.
        num_true: The number of true classes of an example.
        num_sampled: The number of candidates.
        unique: Whether to draw until there are `num_sampled` distinct classes. After `n` draws, a
            class of probability `p` then has the expected count `1 - (1 - p)**n`. Otherwise it has
            `num_sampled * p`.
        range_max: The number of classes.
        key: A random key.

    Examples:
        >>> drawn = jsparse.uniform_candidate_sampler([[3]], 1, 2, False, 8, key=jax.random.key(0))
        >>> print(drawn.sampled_candidates.shape, drawn.true_expected_count)
        (2,) [[0.25]]
    """
    classes = _checked(true_classes, num_true, num_sampled, unique, range_max)
    return _sample_uniform(key, classes, int(num_sampled), bool(unique), int(range_max))


def log_uniform_candidate_sampler(
    true_classes: ArrayLike,
    num_true: int,
    num_sampled: int,
    unique: bool,
    range_max: int,
    *,
    key: Array,
) -> Candidates:
    """Draws class `c` with probability `log((c + 2) / (c + 1)) / log(range_max + 1)`.

    This is close to Zipf's law, so it suits classes that are sorted by falling frequency. For the
    arguments see `uniform_candidate_sampler`.

    Examples:
        >>> key = jax.random.key(0)
        >>> print(jsparse.log_uniform_candidate_sampler([0], 1, 1, False, 3, key=key)[1].round(2))
        [0.5]
    """
    classes = _checked(true_classes, num_true, num_sampled, unique, range_max)
    return _sample_log_uniform(key, classes, int(num_sampled), bool(unique), int(range_max))


def fixed_unigram_candidate_sampler(
    true_classes: ArrayLike,
    num_true: int,
    num_sampled: int,
    unique: bool,
    range_max: int,
    *,
    unigrams: Unigrams | ArrayLike,
    key: Array,
) -> Candidates:
    """Draws classes in proportion to given weights.

    `unigrams` is a `Unigrams`, or `[range_max]` counts, which are then prepared on every call. If
    2,000 times `num_sampled` draws give too few distinct classes, the remaining candidates
    are -1, which the losses ignore. For the other arguments see `uniform_candidate_sampler`.

    Examples:
        >>> unigrams, key = jsparse.Unigrams.from_counts([0, 5, 0]), jax.random.key(0)
        >>> sampler = jsparse.fixed_unigram_candidate_sampler
        >>> print(sampler([1], 1, 2, False, 3, unigrams=unigrams, key=key).sampled_candidates)
        [1 1]
    """
    classes = _checked(true_classes, num_true, num_sampled, unique, range_max)
    unigrams = _as_unigrams(unigrams, range_max, num_sampled if unique else 0)
    return _sample_unigrams(key, classes, int(num_sampled), bool(unique), unigrams)


def learned_unigram_candidate_sampler(
    true_classes: ArrayLike,
    num_true: int,
    num_sampled: int,
    unique: bool,
    range_max: int,
    *,
    unigrams: Unigrams | ArrayLike,
    key: Array,
) -> tuple[Candidates, Unigrams]:
    """Draws classes in proportion to how often they have been true, then counts this batch.

    It is `fixed_unigram_candidate_sampler`, but also returns the `unigrams` for the next call.
    Start them from ones. They are updated in place inside a `jit` that donates them.

    Examples:
        >>> unigrams, key = jsparse.Unigrams.from_counts(jnp.ones(3)), jax.random.key(0)
        >>> sampler = jsparse.learned_unigram_candidate_sampler
        >>> drawn, unigrams = sampler([2, 2], 1, 2, False, 3, unigrams=unigrams, key=key)
        >>> print(unigrams.weights)
        [1. 1. 3.]
    """
    classes = _checked(true_classes, num_true, num_sampled, unique, range_max)
    unigrams = _as_unigrams(unigrams, range_max, num_sampled if unique else 0)
    return _sample_and_count(key, classes, int(num_sampled), bool(unique), unigrams)


def require_true_classes(classes: Array, num_true: int, name: str) -> None:
    """Raises unless the shape is `[batch, num_true]`, or `[batch]` for one."""
    if classes.ndim not in (1, 2) or math.prod(classes.shape[1:]) != num_true or num_true < 1:
        raise ValueError(
            f"`{name}` has shape {classes.shape} and `num_true` is {num_true}, but the shape must "
            "be [batch, num_true], with num_true at least 1. Pad shorter rows with -1."
        )


def _checked(
    classes: ArrayLike, num_true: int, num_sampled: int, unique: bool, range_max: int
) -> Array:
    num_sampled, range_max = as_size(num_sampled, "num_sampled"), as_size(range_max, "range_max")
    if 0 in (num_sampled, range_max) or (unique and num_sampled > range_max):
        raise ValueError(
            f"Cannot draw `num_sampled`={num_sampled} {'distinct ' * bool(unique)}classes from "
            f"{range_max}. Both must be positive, and there must be enough classes."
        )
    classes = as_ids(classes, range_max, "true_classes", "`range_max`")
    require_true_classes(classes, num_true, "true_classes")
    if range_max > np.iinfo(classes.dtype).max:
        raise ValueError(
            f"`range_max` is {range_max}, which does not fit in the {classes.dtype} of "
            "`true_classes`. Use int64, with jax.config.update('jax_enable_x64', True)."
        )
    return classes


def _as_unigrams(data: Unigrams | ArrayLike, range_max: int, num_distinct: int) -> Unigrams:
    unigrams = data if isinstance(data, Unigrams) else Unigrams.from_counts(data)
    if unigrams.num_classes != range_max:
        raise ValueError(
            f"`unigrams` has {unigrams.num_classes} classes, but `range_max` is {range_max}. "
            "They must be equal; reserved ids count too."
        )
    if num_distinct and is_concrete(unigrams):
        possible = np.count_nonzero(np.asarray(unigrams.levels[0]))
        if possible < num_distinct:
            raise ValueError(
                f"`num_sampled` is {num_distinct}, but only {possible} classes of `unigrams` have "
                "a weight. Draw fewer, or pass unique=False."
            )
    return unigrams


@jax.jit(static_argnums=(2, 3, 4))
def _sample_uniform(key: Array, classes: Array, size: int, unique: bool, bound: int) -> Candidates:
    def draw(key: Array, count: int) -> Array:
        return jax.random.randint(key, (count,), 0, bound, classes.dtype)

    def probabilities(ids: Array) -> Array:
        return jnp.full_like(ids, 1 / bound, np.float32)

    return _sample(draw, probabilities, key, classes, size, unique, bound)


@jax.jit(static_argnums=(2, 3, 4))
def _sample_log_uniform(
    key: Array, classes: Array, size: int, unique: bool, bound: int
) -> Candidates:
    def probabilities(ids: Array) -> Array:
        return jnp.log1p(1 / (ids.astype(np.float32) + 1)) / math.log(bound + 1)

    draw = functools.partial(_draw_log_uniform, bound, classes.dtype)
    return _sample(draw, probabilities, key, classes, size, unique, bound)


def _draw_log_uniform(bound: int, dtype: DTypeLike, key: Array, count: int) -> Array:
    """Draws `class + 1` in stages, since one float32 cannot reach each of a million classes."""
    float_key, integer_key = jax.random.split(key)
    coarse, fine = jax.random.uniform(float_key, (2, count), np.float32)
    span = math.log2(bound + 1)
    octave = jnp.minimum(jnp.floor(coarse * span), bound.bit_length() - 1)
    kept = jnp.minimum(octave, _LEADING_BITS).astype(dtype)
    mantissa = jnp.exp2(fine * jnp.minimum(1, span - octave))
    leading = (mantissa * (1 << kept).astype(np.float32)).astype(dtype)
    shift = octave.astype(dtype) - kept
    first = (jnp.minimum(leading, bound >> shift) << shift) - 1
    length = jnp.minimum(1 << shift, bound - first)
    return first + jax.random.randint(integer_key, (count,), 0, length, dtype)


@jax.jit(static_argnums=(2, 3))
def _sample_unigrams(
    key: Array, classes: Array, size: int, unique: bool, unigrams: Unigrams
) -> Candidates:
    def draw(key: Array, count: int) -> Array:
        return tree.draw(unigrams, key, count).astype(classes.dtype)

    probabilities = functools.partial(tree.probabilities, unigrams)
    return _sample(draw, probabilities, key, whole(classes), size, unique, unigrams.num_classes)


@jax.jit(static_argnums=(2, 3))
def _sample_and_count(
    key: Array, classes: Array, size: int, unique: bool, unigrams: Unigrams
) -> tuple[Candidates, Unigrams]:
    drawn = _sample_unigrams(key, classes, size, unique, unigrams)
    reads = (drawn.true_expected_count, drawn.sampled_expected_count)
    return drawn, tree.with_counted(unigrams, after(reads, whole(classes).ravel()))


def _sample(
    draw: Callable[[Array, int], Array],
    probabilities: Callable[[Array], Array],
    key: Array,
    classes: Array,
    size: int,
    unique: bool,
    bound: int,
) -> Candidates:
    if unique:
        sampled, tries = _draw_distinct(draw, key, size, bound, classes.dtype)
    else:
        sampled, tries = draw(key, size), jnp.float32(size)

    def expected_count(ids: Array) -> Array:
        p = jnp.where(in_range(ids, bound), probabilities(ids), 0)
        if not unique:
            return size * p
        # As in TensorFlow, a search that met no repeat counts as drawing with replacement.
        return jnp.where(tries == size, size * p, -jnp.expm1(tries * jnp.log1p(-p)))

    return Candidates(sampled, expected_count(classes), expected_count(sampled))


def _draw_distinct(
    draw: Callable[[Array, int], Array], key: Array, size: int, bound: int, dtype: DTypeLike
) -> tuple[Array, Array]:
    """The first `size` distinct classes of a stream of draws, and how many draws that took."""
    count = max(2 * size, _FEWEST_DRAWS_A_ROUND)

    def is_short(carry: tuple[Array, Array, Array]) -> Array:
        rounds, found, _ = carry
        return (found[-1] < 0) & (rounds < _MOST_ROUNDS)

    def draw_more(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rounds, found, tries = carry
        stream = jnp.concatenate([found, draw(jax.random.fold_in(key, rounds), count)])
        groups = group(stream[:, None], (bound,))
        starts_run = jnp.diff(groups.numbers, prepend=PADDING) > 0
        is_first = jnp.zeros_like(starts_run).at[groups.order].set(starts_run)
        firsts = true_positions(is_first, size)
        used = jnp.where(firsts[-1] < 0, count, firsts[-1] + 1 - size)
        return rounds + 1, take_rows(stream, firsts, PADDING), tries + used.astype(tries.dtype)

    start = (jnp.int32(0), jnp.full(size, PADDING, dtype), jnp.float32(0))
    return lax.while_loop(is_short, draw_more, start)[1:]
