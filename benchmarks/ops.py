"""Sorting, adding and reducing, against TensorFlow, PyTorch and BCOO, with SciPy beside them.

Each library gets its own format, made beforehand, and all must give the same entries: sorted and
summed, unless the row says otherwise. jsparse and BCOO run under `jit`.

The ratio leaves SciPy out, since it has no gradients. PyTorch's CSR holds its rows' offsets, as a
prepared matrix does and a plain `SparseTensor` does not. Ten times the entries take more than ten
times as long where values outgrow the cache, and where glibc gives large buffers back after every
call; see docs/hardware.md.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse
import tensorflow as tf
import torch
from jax.experimental.sparse import BCOO

import jsparse
from benchmarks.arguments import parse_arguments
from benchmarks.results import Row, print_table
from benchmarks.timing import Contenders, race, require_equal

ENTRIES = 2_000_000
ENTRIES_PER_ROW = 20


class Matrix(NamedTuple):
    """The same entries in each library's format."""

    ours: jsparse.SparseTensor
    tensorflow: Any
    torch: Any
    bcoo: BCOO
    scipy: Any


def draw(entries: int, order: str, seed: int = 0) -> jsparse.SparseTensor:
    """`order` is "sorted", "shuffled", or "repeated": shuffled, with a quarter duplicates."""
    rng, side = np.random.default_rng(seed), entries // ENTRIES_PER_ROW
    positions = rng.choice(side * side, entries, replace=False)
    if order == "sorted":
        positions.sort()
    elif order == "repeated":
        positions[: entries // 4] = rng.choice(positions[entries // 4 :], entries // 4)
        rng.shuffle(positions)
    indices = np.stack(np.divmod(positions, side), axis=1)
    return jsparse.SparseTensor(indices, rng.standard_normal(entries, np.float32), (side, side))


@functools.cache
def matrix(order: str, seed: int = 0) -> Matrix:
    ours, is_sorted = draw(ENTRIES, order, seed), order == "sorted"
    indices, values = np.array(ours.indices, np.int64), np.array(ours.values)
    flags = {"indices_sorted": is_sorted, "unique_indices": order != "repeated"}
    return Matrix(
        ours,
        tf.SparseTensor(indices, values, ours.shape),
        torch.sparse_coo_tensor(
            indices.T.copy(), values, ours.shape, is_coalesced=is_sorted, check_invariants=True
        ),
        BCOO((ours.values, ours.indices), shape=ours.shape, **flags),
        ours.to_scipy().tocsr() if is_sorted else ours.to_scipy(),
    )


def jitted(function: Callable[..., Any], *operands: Any) -> Callable[[], Any]:
    return functools.partial(jax.jit(function), *operands)


def summed(bcoo: BCOO) -> BCOO:
    return bcoo.sum_duplicates(nse=bcoo.nse, remove_zeros=False)


def reorder() -> Contenders:
    a = matrix("shuffled")
    return {
        "jsparse": jitted(jsparse.reorder, a.ours),
        "TensorFlow": lambda: tf.sparse.reorder(a.tensorflow),
        "PyTorch": a.torch.coalesce,
        "BCOO": jitted(BCOO.sort_indices, a.bcoo),
        "SciPy": a.scipy.tocsr,
    }


def coalesce() -> Contenders:
    a = matrix("repeated")
    return {
        "jsparse": jitted(jsparse.coalesce, a.ours),
        "TensorFlow": lambda: tf.sparse.reduce_sum(a.tensorflow, [], output_is_sparse=True),
        "PyTorch": a.torch.coalesce,
        "BCOO": jitted(summed, a.bcoo),
        "SciPy": a.scipy.tocsr,
    }


def transpose_unsorted() -> Contenders:
    a, as_coo = matrix("sorted"), matrix("sorted").scipy.tocoo()
    return {
        "jsparse": lambda: jsparse.transpose(a.ours),
        "PyTorch": a.torch.t,
        "BCOO": jitted(BCOO.transpose, a.bcoo),
        "SciPy": as_coo.transpose,
    }


def transpose_sorted() -> Contenders:
    a, as_csr = matrix("sorted"), matrix("sorted").torch.to_sparse_csr()
    return {
        "jsparse": jitted(lambda x: jsparse.reorder(x.T), a.ours),
        "TensorFlow": lambda: tf.sparse.transpose(a.tensorflow),
        "PyTorch": lambda: a.torch.t().coalesce(),
        "PyTorch CSR": lambda: as_csr.t().to_sparse_csr(),
        "BCOO": jitted(lambda x: x.T.sort_indices(), a.bcoo),
        "SciPy": lambda: a.scipy.T.tocsr(),
    }


def add(order: str) -> Contenders:
    a, b = matrix(order), matrix(order, seed=1)
    in_order = tf.sparse.reorder if order == "shuffled" else lambda x: x
    contenders = {
        "jsparse": jitted(jsparse.add, a.ours, b.ours),
        "TensorFlow": lambda: tf.sparse.add(in_order(a.tensorflow), in_order(b.tensorflow)),
        "PyTorch": lambda: (a.torch + b.torch).coalesce(),
        "BCOO": jitted(lambda x, y: summed(x + y), a.bcoo, b.bcoo),
        "SciPy": lambda: a.scipy + b.scipy,
    }
    if order == "sorted":
        as_csr = a.torch.to_sparse_csr(), b.torch.to_sparse_csr()
        contenders["PyTorch CSR"] = lambda: torch.add(*as_csr)
    return contenders


def reduce_sum(axis: int, is_sparse: bool) -> Contenders:
    a, as_csr = matrix("sorted"), matrix("sorted").torch.to_sparse_csr()
    finish_torch = torch.Tensor.coalesce if is_sparse else torch.Tensor.to_dense
    finish_csr = (lambda x: x) if is_sparse else torch.Tensor.to_dense
    finish_bcoo = summed if is_sparse else BCOO.todense
    return {
        "jsparse": jitted(lambda x: jsparse.reduce_sum(x, axis, False, is_sparse), a.ours),
        "TensorFlow": lambda: tf.sparse.reduce_sum(a.tensorflow, axis, False, is_sparse),
        "PyTorch": lambda: finish_torch(torch.sparse.sum(a.torch, axis)),
        "PyTorch CSR": lambda: finish_csr(as_csr.sum(axis, keepdim=True)),
        "BCOO": jitted(lambda x: finish_bcoo(x.sum(axis)), a.bcoo),
        "SciPy": lambda: a.scipy.sum(axis),
    }


def prepared_row_sums() -> Contenders:
    a, as_csr = matrix("sorted"), matrix("sorted").torch.to_sparse_csr()
    return {
        "jsparse": jitted(lambda x: jsparse.reduce_sum(x, 1), jsparse.prepare(a.ours)),
        "PyTorch CSR": lambda: as_csr.sum(1, keepdim=True),
        "SciPy": lambda: a.scipy.sum(1),
    }


def softmax() -> Contenders:
    a = matrix("sorted")
    return {
        "jsparse": jitted(jsparse.softmax, a.ours),
        "TensorFlow": lambda: tf.sparse.softmax(a.tensorflow),
        "PyTorch": lambda: torch.sparse.softmax(a.torch, 1),
    }


WORK = {
    "reorder": reorder,
    "coalesce": coalesce,
    "transpose, without sorting": transpose_unsorted,
    "transpose, sorted": transpose_sorted,
    "add, sorted inputs": functools.partial(add, "sorted"),
    "add, shuffled inputs": functools.partial(add, "shuffled"),
    "reduce_sum of rows, prepared": prepared_row_sums,
    "reduce_sum of rows, to dense": functools.partial(reduce_sum, 1, False),
    "reduce_sum of columns, to dense": functools.partial(reduce_sum, 0, False),
    "reduce_sum of rows, to sparse": functools.partial(reduce_sum, 1, True),
    "reduce_sum of columns, to sparse": functools.partial(reduce_sum, 0, True),
    "softmax": softmax,
}


def digest(result: Any) -> np.ndarray:
    """A vector that depends on every entry of any library's result."""
    if isinstance(result, torch.Tensor) and result.layout != torch.strided:
        result = result.to_sparse_coo().coalesce()
        result = jsparse.SparseTensor(result.indices().T.numpy(), result.values(), result.shape)
    elif isinstance(result, tf.SparseTensor):
        result = jsparse.SparseTensor(result.indices.numpy(), result.values.numpy(), result.shape)
    elif isinstance(result, BCOO):
        result = jsparse.SparseTensor.from_bcoo(result)
    result = result.to_scipy() if isinstance(result, jsparse.SparseTensor) else result
    if not scipy.sparse.issparse(result):
        return np.ravel(result)
    if result.ndim == 1 or 1 in result.shape:
        return result.toarray().ravel()
    return result @ np.cos(np.arange(result.shape[1]))


def against_peers(work: str) -> Row:
    contenders = WORK[work]()
    require_equal({name: digest(run()) for name, run in contenders.items()})
    seconds = race(contenders, rounds=3)
    return Row(work, seconds, min(seconds.keys() - {"jsparse", "SciPy"}, key=seconds.get))


GROWTH = {
    "reorder": (jsparse.reorder, ["shuffled"]),
    "coalesce": (jsparse.coalesce, ["repeated"]),
    "transpose, sorted": (lambda x: jsparse.reorder(x.T), ["sorted"]),
    "add, sorted inputs": (jsparse.add, ["sorted", "sorted"]),
    "reduce_sum of rows, to dense": (lambda x: jsparse.reduce_sum(x, 1), ["sorted"]),
    "reduce_sum of rows, to sparse": (lambda x: jsparse.reduce_sum_sparse(x, 1), ["sorted"]),
    "softmax": (jsparse.softmax, ["sorted"]),
}


def growth_rows(only: str) -> Iterator[Row]:
    sizes = ENTRIES // 10, ENTRIES, 10 * ENTRIES
    operand = functools.cache(draw)
    for work, (function, orders) in GROWTH.items():
        if only not in f"growth of {work}":
            continue
        runs = {
            f"{size:,}": jitted(
                function, *(operand(size, x, seed) for seed, x in enumerate(orders))
            )
            for size in sizes
        }
        seconds = race(runs, rounds=3)
        for smaller, larger in itertools.pairwise(seconds):
            times = {"jsparse": seconds[larger], "a tenth": seconds[smaller]}
            yield Row(f"{work}, {larger} entries", times, is_cost=True)


def main() -> None:
    only = parse_arguments(__doc__).only
    rows = (against_peers(work) for work in WORK if only in work)
    print_table(f"Ops: {ENTRIES:,} entries, {ENTRIES_PER_ROW} a row", rows)
    print_table("Growth: ten times the entries", growth_rows(only))


if __name__ == "__main__":
    main()
