"""Hides a gradient's ids or coordinates in an opaque dtype, on which arithmetic raises.

optax treats every leaf of a gradient as a number, and would scale and clip plain integers. JAX's
errors show the dtype's name, so that name says what to do.
"""

import functools
from collections.abc import Callable
from typing import Literal, NoReturn

import jax
import numpy as np
from jax import Array, lax
from jax.extend.random import define_prng_impl

from jsparse._core.aliases import PyTree
from jsparse._core.host import is_on_host, on_host, xp
from jsparse._core.indexing import PADDING

Contents = Literal["IndexedSlices ids", "SparseTensor coordinates"]

REMEDY = (
    "wrap the whole optax transformation in jsparse.train.lazy, take norms with "
    "jsparse.train.global_norm, and give jax.tree.map an is_leaf for this type"
)


def _refuse(*args: object) -> NoReturn:
    raise TypeError("These are the ids of a sparse gradient, not a random key.")


@functools.cache
def _key_impl(contents: Contents, words: int) -> PyTree:
    """Key dtypes are the only opaque ones that JAX offers.

    These hold an int32 or an int64 twice, which gives them the size of one of JAX's own keys. They
    bear its name too, because Orbax stores the name and can restore no other. Errors show the tag.
    """
    return define_prng_impl(
        key_shape=(words,),
        seed=_refuse,
        split=_refuse,
        random_bits=_refuse,
        fold_in=_refuse,
        name="threefry2x32" if words == 2 else "rbg",
        tag=f"{contents}{'' if words == 2 else ', 64-bit'}, not numbers: {REMEDY}",
    )


def _wrap(words: Array, contents: Contents) -> Array:
    return jax.random.wrap_key_data(words, impl=_key_impl(contents, words.shape[-1]))


def seal(ids: Array, contents: Contents) -> Array:
    return _wrap(_as_words(ids), contents)


@on_host
@jax.jit
def _as_words(ids: Array) -> Array:
    # Offset, so that a tree of zeros is all padding.
    words = _reinterpreted(ids - PADDING, np.uint32)
    words = words[..., None] if words.ndim == ids.ndim else words
    return xp.concatenate([words, words], axis=-1)


def unseal(sealed: Array) -> Array:
    return _as_ids(jax.random.key_data(sealed))


@on_host
@jax.jit
def _as_ids(words: Array) -> Array:
    if words.shape[-1] == 2:
        return _reinterpreted(words[..., 0], np.int32) + PADDING
    return _reinterpreted(words[..., :2], np.int64) + PADDING


def _reinterpreted(x: Array, dtype: type[np.integer]) -> Array:
    """The same bits. The last axis holds the two halves of a 64-bit integer."""
    if not is_on_host():
        return lax.bitcast_convert_type(x, dtype)
    bits = (x if dtype == np.int64 else x[..., None]).copy().view(dtype)
    return bits[..., 0] if bits.shape[-1] == 1 else bits


def is_sealed(leaf: object) -> bool:
    # The first test is the quick one, and settles it for plain arrays.
    return not isinstance(getattr(leaf, "dtype", None), np.dtype) and isinstance(leaf, Array)


def resealed(leaf: PyTree, contents: Contents) -> PyTree:
    """A leaf from a checkpoint or an older pickle has another dtype of keys, and gets ours back."""
    is_foreign = is_sealed(leaf) and REMEDY not in leaf.dtype.name
    return _wrap(jax.random.key_data(leaf), contents) if is_foreign else leaf


def _explaining(inherited: Callable[..., Array]) -> Callable[..., Array]:
    def method(keys: Array, *args: object, **kwargs: object) -> Array:
        if REMEDY in keys.dtype.name:
            raise TypeError(f"This leaf holds {keys.dtype.name.removeprefix('key<')[:-1]}.")
        return inherited(keys, *args, **kwargs)

    return method


def _explain_missing_methods() -> None:
    """Outside `jit`, norms, casts and sums of the leaves call methods that arrays of keys lack.

    JAX's error then names no remedy. Other keys than ours go on raising that one.
    """
    for cls in (x for x in Array.__subclasses__() if x.__name__ == "PRNGKeyArray"):
        for name in ("__array__", "astype", "conj", "max", "mean", "min", "real", "sum"):
            old = getattr(cls, name)
            new = property(_explaining(old.__get__)) if name == "real" else _explaining(old)
            setattr(cls, name, new)


_explain_missing_methods()
