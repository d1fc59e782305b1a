"""The Cholesky factor and the log-determinant, and the checks that every factorisation passes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import ArrayLike, Shape
from jsparse._core.dtypes import float_dtype, working_dtype
from jsparse._core.indexing import read_rows
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.cholesky.kernel import factorize, solve_factored
from jsparse.kernels.products.kernel import gather_rows
from jsparse.kernels.products.pattern import Pattern
from jsparse.ops.linalg.analysis import CholeskyAnalysis, Structure, analysis_for
from jsparse.ops.linalg.failures import (
    Check,
    FirstFailure,
    OnFailure,
    name_position,
    require_on_failure,
)
from jsparse.ops.linalg.matrices import as_square, block_diagonal_pattern
from jsparse.ops.linalg.probes import GROSS_ASYMMETRY, asymmetries, probe


def cholesky(
    a: SparseTensor,
    permutation: ArrayLike | None = None,
    *,
    analysis: CholeskyAnalysis | None = None,
    on_error: OnFailure = "raise",
) -> SparseTensor:
    """The lower triangular `L` for which `L @ L^H` is `A[permutation][:, permutation]`.

    The entries of `L` are in row-major order, and depend on the pattern of `a` alone. It is
    differentiable. Off the CPU, the arithmetic runs on the host.

    Args:
        a: `[..., n, n]`, Hermitian and positive definite. If it stores both triangles they are
            averaged, as by `jnp.linalg.cholesky`. If it stores only one, that stands for both.
        permutation: `[..., n]`, concrete; by default none. `amd_ordering` keeps `L` sparse.
        analysis: From `analyze_cholesky`, in place of `permutation`: it has its own. It is needed
            where the indices of `a` are traced.
        on_error: If `a` is indefinite, singular or far from Hermitian: "raise", under `jit` too,
            or make the values "nan".

    Examples:
        >>> jsparse.cholesky(jsparse.from_dense(jnp.array([[4.0, 2.0], [2.0, 10.0]])))
        SparseTensor(float32[2, 2], capacity=3, {(0, 0): 2.0, (1, 0): 1.0, (1, 1): 3.0})
    """
    require_on_failure(on_error)
    a = as_square(a)
    if analysis is not None and permutation is not None:
        raise ValueError("Pass `permutation` to analyze_cholesky, not beside `analysis`.")
    if analysis is None and permutation is None:
        permutation = np.broadcast_to(np.arange(a.shape[-1]), a.shape[:-1])
    a, analysis = analysis_for(a, analysis, permutation)
    indices, places = analysis._factor_slots
    if len(indices) == 0:
        return SparseTensor._unchecked(indices, jnp.zeros(0, float_dtype(a.dtype)), a.shape)
    values, failure = _cholesky(a, analysis._structure, places, analysis._is_one_triangle)
    return SparseTensor._unchecked(indices, failure.guard(values, on_error), a.shape)


@jax.jit(static_argnums=3)
def _cholesky(
    a: SparseTensor, structure: Structure, places: Array, is_one_triangle: bool
) -> tuple[Array, FirstFailure]:
    factor, checks = checked_factor(a, structure, None if is_one_triangle else GROSS_ASYMMETRY)
    values = gather_rows(factor, lax.optimization_barrier(places))
    return values.astype(float_dtype(a.dtype)), FirstFailure.of(*checks)


def logdet(
    a: SparseTensor, *, analysis: CholeskyAnalysis | None = None, on_error: OnFailure = "raise"
) -> Array:
    """The logarithm of the determinant of a Hermitian positive definite matrix, by Cholesky.

    Its gradient, the inverse's transpose at the entries of `a`, never forms the whole inverse.

    Args:
        a: `[..., n, n]`, with both triangles stored.
        analysis: From `analyze_cholesky`. It is needed where the indices of `a` are traced.
        on_error: If `a` is indefinite, singular or far from Hermitian: "raise", under `jit` too,
            or give "nan".

    Returns:
        `[...]` real numbers.

    Examples:
        >>> print(jnp.exp(jsparse.logdet(jsparse.diags(jnp.array([2.0, 3.0])))).round(4))
        6.0
    """
    require_on_failure(on_error)
    a, analysis = analysis_for(as_square(a), analysis)
    if 0 in a.shape:
        return jnp.zeros(a.shape[:-2], float_dtype(a.dtype)).real
    result, failure = _logdet(a, analysis._structure)
    return failure.guard(result, on_error)


@jax.jit
def _logdet(a: SparseTensor, structure: Structure) -> tuple[Array, FirstFailure]:
    factor, checks = checked_factor(a, structure, GROSS_ASYMMETRY)
    roots = gather_rows(factor, structure.diagonal).real.reshape(a.shape[:-1])
    result = 2 * jnp.log(roots).sum(axis=-1)
    return result.astype(jnp.finfo(float_dtype(a.dtype)).dtype), FirstFailure.of(*checks)


def checked_factor(
    a: SparseTensor, structure: Structure, asymmetry: float | None
) -> tuple[Array, list[Check]]:
    """The factor's panels. `asymmetry` is how much is allowed; None if one triangle is both."""
    # XLA would otherwise spend long on folding these, where they are constants.
    indices, structure = lax.optimization_barrier((a.indices, structure))
    values = a.values.astype(working_dtype(a.dtype))
    entries = lower_entries(values, structure, has_both_triangles=asymmetry is not None)
    factor, diagonal, pivots = factorize(
        entries, structure.places, structure.panels, len(structure.order), structure.size
    )
    values, known, diagonal, pivots = lax.stop_gradient((values, factor, diagonal, pivots))
    checks = [check_pattern(SparseTensor._unchecked(indices, values, a.shape), structure)]
    if asymmetry is not None:
        checks.append(_check_hermitian(values, structure, diagonal, asymmetry, a.shape))
    checks.append(_check_positive(pivots, structure, a.shape))
    checks.append(_check_regular(known, structure, diagonal, pivots, a.shape))
    return factor, checks


def lower_entries(values: Array, structure: Structure, has_both_triangles: bool = True) -> Array:
    """What each slot adds to the lower triangle of the permuted matrix."""
    entries = jnp.where(structure.sides < 0, values.conj(), values)
    return jnp.where(structure.sides == 0, entries, entries / 2) if has_both_triangles else entries


def check_pattern(a: SparseTensor, structure: Structure) -> Check:
    rows, cols = block_diagonal_pattern(a).spelled_out()

    def message(*_: object) -> str:
        return (
            "`a` does not have the entries that `analysis` was made for, in the same slots. "
            "Analyse this matrix's own pattern."
        )

    return Check(((rows != structure.rows) | (cols != structure.cols)).any(), message)


def _check_hermitian(
    values: Array, structure: Structure, diagonal: Array, tolerance: float, shape: Shape
) -> Check:
    pattern = Pattern(structure.rows, structure.cols)
    errors = asymmetries(pattern, values, read_rows(diagonal, structure.ranks))

    def message(row: int, error: float) -> str:
        return (
            f"`a` is not Hermitian: {name_position('row', row, shape)} differs from that column by "
            f"about {error:.1g} of the diagonal. If it stores one triangle t, pass "
            "t + t.T - diags(diagonal(t)); if rounding made both differ, (a + a.T) / 2; conjugate "
            "a complex transpose. Otherwise solve without positive_definite."
        )

    return Check(errors.max() > tolerance, message, errors.argmax(), errors.max())


def _check_positive(pivots: Array, structure: Structure, shape: Shape) -> Check:
    is_bad = ~((pivots > 0) & jnp.isfinite(pivots))
    first = is_bad.argmax()

    def message(row: int, pivot: float) -> str:
        return (
            f"`a` is not positive definite: the pivot of {name_position('row', row, shape)} is "
            f"{pivot:.3g}. Solve by LU, without positive_definite or analysis; "
            "or, if another matrix will do, add to its diagonal."
        )

    return Check(is_bad.any(), message, structure.order[first], pivots[first])


def _check_regular(
    factor: Array, structure: Structure, diagonal: Array, pivots: Array, shape: Shape
) -> Check:
    """Rounding can turn a zero pivot into a small positive one, the larger the larger the matrix.

    So where there is a small one, this bounds the least eigenvalue of `A` scaled to a unit
    diagonal, by a step of inverse iteration.
    """
    shares, eps = pivots / diagonal, float(np.finfo(pivots.dtype).eps)
    worst = shares.argmin()

    def is_singular() -> Array:
        z, roots = probe(len(pivots), pivots.dtype), jnp.sqrt(diagonal)
        b = (z * roots).astype(factor.dtype)[:, None]
        x = solve_factored(factor, structure.panels, b)[:, 0] * roots.astype(factor.dtype)
        return ~((z * x.real).sum() > 2 * eps * (jnp.abs(x) ** 2).sum())

    def message(row: int, pivot: float) -> str:
        return (
            f"`a` is singular to working precision: the pivot of "
            f"{name_position('row', row, shape)} is {pivot:.3g}. Add to its diagonal, or use a "
            "wider dtype."
        )

    is_suspect = shares[worst] < max(eps**0.5, 16 * shape[-1] * eps)
    failed = lax.cond(is_suspect, is_singular, lambda: is_suspect)
    return Check(failed, message, structure.order[worst], pivots[worst])
