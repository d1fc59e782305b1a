"""Quantises the tables of a trained model."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jsparse._core.indexing import as_indices
from jsparse.nnx.layers import EmbeddingBag, EmbeddingCollection
from jsparse.ops import embedding_lookup
from jsparse.tables import quantize as quantize_table

Model = TypeVar("Model", bound=nnx.Module)


class QuantizedEmbed(nnx.Embed):
    """What an `nnx.Embed` becomes, since its own `jnp.take` would need the whole table decoded."""

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        ids = as_indices(inputs, "inputs")
        ids = jnp.where(ids < 0, ids + self.num_embeddings, ids)  # As in Flax.
        rows = embedding_lookup(self.embedding.get_value(), ids).astype(self.dtype)
        return rows if out_sharding is None else jax.reshard(rows, out_sharding)


def quantize(model: Model, bits: int = 8) -> Model:
    """A copy of a model in which each table is quantised; see `jsparse.tables.quantize`.

    The tables are those of every `EmbeddingBag`, `EmbeddingCollection` and `nnx.Embed`, but not of
    your own subclasses of `nnx.Embed`, or of one whose table another kind of layer shares. An
    `nnx.Embed` can then no longer `attend`. The copy shares its other arrays with `model`.

    Examples:
        >>> from flax import nnx
        >>> model = jsparse.nnx.quantize(nnx.Embed(1000, 16, rngs=nnx.Rngs(0)), bits=4)
        >>> model.embedding.get_value().nbytes, model(jnp.array([3, 7])).shape
        (16000, (2, 16))
    """
    model = nnx.clone(model)
    layers = [x for _, x in nnx.iter_graph(model) if isinstance(x, nnx.Module)]
    others = {id(x) for layer in layers if _table_of(layer) is None for x in vars(layer).values()}
    done = set()
    for layer in layers:
        if (table := _table_of(layer)) is None or id(table) in others:
            continue
        if id(table) not in done:
            table.set_value(quantize_table(table.get_value(), bits))
            done.add(id(table))
        if type(layer) is nnx.Embed:
            object.__setattr__(layer, "__class__", QuantizedEmbed)
    if not done:
        raise ValueError(
            "`model` has no table of an EmbeddingBag, an EmbeddingCollection or an nnx.Embed. For "
            "a parameter of your own, call param.set_value(jsparse.tables.quantize(param[...]))."
        )
    return model


def _table_of(layer: Any) -> nnx.Variable | None:
    if isinstance(layer, EmbeddingBag) or type(layer) is nnx.Embed:
        return layer.embedding
    return layer.tables if isinstance(layer, EmbeddingCollection) else None
