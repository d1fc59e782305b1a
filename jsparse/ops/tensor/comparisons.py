"""`==`, `!=`, `<` and their like, which compare values as SciPy's do."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.capacity import compact, fit
from jsparse._core.checks import as_operand, is_any_sparse, require_same_shape, require_sparse
from jsparse._core.dtypes import is_narrow_integer
from jsparse._core.failures import guard
from jsparse._core.indexing import computed_at_once, is_concrete
from jsparse._core.known_patterns import keeps_constants
from jsparse._core.round_sizes import at_round_sizes
from jsparse._core.slices import IndexedSlices
from jsparse._core.strings import is_text
from jsparse._core.tensor import SparseTensor
from jsparse.ops.tensor.dense import from_dense, to_dense
from jsparse.ops.tensor.elementwise import of_groups, paired
from jsparse.ops.tensor.ordering import sum_duplicates

Relation = Callable[[Any, Any], Any]

# `==`, `<=` and `>=` of two tensors take a slot for nearly every position, but no more than this.
_MOST_POSITIONS = 2**24
_OPPOSITES = "Use the opposite comparison, such as != for ==, or compare jsparse.to_dense(tensor)."


def comparison(relation: Relation) -> Callable[[SparseTensor, Any], SparseTensor | Array]:
    """The operator for a relation from Python's `operator` module.

    With a scalar or a tensor it gives a boolean tensor whose entries are all true, and with a dense
    array a dense array.
    """

    def compare(tensor: SparseTensor, other: Any) -> SparseTensor | Array:
        if not isinstance(tensor.values, Array | np.ndarray):  # A tree of axes or of shardings.
            return NotImplemented
        if (is_text(tensor) and other is not None) or is_text(other):
            raise TypeError(
                "A SparseTensor of strings cannot be compared. Compare its values, as in "
                "tensor.with_values(tensor.values == 'word')."
            )
        if not _has_values(other):
            return NotImplemented
        require_sparse(tensor, "the compared tensor")
        with computed_at_once(other):
            other = as_operand(other, "the other operand")
        if isinstance(other, SparseTensor):
            require_same_shape(tensor, other, "the compared tensor", "the other operand")
            holds_at_zeros = relation(0, 0)
        elif other.ndim:
            return _densely(relation, tensor, other)
        elif is_concrete(other):
            holds_at_zeros = relation(0, np.asarray(other))
        else:
            return _with_traced_scalar(relation, tensor, other)
        if not holds_at_zeros:
            return _sparsely(relation, tensor, other)
        if not isinstance(other, SparseTensor) or math.prod(tensor.shape) > _MOST_POSITIONS:
            raise ValueError(
                f"Zeros satisfy this comparison, so it is true at most of the positions of shape "
                f"{tensor.shape}, and its result would be dense. {_OPPOSITES}"
            )
        return from_dense(_densely(relation, tensor, other))

    return compare


def refuse_comparison(slices: IndexedSlices, other: object) -> bool:
    """`==` and `!=` of `IndexedSlices`, for which Python would compare identities."""
    if not (_has_values(other) and _has_values(slices._leaves[1])):
        return NotImplemented
    raise TypeError(
        "IndexedSlices cannot be compared. Compare jsparse.to_dense(slices), or for the touched "
        "rows jsparse.coalesce(slices).values."
    )


def truth(tensor: SparseTensor) -> bool:
    """`bool(tensor)`. A comparison's result must not pass for true in an `if`."""
    if getattr(tensor.values, "dtype", None) != bool:
        return True
    if math.prod(tensor.shape) != 1:
        raise ValueError(
            f"The truth of a boolean SparseTensor of shape {tensor.shape} is ambiguous. For any, "
            "use jsparse.reduce_sum(tensor) > 0; for equal tensors, reduce_sum(a != b) == 0."
        )
    return bool(to_dense(tensor).any())


def _has_values(x: object) -> bool:
    kinds = Array | np.ndarray | np.generic | list | tuple | numbers.Number | IndexedSlices
    return isinstance(x, kinds) or is_any_sparse(x)


def _with_traced_scalar(relation: Relation, tensor: SparseTensor, scalar: Array) -> SparseTensor:
    def message(value: np.ndarray) -> str:
        return (
            f"Zeros satisfy the comparison with the traced scalar {value}, but the result has "
            f"slots only for the tensor's entries. {_OPPOSITES}"
        )

    result = _sparsely(relation, tensor, scalar)
    return guard(result, relation(jnp.zeros_like(scalar), scalar), "raise", message, scalar)


def _sparsely(
    relation: Relation, tensor: SparseTensor, other: SparseTensor | Array
) -> SparseTensor:
    result, count = _at_entries(relation, tensor, other)
    return fit(result, count, None, bound=math.prod(tensor.shape))


@at_round_sizes("entries", any_shape=True)
@keeps_constants
@jax.jit(static_argnums=0)
def _at_entries(
    relation: Relation, tensor: SparseTensor, other: SparseTensor | Array
) -> tuple[SparseTensor, Array]:
    if isinstance(other, SparseTensor):
        tensor, other = _comparable(tensor), _comparable(other)
        groups, left, right = paired(tensor, other)
        if _differ_in_sign(tensor.dtype, other.dtype):
            left, right = left.astype(tensor.dtype), right.astype(other.dtype)
        result = of_groups(groups, _related(relation, left, right), tensor.shape)
    else:
        summed, _ = sum_duplicates(_comparable(tensor))
        result = summed.with_values(_related(relation, summed.values, other))
    return compact(result, result.values)


@at_round_sizes("dense")
@jax.jit(static_argnums=0)
def _densely(relation: Relation, tensor: SparseTensor, other: SparseTensor | Array) -> Array:
    other = to_dense(_comparable(other)) if isinstance(other, SparseTensor) else other
    return _related(relation, to_dense(_comparable(tensor)), other)


def _comparable(tensor: SparseTensor) -> SparseTensor:
    """Narrow integers as int32, which holds their sums, and the negative numbers that they meet."""
    return tensor.astype(np.int32) if is_narrow_integer(tensor.dtype) else tensor


def _differ_in_sign(first: np.dtype, second: np.dtype) -> bool:
    """Whether one is signed and one unsigned, so that promotion may wrap large numbers around."""
    return {first.kind, second.kind} == {"i", "u"}


def _related(relation: Relation, values: Array, other: Array) -> Array:
    other = other.astype(np.int32) if is_narrow_integer(other.dtype) else other
    if not _differ_in_sign(values.dtype, other.dtype):
        return relation(values, other)
    unsigned = f"uint{8 * max(values.dtype.itemsize, other.dtype.itemsize)}"
    by_size = relation(values.astype(unsigned), other.astype(unsigned))
    return jnp.where((values < 0) | (other < 0), relation(other < 0, values < 0), by_size)
