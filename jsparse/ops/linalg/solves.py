"""Solutions of sparse linear systems."""

import numbers
from typing import Literal, get_args

from jax import Array

from jsparse._core.aliases import ArrayLike
from jsparse._core.checks import as_dense, as_size, require_choice
from jsparse._core.tensor import SparseTensor
from jsparse.ops.linalg.analysis import CholeskyAnalysis, analysis_for
from jsparse.ops.linalg.direct import LU, Cholesky, Substitution
from jsparse.ops.linalg.failures import OnFailure
from jsparse.ops.linalg.krylov import Krylov
from jsparse.ops.linalg.matmul import matrix_transpose
from jsparse.ops.linalg.matrices import as_square
from jsparse.ops.linalg.systems import as_right_side, solve_system

MethodName = Literal["direct", "cg", "bicgstab", "gmres"]


def solve(
    a: SparseTensor,
    b: ArrayLike,
    *,
    method: MethodName = "direct",
    positive_definite: bool = False,
    analysis: CholeskyAnalysis | None = None,
    x0: ArrayLike | None = None,
    tol: float | None = None,
    maxiter: int | None = None,
    restart: int = 20,
    preconditioner: Literal["jacobi"] | None = "jacobi",
    on_error: OnFailure = "raise",
) -> Array:
    """The `x` for which `a @ x` is `b`.

    Derivatives in `b` and in the values of `a` are implicit: each is one more solve, which reuses
    the factor. LU runs on the host, and so does Cholesky off the CPU. The iterative methods run on
    the device.

    Args:
        a: `[..., n, n]`.
        b: `[..., n]`, or `[..., n, k]` for `k` right-hand sides.
        method: "direct" is Cholesky if `positive_definite` and LU otherwise. "cg" needs a
            Hermitian positive definite matrix; "bicgstab" and "gmres" take any.
        positive_definite: Declares `a` Hermitian, with both triangles stored, and positive
            definite. Its indices must then be concrete, or analysed.
        analysis: From `analyze_cholesky`. It implies `positive_definite`.
        x0: A first guess for an iterative method, with the shape of `b`.
        tol: The `norm(a @ x - b) / norm(b)` that an iterative method must reach, unless rounding
            `x` alone would leave more. By default 1e-5 in single precision and 1e-10 in double.
        maxiter: The most iterations; by default `10 * n`.
        restart: The iterations of "gmres" between restarts.
        preconditioner: For an iterative method: "jacobi", which divides by the diagonal, or None.
        on_error: If `a` is singular or not as declared, or a solve does not converge: "raise",
            under `jit` too, or give "nan".

    Examples:
        >>> a = jsparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (3, 3))
        >>> print(jsparse.solve(a, jnp.ones(3)))
        [1.5 2.  1.5]
    """
    require_choice(method, get_args(MethodName), "method")
    require_choice(preconditioner, ("jacobi", None), "preconditioner")
    b = as_right_side(a := as_square(a), b, "b")
    if method == "direct":
        _refuse_unused(method, "an iterative method, such as 'cg'", x0=x0, tol=tol, maxiter=maxiter)
        if analysis is None and not positive_definite:
            return solve_system(LU(a.shape), a, b, None, on_error)
        a, analysis = analysis_for(a, analysis)
        return solve_system(Cholesky(), a, b, analysis._structure, on_error)

    _refuse_unused(method, "method='direct'", analysis=analysis)
    x0 = None if x0 is None else as_dense(x0, "x0")
    if x0 is not None and x0.shape != b.shape:
        raise ValueError(f"`x0` has shape {x0.shape}, but must have that of `b`, {b.shape}.")
    if tol is not None and not (isinstance(tol, numbers.Real) and tol > 0):
        raise ValueError(f"`tol` is {tol!r}, but must be a positive number known outside jit.")
    iterations = 10 * a.shape[-1] if maxiter is None else as_size(maxiter, "maxiter")
    options = (tol and float(tol), min(iterations, 2**31 - 1), as_size(restart, "restart"))
    krylov = Krylov(method, a.shape, *options, jacobi=preconditioner == "jacobi")
    return solve_system(krylov, a, b, x0, on_error)


def _refuse_unused(method: str, user: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"`{name}` means nothing to method={method!r}. It is for {user}.")


def triangular_solve(
    a: SparseTensor,
    b: ArrayLike,
    lower: bool = True,
    adjoint: bool = False,
    *,
    unit_diagonal: bool = False,
    on_error: OnFailure = "raise",
) -> Array:
    """The `x` for which `a @ x` is `b`, where only one triangle of `a` is read.

    It is differentiable, and needs no analysis. Off the CPU it runs on the host.

    Args:
        a: `[..., n, n]`.
        b: `[..., n]`, or `[..., n, k]` for `k` right-hand sides.
        lower: Read the lower triangle of `a`; otherwise the upper.
        adjoint: Solve by the conjugate transpose of that triangle.
        unit_diagonal: Take the diagonal to hold ones, whatever is stored.
        on_error: If the diagonal holds a zero: "raise", under `jit` too, or give "nan".

    Examples:
        >>> a = jsparse.from_dense(jnp.array([[2.0, 0.0], [1.0, 4.0]]))
        >>> print(jsparse.triangular_solve(a, jnp.array([2.0, 9.0])))
        [1. 2.]
    """
    a = as_square(a)
    if adjoint:
        a, lower = matrix_transpose(a, conjugate=True), not lower
    return solve_system(Substitution(bool(lower), bool(unit_diagonal)), a, b, None, on_error)
