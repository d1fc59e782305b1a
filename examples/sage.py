"""Trains GraphSAGE (Hamilton et al., 2017) on sampled neighbours, so a step costs its batch.

On Cora it classifies papers. On an edge list, whose nodes have neither features nor labels, it
learns an embedding for each node, and predicts edges that were held out.

Over five seeds, the accuracy on Cora is 0.804 ± 0.005. On an edge list, a quarter of the edges are
the training targets, and neighbours are sampled from the rest. On SNAP's soc-Slashdot0902 the AUC
is 0.848. Ranking nodes by their degree alone gives 0.862, so this shows the method, and is not a
good model of that graph.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cora
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import jsparse

FANOUTS, WIDTH, DROPOUT = (15, 10), 32, 0.5
PAPERS_PER_BATCH, EDGES_PER_BATCH, MOST_HELD_OUT = 32, 128, 5000
Params = dict[str, jax.Array]
Loss = Callable[..., jax.Array]  # Takes the parameters, a key, the graph and a batch.

# The tables' gradients are sparse, and `lazy` updates just the rows that a sample has read.
FOR_PAPERS = jsparse.train.lazy(optax.chain(optax.add_decayed_weights(5e-4), optax.adam(0.01)))
FOR_EDGES = jsparse.train.lazy(optax.adam(0.01, eps=1e-3))


def init(key: jax.Array, table_rows: int, outputs: int) -> Params:
    """Each layer's weights have one half for a node itself, and one for its neighbours."""
    table_key, output_key = jax.random.split(key)
    return {
        "table": 0.01 * jax.random.normal(table_key, (table_rows, 2 * WIDTH)),
        "output": jax.nn.initializers.glorot_uniform()(output_key, (WIDTH, 2 * outputs)),
    }


def combine(a: jsparse.SparseTensor, h: jax.Array) -> jax.Array:
    """Adds the mean of a node's sampled neighbours to its own half. The targets come first."""
    own, sent = jnp.split(h, 2, axis=1)
    return own[: a.shape[0]] + jsparse.sparse_dense_matmul(a, sent, reduce="mean")


def encode(
    params: Params, sample: jsparse.graph.SampledLayers, h: jax.Array, key: jax.Array | None = None
) -> jax.Array:
    """From a row of the table for each sampled node to a row for each seed."""
    first, second = sample.adjacencies
    h = cora.dropout(key, jax.nn.relu(combine(first, h)), DROPOUT)
    return combine(second, h @ params["output"])


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def step(loss_fn: Loss, optimizer: Any, training: Any, *data: Any) -> Any:
    params, state, key = training
    key, own_key = jax.random.split(key)
    grads = jsparse.grad(loss_fn)(params, own_key, *data)
    return *optimizer.apply(grads, state, params), key


def fit(
    loss_fn: Loss, optimizer: Any, params: Params, key: jax.Array, graph: Any, batches: Any
) -> Any:
    """The trained parameters, and an unused key."""
    training = params, optimizer.init(params), key
    for batch in tqdm(batches, desc="training", unit="step", leave=False):
        training = jax.block_until_ready(step(loss_fn, optimizer, training, graph, batch))
    return training[0], training[2]


@functools.partial(jax.jit, static_argnames="is_training")
def paper_logits(
    params: Params, key: jax.Array, graph: Any, papers: jax.Array, is_training: bool = False
) -> jax.Array:
    """The table has a row for each word, and a paper starts as the mean of its words."""
    (edges, words), (key, words_key, dropout_key) = graph, jax.random.split(key, 3)
    sample = jsparse.graph.sample_layers(key, edges, papers, FANOUTS)
    bags = jnp.where(sample.nodes[:, None] >= 0, words[sample.nodes], -1)
    if is_training:
        bags = jnp.where(jax.random.bernoulli(words_key, DROPOUT, bags.shape), -1, bags)
    h = jsparse.embedding_lookup_sparse(params["table"], bags, combiner="mean")
    return encode(params, sample, h, dropout_key if is_training else None)


def paper_loss(params: Params, key: jax.Array, graph: Any, batch: jsparse.io.Batch) -> jax.Array:
    papers, labels = batch.data
    logits = paper_logits(params, key, graph, papers, is_training=True)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(where=batch.mask)


def classify_papers(data: cora.Graph, seed: int, epochs: int) -> float:
    """The accuracy on the test papers, after the last epoch."""
    counts = np.diff(data.features.row_offsets())
    words = np.full((len(counts), counts.max()), -1, np.int32)
    words[np.arange(counts.max()) < counts[:, None]] = data.features.indices[:, 1]
    graph = data.edges, jnp.asarray(words)
    examples = data.train, data.labels[data.train]
    batches = jsparse.io.batches(examples, PAPERS_PER_BATCH, seed=seed, epochs=epochs)
    key, init_key = jax.random.split(jax.random.key(seed))
    params = init(init_key, data.features.shape[1], int(data.labels.max()) + 1)
    params, key = fit(paper_loss, FOR_PAPERS, params, key, graph, batches)
    guesses = paper_logits(params, key, graph, data.test).argmax(axis=1)
    return float((guesses == data.labels[data.test]).mean())


@jax.jit
def edge_scores(params: Params, key: jax.Array, edges: Any, pairs: jax.Array) -> jax.Array:
    """For each pair of nodes, and then for its first node with a random one."""
    key, strangers_key = jax.random.split(key)
    strangers = jax.random.randint(strangers_key, (len(pairs),), 0, edges.shape[0])
    sample = jsparse.graph.sample_layers(key, edges, jnp.append(pairs.T, strangers), FANOUTS)
    h = encode(params, sample, jsparse.embedding_lookup(params["table"], sample.nodes))
    firsts, *others = jnp.split(h, 3)
    return jnp.stack([(firsts * x).sum(axis=1) for x in others])


def edge_loss(params: Params, key: jax.Array, edges: Any, pairs: jax.Array) -> jax.Array:
    real, random = edge_scores(params, key, edges, pairs)
    return jax.nn.softplus(random - real).mean()


def predict_edges(a: jsparse.SparseTensor, seed: int, steps: int) -> float:
    """The AUC on held-out edges. The table has a row for each node."""
    rng, size = np.random.default_rng(seed), a.shape[0]
    ends = jsparse.graph.to_undirected(a).indices
    pairs = rng.permuted(rng.permutation(ends[ends[:, 0] < ends[:, 1]]), axis=1)
    if len(pairs) < 10:
        raise SystemExit(f"The graph joins {len(pairs)} pairs of nodes, but 10 are needed.")
    # The edges that are trained on are not sampled, or the model would learn to look for them.
    held_out = min(len(pairs) // 10, MOST_HELD_OUT)
    test, train, known = np.split(pairs, [held_out, held_out + len(pairs) // 4])
    edges = jsparse.graph.from_edge_index(known.T, num_nodes=size, on_host=True)
    edges = jsparse.prepare(jsparse.graph.to_undirected(edges))
    batches = rng.choice(train, (steps, EDGES_PER_BATCH))
    key, init_key = jax.random.split(jax.random.key(seed))
    params = init(init_key, size, WIDTH)
    # A mean hides how many neighbours a node has, so its embedding starts from that number.
    degrees = np.diff(edges.row_offsets())
    params["table"] += np.outer(np.log1p(degrees), rng.normal(0, 0.1, 2 * WIDTH))
    params, key = fit(edge_loss, FOR_EDGES, params, key, edges, batches)
    baseline = auc(degrees[test[:, 1]], rng.choice(degrees, held_out))
    print(f"ranking nodes by their degree alone gives an AUC of {baseline:.2%}")
    return auc(*edge_scores(params, key, edges, test))


def auc(real: Any, random: Any) -> float:
    """How often an edge scores higher than its first node does with a random one."""
    return float(np.sign(real - random).mean() + 1) / 2


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"Cora, as {cora.FORMATS}; or an edge list")
    parser.add_argument(
        "--edge-list",
        action="store_true",
        help="the data are lines of 'source target', such as soc-Slashdot0902.txt.gz from "
        "https://snap.stanford.edu/data",
    )
    parser.add_argument("--seeds", type=int, help="default: 5 on Cora, and 1 on an edge list")
    parser.add_argument("--epochs", type=int, default=30, help="on Cora; default: %(default)s")
    parser.add_argument("--steps", type=int, default=300, help="on edges; default: %(default)s")
    args = parser.parse_args(argv)
    seeds = (1 if args.edge_list else 5) if args.seeds is None else args.seeds
    if min(seeds, args.epochs, args.steps) < 1:
        parser.error("--seeds, --epochs and --steps must be 1 or more")

    if args.edge_list:
        try:
            a = jsparse.io.read_edge_list(args.data, weighted=False, on_host=True)
        except (OSError, ValueError) as error:
            raise SystemExit(f"Cannot read the edge list: {error}") from None
        print(f"{a.shape[0]:,} nodes and {a.capacity:,} edges")
        name, results = "AUC", [predict_edges(a, seed, args.steps) for seed in range(seeds)]
    else:
        graph = cora.read_or_exit(args.data)
        name, results = "accuracy", [classify_papers(graph, i, args.epochs) for i in range(seeds)]
    print(f"test {name} {np.mean(results):.2%} ± {np.std(results):.2%} over {seeds} seed(s)")


if __name__ == "__main__":
    main()
