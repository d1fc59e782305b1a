import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jsparse
from jsparse import Unigrams

from helpers import assert_close

KEY = jax.random.key(0)
CLASSES = 70
COUNTS = np.where(np.arange(CLASSES) % 7 == 3, 0, np.arange(CLASSES) % 11 + 1.0)


def log_uniform(ids, range_max):
    return np.log1p(1 / (ids + 1.0)) / np.log(range_max + 1.0)


SAMPLERS = {
    "uniform": (jsparse.uniform_candidate_sampler, np.full(CLASSES, 1 / CLASSES)),
    "log-uniform": (
        jsparse.log_uniform_candidate_sampler,
        log_uniform(np.arange(CLASSES), CLASSES),
    ),
    "unigram": (
        functools.partial(jsparse.fixed_unigram_candidate_sampler, unigrams=COUNTS),
        COUNTS / COUNTS.sum(),
    ),
}


def assert_drawn_from(bins, probabilities):
    observed = np.bincount(bins, minlength=len(probabilities))
    is_possible = probabilities > 0
    assert not observed[~is_possible].any()
    expected = len(bins) * probabilities[is_possible]
    assert scipy.stats.chisquare(observed[is_possible], expected).pvalue > 1e-3


@pytest.mark.parametrize("name", SAMPLERS)
def test_distribution_and_expected_counts(name):
    sampler, p = SAMPLERS[name]
    drawn = sampler([[0, 69], [3, -1]], 2, 50_000, False, CLASSES, key=KEY)
    sampled = np.asarray(drawn.sampled_candidates)
    assert_drawn_from(sampled, p)
    assert_close(drawn.sampled_expected_count, 50_000 * p[sampled])
    assert_close(drawn.true_expected_count, 50_000 * np.array([[p[0], p[69]], [p[3], 0]]))


def test_distinct_draws_are_those_of_rejection_sampling(rng):
    sampler, p = SAMPLERS["log-uniform"]
    size, repeats = 20, 2000
    draw = jax.vmap(lambda key: sampler(np.arange(CLASSES), 1, size, True, CLASSES, key=key))
    sampled, expected, _ = map(np.asarray, jax.jit(draw)(jax.random.split(KEY, repeats)))
    assert all(len(set(row)) == size for row in sampled)

    streams = rng.choice(CLASSES, (repeats, 400), p=p)
    firsts = np.array([np.sort(np.unique(x, return_index=True)[1])[:size] for x in streams])
    theirs = np.take_along_axis(streams, firsts, axis=1)
    for columns in (0, -1, slice(None)):
        table = [np.bincount(x[:, columns].ravel(), minlength=CLASSES) for x in (sampled, theirs)]
        assert scipy.stats.chi2_contingency(table).pvalue > 1e-3
    expected = expected[~np.isclose(expected[:, -1], size * p[-1], 1e-4)]  # Those with a repeat.
    tries = np.log1p(-expected[:, -1]) / np.log1p(-p[-1])
    assert_close(tries, tries.round(), 1e-4)
    assert scipy.stats.ttest_ind(tries, firsts[:, -1] + 1).pvalue > 1e-3
    assert_close(expected, 1 - (1 - p) ** tries.round()[:, None])


def test_all_classes_can_be_drawn_over_several_rounds(implementation):
    drawn = jsparse.uniform_candidate_sampler([0], 1, 200, True, 200, key=KEY)
    assert sorted(drawn.sampled_candidates.tolist()) == list(range(200))
    assert drawn.true_expected_count[0] > 1 - (199 / 200) ** 400  # A round has 400 draws.


def test_a_search_without_repeats_counts_as_drawing_with_replacement():
    drawn = jsparse.uniform_candidate_sampler([0], 1, 3, True, 10**6, key=KEY)
    assert_close(drawn.sampled_expected_count * 10**6, np.full(3, 3))


@pytest.mark.parametrize("range_max", [3_000_001, 2**31 - 1])
def test_log_uniform_reaches_every_large_class(range_max):
    drawn = jsparse.log_uniform_candidate_sampler([0], 1, 400_000, False, range_max, key=KEY)
    sampled = np.asarray(drawn.sampled_candidates)
    assert sampled.min() == 0 and sampled.max() < range_max
    edges = np.unique(np.geomspace(1, range_max + 1, 150).round())
    shares = np.diff(np.log(edges)) / np.log(range_max + 1)
    assert_drawn_from(np.digitize(sampled + 1.0, edges) - 1, shares)
    assert_drawn_from(sampled[sampled > range_max // 4] % 16, np.full(16, 1 / 16))


def test_unigrams_with_distortion_and_reserved_ids():
    unigrams = Unigrams.from_counts(COUNTS[2:], distortion=0.75, num_reserved_ids=2)
    assert_close(unigrams.weights, np.r_[0, 0, COUNTS[2:] ** 0.75])
    flat = Unigrams.from_counts(COUNTS[2:], distortion=0.0, num_reserved_ids=2)
    assert_close(flat.weights, np.r_[0, 0, COUNTS[2:] > 0])


def test_a_search_for_classes_that_cannot_be_drawn_ends():
    def draw(counts):
        return jsparse.fixed_unigram_candidate_sampler([0], 1, 2, True, 3, unigrams=counts, key=KEY)

    drawn = jax.jit(draw)(jnp.array([0.0, 5.0, 0.0]))
    assert drawn.sampled_candidates.tolist() == [1, -1]
    assert drawn.sampled_expected_count.tolist() == [1, 0]
    with pytest.raises(ValueError, match="only 1 classes"):
        draw([0, 5, 0])


def learn(unigrams, classes, size=50_000, unique=False):
    return jsparse.learned_unigram_candidate_sampler(
        classes, 1, size, unique, unigrams.num_classes, unigrams=unigrams, key=KEY
    )


def test_learned_sampler_draws_from_the_batches_before(rng):
    unigrams, counts = Unigrams.from_counts(np.ones(CLASSES)), np.ones(CLASSES)
    for _ in range(3):
        classes = np.r_[rng.integers(30, 40, 50), 69, -1, CLASSES].astype(np.int32)
        drawn, unigrams = jax.jit(learn)(unigrams, classes)
        assert_drawn_from(np.asarray(drawn.sampled_candidates), counts / counts.sum())
        counts += np.bincount(classes[:-2])
        assert_close(unigrams.weights, counts)
    assert_close(unigrams, Unigrams.from_counts(counts))


def test_learned_sampler_updates_in_place():
    def temporary_bytes(classes):
        unigrams = jax.eval_shape(Unigrams.from_counts, jax.ShapeDtypeStruct((classes,), "float32"))
        step = jax.jit(functools.partial(learn, size=8, unique=True), donate_argnums=0)
        compiled = step.lower(unigrams, np.zeros(4, np.int32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(10**7) < 10**6


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([[1, 2]], 1, 2, False, 5), ValueError, "num_true"),
        (([5], 1, 2, False, 5), IndexError, "holds 5"),
        (([1], 1, 6, True, 5), ValueError, "6 distinct classes from 5"),
        (([1], 1, 0, False, 5), ValueError, "must be positive"),
        (([1], 1, 2, False, 2**31), ValueError, "does not fit in the int32"),
        (([1.0], 1, 2, False, 5), TypeError, "must hold integers"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jsparse.uniform_candidate_sampler(*arguments, key=KEY)


@pytest.mark.parametrize("counts", [[1, -1], [0, 0], [1, np.nan], [1, np.inf], [], [[1]]])
def test_bad_counts(counts):
    with pytest.raises(ValueError, match="The counts"):
        Unigrams.from_counts(counts)


def test_unigrams_must_cover_the_range():
    with pytest.raises(ValueError, match="70 classes, but `range_max` is 71"):
        SAMPLERS["unigram"][0]([1], 1, 2, False, CLASSES + 1, key=KEY)
