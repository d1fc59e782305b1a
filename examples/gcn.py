"""Classifies Cora's papers with a graph convolutional network (Kipf and Welling, 2017).

Over ten seeds, the accuracy is 0.814 ± 0.005.
"""

from typing import Any

import cora
import jax
import jax.numpy as jnp
import optax

HIDDEN, DROPOUT, EPOCHS = 16, 0.5, 200
OPTIMIZER = optax.chain(
    optax.add_decayed_weights(5e-4, mask={"hidden": True, "output": False}), optax.adam(0.01)
)
Params = dict[str, jax.Array]


def init(key: jax.Array, words: int, classes: int) -> Params:
    glorot, keys = jax.nn.initializers.glorot_uniform(), jax.random.split(key)
    return {
        "hidden": glorot(keys[0], (words, HIDDEN)),
        "output": glorot(keys[1], (HIDDEN, classes)),
    }


def predict(params: Params, graph: cora.Graph, key: jax.Array | None) -> jax.Array:
    scale = (graph.edges @ jnp.ones((len(graph.labels), 1))) ** -0.5

    def convolve(x: Any, weights: jax.Array, key: jax.Array | None) -> jax.Array:
        return scale * (graph.edges @ (scale * (cora.dropout(key, x, DROPOUT) @ weights)))

    first_key, second_key = cora.split(key, 2)
    hidden = jax.nn.relu(convolve(graph.features, params["hidden"], first_key))
    return convolve(hidden, params["output"], second_key)


def main(argv: list[str] | None = None) -> None:
    cora.run("gcn", __doc__, init, predict, OPTIMIZER, EPOCHS, argv)


if __name__ == "__main__":
    main()
