"""`IndexedSlices`: some rows of an array, which is what a table's gradient is."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn, Self, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey

from jsparse._core.aliases import ArrayLike, DTypeLike, PyTree, Scalar, Shape
from jsparse._core.dimensions import as_shape
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.host import on_host, xp
from jsparse._core.indexing import (
    along_rows,
    as_array,
    as_indices,
    in_range,
    is_concrete,
    read_rows,
    take_rows,
)
from jsparse._core.seals import REMEDY, Contents, resealed, seal, unseal
from jsparse._core.tensor import SparseTensor

_IDS: Contents = "IndexedSlices ids"


class RowTerms(NamedTuple):
    """The sum, over slots k, of `weights[k] * values[sources[k]]` placed at row `ids[k]`.

    A pooled lookup's gradient has one row of `values` for each bag, not for each id.
    """

    ids: Array
    values: Array
    sources: Array | None = None  # None: slot k reads row k. In range wherever the id is.
    weights: Array | None = None  # None: all ones. Of the values' accumulator dtype.

    def expanded(self) -> Array:
        """One row of values for each slot."""
        rows = self.values if self.sources is None else take_rows(self.values, self.sources)
        if self.weights is None:
            return rows
        return (rows.astype(self.weights.dtype) * along_rows(self.weights, rows)).astype(rows.dtype)

    def rows_at(self, slots: Array, dtype: DTypeLike) -> Array:
        """The terms of these slots, computed in `dtype`. Those of padding hold anything."""
        sources = slots if self.sources is None else read_rows(self.sources, slots)
        rows = read_rows(self.values, sources).astype(dtype)
        if self.weights is None:
            return rows
        return rows * along_rows(read_rows(self.weights, slots), rows)


def concatenate_terms(parts: Sequence[RowTerms]) -> RowTerms:
    """The sum of several `RowTerms`."""
    if len(parts) == 1:
        return parts[0]
    ids = jnp.concatenate([part.ids.astype(_widest([p.ids for p in parts])) for part in parts])
    dtype = _widest([part.values for part in parts])
    values = jnp.concatenate([part.values.astype(dtype) for part in parts])
    sources = weights = None
    if any(part.sources is not None for part in parts):
        first_rows = np.cumsum([0] + [len(part.values) for part in parts]).tolist()
        own = [jnp.arange(len(p.ids)) if p.sources is None else p.sources for p in parts]
        sources = jnp.concatenate(
            [x.astype(ids.dtype) + first for x, first in zip(own, first_rows, strict=False)]
        )
    if any(part.weights is not None for part in parts):
        own = [jnp.ones(len(p.ids)) if p.weights is None else p.weights for p in parts]
        weights = jnp.concatenate([x.astype(accumulator_dtype(dtype)) for x in own])
    return RowTerms(ids, values, sources, weights)


def _widest(arrays: list[Array]) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*arrays)


class _NamedWithRemedy(type):
    """JAX's errors about trees that differ, and about arguments that are no arrays, show this."""

    def __repr__(cls) -> str:
        return f"<class 'jsparse.IndexedSlices', which is no array: {REMEDY}>"


@jax.tree_util.register_pytree_with_keys_class
class IndexedSlices(metaclass=_NamedWithRemedy):
    """An array that is zero but for some rows: `dense[indices[k]] += values[k]`.

    Ids may repeat, and then add. An id out of range, by convention -1, is padding. Slices can be
    added to each other or to a dense array, negated, and multiplied or divided by a scalar.

    As a pytree it hides its ids in an opaque dtype, so arithmetic through `jax.tree.map` or optax
    raises an error rather than changing the ids. Wrap optax in `jsparse.train.lazy`, and map with
    `is_leaf=lambda x: isinstance(x, jsparse.IndexedSlices)`.

    Args:
        values: `[capacity, *dense_shape[1:]]`.
        indices: `[capacity]` ids of rows.
        dense_shape: The shape of the whole array, which is static.

    Examples:
        >>> g = jsparse.IndexedSlices([1.0, 2.0], [1, 1], (3,))
        >>> print(jsparse.to_dense(g + 10 * g))
        [ 0. 33.  0.]
    """

    dense_shape: Shape
    # The sealed ids, values, sources, weights and unit. Scaling every float leaf would scale
    # values and weights both; it scales the unit as well, which the weights are divided by.
    _leaves: tuple[PyTree, ...]

    # `jsparse.ops` attaches this, which adds slices to an array of the sum's dtype.
    _added_to: Callable[[Array], Array]
    # An array, and its sum with these slices, if whoever made them has computed that too.
    _known_sum: tuple[Array, Array] | None = None
    # Both serve `jsparse.train.branches`: the gradient that these slices were made from, and what
    # may put equal slices in their place when they are flattened.
    _origin: "IndexedSlices | None" = None
    _flattened_as: "Callable[[IndexedSlices], IndexedSlices] | None" = None
    # Whether an optimiser returned these, and whether `jsparse.train.ema` has taken them for the
    # only rows that are about to move.
    _is_update: bool = False
    _is_averaged: bool = False

    __array_ufunc__ = None

    def __init__(self, values: ArrayLike, indices: ArrayLike, dense_shape: Sequence[int]) -> None:
        shape = as_shape(dense_shape)
        ids, values = as_indices(indices, "indices"), as_array(values, "values")
        if not shape or ids.ndim != 1 or values.shape != (*ids.shape, *shape[1:]):
            raise ValueError(
                f"`values` has shape {values.shape} and `indices` has shape {ids.shape}, but "
                f"dense_shape {shape} needs [capacity, *dense_shape[1:]] and [capacity]."
            )
        is_host_data = not isinstance(indices, Array) and is_concrete(indices)
        if is_host_data and len(ids) and (largest := np.max(indices)) >= shape[0]:
            raise ValueError(
                f"`indices` holds {largest}, but dense_shape {shape} has only {shape[0]} rows. "
                "Enlarge dense_shape, or write padding as -1."
            )
        vars(self).update(dense_shape=shape, _leaves=(seal(ids, _IDS), values, None, None, None))

    @classmethod
    def _from_terms(cls, terms: RowTerms, dense_shape: Shape) -> Self:
        unit = None if terms.weights is None else jnp.ones((), terms.weights.dtype)
        return cls.tree_unflatten(dense_shape, (seal(terms.ids, _IDS), *terms[1:], unit))

    @property
    def _terms(self) -> RowTerms:
        sealed, values, sources, weights, unit = self._leaves
        if weights is not None:
            weights = _per_unit(weights, unit, accumulator_dtype(values.dtype))
        return RowTerms(unseal(sealed), values, sources, weights)

    @property
    def indices(self) -> Array:
        """`[capacity]` ids of rows."""
        return unseal(self._leaves[0])

    @property
    def values(self) -> Array:
        """`[capacity, *dense_shape[1:]]`. A pooled lookup's gradient computes these on demand."""
        terms = self._terms
        if terms.sources is None and terms.weights is None:
            return terms.values
        expand: Callable[[RowTerms], Array] = functools.partial(
            _expand, num_rows=self.dense_shape[0]
        )
        for _ in terms.ids.shape[:-1]:
            expand = jax.vmap(expand)
        return expand(terms)

    @property
    def shape(self) -> Shape:
        """The same as `dense_shape`."""
        return self.dense_shape

    @property
    def ndim(self) -> int:
        """The rank of the whole array."""
        return len(self.dense_shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values."""
        return self._leaves[1].dtype

    @property
    def capacity(self) -> int:
        """The number of slots, padding included."""
        return self._leaves[0].shape[-1]

    def _map_values(self, linear: Callable[[Array], Array]) -> Self:
        sealed, values, *rest = self._leaves
        mapped = self.tree_unflatten(self.dense_shape, (sealed, linear(values), *rest))
        vars(mapped).update(_is_update=self._is_update, _is_averaged=self._is_averaged)
        return mapped

    def __neg__(self) -> Self:
        return self._map_values(jnp.negative)

    def __mul__(self, scalar: Scalar) -> Self:
        return self._map_values(lambda values: values * _require_scalar(scalar))

    __rmul__ = __mul__

    def __truediv__(self, scalar: Scalar) -> Self:
        return self._map_values(lambda values: values / _require_scalar(scalar))

    @overload
    def __add__(self, other: Self | int) -> Self: ...
    @overload
    def __add__(self, other: Array) -> Array: ...
    def __add__(self, other: "IndexedSlices | Array | int") -> "IndexedSlices | Array":
        if isinstance(other, int) and other == 0:  # Where `sum` starts.
            return self
        if getattr(other, "shape", None) != self.dense_shape:
            raise ValueError(
                f"Cannot add {type(other).__name__} of shape {getattr(other, 'shape', ())} to "
                f"IndexedSlices of shape {self.dense_shape}: the shapes must be equal."
            )
        if isinstance(other, IndexedSlices):
            return self._from_terms(concatenate_terms([self._terms, other._terms]), self.shape)
        if self._known_sum and self._known_sum[0] is other:
            return self._known_sum[1]
        if self._is_update and not jnp.issubdtype(dtype := jnp.result_type(other), jnp.inexact):
            raise TypeError(  # optax would truncate the sum.
                f"An optimiser's update is added to a table of {dtype}, which cannot be trained. "
                "Store it as floats, and convert it after training."
            )
        return self._added_to(jnp.asarray(other, jnp.result_type(other, self._leaves[1])))

    __radd__ = __add__

    @overload
    def __sub__(self, other: Self) -> Self: ...
    @overload
    def __sub__(self, other: Array) -> Array: ...
    def __sub__(self, other: "IndexedSlices | Array") -> "IndexedSlices | Array":
        return self + -other

    def __rsub__(self, other: Array) -> Array:
        return -self + other

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"IndexedSlices are immutable, so `{name}` cannot be set.")

    def __getstate__(self) -> dict[str, object]:
        return {"dense_shape": self.dense_shape, "_leaves": self._leaves}

    def __setstate__(self, state: dict[str, PyTree]) -> None:
        vars(self).update(vars(self.tree_unflatten(state["dense_shape"], state["_leaves"])))

    if not TYPE_CHECKING:  # Type checkers would take it for an `ArrayLike`.

        def __array__(self, *args: object, **kwargs: object) -> NoReturn:
            raise TypeError(
                "IndexedSlices are never made dense in silence. Call jsparse.to_dense(slices)."
            )

    def __repr__(self) -> str:
        sealed, values = self._leaves[:2]
        if not (getattr(sealed, "ndim", 0) and hasattr(values, "dtype")):
            return f"IndexedSlices({self._leaves!r}, {self.dense_shape})"
        text = f"{self.dtype}{list(self.dense_shape)}, capacity={self.capacity}"
        if isinstance(sealed, Array) and is_concrete(ids := self.indices):
            text += f", indices={np.array2string(np.asarray(ids), threshold=12, separator=', ')}"
        return f"IndexedSlices({text})"

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], Shape]:
        flattened = self._flattened_as(self) if self._flattened_as else self
        return flattened._leaves, self.dense_shape

    def tree_flatten_with_keys(self) -> tuple[tuple[PyTree, ...], Shape]:
        return tuple(zip(_KEYS, self.tree_flatten()[0], strict=True)), self.dense_shape

    @classmethod
    def tree_unflatten(cls, shape: Shape, children: Sequence[PyTree]) -> Self:
        sealed, *rest = children
        slices = object.__new__(cls)
        vars(slices).update(dense_shape=shape, _leaves=(resealed(sealed, _IDS), *rest))
        return slices


_KEYS = tuple(map(GetAttrKey, ("indices", "values", "sources", "weights", "unit")))


def is_slices(x: object) -> bool:
    """For `is_leaf`."""
    return isinstance(x, IndexedSlices)


def is_sparse_or_slices(x: object) -> bool:
    """For `is_leaf`: what a gradient can be besides an array."""
    return isinstance(x, SparseTensor | IndexedSlices)


@on_host
def _per_unit(weights: Array, unit: Array, dtype: np.dtype) -> Array:
    unit = unit[..., None]  # After `vmap` every leaf has leading axes.
    return (weights / xp.where(unit == 0, 1, unit)).astype(dtype)


def _require_scalar(scalar: Scalar) -> Scalar:
    if is_slices(scalar) or jnp.ndim(scalar) != 0:
        raise TypeError(
            "IndexedSlices can only be multiplied or divided by a scalar. For anything else, "
            "sum the duplicate ids with jsparse.coalesce and work on `.values`. An optax "
            "transformation must be inside jsparse.train.lazy."
        )
    return scalar


@jax.jit(static_argnames="num_rows")
def _expand(terms: RowTerms, num_rows: int) -> Array:
    rows = terms.expanded()
    return jnp.where(along_rows(in_range(terms.ids, num_rows), rows), rows, jnp.zeros_like(rows))
