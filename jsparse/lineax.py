"""A `SparseTensor` as an operator of lineax. It needs that extra, and `import jsparse.lineax`."""

from collections.abc import Iterable

import jax
from jax import Array

try:
    import equinox
    import lineax
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jsparse.lineax needs lineax. Install it with: pip install 'jsparse[lineax]'",
        name=error.name,
    ) from error

from jsparse._core.checks import as_sparse
from jsparse._core.dtypes import float_dtype
from jsparse._core.tensor import SparseTensor
from jsparse.ops.linalg import diagonal
from jsparse.ops.tensor.dense import to_dense

__all__ = ["SparseLinearOperator"]


class SparseLinearOperator(lineax.AbstractLinearOperator):
    """A sparse matrix for lineax's solvers, as `lineax.MatrixLinearOperator` is a dense one.

    The iterative solvers, such as `CG`, `GMRES` and `LSMR`, only multiply by it. The direct ones,
    and so lineax's default, ask for the dense matrix; `jsparse.solve` factors a sparse one.

    Args:
        matrix: `[m, n]`. Products are fastest if it is prepared.
        tags: One or several of lineax's tags, which declare properties that nothing checks.

    Examples:
        >>> import jsparse.lineax, lineax
        >>> a = jsparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (3, 3))
        >>> operator = jsparse.lineax.SparseLinearOperator(a, lineax.positive_semidefinite_tag)
        >>> print(lineax.linear_solve(operator, jnp.ones(3), lineax.CG(1e-6, 1e-6)).value.round(4))
        [1.5 2.  1.5]
    """

    matrix: SparseTensor
    tags: frozenset[object] = equinox.field(static=True)

    def __init__(self, matrix: SparseTensor, tags: object = ()) -> None:
        if (matrix := as_sparse(matrix, "matrix")).ndim != 2:
            raise ValueError(f"`matrix` has shape {matrix.shape}, but must have two axes.")
        self.matrix = matrix.with_values(matrix.values.astype(float_dtype(matrix.dtype)))
        self.tags = frozenset(tags if isinstance(tags, Iterable) else [tags])

    def mv(self, vector: Array) -> Array:
        """`matrix @ vector`."""
        return self.matrix @ vector

    def as_matrix(self) -> Array:
        """The dense matrix."""
        return to_dense(self.matrix)

    def transpose(self) -> "SparseLinearOperator":
        """The operator of `matrix.T`."""
        return SparseLinearOperator(self.matrix.T, lineax.transpose_tags(self.tags))

    def in_structure(self) -> jax.ShapeDtypeStruct:
        """The type of the vectors that it takes."""
        return jax.ShapeDtypeStruct(self.matrix.shape[1:], self.matrix.dtype)

    def out_structure(self) -> jax.ShapeDtypeStruct:
        """The type of the vectors that it gives."""
        return jax.ShapeDtypeStruct(self.matrix.shape[:1], self.matrix.dtype)


def _as_declared(operator: SparseLinearOperator) -> lineax.AbstractLinearOperator:
    """An operator of lineax's own with the same types and tags, and nothing else."""
    shape = jax.ShapeDtypeStruct(operator.matrix.shape, operator.matrix.dtype)
    return jax.eval_shape(lambda x: lineax.MatrixLinearOperator(x, operator.tags), shape)


for _query in (
    *(lineax.is_symmetric, lineax.is_diagonal, lineax.is_tridiagonal, lineax.has_unit_diagonal),
    *(lineax.is_lower_triangular, lineax.is_upper_triangular),
    *(lineax.is_positive_semidefinite, lineax.is_negative_semidefinite),
):
    _query.register(SparseLinearOperator, lambda x, query=_query: query(_as_declared(x)))

lineax.linearise.register(SparseLinearOperator, lambda x: x)
lineax.materialise.register(SparseLinearOperator, lambda x: x)
lineax.diagonal.register(SparseLinearOperator, lambda x: diagonal(x.matrix))
lineax.tridiagonal.register(
    SparseLinearOperator, lambda x: tuple(diagonal(x.matrix, offset) for offset in (0, -1, 1))
)
lineax.conj.register(SparseLinearOperator, lambda x: SparseLinearOperator(x.matrix.conj(), x.tags))
