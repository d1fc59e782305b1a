"""Sums the terms of a sparse gradient by id."""

import jax.numpy as jnp
import numpy as np

from jsparse._core.aliases import DTypeLike
from jsparse._core.indexing import PADDING, take_rows
from jsparse._core.slices import RowTerms
from jsparse.kernels.group.kernel import Groups
from jsparse.kernels.products.kernel import spmm
from jsparse.kernels.products.pattern import Pattern


def sum_terms(
    terms: RowTerms, groups: Groups, size: int, dtype: DTypeLike | None = None
) -> RowTerms:
    """The first `size` distinct ids with their sums, then padding. `groups` are the ids'."""
    _, values, sources, weights = terms
    pattern = Pattern(
        groups.numbers, groups.order if sources is None else take_rows(sources, groups.order)
    )
    weights = None if weights is None else take_rows(weights, groups.order)
    ids = take_rows(groups.distinct_keys()[:, 0], jnp.arange(size, dtype=np.int32), PADDING)
    return RowTerms(ids, spmm(weights, values, pattern, size, dtype))
