"""Reductions over segments: the rows of an array that share an id."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import ArrayLike, Scalar
from jsparse._core.checks import as_dense, as_fill, as_ids, as_size, require_real
from jsparse._core.dimensions import is_symbolic
from jsparse._core.dtypes import (
    accumulator_dtype,
    float_dtype,
    is_narrow_integer,
    widened_dtype,
    working_dtype,
)
from jsparse._core.implementation import Implementation, use_implementation
from jsparse._core.indexing import along_rows, as_indices, in_range, is_concrete, take_rows
from jsparse.kernels.group.kernel import group
from jsparse.kernels.products.kernel import gather_rows, sum_by_row
from jsparse.ops.embedding.pooling import pool_all


def segment_sum(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """`out[i] = sum(data[segment_ids == i])`. An empty segment gives zero.

    bfloat16 and float16 are summed in float32, and narrow integers widen as in `jnp.sum`. The other
    `segment_*` ops take the same arguments.

    Args:
        data: An array whose shape starts with that of `segment_ids`.
        segment_ids: Integers, in any order. A negative one is padding. A too-large one raises,
            or is ignored if it is traced.
        num_segments: Static. By default the largest id plus one, which is unknown under `jit`.
        implementation: Forces the "xla" or the "native" kernels.

    Examples:
        >>> print(jsparse.segment_sum([1.0, 2.0, 4.0], [2, 0, 2], 3))
        [2. 0. 5.]
    """
    return _reduce(_sum, data, segment_ids, num_segments, implementation)


def segment_mean(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """Each segment's mean; zero for an empty one. See `segment_sum`.

    Examples:
        >>> print(jsparse.segment_mean([2.0, 4.0, 6.0], [0, 0, 2], 3))
        [3. 0. 6.]
    """
    return _reduce(_mean, data, segment_ids, num_segments, implementation)


def segment_sqrt_n(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """Each segment's sum over the root of its size; zero for an empty one. See `segment_sum`.

    Examples:
        >>> print(jsparse.segment_sqrt_n([1.0, 1.0, 1.0, 3.0], [0, 0, 0, 0], 2))
        [3. 0.]
    """
    return _reduce(_sqrt_n, data, segment_ids, num_segments, implementation)


def segment_max(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    implementation: Implementation | None = None,
    fill_value: Scalar | None = None,
) -> Array:
    """Each segment's maximum. Ties share the gradient equally. See `segment_sum`.

    An empty segment gives `fill_value`. By default that is the lowest finite value of the dtype, as
    in TensorFlow, which overflows in a dense layer: pass 0 there.

    Examples:
        >>> print(jsparse.segment_max([1.0, 7.0, 4.0], [1, 0, 1], 3, fill_value=0))
        [7. 4. 0.]
    """
    return _reduce(_max, data, segment_ids, num_segments, implementation, fill_value)


def segment_min(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    implementation: Implementation | None = None,
    fill_value: Scalar | None = None,
) -> Array:
    """Each segment's minimum. Ties share the gradient equally. See `segment_sum`.

    An empty segment gives `fill_value`. By default that is the highest finite value of the dtype,
    as in TensorFlow, which overflows in a dense layer: pass 0 there.

    Examples:
        >>> print(jsparse.segment_min([1.0, 7.0, 4.0], [1, 0, 1], 2))
        [7. 1.]
    """
    return _reduce(_min, data, segment_ids, num_segments, implementation, fill_value)


def segment_prod(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """Each segment's product; one for an empty one. Differentiable at zeros. See `segment_sum`.

    Examples:
        >>> print(jsparse.segment_prod([2.0, 7.0, 4.0], [2, 0, 2], 3))
        [7. 1. 8.]
    """
    return _reduce(_prod, data, segment_ids, num_segments, implementation)


def segment_logsumexp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    implementation: Implementation | None = None,
    fill_value: Scalar | None = None,
) -> Array:
    """Each segment's `log(sum(exp(x)))`, without overflow. See `segment_sum`.

    An empty segment gives `fill_value`, by default -inf.

    Examples:
        >>> print(jsparse.segment_logsumexp([1000.0, -1000.0], [0, 0], 2))
        [1000.  -inf]
    """
    return _reduce(_logsumexp, data, segment_ids, num_segments, implementation, fill_value)


def segment_softmax(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """The softmax within each segment, in the shape of `data`. See `segment_sum`.

    Padding, and a segment that is all -inf, give zeros.

    Examples:
        >>> print(jsparse.segment_softmax([3.0, 9.0, 3.0], [0, 1, 0], 2))
        [0.5 1.  0.5]
    """
    data = as_dense(data, "data")
    return _reduce(_softmax, data, segment_ids, num_segments, implementation).reshape(data.shape)


def as_segments(segment_ids: ArrayLike, num_segments: int | None) -> tuple[Array, int]:
    """The checked ids, and their number of segments."""
    if num_segments is not None:
        count = as_size(num_segments, "num_segments")
    elif is_concrete(segment_ids):
        as_indices(segment_ids, "segment_ids")
        count = max(0, int(np.max(segment_ids)) + 1) if np.size(segment_ids) else 0
    else:
        raise ValueError(
            "`segment_ids` is traced, so the number of segments is unknown. Pass num_segments."
        )
    return as_ids(segment_ids, count, "segment_ids", "num_segments"), count


def _reduce(
    reduction: Callable[..., Array],
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None,
    implementation: Implementation | None,
    fill_value: Scalar | None = None,
) -> Array:
    data = as_dense(data, "data")
    ids, count = as_segments(segment_ids, num_segments)
    if data.shape[: ids.ndim] != ids.shape:
        raise ValueError(
            f"`data` has shape {data.shape}, which must start with the shape of `segment_ids`, "
            f"{ids.shape}: one id for each row."
        )
    with use_implementation(implementation):
        result = _reduce_flattened(reduction, data, ids, count)
        if fill_value is None:
            return result
        return _filled(result, ids, as_fill(fill_value, result.dtype, "fill_value"))


@jax.jit(static_argnums=(0, 3))
def _reduce_flattened(
    reduction: Callable[..., Array], data: Array, ids: Array, count: int
) -> Array:
    return reduction(data.reshape(ids.size, *data.shape[ids.ndim :]), ids.reshape(ids.size), count)


def _pooled(combiner: str, data: Array, ids: Array, count: int) -> Array:
    return pool_all(data, ids, None, count, combiner)


_sum, _mean, _sqrt_n = (functools.partial(_pooled, name) for name in ("sum", "mean", "sqrtn"))


def segment_extreme(data: Array, ids: Array, count: int, largest: bool, empty: Scalar) -> Array:
    """Each segment's maximum or minimum, or `empty` if it has no rows."""
    require_real(data, "data")
    return _filled(_extreme(data, ids, count, largest), ids, jnp.asarray(empty, data.dtype))


@jax.jit
def _filled(segments: Array, ids: Array, fill: Array) -> Array:
    """`fill` in place of the segments that no id names."""
    sizes = sum_by_row(jnp.ones(ids.size, np.float32), ids.ravel(), segments.shape[0])
    return jnp.where(along_rows(sizes > 0, segments), segments, fill)


def _limits(dtype: np.dtype) -> tuple[Scalar, Scalar]:
    if dtype == bool:
        return False, True
    info = jnp.finfo(dtype) if jnp.issubdtype(dtype, jnp.inexact) else jnp.iinfo(dtype)
    return info.min, info.max


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _extreme(data: Array, ids: Array, count: int, largest: bool) -> Array:
    is_float = jnp.issubdtype(data.dtype, jnp.floating)
    lowest, highest = (-math.inf, math.inf) if is_float else _limits(data.dtype)
    # Padding goes to a spare segment, since checkify would report a dropped id.
    start = jnp.full((count + 1, *data.shape[1:]), lowest if largest else highest, data.dtype)
    at = start.at[jnp.where(in_range(ids, count), ids, count)]
    return (at.max if largest else at.min)(data, mode="promise_in_bounds")[:count]


@_extreme.defjvp
def _extreme_jvp(
    count: int, largest: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (data, ids), tangent = primals, tangents[0]
    extremes = _extreme(data, ids, count, largest)
    if not jnp.issubdtype(data.dtype, jnp.floating):
        return extremes, np.zeros(extremes.shape, jax.dtypes.float0)  # type: ignore[return-value]
    dtype = accumulator_dtype(data.dtype)
    is_tied = data == take_rows(extremes, ids)
    ties = sum_by_row(is_tied.astype(dtype), ids, count)
    total = sum_by_row(jnp.where(is_tied, tangent, 0), ids, count, dtype)
    return extremes, (total / jnp.maximum(ties, 1)).astype(data.dtype)


def _max(data: Array, ids: Array, count: int) -> Array:
    return segment_extreme(data, ids, count, True, _limits(data.dtype)[0])


def _min(data: Array, ids: Array, count: int) -> Array:
    return segment_extreme(data, ids, count, False, _limits(data.dtype)[1])


def _prod(data: Array, ids: Array, count: int) -> Array:
    """A scan over the sorted rows. It never divides, so every derivative holds at zeros."""
    if is_narrow_integer(data.dtype):
        data = data.astype(widened_dtype(data.dtype))
    if data.shape[0] == 0:
        return jnp.ones((count, *data.shape[1:]), data.dtype)
    groups = group(ids[:, None], (count,))
    order = jnp.where(groups.numbers >= 0, groups.order, -1)
    factors = take_rows(data.astype(accumulator_dtype(data.dtype)), order, 1)
    running = _running_products(groups.numbers, factors)
    keys = groups.distinct_keys()[:, 0]
    last = jnp.full(count + 1, -1, np.int32).at[jnp.where(keys >= 0, keys, count)]
    return take_rows(running, last.set(groups.starts[1:] - 1)[:count], 1).astype(data.dtype)


def _running_products(numbers: Array, factors: Array) -> Array:
    """Each row times those before it that have the same number."""

    def multiply(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        is_same = along_rows(left[0] == right[0], left[1])
        return right[0], jnp.where(is_same, left[1], jnp.ones_like(left[1])) * right[1]

    def doubled(power: Array, running: Array) -> Array:
        earlier = jnp.arange(numbers.shape[0], dtype=np.int32) - (1 << power)
        left = take_rows(numbers, earlier), take_rows(running, earlier, 1)
        return multiply(left, (numbers, running))[1]

    if is_symbolic(numbers.shape[0]):  # JAX's scan must know its length.
        return lax.fori_loop(np.int32(0), np.int32(31), doubled, factors)
    return lax.associative_scan(multiply, (numbers, factors))[1]


def _shifted_exponentials(data: Array, ids: Array, count: int) -> tuple[Array, Array, Array]:
    """`exp(data - shift)`, its sum in each segment, and each segment's shift."""
    require_real(data, "data")
    data = data.astype(working_dtype(data.dtype))
    data = jnp.where(along_rows(in_range(ids, count), data), data, -math.inf)
    shift = _extreme(lax.stop_gradient(data), ids, count, True)
    shift = lax.stop_gradient(jnp.where(jnp.isfinite(shift), shift, 0))
    exponentials = jnp.exp(data - take_rows(shift, ids))
    return exponentials, sum_by_row(exponentials, ids, count), shift


def _logsumexp(data: Array, ids: Array, count: int) -> Array:
    _, sums, shift = _shifted_exponentials(data, ids, count)
    logs = jnp.log(jnp.where(sums == 0, 1, sums)) + shift
    return jnp.where(sums == 0, -math.inf, logs).astype(float_dtype(data.dtype))


def _softmax(data: Array, ids: Array, count: int) -> Array:
    exponentials, sums, _ = _shifted_exponentials(data, ids, count)
    sums = gather_rows(sums, ids)
    return (exponentials / jnp.where(sums == 0, 1, sums)).astype(float_dtype(data.dtype))
