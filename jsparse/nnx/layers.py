"""Layers that take bags of ids, or a `SparseTensor`."""

from collections.abc import Callable, Mapping
from typing import Any, get_args

import numpy as np
from flax import nnx
from jax import Array

from jsparse._core.aliases import ArrayLike, DTypeLike
from jsparse._core.checks import as_dense, require_choice
from jsparse._core.indexing import as_indices
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.pool.combiners import Combiner
from jsparse.ops import embedding_lookup_sparse, sparse_dense_matmul
from jsparse.tables.collection import TableCollection, default_initializer


class EmbeddingBag(nnx.Module):
    """Looks up bags of ids, and combines each into one row; see `embedding_lookup_sparse`.

    Args:
        num_embeddings: The number of rows of the parameter `embedding`.
        features: The width of a row.
        combiner: "sum", "mean" or "sqrtn".
        param_dtype: The dtype of the table, and so of the result.
        embedding_init: By default, normal with a standard deviation of `features ** -0.5`.
        rngs: The source of the initial values.

    Examples:
        >>> from flax import nnx
        >>> layer = jsparse.nnx.EmbeddingBag(1000, 4, rngs=nnx.Rngs(0))
        >>> layer(jnp.array([[3, 7], [5, -1]])).shape
        (2, 4)
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        combiner: Combiner = "mean",
        param_dtype: DTypeLike = np.float32,
        embedding_init: Callable[..., Array] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        require_choice(combiner, get_args(Combiner), "combiner")
        initializer = embedding_init or default_initializer
        shape = (num_embeddings, features)
        self.embedding = nnx.Param(initializer(rngs.params(), shape, param_dtype))
        self.combiner = combiner

    def __call__(
        self, ids: SparseTensor | ArrayLike, weights: SparseTensor | ArrayLike | None = None
    ) -> Array:
        """`ids` is a `SparseTensor`, or `[batch, length]` padded with -1. `weights` is alike."""
        if not isinstance(ids, SparseTensor):
            ids = SparseTensor.from_padded(as_indices(ids, "ids"))
            if weights is not None:
                weights = as_dense(weights, "weights")
                if weights.shape != ids.shape:
                    raise ValueError(
                        f"`weights` has shape {weights.shape}, but `ids` has {ids.shape}."
                    )
                weights = weights.ravel()
        return embedding_lookup_sparse(self.embedding.get_value(), ids, weights, self.combiner)


class EmbeddingCollection(nnx.Module):
    """A `TableCollection`, whose `Tables` are the parameter `tables`.

    Examples:
        >>> from flax import nnx
        >>> from jsparse.train import FeatureConfig, TableCollection, TableConfig
        >>> collection = TableCollection({"item": FeatureConfig(TableConfig(10, 4, name="items"))})
        >>> layer = jsparse.nnx.EmbeddingCollection(collection, rngs=nnx.Rngs(0))
        >>> layer({"item": jnp.array([3, 7])})["item"].shape
        (2, 4)
    """

    def __init__(self, collection: TableCollection, *, rngs: nnx.Rngs) -> None:
        self.collection = collection
        self.tables = nnx.Param(collection.init(rngs.params()))

    def __call__(
        self,
        ids: Mapping[str, SparseTensor | ArrayLike],
        weights: Mapping[str, SparseTensor | ArrayLike] | None = None,
    ) -> dict[str, Array]:
        """See `TableCollection.lookup`."""
        return self.collection.lookup(self.tables.get_value(), ids, weights)


class Linear(nnx.Linear):
    """`nnx.Linear`, with its arguments and parameters, which also takes a `SparseTensor`.

    It then reads only the rows of the kernel that the entries name, and under `grad` the
    kernel's gradient is an `IndexedSlices`.

    Examples:
        >>> from flax import nnx
        >>> layer = jsparse.nnx.Linear(1000, 3, rngs=nnx.Rngs(0))
        >>> layer(jsparse.SparseTensor([[0, 7], [1, 999]], [1.0, 2.0], (2, 1000))).shape
        (2, 3)
    """

    def __call__(self, inputs: SparseTensor | Array, *args: Any, **kwargs: Any) -> Array:
        if not isinstance(inputs, SparseTensor):
            return super().__call__(inputs, *args, **kwargs)
        if args or kwargs:
            raise TypeError("With a SparseTensor, Linear takes no further arguments.")
        # The result is cast rather than the kernel, most of which is not read.
        kernel = self.kernel.get_value()
        product = sparse_dense_matmul(inputs, kernel)
        bias = None if self.bias is None else self.bias.get_value()
        product, bias = self.promote_dtype((product, bias), dtype=self.dtype)
        return product if bias is None else product + bias.reshape(*[1] * (product.ndim - 1), -1)
