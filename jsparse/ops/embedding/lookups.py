"""Embedding lookups, plain and pooled."""

import math
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import ArrayLike, Scalar, Shape
from jsparse._core.checks import as_dense, as_ids, as_sparse, ids_of, is_any_sparse, require_choice
from jsparse._core.dtypes import accumulator_dtype, float_dtype
from jsparse._core.implementation import Implementation, use_implementation
from jsparse._core.indexing import PADDING, flatten_coordinates, is_concrete
from jsparse._core.mesh import axes_of, gathered_for, split_as, split_like
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.pool.combiners import Combiner
from jsparse.kernels.pool.kernel import Bags
from jsparse.kernels.products.kernel import sum_by_row
from jsparse.ops.embedding.pooling import pool, pool_all, pool_in_one_pass
from jsparse.ops.embedding.table import Table, TableLike, as_table
from jsparse.ops.tensor.alignment import aligned_values

_HEIGHT = "the table's number of rows"


def embedding_lookup(
    params: TableLike,
    ids: ArrayLike,
    max_norm: Scalar | None = None,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """`params[ids]`, where a negative id is padding and reads as zero.

    Args:
        params: The table, `[rows, ...]`.
        ids: Integers of any shape. A too-large one raises; if it is traced, it reads as zero and
            gets no gradient, and `checkify.index_checks` reports it.
        max_norm: Rows with a larger L2 norm are scaled down to it. The table does not change.
        implementation: Forces the "xla" or the "native" kernels.

    Examples:
        >>> print(jsparse.embedding_lookup(jnp.array([1.0, 2.0, 4.0]), [2, -1, 0]))
        [4. 0. 1.]
    """
    table = as_table(params, "params")
    _check_max_norm(max_norm)
    with use_implementation(implementation):
        return _lookup(table, as_ids(ids, table.shape[0], "ids", _HEIGHT), max_norm)


def embedding_lookup_sparse(
    params: TableLike,
    sp_ids: SparseTensor | ArrayLike,
    sp_weights: ArrayLike | SparseTensor | None = None,
    combiner: Combiner | None = None,
    max_norm: Scalar | None = None,
    allow_fast_lookup: bool = False,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """Looks up bags of ids, and combines each bag into one row.

    The result is `[*sp_ids.shape[:-1], *params.shape[1:]]`, in the table's dtype; narrow floats
    are summed in float32, and narrow integers widen as in `jnp.sum`. An empty bag gives zeros. The
    table and the weights are differentiable, and under `jsparse.grad` the table's gradient is an
    `IndexedSlices`.

    Args:
        params: The table, `[rows, ...]`.
        sp_ids: A tensor of ids, or an array of ids that is padded with -1, which is the quickest.
            The last axis runs along a bag. Each slot counts alone. A negative id is padding; for a
            too-large one see `embedding_lookup`.
        sp_weights: For an array, an array of the same shape. For a tensor, a vector with one weight
            a slot, or a tensor that has each id's weight at the id's coordinates. An id without a
            weight raises; if it is traced, its weight is zero.
        combiner: "sum"; "mean" (the default), which divides by the sum of the weights; or "sqrtn",
            which divides by the root of the sum of their squares. A zero divisor gives zeros.
        max_norm: Rows with a larger L2 norm are scaled down to it before they are combined.
        allow_fast_lookup: Has no effect.
        implementation: Forces the "xla" or the "native" kernels.

    Examples:
        >>> bags = jsparse.SparseTensor.from_lists([[0, 2], [], [1]])
        >>> print(jsparse.embedding_lookup_sparse(jnp.array([1.0, 2.0, 4.0]), bags))
        [2.5 0.  2. ]
        >>> padded = jnp.array([[0, 2], [-1, -1], [1, -1]])
        >>> print(jsparse.embedding_lookup_sparse(jnp.array([1.0, 2.0, 4.0]), padded))
        [2.5 0.  2. ]
    """
    table = as_table(params, "params")
    _check_max_norm(max_norm)
    with use_implementation(implementation):
        bags, weights = checked_bags(table, sp_ids, "sp_ids", sp_weights, "sp_weights")
        return _lookup_bags(table, bags, weights, max_norm, None, _as_combiner(combiner), False)


def safe_embedding_lookup_sparse(
    embedding_weights: TableLike,
    sparse_ids: SparseTensor | ArrayLike,
    sparse_weights: ArrayLike | SparseTensor | None = None,
    combiner: Combiner | None = "mean",
    default_id: ArrayLike | None = None,
    max_norm: Scalar | None = None,
    allow_fast_lookup: bool = False,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """`embedding_lookup_sparse`, with a default row for empty bags.

    Unless the combiner is "sum", it also drops the ids whose weight is not positive. A bag that is
    then empty gives the row `default_id`, or zeros if that is None.

    Examples:
        >>> bags = jsparse.SparseTensor.from_lists([[2, -1], []])
        >>> table = jnp.array([1.0, 2.0, 4.0])
        >>> print(jsparse.safe_embedding_lookup_sparse(table, bags, default_id=1))
        [4. 2.]
    """
    table = as_table(embedding_weights, "embedding_weights")
    _check_max_norm(max_norm)
    if default_id is not None:
        default_id = as_ids(default_id, table.shape[0], "default_id", _HEIGHT)
        if default_id.ndim:
            raise ValueError(f"`default_id` has shape {default_id.shape}, but must be a scalar.")
    combiner = _as_combiner(combiner)
    with use_implementation(implementation):
        bags, weights = checked_bags(
            table, sparse_ids, "sparse_ids", sparse_weights, "sparse_weights"
        )
        return _lookup_bags(table, bags, weights, max_norm, default_id, combiner, combiner != "sum")


def _check_max_norm(max_norm: Scalar | None) -> None:
    if max_norm is not None and is_concrete(max_norm) and not (np.asarray(max_norm) >= 0).all():
        raise ValueError(
            f"`max_norm` is {max_norm}, but must be zero or more. For no limit, pass None."
        )


def _as_combiner(combiner: Combiner | None) -> Combiner:
    combiner = "mean" if combiner is None else combiner
    require_choice(combiner, get_args(Combiner), "combiner")
    return combiner


def checked_bags(
    table: Table | jax.ShapeDtypeStruct,
    bags: SparseTensor | ArrayLike,
    name: str,
    weights: ArrayLike | SparseTensor | None,
    weights_name: str,
) -> tuple[SparseTensor | Array, Array | None]:
    """The bags and a weight for each slot. Reads only the table's shape and dtype."""
    checked: SparseTensor | Array
    if is_any_sparse(bags):
        bags = as_sparse(bags, name)
        checked = bags.with_values(ids_of(bags, table.shape[0], name, _HEIGHT))
        if bags.ndim == 0:
            raise ValueError(f"`{name}` is a scalar, but must have the shape [batch, length].")
    elif (checked := as_ids(bags, table.shape[0], name, _HEIGHT)).ndim < 2:
        raise ValueError(
            f"`{name}` has shape {checked.shape}, but must be [batch, length]. For one id an "
            "example use embedding_lookup; for one bag, pass ids[None]."
        )
    if weights is None:
        return checked, None
    if isinstance(bags, SparseTensor):
        values = aligned_values(weights, weights_name, bags, name)
    else:
        values = weights_like(checked.shape, weights, weights_name)
    if not jnp.issubdtype(table.dtype, jnp.inexact) and jnp.issubdtype(values.dtype, jnp.inexact):
        raise TypeError(
            f"`{weights_name}` has dtype {values.dtype}, but the table has {table.dtype}. "
            "Convert the table to floats."
        )
    return checked, values


def weights_like(shape: Shape, weights: ArrayLike | SparseTensor, name: str) -> Array:
    """The weights of an array of ids."""
    if (array := as_dense(weights, name)).shape != shape:
        raise ValueError(f"`{name}` has shape {array.shape}, but the ids have {shape}.")
    return array


@jax.jit
def _lookup(table: Table, ids: Array, max_norm: Scalar | None) -> Array:
    rows = split_as(table.read_rows(ids), *axes_of(ids))
    if max_norm is None:
        return rows
    dtype = float_dtype(table.dtype)
    rows = rows.astype(accumulator_dtype(dtype))
    squares = jnp.sum((rows * rows.conj()).real, tuple(range(ids.ndim, rows.ndim)), keepdims=True)
    is_long = squares > max_norm * max_norm
    scale = jnp.where(is_long, max_norm / jnp.sqrt(jnp.where(is_long, squares, 1)), 1)
    return (rows * scale.astype(rows.dtype)).astype(dtype)


@jax.jit(static_argnums=(5, 6))
def _lookup_bags(
    table: Table,
    given: SparseTensor | Array,
    weights: Array | None,
    max_norm: Scalar | None,
    default_id: Array | None,
    combiner: str,
    needs_positive_weights: bool,
) -> Array:
    batch = given.shape[:-1]
    num_bags = math.prod(batch)
    is_plain = max_norm is None and default_id is None
    if is_plain and (as_given := _as_matrix(given, weights, needs_positive_weights)) is not None:
        pooled = pool_in_one_pass(table, as_given, (num_bags, given.shape[-1]), combiner)
        if pooled is not None:
            return pooled.reshape(*batch, *table.shape[1:])
    tensor = given
    if not isinstance(tensor, SparseTensor):
        tensor, weights = SparseTensor.from_padded(tensor), jax.tree.map(_flat, weights)
    ids = tensor.values
    is_entry = tensor.entry_mask() & (ids >= 0)
    if needs_positive_weights and weights is not None:
        is_entry &= weights > 0
    bags = jnp.where(is_entry, flatten_coordinates(tensor.indices[:, :-1], batch), PADDING)
    if max_norm is None:
        # Gathered here, or the lookup and the update would each do it.
        bags = gathered_for(table, bags)
        pooled = pool(table, ids, bags, weights, num_bags, combiner)
    else:
        rows = _lookup(table, jnp.where(is_entry, ids, PADDING), max_norm)
        pooled = pool_all(rows, bags, weights, num_bags, combiner)
    pooled = split_as(pooled)
    if default_id is not None:
        is_empty = sum_by_row(jnp.ones(bags.shape, np.float32), bags, num_bags) == 0
        defaults = _lookup(table, jnp.where(is_empty, default_id, PADDING), max_norm)
        pooled += defaults.astype(pooled.dtype)
    pooled = pooled.reshape(*batch, *table.shape[1:])
    return split_like(pooled, ids) if batch else pooled


def _flat(array: Array) -> Array:
    return split_as(array, axes_of(array)[0]).ravel()


def _as_matrix(
    given: SparseTensor | Array, weights: Array | None, needs_positive_weights: bool
) -> Bags | None:
    """The slots as they are, unless their bags have yet to be numbered."""
    if not isinstance(given, SparseTensor):
        bags = Bags(_flat(given), None, jax.tree.map(_flat, weights))
    elif given.ndim == 2:
        bags = Bags(given.values, given.indices, weights)
    else:
        return None
    if needs_positive_weights and bags.weights is not None:
        return bags._replace(ids=jnp.where(bags.weights > 0, bags.ids, PADDING))
    return bags
