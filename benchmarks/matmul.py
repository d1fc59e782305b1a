"""A sparse matrix times a dense one on the CPU, against PyTorch, MKL, SciPy and JAX's own.

"MKL inspector" is MKL's inspector-executor product, optimised beforehand. "PyTorch by hand" is a
backward pass written out, with the transposed matrix built beforehand; "PyTorch" in those rows is
its autograd.

Our gradients take one pass over the columns, but the values must be put into that order and their
gradients back. That cost does not fall with the width, so it dominates at 16.
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import torch
from jax.experimental.sparse import BCOO, BCSR

import jsparse
from benchmarks import peers
from benchmarks.arguments import parse_arguments
from benchmarks.inputs import random_matrix, read_graph, read_matrix
from benchmarks.peers import torch_csr
from benchmarks.results import Row, print_table
from benchmarks.timing import race, require_equal

SIZE, ENTRIES = 100_000, 2_000_000
WIDTHS = (16, 48, 64, 128, 200)
Matrix = scipy.sparse.csr_array


def dense_operand(rows: int, width: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((rows, width), np.float32)


def prepared(matrix: Matrix) -> jsparse.SparseTensor:
    return jsparse.prepare(jsparse.SparseTensor.from_scipy(matrix))


def compiled(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    return functools.partial(jax.jit(function), *jax.device_put(arguments))


def embedding_bag(pattern: torch.Tensor, values: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return peers.embedding_bag(x, pattern.col_indices(), pattern.crow_indices(), values)


def multiply(a: Any, x: Any) -> Any:
    return a @ x


def race_equal(contenders: dict[str, Callable[[], Any]], rounds: int = 5) -> dict[str, float]:
    results = {name: jax.tree.leaves(run()) for name, run in contenders.items()}
    for part in range(len(results["jsparse"])):
        require_equal({name: parts[part] for name, parts in results.items()})
    return race(contenders, rounds)


def prepared_row(work: str, matrix: Matrix, width: int, with_all: bool = False) -> Row:
    x = dense_operand(matrix.shape[1], width)
    csr, torch_x = torch_csr(matrix), torch.tensor(x)
    bags = (torch_x, csr.col_indices(), csr.crow_indices(), csr.values())
    contenders = {
        "jsparse": compiled(multiply, prepared(matrix), x),
        **{name: functools.partial(bag, *bags) for name, bag in peers.embedding_bags().items()},
        **peers.mkl_products(matrix, torch_x),
        "BCSR": compiled(multiply, BCSR.from_scipy_sparse(matrix), x),
    }
    if with_all or width == 1:
        contenders["SciPy"] = lambda: matrix @ x
    if with_all:
        contenders["PyTorch CSR"] = lambda: csr @ torch_x
    return Row(work, race_equal(contenders))


def with_gradients(product: Callable[..., Any]) -> Callable[..., Any]:
    def run(a: Any, values: Any, x: Any, cotangent: Any) -> Any:
        out, pullback = jax.vjp(functools.partial(product, a), values, x)
        return out, *pullback(cotangent)

    return run


def gradients_row(work: str, matrix: Matrix, width: int) -> Row:
    x, cotangent = dense_operand(matrix.shape[1], width), dense_operand(matrix.shape[0], width, 1)
    csr, torch_cotangent = torch_csr(matrix), torch.tensor(cotangent)
    leaves = [torch.tensor(array, requires_grad=True) for array in (matrix.data, x)]
    transposed, torch_x = torch_csr(matrix.T.tocsr()), torch.tensor(x)

    def by_autograd() -> Any:
        out = embedding_bag(csr, *leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, torch_cotangent)

    def by_hand() -> Any:
        """Faster than what autograd does for a CSR matrix, since the transpose is kept."""
        of_values = torch.sparse.sampled_addmm(csr, torch_cotangent, torch_x.T, beta=0).values()
        of_x = embedding_bag(transposed, transposed.values(), torch_cotangent)
        return embedding_bag(csr, csr.values(), torch_x), of_values, of_x

    ours = with_gradients(lambda a, values, x: a.with_values(values) @ x)
    operands = (matrix.data, x, cotangent)
    contenders = {
        "jsparse": compiled(ours, prepared(matrix), *operands),
        "PyTorch": by_autograd,
        "PyTorch by hand": by_hand,
    }
    return Row(work, race_equal(contenders, rounds=3))


def backward_row(work: str, matrix: Matrix, width: int) -> Row:
    a = prepared(matrix)
    x, cotangent = dense_operand(matrix.shape[1], width), dense_operand(matrix.shape[0], width, 1)

    def backward(a: Any, x: Any, cotangent: Any) -> Any:
        return jax.vjp(lambda values, x: a.with_values(values) @ x, a.values, x)[1](cotangent)

    runs = {"jsparse": compiled(backward, a, x, cotangent), "forward": compiled(multiply, a, x)}
    require_equal({"jsparse": runs["jsparse"]()[1], "SciPy": matrix.T @ cotangent})
    return Row(work, race(runs), is_cost=True)


def shuffled(matrix: Matrix) -> scipy.sparse.coo_array:
    coo, order = matrix.tocoo(), np.random.default_rng(0).permutation(matrix.nnz)
    return scipy.sparse.coo_array((coo.data[order], (coo.row[order], coo.col[order])), coo.shape)


def unsorted_row(work: str, matrix: Matrix, width: int) -> Row:
    coo, x = shuffled(matrix), dense_operand(matrix.shape[1], width)
    torch_coo = torch.sparse_coo_tensor(np.stack(coo.coords), coo.data, coo.shape)
    bcoo = BCOO((jnp.asarray(coo.data), jnp.stack(coo.coords, axis=1)), shape=coo.shape)
    contenders = {
        "jsparse": compiled(multiply, jsparse.SparseTensor.from_scipy(coo), x),
        "PyTorch": functools.partial(multiply, torch_coo, torch.tensor(x)),
        "BCOO": compiled(multiply, bcoo, x),
        "SciPy": lambda: coo @ x,
    }
    return Row(work, race_equal(contenders, rounds=3))


def xla_row(work: str, matrix: Matrix, width: int) -> Row:
    a, x = prepared(matrix), jnp.asarray(dense_operand(matrix.shape[1], width))

    def by_hand(a: jsparse.SparseTensor, x: Any) -> Any:
        terms = a.values[:, None] * x[a.indices[:, 1]]
        return jax.ops.segment_sum(terms, a.indices[:, 0], a.shape[0], indices_are_sorted=True)

    functions = {
        "jsparse": functools.partial(jsparse.sparse_dense_matmul, implementation="xla"),
        "segment_sum": by_hand,
    }
    programs = {name: jax.jit(f).lower(a, x).compile() for name, f in functions.items()}
    seconds = race_equal({name: functools.partial(run, a, x) for name, run in programs.items()})
    ours, theirs = (run.memory_analysis().temp_size_in_bytes / 1e6 for run in programs.values())
    return Row(work, seconds, note=f"{ours:.1f} MB against {theirs:.0f} MB")


def growth_row(work: str, matrix: Matrix, width: int) -> Row:
    x = dense_operand(SIZE, width)
    larger = random_matrix(np.random.default_rng(1), SIZE, 10 * matrix.nnz)
    matrices = {"jsparse": larger, "a tenth of the entries": matrix}
    seconds = race({name: compiled(multiply, prepared(a), x) for name, a in matrices.items()})
    return Row(work, seconds, is_cost=True)


def hot_segments_row(work: str) -> Row:
    ones, ids = np.ones(65536, np.float32), np.arange(65536, dtype=np.int32)
    contenders = {
        name: compiled(functools.partial(jsparse.segment_sum, num_segments=n), ones, ids % n)
        for name, n in (("jsparse", 2), ("4,096 segments", 4096))
    }
    return Row(work, race(contenders))


def captured_constant_row(work: str) -> Row:
    identity, x = jsparse.eye(10**6), jnp.ones((10**6, 8))
    contenders = {  # A new function each time, so that no compilation is reused.
        "jsparse": lambda: jax.jit(lambda x: identity @ x).lower(x).compile(),
        "as an argument": lambda: jax.jit(lambda a, x: a @ x).lower(identity, x).compile(),
    }
    return Row(work, race(contenders, rounds=3))


def rows(arguments: argparse.Namespace) -> Iterator[Row]:
    rng, partial = np.random.default_rng(0), functools.partial
    patterns = {
        "uniform": partial(random_matrix, rng, SIZE, ENTRIES),
        "power law": partial(random_matrix, rng, SIZE, ENTRIES, power_law=True),
        **{path.name.split(".")[0]: partial(read_matrix, rng, path) for path in arguments.matrices},
    }
    if arguments.graph:
        patterns[arguments.graph.name.split(".")[0]] = partial(read_graph, rng, arguments.graph)
    for name, make in patterns.items():
        make = functools.cache(make)
        is_random = name in ("uniform", "power law")
        plan = [("prepared", prepared_row, w) for w in (WIDTHS if is_random else [64])]
        plan += [("with both gradients", gradients_row, 64)]
        if is_random:
            plan += [("both gradients alone", backward_row, w) for w in (16, 64, 128)]
            plan += [("unsorted", unsorted_row, w) for w in (16, 64)]
        if name == "uniform":
            plan[2] = ("prepared", partial(prepared_row, with_all=True), 64)
            plan.insert(0, ("prepared", prepared_row, 1))
            plan += [("XLA kernels", xla_row, 64), ("ten times the entries", growth_row, 64)]
        for kind, measure, width in plan:
            if arguments.only in (work := f"{kind}, {name}, width {width}"):
                yield measure(work, make(), width)
    others = {
        "sum of 65,536 numbers into 2 segments": hot_segments_row,
        "compiling a product that captures eye(10**6)": captured_constant_row,
    }
    yield from (measure(work) for work, measure in others.items() if arguments.only in work)


if __name__ == "__main__":
    title = f"Products: random matrices are {SIZE:,} square, with {ENTRIES:,} entries"
    print_table(title, rows(parse_arguments(__doc__)))
