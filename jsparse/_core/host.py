"""Runs a function on NumPy arrays where nothing is traced, so that a new size compiles nothing.

Such a function is written once, with `xp` in place of `jnp`. It only moves slots and does exact
arithmetic. One that needs a kernel runs at a round size instead; see `round_sizes.py`.
"""

import contextvars
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from jsparse._core.aliases import DTypeLike, PyTree, Scalar, Shape

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# To fetch more elements than this from an accelerator on each call costs more than to compile.
_MOST_FETCHED = 2**20
# XLA reads an array in place if it starts at a multiple of this many bytes.
ALIGNMENT = 64
_NUMPY_TYPES = (np.ndarray, np.generic)

with jax.core.eval_context():
    _NO_TRACE = get_opaque_trace_state()

# While a function runs on the host: the arguments that it was given, by the id of their stand-ins.
_originals: contextvars.ContextVar[dict[int, Any] | None] = contextvars.ContextVar(
    "originals", default=None
)
_remembered: dict[int, dict[Hashable, Any]] = {}


def is_on_host() -> bool:
    """Whether the caller is inside `on_host`, and so holds NumPy arrays."""
    return _originals.get() is not None


class _Namespace:
    def __getattr__(self, name: str) -> Any:
        return getattr(np if is_on_host() else jnp, name)


if TYPE_CHECKING:
    xp = jnp
else:
    xp = _Namespace()


def is_eager() -> bool:
    """Whether no `jit`, `grad`, `vmap` or other transformation is at work."""
    return get_opaque_trace_state() == _NO_TRACE


def suits_host(leaves: Iterable[object]) -> bool:
    """Whether NumPy can stand in for these. It has no shardings, weak types or opaque dtypes."""
    return jax.sharding.get_abstract_mesh().empty and all(
        not isinstance(x, jax.core.Tracer)
        and isinstance(x.dtype, np.dtype)
        and _is_on_one_device(x.sharding)
        and not x.weak_type
        and (x.size <= _MOST_FETCHED or next(iter(x.devices())).platform == "cpu")
        for x in leaves
        if isinstance(x, Array)
    )


def _is_on_one_device(sharding: jax.sharding.Sharding) -> bool:
    """Whether it is a `SingleDeviceSharding`, whose name newer JAX deprecates."""
    return sharding.num_devices == 1 and not getattr(getattr(sharding, "mesh", None), "shape", ())


def committed_device(leaves: Iterable[object]) -> jax.sharding.Sharding | None:
    """Where `jit` would put the results of these, if not on the default device."""
    return next((x.sharding for x in leaves if isinstance(x, Array) and x.committed), None)


def on_host(
    function: Callable[Arguments, Result], *, may_stay: bool = False
) -> Callable[Arguments, Result]:
    """Runs the function's own code, without the `jit` around it, on NumPy arrays where it can.

    The results go where `jit` would have put them, unless they `may_stay` on the host and no
    argument is on a device. One call inside another copies nothing.
    """
    plain = inspect.unwrap(function)

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if is_on_host():
            return plain(*args, **kwargs)
        if is_eager():
            leaves, tree = jax.tree.flatten((args, kwargs))
            if suits_host(leaves):
                return _call_with_numpy(plain, tree, leaves, may_stay)
        return function(*args, **kwargs)

    return run


def _call_with_numpy(
    function: Callable[..., Result], tree: Any, leaves: list[Any], may_stay: bool
) -> Result:
    stand_ins = [np.asarray(x) if isinstance(x, Array) else x for x in leaves]
    originals = dict(zip(map(id, stand_ins), leaves, strict=True))
    args, kwargs = tree.unflatten(stand_ins)
    token = _originals.set(originals)
    try:
        with np.errstate(all="ignore"):
            result = function(*args, **kwargs)
    finally:
        _originals.reset(token)
    if may_stay and not any(isinstance(x, Array) for x in leaves):
        return result
    results, tree = jax.tree.flatten(result)
    new = {id(x): x for x in results if isinstance(x, _NUMPY_TYPES) and id(x) not in originals}
    placed = jax.device_put(list(new.values()), committed_device(leaves))
    originals.update(zip(new, placed, strict=True))
    return tree.unflatten([originals.get(id(x), x) for x in results])


def remembered(array: PyTree, key: Hashable, compute: Callable[[], Result]) -> Result:
    """`compute()`, which is kept for as long as the JAX array lives that `array` stands for."""
    original = (_originals.get() or {}).get(id(array))
    if not isinstance(original, Array):  # NumPy's arrays can change.
        return compute()
    if (known := _remembered.get(id(original))) is None:
        known = _remembered[id(original)] = {}
        weakref.finalize(original, _remembered.pop, id(original), None)
    if key not in known:
        known[key] = compute()
    return known[key]


def resized_rows(x: Array, length: int, fill: Scalar = 0) -> Array:
    """The first `length` rows of `x`, with rows of `fill` once those run out."""
    if is_on_host():
        return resized_on_host(x, length, fill)
    widths = [(0, max(0, length - len(x))), *[(0, 0)] * (x.ndim - 1)]
    return jnp.pad(x[:length], widths, constant_values=fill)


def resized_on_host(x: PyTree, length: int, fill: Scalar = 0) -> PyTree:
    """`resized_rows` as a NumPy array, which XLA can read without another copy."""
    x = np.asarray(x)
    if len(x) <= 2 * length <= 2 * len(x):  # A shorter view would keep too much memory alive.
        return x[:length]
    rows = _aligned((length, *x.shape[1:]), x.dtype)
    rows[: len(x)], rows[len(x) :] = x[:length], fill
    return rows


def to_device(x: np.ndarray) -> Array:
    """`jnp.asarray(x)`, which compiles for each shape. Later changes to `x` do not show in it."""
    if not (is_eager() and suits_host(()) and x.dtype.kind in "biufcV"):
        return jnp.asarray(x)
    copy = _aligned(x.shape, jax.dtypes.canonicalize_dtype(x.dtype))
    copy[...] = x
    return jax.device_put(copy)


def _aligned(shape: Shape, dtype: np.dtype) -> np.ndarray:
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


@on_host
def converted(x: Array, dtype: DTypeLike) -> Array:
    """`x.astype(dtype)`, but not from floats to integers, which NumPy does not saturate."""
    return x if is_on_host() and x.dtype == dtype else x.astype(dtype)


@on_host
def ones(length: int, dtype: DTypeLike) -> Array:
    """`jnp.ones`, which would compile for each length."""
    return xp.ones(length, dtype)
