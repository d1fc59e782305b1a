"""A whole model: one epoch of a two-layer graph convolutional network, against PyTorch with CSR.

The graph is given by --graph; the features and labels are random. An epoch is the loss over all
nodes, its gradient and an Adam step. There is no dropout, so that the results can be compared.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
import torch

from benchmarks.arguments import parse_arguments
from benchmarks.inputs import read_graph
from benchmarks.matmul import prepared
from benchmarks.peers import torch_csr
from benchmarks.results import Row, print_table
from benchmarks.timing import race, require_equal

FEATURES, CLASSES, LEARNING_RATE = 64, 16, 0.01

# Takes one step, and returns the gradients that it used.
Epoch = Callable[[], Any]


class Problem(NamedTuple):
    adjacency: scipy.sparse.csr_array  # Symmetric.
    features: np.ndarray
    labels: np.ndarray
    weights: list[np.ndarray]


def make_problem(graph: scipy.sparse.csr_array, hidden: int) -> Problem:
    rng, nodes = np.random.default_rng(0), graph.shape[0]
    edges = (abs(graph) + abs(graph.T) + scipy.sparse.eye_array(nodes)) > 0
    scale = scipy.sparse.diags_array(edges.sum(axis=1) ** -0.5)
    shapes = [(FEATURES, hidden), (hidden, CLASSES)]
    return Problem(
        (scale @ edges @ scale).astype(np.float32).tocsr().sorted_indices(),
        rng.standard_normal((nodes, FEATURES), np.float32),
        rng.integers(0, CLASSES, nodes),
        [rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes],
    )


def with_jsparse(problem: Problem) -> Epoch:
    optimizer = optax.adam(LEARNING_RATE)

    def loss_fn(weights: Any, adjacency: Any, features: Any, labels: Any) -> Any:
        hidden = jax.nn.relu(adjacency @ (features @ weights[0]))
        logits = adjacency @ (hidden @ weights[1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def step(weights: Any, state: Any, *data: Any) -> Any:
        grads = jax.grad(loss_fn)(weights, *data)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(weights, updates), state, grads

    adjacency = prepared(problem.adjacency)
    data = (adjacency, jnp.asarray(problem.features), jnp.asarray(problem.labels))
    weights, state = problem.weights, optimizer.init(problem.weights)

    def run() -> Any:
        nonlocal weights, state
        weights, state, grads = step(weights, state, *data)
        return grads

    return run


class _SymmetricProduct(torch.autograd.Function):
    """Spares PyTorch the transposition that its own backward pass makes at every call."""

    @staticmethod
    def forward(context: Any, matrix: Any, x: Any) -> Any:
        context.matrix = matrix
        return matrix @ x

    @staticmethod
    def backward(context: Any, cotangent: Any) -> Any:
        return None, context.matrix @ cotangent


def with_pytorch(problem: Problem, multiply: Callable[..., Any]) -> Epoch:
    adjacency = torch_csr(problem.adjacency)
    features, labels = torch.tensor(problem.features), torch.tensor(problem.labels)
    weights = [torch.tensor(x, requires_grad=True) for x in problem.weights]
    optimizer = torch.optim.Adam(weights, LEARNING_RATE, fused=True)

    def run() -> Any:
        optimizer.zero_grad()
        hidden = torch.relu(multiply(adjacency, features @ weights[0]))
        logits = multiply(adjacency, hidden @ weights[1])
        torch.nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()
        return [x.grad for x in weights]

    return run


def rows(graph: scipy.sparse.csr_array, only: str) -> Iterator[Row]:
    for hidden in (16, 64):
        if only not in (work := f"GCN epoch, {hidden} hidden units"):
            continue
        problem = make_problem(graph, hidden)
        epochs = {
            "jsparse": with_jsparse(problem),
            "PyTorch CSR": with_pytorch(problem, torch.matmul),
            "PyTorch CSR, backward by hand": with_pytorch(problem, _SymmetricProduct.apply),
        }
        for gradients in zip(*(run() for run in epochs.values()), strict=True):
            require_equal(dict(zip(epochs, gradients, strict=True)), tolerance=1e-3)
        yield Row(work, race(epochs))


if __name__ == "__main__":
    args = parse_arguments(__doc__)
    if args.graph is None:
        print("\nThe GCN epoch is left out, since it needs --graph.")
    else:
        graph = read_graph(np.random.default_rng(0), args.graph)
        title = f"GCN: {graph.shape[0]:,} nodes, {FEATURES} features, {CLASSES} classes"
        print_table(title, rows(graph, args.only))
