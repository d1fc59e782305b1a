"""What a Cholesky factorisation learns from the pattern alone, once, on the host."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import ArrayLike, PyTree, Shape
from jsparse._core.capacity import repadded
from jsparse._core.implementation import requested_implementation
from jsparse._core.indexing import PADDING, all_in_range, is_concrete
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.cholesky import elimination
from jsparse.kernels.cholesky.panels import HostPanels, Panels
from jsparse.ops.linalg.matrices import as_square, block_diagonal_shape

_REMEMBERED_ANALYSES = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Structure:
    """The arrays that the numeric factorisation reads. A batch is one block-diagonal matrix."""

    rows: Array  # [slots]: the pattern that was analysed, with -1 for padding.
    cols: Array
    places: Array  # [slots]: where in the panels each slot, or its mirror image, belongs.
    sides: Array  # [slots]: 1 below the diagonal of the permuted matrix, -1 above it, else 0.
    order: Array  # [n]: the row of the matrix at each row of the panels.
    ranks: Array  # [n]: the inverse of `order`.
    diagonal: Array  # [n]: the place of each row's pivot.
    panels: Panels
    size: int = dataclasses.field(metadata={"static": True})


class _Entries(NamedTuple):
    """A pattern on the host, as a block-diagonal matrix."""

    slots: np.ndarray
    rows: np.ndarray
    cols: np.ndarray
    order: int

    @classmethod
    def of(cls, indices: np.ndarray, shape: Shape) -> "_Entries":
        order, _ = block_diagonal_shape(shape)
        slots = np.flatnonzero(all_in_range(indices, shape))
        *batch, rows, cols = indices[slots].T
        firsts = np.ravel_multi_index(batch, shape[:-2]) * shape[-1] if batch and len(slots) else 0
        return cls(slots, firsts + rows, firsts + cols, order)

    def triangle(self, permutation: np.ndarray) -> elimination.Triangle:
        ranks = _inverse(permutation)
        return elimination.lower_triangle(ranks[self.rows], ranks[self.cols], self.order)

    def amd(self, length: int) -> np.ndarray:
        """A fill-reducing order that keeps each matrix of the batch to its own rows."""
        order = elimination.fill_reducing_order(self.triangle(np.arange(self.order)))
        return order[np.argsort(order // max(length, 1), kind="stable")]


@jax.tree_util.register_static
class CholeskyAnalysis:
    """The structure of the Cholesky factor of every matrix with one pattern.

    `analyze_cholesky` makes one. It is static: close over it or pass it to a jitted function, which
    then compiles once for each analysis.

    Attributes:
        shape: The shape of the matrix.
        permutation: `[..., n]`, in NumPy. The factor is that of `A[permutation][:, permutation]`.
        factor_entries: The number of entries of the factor.

    Examples:
        >>> analysis = jsparse.analyze_cholesky(jsparse.diags([-1, 2, -1], [-1, 0, 1], (4, 4)))
        >>> analysis
        CholeskyAnalysis(shape=(4, 4), factor_entries=7)
    """

    def __init__(self, indices: np.ndarray, shape: Shape, permutation: np.ndarray | None) -> None:
        entries = _Entries.of(indices, shape)
        firsts = np.arange(entries.order) // max(shape[-1], 1) * shape[-1]
        stacked = entries.amd(shape[-1]) if permutation is None else permutation.ravel() + firsts
        regrouped, starts, count = elimination.group_columns(entries.triangle(stacked))
        self.shape, self.factor_entries = shape, count
        self.permutation = (stacked - firsts).astype(np.int32).reshape(shape[:-1])
        self.permutation.flags.writeable = False
        self._stacked_permutation = stacked
        self._structure = _lay_out(entries, len(indices), stacked[regrouped], starts)
        self._is_one_triangle = bool(
            (entries.rows >= entries.cols).all() or (entries.rows <= entries.cols).all()
        )

    @functools.cached_property
    def _factor_slots(self) -> tuple[Array, Array]:
        """The factor's indices, and their places in the panels. Solves never need them."""
        structure, permutation = jax.device_get(self._structure), self._stacked_permutation
        slots = np.flatnonzero(structure.rows >= 0)
        entries = _Entries(slots, structure.rows[slots], structure.cols[slots], len(permutation))
        rows, cols = elimination.factor_pattern(entries.triangle(permutation))
        ranks = structure.ranks[permutation]
        places = HostPanels(structure.panels).locate(ranks[rows], ranks[cols])
        leading = (
            np.unravel_index(rows, self.shape[:-1]) if len(rows) else [rows] * (len(self.shape) - 1)
        )
        return _on_device((np.stack([*leading, cols % max(self.shape[-1], 1)], axis=1), places))

    def __repr__(self) -> str:
        return f"CholeskyAnalysis(shape={self.shape}, factor_entries={self.factor_entries})"


def _lay_out(entries: _Entries, capacity: int, order: np.ndarray, starts: np.ndarray) -> Structure:
    panels = elimination.find_panels(entries.triangle(order), starts)
    host, ranks = HostPanels(panels), _inverse(order)
    rows, cols = ranks[entries.rows], ranks[entries.cols]
    places = host.locate(np.maximum(rows, cols), np.minimum(rows, cols))
    by_slot = np.full((4, capacity), PADDING, np.int32)
    by_slot[:, entries.slots] = entries.rows, entries.cols, places, np.sign(rows - cols)
    arrays: list[PyTree] = [*by_slot, order, ranks, host.locate(ranks, ranks), panels, host.size]
    return _on_device(Structure(*arrays))


def _on_device(arrays: PyTree) -> PyTree:
    with jax.ensure_compile_time_eval():
        return jax.tree.map(lambda x: jnp.asarray(x.astype(np.int32, copy=False)), arrays)


def _inverse(permutation: np.ndarray) -> np.ndarray:
    ranks = np.empty(len(permutation), np.int32)
    ranks[permutation] = np.arange(len(permutation))
    return ranks


def amd_ordering(a: SparseTensor) -> Array:
    """A permutation `p` for which the Cholesky factor of `A[p][:, p]` has few entries.

    It is the approximate minimum degree ordering of the pattern of `A + A^T`, which must be
    concrete. Without the native kernels it is the multiple minimum degree ordering.

    Args:
        a: `[..., n, n]`.

    Returns:
        `[..., n]` integers.

    Examples:
        >>> star = jsparse.SparseTensor([[1, 0], [2, 0], [3, 0]], jnp.ones(3), (4, 4))
        >>> int(jsparse.amd_ordering(star)[-1])  # The hub goes last.
        0
    """
    length = (a := as_square(a)).shape[-1]
    order = _Entries.of(_concrete_indices(a), a.shape).amd(length)
    return _on_device((order % max(length, 1)).reshape(a.shape[:-1]))


def analyze_cholesky(a: SparseTensor, permutation: ArrayLike | None = None) -> CholeskyAnalysis:
    """Analyses a pattern, so that `cholesky`, `solve` and `logdet` need only do arithmetic.

    The analysis serves every matrix with the same entries in the same order, whatever its values
    and its capacity, and under `jit` too. Any other matrix is refused.

    Padding may lie anywhere between those entries. A call with concrete indices and no analysis
    makes its own, and the last four of those are remembered.

    Args:
        a: `[..., n, n]`, with concrete indices. Its values are not read.
        permutation: `[..., n]`: the order of elimination. By default `amd_ordering(a)`.

    Examples:
        >>> a = jsparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (3, 3))
        >>> analysis = jsparse.analyze_cholesky(a)
        >>> solve = jax.jit(lambda a, b: jsparse.solve(a, b, analysis=analysis))
        >>> print(solve(a, jnp.ones(3)).round(4))
        [1.5 2.  1.5]
    """
    a = as_square(a)
    indices = _concrete_indices(a).astype(np.int64)
    order = None if permutation is None else _as_permutation(permutation, a.shape).tobytes()
    setting = requested_implementation(), jax.sharding.get_abstract_mesh()
    return _analyze(indices.tobytes(), a.shape, order, setting)


@functools.lru_cache(_REMEMBERED_ANALYSES)
def _analyze(
    indices: bytes, shape: Shape, permutation: bytes | None, setting: Hashable
) -> CholeskyAnalysis:
    """`setting` only keys the cache: the kernels decide the ordering, and the mesh the devices."""
    order = None if permutation is None else np.frombuffer(permutation, np.int64)
    return CholeskyAnalysis(np.frombuffer(indices, np.int64).reshape(-1, len(shape)), shape, order)


def analysis_for(
    a: SparseTensor, analysis: CholeskyAnalysis | None, permutation: ArrayLike | None = None
) -> tuple[SparseTensor, CholeskyAnalysis]:
    """`a` in the slots of the analysis that was given, or else of a new one; and that analysis."""
    if analysis is None:
        return a, analyze_cholesky(a, permutation)
    if not isinstance(analysis, CholeskyAnalysis):
        raise TypeError(
            f"`analysis` is a {type(analysis).__name__}, but must come from analyze_cholesky."
        )
    rows = analysis._structure.rows
    if a.shape == analysis.shape and a.capacity == len(rows):
        return a, analysis
    is_entry = np.asarray(rows) >= 0
    if a.shape != analysis.shape or a.capacity < is_entry.sum():
        raise ValueError(
            f"`a` has shape {a.shape} and capacity {a.capacity}, but `analysis` is for shape "
            f"{analysis.shape} and capacity {len(rows)}. Analyse this matrix's own pattern."
        )
    return repadded(a, is_entry)[0], analysis


def _concrete_indices(a: SparseTensor) -> np.ndarray:
    if not is_concrete(a.indices):
        raise TypeError(
            "The indices of `a` are traced, but a Cholesky factor's size depends on them. Close "
            "over the pattern and pass only its values, as pattern.with_values(values). Or build "
            "`a` once outside jit, and pass jsparse.analyze_cholesky(a) as analysis=."
        )
    return np.asarray(a.indices)


def _as_permutation(permutation: ArrayLike, shape: Shape) -> np.ndarray:
    if not is_concrete(permutation):
        raise TypeError(
            "`permutation` is traced, but a Cholesky factor's size depends on it. Call "
            "jsparse.analyze_cholesky(a, permutation) outside jit, and pass it as analysis=."
        )
    order = np.asarray(permutation)
    if order.shape != shape[:-1] or (order.dtype.kind not in "iu" and order.size):
        raise ValueError(
            f"`permutation` is {order.dtype}{list(order.shape)}, but for `a` of shape {shape} it "
            f"must be integers of shape {shape[:-1]}."
        )
    if (np.sort(order) != np.arange(shape[-1])).any():
        raise ValueError(f"`permutation` must hold each of 0 to {shape[-1] - 1} exactly once.")
    return order.astype(np.int64)
