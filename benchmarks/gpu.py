"""Training steps and sparse products on a GPU, against PyTorch, optax, XLA and cuSPARSE.

It needs about 70 GB of device memory; for a smaller card, or to try it on a CPU, pass --shrink.
`scripts/gpu_check.sh` runs it with JAX's share of the memory set so that PyTorch has room.
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from jax.experimental.sparse import BCOO, BCSR

import jsparse
from benchmarks import steps
from benchmarks.gpu_inputs import Matrix, normal, random_matrix, torch_device
from benchmarks.gpu_timing import OUR_XLA, OURS, Work, measure, print_kernels
from benchmarks.inputs import zipf_ids
from benchmarks.matmul import compiled, with_gradients
from benchmarks.results import print_table
from benchmarks.steps import ADAGRAD_EPS, LEARNING_RATE, Problem, Trainer, to_torch
from benchmarks.timing import copy_rate

HEIGHT, WIDTH, BAG_LENGTH, BATCHES = 10_000_000, 64, 32, 8
SIZE, ENTRIES = 1_000_000, 20_000_000
DTYPES = [np.dtype(np.float32), np.dtype(jnp.bfloat16)]


def trainers_for(rule: str, problem: Problem) -> dict[str, Callable[[], Trainer]]:
    if rule == "Adagrad":
        ours = jsparse.train.adagrad(LEARNING_RATE, 0.0, ADAGRAD_EPS)
        dense, pytorch, plain = optax.adagrad(LEARNING_RATE), steps.pytorch_adagrad, "adagrad"
    else:
        ours = jsparse.train.adam(LEARNING_RATE, eps=steps.ADAM_EPS)
        dense = optax.adam(LEARNING_RATE, eps=steps.ADAM_EPS)
        pytorch, plain = functools.partial(torch.optim.SparseAdam, eps=ADAGRAD_EPS), "adam"
    return {
        OURS: lambda: steps.with_jsparse(problem, ours, "native"),
        OUR_XLA: lambda: steps.with_jsparse(problem, ours, "xla"),
        "PyTorch": lambda: steps.with_pytorch(problem, pytorch, torch_device()),
        "dense optax": lambda: steps.with_dense_gradient(problem, dense),
        "plain XLA": lambda: steps.with_plain_xla(problem, plain),
    }


def step_work(name: str, rule: str, problem: Problem) -> Work:
    touched, dtype = np.unique(problem.batches[0]).astype(np.int64), problem.table.dtype

    def start(contender: str, make: Callable[[], Trainer]) -> Any:
        trainer = make()
        jax.block_until_ready(trainer.step())
        if (rule, contender) == ("Adagrad", "dense optax"):  # Its eps is under the root.
            return trainer.step, None
        return trainer.step, [torch.from_dlpack(trainer.table())[touched]]

    makers = {k: functools.partial(start, k, v) for k, v in trainers_for(rule, problem).items()}
    # A distinct row is read by the lookup, then read and written along with its float32 state.
    state_bytes = 2 * 4 * (1 if rule == "Adagrad" else 2)
    return Work(name, makers, dtype, len(touched) * WIDTH * (3 * dtype.itemsize + state_bytes))


@functools.cache
def make_batches(height: int, bags: int) -> list[np.ndarray]:
    return list(zipf_ids(np.random.default_rng(0), height, (BATCHES, bags, BAG_LENGTH)))


def steps_to_measure(only: str, shrink: int) -> Iterator[Work]:
    height = HEIGHT // shrink
    for bags, rule, dtype in itertools.product([4096, 65536], ["Adagrad", "Adam"], DTYPES):
        bags = max(bags // shrink, 1)
        if only in (name := f"{rule} step, {bags:,} bags, {dtype}"):
            table, targets = normal(0, height, WIDTH, dtype, 0.03), normal(1, bags, WIDTH, dtype)
            yield step_work(name, rule, Problem(table, make_batches(height, bags), targets))


def product_in_jax(multiply: Any, matrix: Any, values: Any, x: Any, cotangent: Any) -> Any:
    """`multiply(matrix, values, x)`, with both its gradients unless `cotangent` is None."""
    if cotangent is None:
        run = compiled(lambda *operands: [multiply(*operands)], matrix, values, x)
    else:
        run = compiled(with_gradients(multiply), matrix, values, x, cotangent)
    return run, [torch.from_dlpack(result) for result in jax.block_until_ready(run())]


def product_in_pytorch(matrix: Matrix, values: Any, x: Any, cotangent: Any) -> Any:
    """With the transpose made beforehand and the gradients by hand, which beats autograd."""
    values, x = to_torch(values, torch_device()), to_torch(x, torch_device())
    a = matrix.csr(values)
    if cotangent is None:
        return lambda: a @ x, [a @ x]
    cotangent, transposed = to_torch(cotangent, torch_device()), matrix.transposed_csr(values)
    # The sampled product takes no bfloat16, so its operands are widened, free of charge.
    sampled = (matrix.csr(values.float()), cotangent.float(), x.float().T)

    def run() -> Any:
        by_value = torch.sparse.sampled_addmm(*sampled, beta=0).values()
        return [a @ x, by_value, transposed @ cotangent]

    return run, run()


@functools.lru_cache(maxsize=1)
def make_matrix(power_law: bool, shrink: int) -> tuple[Matrix, jsparse.SparseTensor]:
    matrix = random_matrix(SIZE // shrink, ENTRIES // shrink, power_law)
    indices = jnp.asarray(torch.stack([matrix.rows, matrix.cols], 1).cpu().numpy())
    tensor = jsparse.SparseTensor(indices, jnp.ones(len(indices)), (matrix.size, matrix.size))
    return matrix, jsparse.prepare(tensor)


def product_work(name: str, matrices: Any, width: int, dtype: np.dtype, gradients: bool) -> Work:
    matrix, prepared = matrices
    values = normal(0, len(matrix.rows), 1, dtype)[:, 0]
    x, cotangent = (normal(seed, matrix.size, width, dtype) for seed in (1, 2))
    operands = (values, x, cotangent if gradients else None)
    hints: Any = {"shape": prepared.shape, "indices_sorted": True, "unique_indices": True}
    compressed = [jnp.asarray(ids.cpu().numpy()) for ids in (matrix.cols, matrix.offsets)]

    def ours(implementation: Any, a: Any, values: Any, x: Any) -> Any:
        return jsparse.sparse_dense_matmul(a.with_values(values), x, implementation=implementation)

    def in_jax(multiply: Any, structure: Any) -> Any:
        return functools.partial(product_in_jax, multiply, structure, *operands)

    makers = {
        OURS: in_jax(functools.partial(ours, "native"), prepared),
        OUR_XLA: in_jax(functools.partial(ours, "xla"), prepared),
        "PyTorch CSR": functools.partial(product_in_pytorch, matrix, *operands),
        "BCSR": in_jax(lambda a, v, x: BCSR((v, *a), **hints) @ x, compressed),
        "BCOO": in_jax(lambda a, v, x: BCOO((v, a), **hints) @ x, prepared.indices),
    }
    # Each entry reads its id, its value and a row, from memory or the cache. A result is written.
    num_bytes = len(values) * (4 + (1 + width) * dtype.itemsize) + x.nbytes
    return Work(name, makers, dtype, num_bytes * (3 if gradients else 1))


def products_to_measure(only: str, shrink: int) -> Iterator[Work]:
    cases = itertools.product(["uniform", "power-law"], DTYPES, [16, 64, 128], [False, True])
    for kind, dtype, width, gradients in cases:
        name = f"matmul, {kind}, {dtype}, width {width}, {'gradients' if gradients else 'forward'}"
        if only in name:
            matrices = make_matrix(kind == "power-law", shrink)
            yield product_work(name, matrices, width, dtype, gradients)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="measure only the rows whose names hold this")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes by this")
    parser.add_argument("--profile", metavar="CONTENDER", help="list its kernels' times instead")
    args = parser.parse_args()
    jax.config.update("jax_bcoo_cusparse_lowering", True)
    works = itertools.chain(
        steps_to_measure(args.only, args.shrink), products_to_measure(args.only, args.shrink)
    )
    if args.profile:
        for work in works:
            print_kernels(work, args.profile)
        return
    title = (
        f"{jax.devices()[0].device_kind}, which copies {copy_rate() / 1e9:,.0f} GB/s: a table of "
        f"{HEIGHT // args.shrink:,} x {WIDTH}, and matrices of {SIZE // args.shrink:,} rows with "
        f"{ENTRIES // args.shrink:,} entries"
    )
    print_table(title, map(measure, works))


if __name__ == "__main__":
    main()
