"""The kinds of preconditioner, each as a pytree that a jitted solver can take."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jsparse._core import jaxprs
from jsparse._core.aliases import PyTree, Shape
from jsparse._core.checks import as_sparse, is_any_sparse, require_same_shape
from jsparse._core.dtypes import working_dtype
from jsparse._core.tensor import SparseTensor
from jsparse.ops.linalg.direct import Substitution
from jsparse.ops.linalg.failures import Check
from jsparse.ops.linalg.matrices import block_diagonal_pattern, block_diagonal_shape, diagonal_of
from jsparse.ops.linalg.systems import Solver
from jsparse.ops.tensor.ordering import reorder


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Preconditioner:
    """The base of all kinds. By itself it is the identity, which stands for no preconditioner."""

    def prepared(self, a: SparseTensor) -> tuple["Preconditioner", list[Check]]:
        """With all the work done that the iterations share."""
        return self, []

    def __call__(self, x: Array) -> Array:
        """Once it is prepared: roughly solves by the block-diagonal matrix, for one vector."""
        return x


def as_preconditioner(given: object, a: SparseTensor, b: Array) -> Preconditioner:
    dtype = working_dtype(jnp.result_type(a.values, b))
    if given is None:
        return Preconditioner()
    if isinstance(given, str) and given == "jacobi":
        return _Jacobi(None)
    if isinstance(given, Solver):
        _require_fit(given.a, a, dtype)
        return _Solves([given])
    if is_any_sparse(given):
        return _Triangle(_require_fit(as_sparse(given, "preconditioner"), a, dtype))
    if callable(given):
        return _Function.traced(given, jax.ShapeDtypeStruct(a.shape[:-1], dtype))
    raise ValueError(
        f"`preconditioner` is {given!r}, but must be 'jacobi', None, a function of one vector, or "
        "a lower triangular SparseTensor. For a dense inverse m, pass lambda r: m @ r."
    )


def _require_fit(factor: SparseTensor, a: SparseTensor, dtype: jnp.dtype) -> SparseTensor:
    require_same_shape(factor, a, "preconditioner", "a")
    if factor.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(
            f"`preconditioner` has dtype {factor.dtype}, but the system is real. Make `b` complex."
        )
    return factor


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Jacobi(Preconditioner):
    inverse: PyTree  # None until it is prepared.

    def prepared(self, a: SparseTensor) -> tuple[Preconditioner, list[Check]]:
        order, _ = block_diagonal_shape(a.shape)
        diagonal = diagonal_of(block_diagonal_pattern(a), a.values, order)
        return _Jacobi(1 / jnp.where(diagonal == 0, 1, diagonal)), []

    def __call__(self, x: Array) -> Array:
        return self.inverse * x


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Solves(Preconditioner):
    """Solves by some factors in turn. Unlike a new function, new factors do not compile again."""

    solvers: list[Solver]

    def __call__(self, x: Array) -> Array:
        for solver in self.solvers:
            x = solver.solve(x.reshape(solver.a.shape[:-1]))[0].astype(x.dtype).ravel()
        return x


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Triangle(Preconditioner):
    """A lower triangular `L`, which stands for the matrix `L L^H`."""

    factor: SparseTensor

    def prepared(self, a: SparseTensor) -> tuple[Preconditioner, list[Check]]:
        factor = reorder(self.factor.with_values(self.factor.values.astype(a.dtype)))
        pattern, (order, _) = block_diagonal_pattern(factor), block_diagonal_shape(a.shape)
        rows, cols = pattern.spelled_out()
        is_above = (rows < cols) & (factor.values != 0)
        is_singular = (diagonal_of(pattern, factor.values, order) == 0).any()

        def message(*_: object) -> str:
            return (
                "`preconditioner` is a matrix, so it must be a lower triangular factor with no "
                "zero on its diagonal. For a matrix m that is close to `a`, pass "
                "jsparse.factorized(m); for one that is close to the inverse, lambda r: m @ r."
            )

        conjugate = factor.with_values(factor.values.conj())
        solvers = [
            Solver.of(Substitution(a.shape, True, transposed=flip), "nan", x, None, a.dtype)[0]
            for x, flip in [(factor, False), (conjugate, True)]
        ]
        return _Solves(solvers), [Check(is_above.any() | is_singular, message)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Function(Preconditioner):
    """A function as a jaxpr and its constants, since a derivative is traced after its caller."""

    constants: list[Array]
    jaxpr: jaxprs.Jaxpr = dataclasses.field(metadata={"static": True})
    shape: Shape = dataclasses.field(metadata={"static": True})

    @classmethod
    def traced(cls, function: Callable[..., PyTree], vector: jax.ShapeDtypeStruct) -> "_Function":
        jaxpr, constants = jaxprs.trace(function, vector)
        shapes = [jaxprs.type_of(x).shape for x in jaxpr.outvars]
        if shapes != [vector.shape]:
            raise ValueError(
                f"`preconditioner` returns arrays of shapes {shapes}, but must return one of its "
                f"argument's shape, {vector.shape}."
            )
        return cls(constants, jaxpr, vector.shape)

    def __call__(self, x: Array) -> Array:
        (result,) = jaxprs.as_function(self.jaxpr, self.constants)(x.reshape(self.shape))
        return result.astype(x.dtype).ravel()
