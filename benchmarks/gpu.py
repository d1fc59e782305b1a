"""Training steps and sparse products on a GPU, against PyTorch, optax, XLA and cuSPARSE.

It needs about 70 GB of device memory; for a smaller card, or to try it on a CPU, pass --shrink.
`scripts/gpu_check.sh` runs it with JAX's share of the memory set so that PyTorch has room.
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
import torch
from jax.experimental.sparse import BCOO, BCSR

import jsparse
from benchmarks import steps
from benchmarks.inputs import random_matrix, zipf_ids
from benchmarks.matmul import compiled, dense_operand, torch_csr, with_gradients
from benchmarks.steps import ADAGRAD_EPS, LEARNING_RATE, Problem, Trainer, to_torch
from benchmarks.timing import Row, copy_rate, print_table, race, require_equal, traffic

HEIGHT, WIDTH, BAG_LENGTH = 10_000_000, 64, 32
SIZE, ENTRIES = 1_000_000, 20_000_000
DTYPES = [np.dtype(np.float32), np.dtype(jnp.bfloat16)]
# Calls are queued this many at a time, as in a training loop, which does not wait for each.
QUEUED = 8
OURS, OUR_XLA = "jsparse", "our XLA kernels"


def torch_device() -> str:
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


def queued(run: Callable[[], Any]) -> Callable[[], None]:
    def run_and_wait() -> None:
        for _ in range(QUEUED):
            result = run()
        jax.block_until_ready(result)
        if torch_device() == "cuda":
            torch.cuda.synchronize()

    return run_and_wait


def to_numpy(array: Any) -> np.ndarray:
    return np.asarray(array.float().cpu() if isinstance(array, torch.Tensor) else array, np.float32)


def measure(work: str, makers: Mapping[str, Any], dtype: np.dtype, num_bytes: int) -> Row:
    """Each maker returns a contender, and the results of its first call or None if not comparable.

    A peer that cannot do the work, which happens with bfloat16, is left out with a note.
    """
    contenders, results, notes = {}, {}, []
    for name, make in makers.items():
        try:
            run, first = make()
        except (RuntimeError, NotImplementedError) as error:
            if name in (OURS, OUR_XLA):
                raise
            notes.append(f"{name} failed: {str(error).splitlines()[0][:80]}")
            continue
        contenders[name] = queued(run)
        # Some peers also sum in bfloat16, and so are far off on long rows.
        if first is not None and (dtype == np.float32 or name in (OURS, OUR_XLA)):
            results[name] = [to_numpy(x) for x in first]
    for same in zip(*results.values(), strict=True):
        require_equal(dict(zip(results, same, strict=True)), 1e-3 if dtype == np.float32 else 2e-2)
    seconds = {name: total / QUEUED for name, total in race(contenders, rounds=3).items()}
    versus = min(seconds.keys() - {OURS, OUR_XLA}, key=seconds.__getitem__)
    return Row(work, seconds, versus, "; ".join([traffic(num_bytes, seconds[OURS]), *notes]))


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


def step_row(work: str, rule: str, problem: Problem) -> Row:
    touched, dtype = np.unique(problem.batches[0]), problem.table.dtype

    def start(name: str, make: Callable[[], Trainer]) -> Any:
        trainer = make()
        trainer.step()
        if (rule, name) == ("Adagrad", "dense optax"):  # Its eps is under the root.
            return trainer.step, None
        return trainer.step, [trainer.table()[touched.astype(np.int64)]]

    makers = {k: functools.partial(start, k, v) for k, v in trainers_for(rule, problem).items()}
    # A distinct row is read by the lookup, then read and written along with its float32 state.
    state_bytes = 2 * 4 * (1 if rule == "Adagrad" else 2)
    return measure(work, makers, dtype, len(touched) * WIDTH * (3 * dtype.itemsize + state_bytes))


def step_rows(only: str, shrink: int) -> Iterator[Row]:
    rng, height = np.random.default_rng(0), HEIGHT // shrink
    table = functools.cache(lambda: 0.1 * rng.random((height, WIDTH), np.float32))
    for bags, rule, dtype in itertools.product([4096, 65536], ["Adagrad", "Adam"], DTYPES):
        bags = max(bags // shrink, 1)
        if only in (work := f"{rule} step, {bags:,} bags, {dtype}"):
            batches = list(zipf_ids(rng, height, (QUEUED, bags, BAG_LENGTH)))
            targets = rng.standard_normal((bags, WIDTH), np.float32).astype(dtype)
            yield step_row(work, rule, Problem(table().astype(dtype, copy=False), batches, targets))


def product_in_jax(multiply: Any, matrix: Any, values: Any, x: Any, cotangent: Any) -> Any:
    """`multiply(matrix, values, x)`, with both its gradients unless `cotangent` is None."""

    if cotangent is None:
        run = compiled(lambda *operands: [multiply(*operands)], matrix, values, x)
    else:
        run = compiled(with_gradients(multiply), matrix, values, x, cotangent)
    return run, run()


def product_in_pytorch(matrix: Any, transposed: Any, x: Any, cotangent: Any) -> Any:
    """With the transpose made beforehand and the gradients by hand, which beats autograd."""
    move = functools.partial(to_torch, device=torch_device())
    x, cotangent = move(x), None if cotangent is None else move(cotangent)
    a, a_transposed = (torch_csr(m).to(x.device, x.dtype) for m in (matrix, transposed))

    def run() -> Any:
        if cotangent is None:
            return [a @ x]
        by_value = torch.sparse.sampled_addmm(a, cotangent, x.T, beta=0).values()
        return [a @ x, by_value, a_transposed @ cotangent]

    return run, run()


@functools.lru_cache(maxsize=1)
def make_matrix(power_law: bool, shrink: int) -> tuple[scipy.sparse.csr_array, Any, Any]:
    """The matrix, its transpose, and the same prepared."""
    matrix = random_matrix(np.random.default_rng(0), SIZE // shrink, ENTRIES // shrink, power_law)
    with jsparse.use_implementation("native"):
        return matrix, matrix.T.tocsr(), jsparse.prepare(jsparse.SparseTensor.from_scipy(matrix))


def product_row(work: str, matrices: Any, width: int, dtype: np.dtype, gradients: bool) -> Row:
    matrix, transposed, prepared = matrices
    x, cotangent = (dense_operand(matrix.shape[0], width, seed) for seed in (0, 1))
    operands = (matrix.data.astype(dtype), x.astype(dtype), cotangent.astype(dtype))
    operands = operands if gradients else (*operands[:2], None)
    hints: Any = {"shape": matrix.shape, "indices_sorted": True, "unique_indices": True}

    def ours(implementation: Any, a: Any, values: Any, x: Any) -> Any:
        return jsparse.sparse_dense_matmul(a.with_values(values), x, implementation=implementation)

    def in_jax(multiply: Any, structure: Any) -> Any:
        return functools.partial(product_in_jax, multiply, structure, *operands)

    makers = {
        OURS: in_jax(functools.partial(ours, "native"), prepared),
        OUR_XLA: in_jax(functools.partial(ours, "xla"), prepared),
        "PyTorch CSR": functools.partial(product_in_pytorch, matrix, transposed, *operands[1:]),
        "BCSR": in_jax(lambda a, v, x: BCSR((v, *a), **hints) @ x, (matrix.indices, matrix.indptr)),
        "BCOO": in_jax(lambda a, v, x: BCOO((v, a), **hints) @ x, prepared.indices),
    }
    # The least that each product moves: an id and a value an entry, and two dense arrays.
    num_bytes = matrix.nnz * (4 + dtype.itemsize) + 2 * x.size * dtype.itemsize
    return measure(work, makers, dtype, num_bytes * (3 if gradients else 1))


def product_rows(only: str, shrink: int) -> Iterator[Row]:
    cases = itertools.product(["uniform", "power-law"], DTYPES, [16, 64, 128], [False, True])
    for kind, dtype, width, gradients in cases:
        work = f"matmul, {kind}, {dtype}, width {width}, {'gradients' if gradients else 'forward'}"
        if only in work:
            matrices = make_matrix(kind == "power-law", shrink)
            yield product_row(work, matrices, width, dtype, gradients)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="measure only the rows whose names hold this")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes by this")
    args = parser.parse_args()
    jax.config.update("jax_bcoo_cusparse_lowering", True)
    title = (
        f"{jax.devices()[0].device_kind}, which copies {copy_rate() / 1e9:,.0f} GB/s: a table of "
        f"{HEIGHT // args.shrink:,} x {WIDTH}, and matrices of {SIZE // args.shrink:,} rows with "
        f"{ENTRIES // args.shrink:,} entries"
    )
    rows = (make(args.only, args.shrink) for make in (step_rows, product_rows))
    print_table(title, itertools.chain.from_iterable(rows))


if __name__ == "__main__":
    main()
