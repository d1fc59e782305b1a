"""Layers that take bags of ids, or a `SparseTensor`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax import Array, lax

from jsparse._core.aliases import ArrayLike, DTypeLike, PyTree
from jsparse._core.checks import as_sparse, is_any_sparse, require_choice
from jsparse._core.indexing import PADDING, as_indices
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.pool.combiners import Combiner
from jsparse.nnx.keyed import Index, restart
from jsparse.ops import embedding_lookup, embedding_lookup_sparse, sparse_dense_matmul
from jsparse.ops.embedding.lookups import weights_like
from jsparse.tables import (
    FeatureConfig,
    KeyIndex,
    KeyRows,
    QuantizedTable,
    TableCollection,
    TableConfig,
)
from jsparse.tables.configs import default_initializer
from jsparse.tables.key_index import Keys


class EmbeddingBag(nnx.Module):
    """Looks up bags of ids, and combines each into one row; see `embedding_lookup_sparse`.

    Args:
        num_embeddings: The number of rows of the parameter `embedding`.
        features: The width of a row.
        combiner: "sum", "mean" or "sqrtn".
        param_dtype: The dtype of the table, and so of the result.
        embedding_init: By default, normal with a standard deviation of `features ** -0.5`.
        keyed: As in `TableConfig`. The layer then takes keys, and `assign` gives them their rows.
        rngs: The source of the initial values.

    Examples:
        >>> from flax import nnx
        >>> layer = jsparse.nnx.EmbeddingBag(1000, 4, rngs=nnx.Rngs(0))
        >>> layer(jnp.array([[3, 7], [5, -1]])).shape
        (2, 4)
    """

    _config: TableConfig | None = None  # Only a keyed layer has one.

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        combiner: Combiner = "mean",
        param_dtype: DTypeLike = np.float32,
        embedding_init: Callable[..., Array] | None = None,
        keyed: bool | KeyIndex = False,
        rngs: nnx.Rngs,
    ) -> None:
        require_choice(combiner, get_args(Combiner), "combiner")
        initializer = embedding_init or default_initializer
        shape = (num_embeddings, features)
        self.embedding = nnx.Param(initializer(rngs.params(), shape, param_dtype))
        self.combiner = combiner
        if keyed is not False:
            self._config = TableConfig(
                *shape, initializer, name="embedding", dtype=param_dtype, keyed=keyed
            )
            self.index = Index(self._collection.init_index(rngs.params()))

    @property
    def _collection(self) -> TableCollection:
        if self._config is None:
            raise ValueError("This layer has no keys to assign. Make it with keyed=True.")
        return TableCollection({"ids": FeatureConfig(self._config)})

    def assign(self, keys: Keys, model: nnx.Module, optimizer: nnx.Optimizer) -> KeyRows:
        """Gives a training batch's keys their rows; see `EmbeddingCollection.assign`."""
        ids, index, news = self._collection._keyed.assign(self.index.get_value(), {"ids": keys})
        (new,) = news.values()
        restart(self.embedding, self.embedding.get_value(), new, model, optimizer)
        self.index.set_value(index)
        return ids["ids"]

    def __call__(
        self,
        ids: SparseTensor | ArrayLike | KeyRows,
        weights: SparseTensor | ArrayLike | None = None,
    ) -> Array:
        """`ids` is a `SparseTensor`, or `[batch, length]` padded with -1. `weights` is alike.

        A keyed layer takes keys in that arrangement, or what `assign` returned for them.
        """
        if self._config is not None and not isinstance(ids, KeyRows):
            ids = self._collection.find(self.index.get_value(), {"ids": ids})["ids"]
        if isinstance(ids, KeyRows):
            ids = ids.rows
        if not is_any_sparse(ids):  # Unlike an array, a tensor may be one bag with no batch axis.
            ids = SparseTensor.from_padded(as_indices(ids, "ids"))
            if weights is not None:
                weights = weights_like(ids.shape, weights, "weights").ravel()
        return embedding_lookup_sparse(self.embedding.get_value(), ids, weights, self.combiner)


class EmbeddingCollection(nnx.Module):
    """A `TableCollection`, whose `Tables` are the parameter `tables`.

    If it has keyed tables, their `TableKeys` are the variable `index`.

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
        if any(x.keyed for x in collection._tables.values()):
            self.index = Index(collection.init_index(rngs.params()))

    def assign(
        self, keys: Mapping[str, Any], model: nnx.Module, optimizer: nnx.Optimizer
    ) -> dict[str, Any]:
        """Gives a training batch's keys their rows, with fresh weights and state if they are new.

        Call it first in the step, outside `grad`. The layer can then be called on the keys, or on
        the result, which spares it finding them again. Calling the layer admits no key.

        Args:
            keys: The features, as in `TableCollection.assign`.
            model: The model that holds this layer.
            optimizer: Its optimiser.

        Examples:
            >>> import optax
            >>> from flax import nnx
            >>> from jsparse.tables import FeatureConfig, TableCollection, TableConfig
            >>> users = FeatureConfig(TableConfig(10, 4, name="users", keyed=True))
            >>> layer = jsparse.nnx.EmbeddingCollection(
            ...     TableCollection({"user": users}), rngs=nnx.Rngs(0)
            ... )
            >>> optimizer = nnx.Optimizer(layer, jsparse.train.lazy(optax.adam(0.1)), wrt=nnx.Param)
            >>> ids = layer.assign({"user": jsparse.io.as_keys([2**40, 5])}, layer, optimizer)
            >>> layer(ids)["user"].shape, int(layer.index.get_value()["users"].size)
            ((2, 4), 2)
        """
        if not hasattr(self, "index"):
            return dict(keys)
        ids, index, news = self.collection._keyed.assign(self.index.get_value(), keys)
        for stack, new in news.items():
            restart(self.tables, self.tables.get_value().stacks[stack.key], new, model, optimizer)
        self.index.set_value(index)
        return ids

    def __call__(
        self,
        ids: Mapping[str, SparseTensor | ArrayLike | KeyRows],
        weights: Mapping[str, SparseTensor | ArrayLike] | None = None,
    ) -> dict[str, Array]:
        """See `TableCollection.lookup`. A keyed feature may also be its keys."""
        if hasattr(self, "index"):
            keys = {name: x for name, x in ids.items() if not isinstance(x, KeyRows)}
            ids = {**ids, **self.collection.find(self.index.get_value(), keys)}
        return self.collection.lookup(self.tables.get_value(), ids, weights)


class Linear(nnx.Linear):
    """`nnx.Linear`, with its arguments and parameters, which also takes a `SparseTensor`.

    It then reads only the rows of the kernel that the entries name, and under `grad` the
    kernel's gradient is an `IndexedSlices`. The options hold for it too, and sums are in float32 or
    wider whatever the `precision`. Only a `dot_general` of your own is refused.

    With `dtype` alone it rounds the result and not the operands. A `promote_dtype` of your own is
    given the whole kernel.

    Examples:
        >>> from flax import nnx
        >>> layer = jsparse.nnx.Linear(1000, 3, rngs=nnx.Rngs(0))
        >>> layer(jsparse.SparseTensor([[0, 7], [1, 999]], [1.0, 2.0], (2, 1000))).shape
        (2, 3)
    """

    def __call__(self, inputs: SparseTensor | Array, *args: Any, **kwargs: Any) -> Array:
        if not is_any_sparse(inputs):
            return super().__call__(inputs, *args, **kwargs)
        return self._on_sparse(as_sparse(inputs, "inputs"), *args, **kwargs)

    def _on_sparse(self, inputs: SparseTensor, out_sharding: PyTree = None) -> Array:
        if self.dot_general is not lax.dot_general:
            raise TypeError(
                "This Linear has a `dot_general` of its own, which cannot take a SparseTensor. "
                "Leave that argument out, or call the layer on jsparse.to_dense(inputs)."
            )
        kernel = self.kernel.get_value()
        if isinstance(kernel, QuantizedTable):
            inputs, kernel = _on_own_rows(inputs, kernel)
        bias = None if self.bias is None else self.bias.get_value()
        promote = functools.partial(self.promote_dtype, dtype=self.dtype)
        values, promoted, _ = jax.eval_shape(promote, (inputs.values, kernel, bias))
        preferred = getattr(self, "preferred_element_type", None)
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(values, promoted) if preferred is None else np.dtype(preferred)
            wide = jnp.result_type(inputs.dtype, kernel.dtype, dtype)
        is_stock = self.promote_dtype is promote_dtype
        if is_stock and preferred is None:
            # The result is cast rather than the kernel, most of which is not read.
            values, bias = inputs.values, None if bias is None else bias.astype(dtype)
        else:
            if is_stock and promoted.dtype != kernel.dtype:
                inputs, kernel = _on_own_rows(inputs, kernel)
            values, kernel, bias = promote((inputs.values, kernel, bias))
        y = sparse_dense_matmul(inputs.with_values(values.astype(wide)), kernel).astype(dtype)
        y = y if out_sharding is None else jax.reshard(y, out_sharding)
        return y if bias is None else y + bias.reshape(*[1] * (y.ndim - 1), -1)


def _on_own_rows(
    inputs: SparseTensor, kernel: Array | QuantizedTable
) -> tuple[SparseTensor, Array]:
    """The same product, from a kernel that has just a row for each slot."""
    if inputs.shape[-1:] != kernel.shape[:1]:
        raise ValueError(
            f"`inputs` has shape {inputs.shape}, but the layer takes {kernel.shape[0]} features."
        )
    columns = jnp.where(inputs.entry_mask(), inputs.indices[:, -1], PADDING)
    slots = jnp.where(columns >= 0, jnp.arange(inputs.capacity, dtype=columns.dtype), PADDING)
    shape = (*inputs.shape[:-1], inputs.capacity)
    renumbered = SparseTensor(inputs.indices.at[:, -1].set(slots), inputs.values, shape)
    return renumbered, embedding_lookup(kernel, columns)
