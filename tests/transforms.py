"""Puts a function through `jit`, `vmap`, both derivative modes and lowering for a TPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np

import jsparse

from helpers import assert_close, random_values
from lowering import lowered_for_tpu

_STEP = 2e-3
_WIDE_RESULT = re.compile(r"^.* = .*tensor<(?:\d+x)*(?:i|ui|f)64>$", re.MULTILINE)


def check_transforms(function, examples, rng, *, lowers_for_tpu=True, loops_follow_data=False):
    """`examples` holds two tuples of arguments, with equal shapes and dtypes.

    The function must be smooth at them, and have no host callback: pass `on_error="nan"`.
    Padding in the arguments may hold NaN. The values are compared between transforms only.
    """
    tree = jax.tree.structure(examples[0])
    examples = [jax.tree.leaves(example) for example in examples]
    reals = [[np.asarray(x) if _is_real(x) else None for x in leaves] for leaves in examples]
    others = [[None if _is_real(x) else x for x in leaves] for leaves in examples]
    direction = jax.tree.map(lambda x: random_values(rng, x.shape, x.dtype), reals[0])

    def call(reals, others):
        leaves = [x if real is None else real for real, x in zip(reals, others, strict=True)]
        return _without_padding(function(*jax.tree.unflatten(tree, leaves)))

    plain = jax.jit(call)
    expected = [plain(*example) for example in zip(reals, others, strict=True)]
    weights = [random_values(rng, x.shape, x.dtype) for x in _reals_of(expected[0])]

    def score(result):
        return sum((w * x).sum() for w, x in zip(weights, _reals_of(result), strict=True))

    def with_derivatives(reals, others):
        if not (weights and jax.tree.leaves(direction)):
            return call(reals, others), None, None

        def scored(reals):
            result = call(reals, others)
            return score(result), result

        _, slope, result = jax.jvp(scored, (reals,), (direction,), has_aux=True)
        return result, slope, jax.grad(scored, has_aux=True)(reals)[0]

    @jax.jit
    def mapped(reals, others):
        return jax.vmap(with_derivatives)(*(jax.tree.map(_stack, *x) for x in (reals, others)))

    results, slopes, gradients = jax.device_get(mapped(reals, others))
    for k, example in enumerate(reals):
        assert_close(jax.tree.map(lambda x, k=k: x[k], results), expected[k], 1e-4)
        if slopes is None:
            continue
        ahead, behind = (
            score(jax.device_get(plain(_moved(example, direction, step), others[k])))
            for step in (_STEP, -_STEP)
        )
        assert_close(slopes[k], (ahead - behind) / (2 * _STEP), 1e-2)
        pairs = zip(jax.tree.leaves(gradients), jax.tree.leaves(direction), strict=True)
        assert_close(sum(np.vdot(gradient[k], x) for gradient, x in pairs), slopes[k], 1e-4)
    if lowers_for_tpu:
        with jax.threefry_partitionable(False):  # JAX's own generator then counts in 32 bits too.
            text = lowered_for_tpu(mapped, reals, others, loops_follow_data=loops_follow_data)
        assert not _WIDE_RESULT.findall(text)


def _is_real(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def _reals_of(tree):
    return list(filter(_is_real, jax.tree.leaves(tree)))


def _stack(*arrays):
    return jnp.stack(arrays)


def _moved(point, direction, step):
    return jax.tree.map(lambda x, change: x + np.asarray(step * change, x.dtype), point, direction)


def _without_padding(result):
    """Arrays in place of the sparse types, with nothing left of what padding holds."""

    def arrays(x):
        if isinstance(x, jsparse.IndexedSlices):
            return jsparse.to_dense(x)
        if isinstance(x, jsparse.SparseTensor):
            return x.indices, jnp.where(x.entry_mask(), x.values, jnp.zeros_like(x.values))
        return x

    sparse = (jsparse.SparseTensor, jsparse.IndexedSlices)
    return jax.tree.map(arrays, result, is_leaf=lambda x: isinstance(x, sparse))
