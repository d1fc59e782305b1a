"""Classifies Cora's papers with a graph attention network (Veličković et al., 2018).

Over ten seeds, the accuracy is 0.828 ± 0.006.
"""

from typing import Any

import cora
import jax
import jax.numpy as jnp
import optax

import jsparse

HEADS, HIDDEN, DROPOUT, EPOCHS = 8, 8, 0.6, 200
OPTIMIZER = optax.chain(optax.add_decayed_weights(5e-4), optax.adam(0.005))
Layer = dict[str, jax.Array]


def init(key: jax.Array, words: int, classes: int) -> list[Layer]:
    def layer(key: jax.Array, inputs: int, heads: int, outputs: int) -> Layer:
        glorot, keys = jax.nn.initializers.glorot_uniform(), jax.random.split(key, 3)
        return {
            "weights": glorot(keys[0], (inputs, heads * outputs)),
            "as_target": glorot(keys[1], (heads, outputs)),
            "as_source": glorot(keys[2], (heads, outputs)),
            "bias": jnp.zeros(heads * outputs),
        }

    first, second = jax.random.split(key)
    return [layer(first, words, HEADS, HIDDEN), layer(second, HEADS * HIDDEN, 1, classes)]


def attend(layer: Layer, x: Any, edges: jsparse.SparseTensor, key: jax.Array | None) -> jax.Array:
    """In each head, a paper takes a mean of its neighbours, with weights that it learns."""
    input_key, attention_key, value_key = cora.split(key, 3)
    values = cora.dropout(input_key, x, DROPOUT) @ layer["weights"]
    values = values.reshape(-1, *layer["as_target"].shape)  # [papers, heads, outputs]
    as_target, as_source = ((values * layer[k]).sum(axis=2) for k in ("as_target", "as_source"))
    scores = jsparse.graph.additive_scores(edges, as_target, as_source)  # [edges, heads]
    values, rate = cora.dropout(value_key, values, DROPOUT), 0 if key is None else DROPOUT
    heads = jsparse.graph.attend(edges, scores, values, dropout=rate, key=attention_key)
    return heads.reshape(len(heads), -1) + layer["bias"]


def predict(params: list[Layer], graph: cora.Graph, key: jax.Array | None) -> jax.Array:
    first_key, second_key = cora.split(key, 2)
    hidden = jax.nn.elu(attend(params[0], graph.features, graph.edges, first_key))
    return attend(params[1], hidden, graph.edges, second_key)


def main(argv: list[str] | None = None) -> None:
    cora.run("gat", __doc__, init, predict, OPTIMIZER, EPOCHS, argv)


if __name__ == "__main__":
    main()
