"""Seeded inputs that are made on the device, because the host would take minutes over them."""

import functools
from typing import Any, NamedTuple

import jax
import torch

from benchmarks.inputs import ZIPF_EXPONENT


def torch_device() -> str:
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def normal(seed: int, rows: int, width: int, dtype: Any, scale: float = 1.0) -> jax.Array:
    return (scale * jax.random.normal(jax.random.key(seed), (rows, width))).astype(dtype)


class Matrix(NamedTuple):
    """The pattern of a square matrix, in row-major order."""

    size: int
    rows: torch.Tensor
    cols: torch.Tensor

    @property
    def offsets(self) -> torch.Tensor:
        firsts = torch.arange(self.size + 1, dtype=self.rows.dtype, device=self.rows.device)
        return torch.searchsorted(self.rows, firsts, out_int32=True)

    def csr(self, values: torch.Tensor) -> torch.Tensor:
        return torch.sparse_csr_tensor(self.offsets, self.cols, values, (self.size, self.size))

    def transposed_csr(self, values: torch.Tensor) -> torch.Tensor:
        cols, order = self.cols.sort(stable=True)
        return Matrix(self.size, cols, self.rows[order]).csr(values[order])


def random_matrix(size: int, entries: int, power_law: bool) -> Matrix:
    """It has exactly this many distinct entries. Under a power law, rows and columns are Zipf."""
    device = torch_device()
    torch.manual_seed(0)
    ranks = torch.arange(1, size + 1, dtype=torch.float64, device=device)
    cumulative = (ranks ** -(ZIPF_EXPONENT if power_law else 0)).cumsum(0)
    ids = [torch.randperm(size, device=device) for _ in range(2)]
    positions = torch.zeros(0, dtype=torch.int64, device=device)
    while len(positions) < entries:
        draws = torch.rand(2, entries, dtype=torch.float64, device=device) * cumulative[-1]
        rows, cols = torch.searchsorted(cumulative, draws)
        positions = torch.cat([positions, ids[0][rows] * size + ids[1][cols]]).unique()
    positions = positions[torch.randperm(len(positions), device=device)[:entries]].sort().values
    return Matrix(size, (positions // size).int(), (positions % size).int())
