"""`eigsh`: its arguments, and the checks of its matrices and of its results."""

import functools
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import ArrayLike, PyTree
from jsparse._core.checks import as_dense, as_scalar, as_size, require_choice, require_same_shape
from jsparse._core.dtypes import float_dtype, working_dtype
from jsparse._core.indexing import is_concrete
from jsparse._core.tensor import SparseTensor
from jsparse.ops.linalg.analysis import CholeskyAnalysis, analysis_for
from jsparse.ops.linalg.eigen import spectra
from jsparse.ops.linalg.eigen.derivatives import values_of, vectors_of
from jsparse.ops.linalg.eigen.lanczos import Lanczos
from jsparse.ops.linalg.eigen.pencil import Pencil, scaled
from jsparse.ops.linalg.eigen.selection import Which
from jsparse.ops.linalg.eigen.transform import Analysed
from jsparse.ops.linalg.factors import check_pattern
from jsparse.ops.linalg.failures import Check, FirstFailure, OnFailure, require_on_failure
from jsparse.ops.linalg.matrices import as_maxiter, as_square, as_tolerance
from jsparse.ops.linalg.probes import GROSS_ASYMMETRY, asymmetries, probe
from jsparse.ops.linalg.systems import Matrix
from jsparse.ops.tensor.elementwise import add


def eigsh(
    a: SparseTensor,
    k: int = 6,
    M: SparseTensor | None = None,
    *,
    sigma: ArrayLike | None = None,
    which: Which = "LM",
    v0: ArrayLike | None = None,
    ncv: int | None = None,
    maxiter: int | None = None,
    tol: float = 0,
    return_eigenvectors: bool = True,
    analysis: CholeskyAnalysis | None = None,
    on_error: OnFailure = "raise",
) -> PyTree:
    """`k` eigenpairs of a real symmetric or complex Hermitian matrix, as SciPy's `eigsh` gives.

    A repeated eigenvalue is found as often as it occurs. Derivatives in the values of `a` and `M`
    are implicit: those of the eigenvalues cost a product, and those of the vectors an iterative
    solve. Where eigenvalues are equal, only what is the same for every choice of their vectors has
    a derivative, such as their sum or the projection on those vectors.

    So choose a `k` that takes all of some equal eigenvalues or none: the derivative of a vector
    whose partner was left out raises. Eigenvalues count as equal where rounding, or `tol`, could
    explain their difference.

    The method is Lanczos with restarts, and matrices of up to about 40 rows are solved densely.
    `vmap` takes its examples one after another. `sigma` and `M` need a factor. It is Cholesky's if
    the shift lies outside the spectrum and the pattern is concrete or analysed, and otherwise LU's,
    on the host. Unlike in SciPy, results repeat, each vector's sign follows a fixed rule, `a`
    cannot be a function, and there is no `mode`, `Minv` or `OPinv`.

    Args:
        a: `[n, n]`, with both triangles stored. They are averaged.
        k: How many pairs, from 1 to `n`.
        M: `[n, n]`, Hermitian and positive definite, for `a @ v = w * M @ v`.
        sigma: Finds the eigenvalues near this number, by factoring `a - sigma * M`. It may be
            traced, and may be an eigenvalue. This is the quick way to the smallest ones.
        which: The largest or the smallest in magnitude, "LM" and "SM"; the largest or the smallest,
            "LA" and "SA"; or half from both ends, "BE". With `sigma` it applies to
            `1 / (w - sigma)`, so "LM" gives the nearest. Without it, "SM" stands for `sigma=0`.
        v0: `[n]`: a vector to start from. Any further starting vectors are the same in every call.
        ncv: How many Lanczos vectors are held. More need fewer restarts.
        maxiter: The most restarts; by default `10 * n`.
        tol: The relative accuracy of the eigenvalues, or of `1 / (w - sigma)`. 0 asks for all
            that the dtype allows.
        return_eigenvectors: If false, only the eigenvalues are returned.
        analysis: Allows a Cholesky factor, which is much faster than LU, where the indices are
            traced. Pass `analyze_cholesky` of the matrix that is factored: `a` with only `sigma`,
            `M` with only `M`, and `a + M` with both.
        on_error: If a matrix is not Hermitian, or an iteration does not converge: "raise", under
            `jit` too, or give "nan".

    Returns:
        `[k]` eigenvalues in ascending order, and `[n, k]` orthonormal eigenvectors as columns. With
        `M`, they are orthonormal in its inner product.

    Examples:
        >>> a = jsparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (5, 5))
        >>> w, v = jsparse.eigsh(a, 2, sigma=0)
        >>> print(w.round(3), v.shape)
        [0.268 1.   ] (5, 2)
    """
    require_choice(which, get_args(Which), "which")
    require_on_failure(on_error)
    order = (a := as_square(a)).shape[-1]
    if a.ndim != 2:
        raise ValueError(f"`a` has shape {a.shape}, but must be one matrix. Use jsparse.map_fn.")
    if M is not None:
        require_same_shape(M := as_square(M, "M"), a, "M", "a")
    if not 0 < (k := as_size(k, "k")) <= order:
        raise ValueError(f"`k` is {k}, but for `a` of shape {a.shape} must be from 1 to {order}.")
    if sigma is None and which == "SM":
        sigma, which = 0.0, "LM"
    shift = None if sigma is None else as_scalar(sigma, "sigma")
    if shift is not None and jnp.iscomplexobj(shift):
        raise TypeError(f"`sigma` has dtype {shift.dtype}, but must be real, like the eigenvalues.")
    start = None if v0 is None else as_dense(v0, "v0")
    if start is not None and start.shape != (order,):
        raise ValueError(f"`v0` has shape {start.shape}, but must have shape ({order},).")
    if analysis is not None and sigma is None and M is None:
        raise ValueError("`analysis` means nothing without `sigma` or `M`: nothing is factored.")
    search = Lanczos(
        k,
        which,
        shift is not None,
        None if ncv is None else as_size(ncv, "ncv"),
        as_maxiter(maxiter, default=10 * order),
        as_tolerance(tol or None) or 0,
    )
    analysed = None if _is_small(search, order) else _analysed(a, M, search.has_shift, analysis)
    pairs, failure = _eigsh(search, on_error, a, M, analysed, shift, start)
    return failure.guard(pairs if return_eigenvectors else pairs[0], on_error)


def _is_small(search: Lanczos, order: int) -> bool:
    return order <= search.room + search.width


def _analysed(
    a: SparseTensor, m: SparseTensor | None, is_shifted: bool, analysis: CholeskyAnalysis | None
) -> Analysed | None:
    """What Cholesky needs, unless nothing is factored or the pattern is not known."""
    factored = [x for x in (a if is_shifted else None, m) if x is not None]
    if not factored or (analysis is None and not is_concrete([x.indices for x in factored])):
        return None
    if len(factored) == 2:
        dtype = working_dtype(jnp.result_type(*(x.values for x in factored)))
        first, second = (x.with_values(x.values.astype(dtype)) for x in factored)
        no_first, no_second = (x.with_values(jnp.zeros(x.capacity, dtype)) for x in factored)
        factored = [add(first, no_second), add(no_first, second)]
    tensor, analysis = analysis_for(factored[0], analysis)
    m_values = analysis_for(factored[1], analysis)[0].values if factored[1:] else None
    return Analysed(analysis._structure, tensor, m_values)


@jax.jit(static_argnums=(0, 1))
def _eigsh(
    search: Lanczos,
    on_error: OnFailure,
    a: SparseTensor,
    m: SparseTensor | None,
    analysed: Analysed | None,
    sigma: Array | None,
    v0: Array | None,
) -> tuple[tuple[Array, Array], FirstFailure]:
    dtype = float_dtype(jnp.result_type(*(x.values for x in (a, m) if x is not None)))
    working, order = working_dtype(dtype), a.shape[0]

    # XLA would otherwise spend long on folding the patterns, where they are constants.
    a, m, analysed = lax.optimization_barrier((a, m, analysed))
    pencil = Pencil(
        Matrix.of(a.astype(working)), None if m is None else Matrix.of(m.astype(working))
    )
    if analysed is not None:
        structure, tensor, m_values = analysed
        m_values = None if m_values is None else m_values.astype(working)
        analysed = Analysed(structure, tensor.astype(working), m_values)
    sigma = None if sigma is None else sigma.astype(np.finfo(working).dtype)
    v0 = None if v0 is None else v0.astype(working)

    # Together, examples would all run for as long as the slowest, and by both factorisations.
    find = jax.custom_batching.sequential_vmap(functools.partial(_find, search, order))
    known, analysed, sigma, v0 = lax.stop_gradient((pencil, analysed, sigma, v0))
    pairs, is_complete = find(known, analysed, sigma, v0)
    checks = _check_matrix(known.a, order, "a")
    checks += [] if known.m is None else _check_matrix(known.m, order, "M")
    checks += [] if analysed is None else [check_pattern(analysed.a, analysed.structure)]
    failure = FirstFailure.of(*checks, _check_pairs(known, pairs, sigma, is_complete, search))
    values, vectors = (of(search.tol, on_error, pencil, pairs) for of in (values_of, vectors_of))
    vectors = _with_fixed_phases(vectors).T.astype(dtype)
    return (values.astype(jnp.finfo(dtype).dtype), vectors), failure


def _find(
    search: Lanczos,
    order: int,
    pencil: Pencil,
    analysed: Analysed | None,
    sigma: Array | None,
    v0: Array | None,
) -> tuple[spectra.Pairs, Array]:
    if _is_small(search, order):
        return spectra.of_dense_matrices(pencil, sigma, search, order), jnp.asarray(True)
    return spectra.by_lanczos(pencil, analysed, sigma, v0, search, order)


def _check_matrix(matrix: Matrix, order: int, name: str) -> list[Check]:
    magnitudes = Pencil(matrix, None).magnitudes()
    sums = magnitudes.times_a(jnp.ones((1, order), magnitudes.a.values.dtype))[0]
    is_spoilt, errors = ~jnp.isfinite(sums), asymmetries(*matrix, sums)

    def not_finite(row: int, _: float) -> str:
        return f"`{name}` holds a NaN or an infinity in row or column {row}."

    def not_hermitian(row: int, error: float) -> str:
        return (
            f"`{name}` is not Hermitian: row {row} differs from that column by about {error:.1g} "
            f"of its size. If it stores one triangle t, pass t + t.T - diags(diagonal(t)); for a "
            f"directed graph, {name} + {name}.T; conjugate a complex transpose."
        )

    return [
        Check(is_spoilt.any(), not_finite, is_spoilt.argmax()),
        Check(errors.max() > GROSS_ASYMMETRY, not_hermitian, errors.argmax(), errors.max()),
    ]


def _check_pairs(
    pencil: Pencil,
    pairs: spectra.Pairs,
    sigma: Array | None,
    is_complete: Array,
    search: Lanczos,
) -> Check:
    """The iteration only estimates its residuals, so this computes them."""
    values, vectors = pairs.values, pairs.vectors
    of_a, of_m = pencil.norms(vectors.shape[1])
    scales = jnp.where(of_a == 0, 1, of_a) + of_m * (
        abs(values) + (0 if sigma is None else abs(sigma))
    )
    vectors = scaled(1 / abs(vectors).max(axis=1), vectors)
    residuals = pencil.times_a(vectors) - scaled(values, pencil.times_m(vectors))
    residuals = scaled(1 / scales, residuals)
    worst = (jnp.linalg.norm(residuals, axis=1) / jnp.linalg.norm(vectors, axis=1)).max()
    allowed = max(10 * search.tol, float(np.finfo(values.dtype).eps) ** 0.5)
    remedy = "Raise maxiter, ncv or tol, or use a wider dtype."
    if sigma is None:
        remedy += " Small or crowded eigenvalues converge far sooner with a `sigma` near them."
    if pencil.m is not None:
        remedy += " `M` must be positive definite."

    def message(_: int, residual: float) -> str:
        return (
            f"eigsh did not converge in {search.maxiter} restarts: the worst residual is "
            f"{residual:.3g} of the matrix's norm. {remedy}"
        )

    return Check(~((worst <= allowed) & is_complete), message, number=worst)


def _with_fixed_phases(vectors: Array) -> Array:
    """Signs that change only rarely with the matrix, and that leave a positive vector positive."""
    weights = probe(vectors.shape[1], np.finfo(vectors.dtype).dtype).astype(vectors.dtype)
    sums = (vectors * weights[None, :]).sum(axis=1)
    if not jnp.iscomplexobj(sums):
        return scaled(jnp.where(sums < 0, -1, 1), vectors)
    sums = jnp.where(sums == 0, 1, sums)
    return scaled(abs(sums).astype(sums.dtype) / sums, vectors)
