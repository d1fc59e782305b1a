"""Reads and fills the arrays of `jax.experimental.sparse`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import Shape
from jsparse._core.host import on_host, xp
from jsparse._core.indexing import PADDING, all_in_range, as_indices, computed_at_once, is_concrete


def entries_of_jax_sparse(matrix: Any) -> tuple[Array, Array]:
    """`[slots, rank]` coordinates and their values. A concrete pattern stays so under `jit`."""
    from jax.experimental import sparse

    if not isinstance(matrix, sparse.JAXSparse):
        raise TypeError(
            f"`matrix` must be an array of jax.experimental.sparse, but is a "
            f"{type(matrix).__name__}. For SciPy's use from_scipy, and for a dense array "
            "jsparse.from_dense."
        )
    (values, *pattern), tree = jax.tree.flatten(matrix)
    with computed_at_once(matrix):
        indices, flat_values = _entries(matrix)
    if is_concrete(pattern) and not is_concrete(values):
        with computed_at_once():
            zeros = jnp.zeros(values.shape, values.dtype)
            indices, _ = _entries(jax.tree.unflatten(tree, [zeros, *pattern]))
    return indices, flat_values


@on_host
def _entries(matrix: Any) -> tuple[Array, Array]:
    from jax.experimental import sparse

    match matrix:
        case sparse.CSR() | sparse.CSC() | sparse.BCSR(n_batch=0, n_dense=0):
            offsets, others = (as_indices(x, "matrix") for x in (matrix.indptr, matrix.indices))
            axis = int(isinstance(matrix, sparse.CSC))
            return coordinates_of_compressed(offsets, others, axis), matrix.data
        case sparse.COO():
            coordinates = xp.stack([matrix.row, matrix.col], axis=1)
        case _:
            matrix = matrix.to_bcoo() if isinstance(matrix, sparse.BCSR) else matrix
            matrix = matrix.update_layout(n_batch=0, n_dense=0, on_inefficient=None)
            coordinates = matrix.indices
    # BCOO counts negative coordinates from the end.
    indices = as_indices(coordinates, "matrix.indices")
    ends = as_indices(np.array([matrix.shape]), "matrix.shape").astype(indices.dtype)
    return xp.where(indices < 0, indices + ends, indices), matrix.data


@on_host
def coordinates_of_compressed(offsets: Array, others: Array, axis: int) -> Array:
    """`[slots, 2]`, where `offsets` marks off `axis`. The slots past its end are padding."""
    slots = xp.arange(others.shape[0], dtype=offsets.dtype)
    own = xp.searchsorted(offsets[1:], slots, side="right").astype(others.dtype)
    columns = [xp.where(slots < offsets[-1], x, PADDING) for x in (own, others)]
    return xp.stack(columns[::-1] if axis else columns, axis=1)


@on_host
def buffers_of_bcoo(indices: Array, values: Array, shape: Shape) -> tuple[Array, Array]:
    """A tensor's values and coordinates, with the padding that BCOO expects."""
    kept = all_in_range(indices, shape)
    ends = as_indices(np.array([shape]), "dense_shape").astype(indices.dtype)
    return xp.where(kept, values, xp.zeros_like(values)), xp.where(kept[:, None], indices, ends)
