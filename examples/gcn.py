"""Classifies Cora's papers with a graph convolutional network (Kipf and Welling, 2017)."""

import cora
import jax
import jax.numpy as jnp
import optax

HIDDEN, DROPOUT, EPOCHS = 16, 0.5, 200
OPTIMIZER = optax.chain(
    optax.add_decayed_weights(5e-4, mask={"hidden": True, "output": False}), optax.adam(0.01)
)


def init(key, words, classes):
    glorot, keys = jax.nn.initializers.glorot_uniform(), jax.random.split(key)
    return {
        "hidden": glorot(keys[0], (words, HIDDEN)),
        "output": glorot(keys[1], (HIDDEN, classes)),
    }


def predict(params, graph, key):
    scale = (graph.edges @ jnp.ones((len(graph.labels), 1))) ** -0.5

    def convolve(x, weights, key):
        return scale * (graph.edges @ (scale * (cora.dropout(key, x, DROPOUT) @ weights)))

    first_key, second_key = cora.split(key, 2)
    hidden = jax.nn.relu(convolve(graph.features, params["hidden"], first_key))
    return convolve(hidden, params["output"], second_key)


def main(argv=None):
    cora.run("gcn", __doc__, init, predict, OPTIMIZER, EPOCHS, argv)


if __name__ == "__main__":
    main()
