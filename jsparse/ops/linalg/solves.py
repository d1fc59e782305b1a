"""Solutions of sparse linear systems."""

from collections.abc import Callable
from typing import Literal, get_args

from jax import Array

from jsparse._core.aliases import ArrayLike, PyTree
from jsparse._core.checks import as_dense, as_size, require_choice
from jsparse._core.tensor import SparseTensor
from jsparse.ops.linalg.analysis import CholeskyAnalysis, analysis_for
from jsparse.ops.linalg.direct import LU, Cholesky, Substitution
from jsparse.ops.linalg.failures import OnFailure
from jsparse.ops.linalg.krylov import Krylov
from jsparse.ops.linalg.matrices import as_maxiter, as_square, as_tolerance
from jsparse.ops.linalg.preconditioners import as_preconditioner
from jsparse.ops.linalg.systems import Method, as_right_side, kept_solver, solve_system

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
    preconditioner: Literal["jacobi"] | Callable[[Array], Array] | SparseTensor | None = "jacobi",
    on_error: OnFailure = "raise",
) -> Array:
    """The `x` for which `a @ x` is `b`.

    Derivatives in `b` and in the values of `a` are implicit: each is one more solve, which reuses
    the factor. LU runs on the host, and so does Cholesky off the CPU. The iterative methods run on
    the device.

    The iterative methods are JAX's, and their success is judged by the true residual. Where
    rounding `x` alone would leave more than `tol`, as on fine grids in float32, they accept what it
    leaves, up to 5%. If rounding is all that keeps them from `tol`, they start again from their
    result, at most twice. A preconditioner changes neither the solution nor its derivatives. For
    "cg" it must be Hermitian and positive definite. The other methods need its transpose in a
    backward pass, so a function must then be differentiable.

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
        preconditioner: For an iterative method: "jacobi", which divides by the diagonal; a linear
            function that roughly solves for one vector, such as `factorized` gives; a lower
            triangular factor `L` with `L @ L^H` close to `a`; or None.
        on_error: If `a` is singular or not as declared, or a solve does not converge: "raise",
            under `jit` too, or give "nan".

    Examples:
        >>> a = jsparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (3, 3))
        >>> print(jsparse.solve(a, jnp.ones(3)))
        [1.5 2.  1.5]
    """
    require_choice(method, get_args(MethodName), "method")
    b = as_right_side(a := as_square(a), b, "b")
    if method == "direct":
        is_default = isinstance(preconditioner, str) and preconditioner == "jacobi"
        unused = {"maxiter": maxiter, "preconditioner": None if is_default else preconditioner}
        _refuse_unused(method, "an iterative method, such as 'cg'", x0=x0, tol=tol, **unused)
        direct, a, given = _direct_method(a, positive_definite, analysis)
        return solve_system(direct, a, b, given, on_error)

    _refuse_unused(method, "method='direct'", analysis=analysis)
    x0 = None if x0 is None else as_dense(x0, "x0")
    if x0 is not None and x0.shape != b.shape:
        raise ValueError(f"`x0` has shape {x0.shape}, but must have that of `b`, {b.shape}.")
    iterations = as_maxiter(maxiter, default=10 * a.shape[-1])
    options = as_tolerance(tol), iterations, as_size(restart, "restart")
    given = x0, as_preconditioner(preconditioner, a, b)
    return solve_system(Krylov(method, a.shape, *options), a, b, given, on_error)


def factorized(
    a: SparseTensor,
    *,
    positive_definite: bool = False,
    analysis: CholeskyAnalysis | None = None,
    on_error: OnFailure = "raise",
) -> Callable[[ArrayLike], Array]:
    """Factors `a` once, and returns a function that solves `a @ x = b` for any `b`.

    The function is a pytree, so it can be an argument or a result of a jitted function. It is
    differentiable in `b` and in the values of `a`, and works in the precision of `a`. It holds a
    Cholesky factor itself, whereas an LU factor stays on the host, which remembers the last two.

    Args:
        a: `[..., n, n]`.
        positive_definite: Factors by Cholesky, not by LU; see `solve`.
        analysis: From `analyze_cholesky`. It implies `positive_definite`.
        on_error: If `a` is singular or not as declared: "raise", under `jit` too, or let every
            solution be "nan".

    Examples:
        >>> a = jsparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (3, 3))
        >>> solve = jsparse.factorized(a, positive_definite=True)
        >>> print(solve(jnp.ones(3)).round(4))
        [1.5 2.  1.5]
    """
    return kept_solver(*_direct_method(as_square(a), positive_definite, analysis), on_error)


def _direct_method(
    a: SparseTensor, positive_definite: bool, analysis: CholeskyAnalysis | None
) -> tuple[Method, SparseTensor, PyTree]:
    """The method, `a` in the slots that it needs, and what else it must be given."""
    if analysis is None and not positive_definite:
        return LU(a.shape), a, None
    a, analysis = analysis_for(a, analysis)
    return Cholesky(), a, analysis._structure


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
    method = Substitution(a.shape, bool(lower), bool(unit_diagonal), transposed=bool(adjoint))
    return solve_system(method, a.with_values(a.values.conj()) if adjoint else a, b, None, on_error)
