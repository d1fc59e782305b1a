import jax
import numpy as np
import pytest

import jsparse

from helpers import assert_close, messy_tensor
from tables.quantized_cases import decoded, random_table


@pytest.mark.parametrize("bits", [8, 4])
def test_pooling_at_every_kind_of_width(bits, implementation, rng):
    widths = [1, 2, 5, 16, 47, 64, 531] if implementation == "native" else [5]
    tables = [random_table(rng, 9, width, bits) for width in widths]
    ids = rng.integers(-1, 10, (3, 1100), np.int32)  # Long enough to be summed in pieces.
    tensor = messy_tensor(rng, (5, 4), 30)
    bags = tensor.with_values(rng.integers(-1, 10, tensor.capacity, np.int32))

    @jax.jit
    def pooled(table, ids, bags, weights):
        return (
            jsparse.embedding_lookup_sparse(table, ids),
            jsparse.embedding_lookup_sparse(table, bags, weights, "sum"),
        )

    for table in tables:
        rows = np.vstack([decoded(table), np.zeros(table.shape[1])])
        means = rows[ids].sum(axis=1) / (ids >= 0).sum(axis=1, keepdims=True)
        sums, slots = np.zeros((5, table.shape[1])), np.flatnonzero(tensor.entry_mask())
        terms = rows[np.asarray(bags.values)] * np.asarray(tensor.values)[:, None]
        np.add.at(sums, np.asarray(tensor.indices)[slots, 0], terms[slots])
        assert_close(pooled(table, ids, bags, tensor.values), (means, sums))
