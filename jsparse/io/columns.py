"""Arrow columns, and so those of Parquet, CSV and pandas, as tensors."""

import numpy as np

from jsparse._core.aliases import ArrowArray
from jsparse._core.extras import require
from jsparse._core.tensor import SparseTensor
from jsparse.io.host import host_tensor, positions_in_runs
from jsparse.io.strings import Items, as_arrow, hash_bucket
from jsparse.io.vocabulary import Vocabulary


def from_arrow(
    column: Items, *, num_buckets: int | None = None, vocabulary: Vocabulary | None = None
) -> SparseTensor:
    """Makes a `[rows, longest]` tensor of bags from one column.

    A row of a list column is a bag, and each further level of lists adds an axis. A row of a
    string or number column is a bag of one. Nulls and empty lists are empty bags, and a null
    inside a list is left out. An integer that JAX's dtype would truncate is refused.

    Args:
        column: An Arrow array, or what `pyarrow.array` takes, such as a pandas Series or lists.
        num_buckets: Turns the strings or integers into ids with `hash_bucket`.
        vocabulary: Turns them into ids with this vocabulary.

    Examples:
        >>> bags = jsparse.io.from_arrow([[7, 2], None, [5]])
        >>> bags.shape, bags.indices.tolist(), bags.values.tolist()
        ((3, 2), [[0, 0], [0, 1], [2, 0]], [7, 2, 5])
    """
    if num_buckets is not None and vocabulary is not None:
        raise ValueError("Pass `num_buckets` or `vocabulary`, but not both.")
    pa = require("pyarrow")
    items: ArrowArray = as_arrow(column, "column")
    coordinates, shape = [np.arange(len(items), dtype=np.int32)], [len(items)]
    while hasattr(items, "value_lengths"):
        lengths = items.value_lengths().fill_null(0).to_numpy().astype(np.int64)
        coordinates = [*(np.repeat(x, lengths) for x in coordinates), positions_in_runs(lengths)]
        shape.append(lengths.max(initial=0))
        items = as_arrow(items.flatten(), "column")
    if len(shape) == 1:
        coordinates.append(np.zeros(len(items), np.int32))
        shape.append(1)
    indices = np.stack(coordinates, axis=1)
    if items.null_count:
        indices, items = indices[np.asarray(items.is_valid())], items.drop_null()
    if num_buckets is not None:
        values = hash_bucket(items, num_buckets)
    elif vocabulary is not None:
        values = vocabulary.lookup(items)
    elif pa.types.is_null(items.type):
        values = np.zeros(0, np.int32)
    elif pa.types.is_nested(items.type) or any(
        is_kind(items.type) for is_kind in (pa.types.is_temporal, pa.types.is_decimal)
    ):
        raise TypeError(
            f"`column` holds {items.type}, but must hold numbers, strings or lists of them. "
            "Cast it, or pass one of its fields."
        )
    else:
        values = items.to_numpy(zero_copy_only=False)
    return host_tensor(indices, values, shape, "column")
