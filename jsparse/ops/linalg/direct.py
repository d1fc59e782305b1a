"""The direct methods; see `systems.Method`."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import PyTree, Shape
from jsparse._core.indexing import PADDING, read_rows
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.cholesky.kernel import solve_factored
from jsparse.kernels.lu.kernel import solve_by_lu
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.triangular.kernel import substitute
from jsparse.ops.linalg.analysis import Structure
from jsparse.ops.linalg.factors import checked_factor
from jsparse.ops.linalg.failures import Check, name_position
from jsparse.ops.linalg.matrices import block_diagonal_pattern, block_diagonal_shape
from jsparse.ops.linalg.systems import Matrix, Method


@dataclasses.dataclass(frozen=True)
class Cholesky(Method):
    def prepare(self, a: SparseTensor, given: Structure) -> tuple[PyTree, list[Check]]:
        factor, checks = checked_factor(a, given, float(np.finfo(a.dtype).eps) ** 0.5)
        return (factor, given.panels, given.order, given.ranks), checks

    def solve(self, state: PyTree, b: Array, transposed: bool) -> tuple[Array, list[Check]]:
        factor, panels, order, ranks = state
        b = read_rows(b.conj() if transposed else b, order)
        x = read_rows(solve_factored(factor, panels, b), ranks)
        return x.conj() if transposed else x, []


@dataclasses.dataclass(frozen=True)
class LU(Method):
    shape: Shape

    def prepare(self, a: SparseTensor, given: None) -> tuple[PyTree, list[Check]]:
        return (*block_diagonal_pattern(a).spelled_out(), a.values), []

    def solve(self, state: PyTree, b: Array, transposed: bool) -> tuple[Array, list[Check]]:
        rows, cols, values = state
        x, column, pivot = solve_by_lu(rows, cols, values, b, transposed)
        return x, [Check(column >= 0, self._describe, column, pivot)]

    def _describe(self, column: int, pivot: float) -> str:
        where = name_position("column", column, self.shape)
        if np.isnan(pivot):
            return f"`a` cannot be factored: the pivot of {where} is not finite."
        return (
            f"`a` is singular to working precision: the pivot of {where} is {pivot:.3g} of the "
            "largest entry. Look for missing constraints, or use a wider dtype."
        )


@dataclasses.dataclass(frozen=True)
class Substitution(Method):
    """By a triangle of `a`, or by that triangle's transpose."""

    shape: Shape
    lower: bool
    unit_diagonal: bool = False
    transposed: bool = False

    def matrix(self, a: SparseTensor) -> Matrix:
        rows, cols = block_diagonal_pattern(a).spelled_out()
        depth, values = rows - cols if self.lower else cols - rows, a.values
        rows = jnp.where(depth >= int(self.unit_diagonal), rows, PADDING)
        if self.unit_diagonal:
            own = jnp.arange(block_diagonal_shape(a.shape)[0], dtype=np.int32)
            rows, cols = jnp.append(rows, own), jnp.append(cols, own)
            values = jnp.append(values, jnp.ones(len(own), a.dtype))
        triangle = Matrix(Pattern(rows, cols), values)
        return triangle.transposed() if self.transposed else triangle

    def prepare(self, a: SparseTensor, given: None) -> tuple[PyTree, list[Check]]:
        if a.ndim == 2 and a.indices.dtype == np.int32:
            return (a.indices, a.values), []
        return (jnp.stack(block_diagonal_pattern(a).spelled_out(), axis=1), a.values), []

    def solve(self, state: PyTree, b: Array, transposed: bool) -> tuple[Array, list[Check]]:
        indices, values = state
        options = {"lower": self.lower, "unit_diagonal": self.unit_diagonal}
        x, pivots = substitute(
            indices, values, b, transposed=transposed != self.transposed, **options
        )
        is_bad = (pivots == 0) | ~jnp.isfinite(pivots)
        first = is_bad.argmax()
        return x, [Check(is_bad[first], self._describe, first, jnp.abs(pivots[first]))]

    def _describe(self, row: int, pivot: float) -> str:
        return (
            f"`a` is singular: the pivot of {name_position('row', row, self.shape)}, its diagonal "
            f"entry, is {pivot:.3g}. If ones are implied there, pass unit_diagonal=True."
        )
