"""Reads the arrays of `jax.experimental.sparse`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.indexing import as_indices, computed_at_once, is_concrete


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


def _entries(matrix: Any) -> tuple[Array, Array]:
    flat = _as_bcoo(matrix).update_layout(n_batch=0, n_dense=0, on_inefficient=None)
    # BCOO counts negative coordinates from the end.
    indices = as_indices(flat.indices, "matrix.indices")
    ends = as_indices(np.array([flat.shape]), "matrix.shape").astype(indices.dtype)
    return jnp.where(indices < 0, indices + ends, indices), flat.data


def _as_bcoo(matrix: Any) -> Any:
    from jax.experimental import sparse

    match matrix:
        case sparse.BCSR():
            return matrix.to_bcoo()
        case sparse.CSR():
            parts = matrix.data, matrix.indices, matrix.indptr
            return sparse.BCSR(parts, shape=matrix.shape).to_bcoo()
        case sparse.CSC():
            return _as_bcoo(matrix.T).T
        case sparse.COO():
            indices = jnp.stack([matrix.row, matrix.col], axis=1)
            return sparse.BCOO((matrix.data, indices), shape=matrix.shape)
    return matrix
