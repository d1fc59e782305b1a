"""The product of two sparse tensors."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.capacity import guard_overflow, repadded, require_countable
from jsparse._core.checks import as_size, as_sparse
from jsparse._core.dtypes import accumulator_dtype, product_dtype
from jsparse._core.failures import OnError, guard, require_on_error
from jsparse._core.implementation import Implementation, use_implementation
from jsparse._core.indexing import PADDING, all_in_range, is_concrete
from jsparse._core.known_patterns import keeps_patterns
from jsparse._core.round_sizes import padded, with_room
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.compress.kernel import CompressedRows
from jsparse.kernels.products.compressed import with_rows
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.spgemm.kernel import (
    Patterns,
    ProductShape,
    planned_product,
    product_entries,
    product_offsets,
)
from jsparse.ops.linalg.failures import OnFailure, require_on_failure
from jsparse.ops.linalg.matmul import matrix_transpose
from jsparse.ops.linalg.numbering import Operands, as_matrices
from jsparse.ops.tensor.ordering import pattern_alone

# Under `jit`, a safe bound above this is more likely a mistake than a wish.
_LARGEST_DEFAULT_CAPACITY = 2**22


class _Flags(NamedTuple):
    transpose_a: bool
    transpose_b: bool
    adjoint_a: bool
    adjoint_b: bool

    @classmethod
    def checked(cls, *flags: object) -> "_Flags":
        for name, transposed, adjoint in zip("ab", flags[:2], flags[2:], strict=True):
            if transposed and adjoint:
                raise ValueError(f"Pass only one of `transpose_{name}` and `adjoint_{name}`.")
        return cls._make(map(bool, flags))


def sparse_sparse_matmul(
    a: SparseTensor,
    b: SparseTensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
    implementation: Implementation | None = None,
) -> SparseTensor:
    """`a @ b`, where both are sparse and so is the result.

    Vectors and batch dimensions work as in `jnp.matmul`. The result has no duplicates, keeps sums
    that cancel, and is in row-major order unless `a` is broadcast. Both operands are
    differentiable. For many products of the same patterns, see `plan_matmul`.

    Args:
        a: `[..., m, k]` or `[k]`.
        b: `[..., k, n]` or `[k]`.
        transpose_a: Use the transpose of `a`.
        transpose_b: Use the transpose of `b`.
        adjoint_a: Use the conjugate transpose of `a`.
        adjoint_b: Use the conjugate transpose of `b`.
        capacity: The result's number of slots. By default it is exact. Where indices are traced,
            the default is a safe bound, and an error if that exceeds `2**22`.
        on_error: If the entries do not fit: "raise", "nan" or "drop"; see `with_capacity`.
        implementation: Forces the "xla" or the "native" kernels.

    Examples:
        >>> path = jsparse.SparseTensor([[0, 1], [1, 2]], [2.0, 3.0], (3, 3))
        >>> path @ path
        SparseTensor(float32[3, 3], capacity=1, {(0, 2): 6.0})
    """
    a, b = as_sparse(a, "a"), as_sparse(b, "b")
    flags = _Flags.checked(transpose_a, transpose_b, adjoint_a, adjoint_b)
    require_on_error(on_error)
    if capacity is not None:
        require_countable(capacity := as_size(capacity, "capacity"))
    with use_implementation(implementation):
        a, b = padded(a, b)
        offsets, count, bound = _measure(a, b, flags)
        size = _default_capacity(count, bound) if capacity is None else capacity
        result = with_room(functools.partial(_multiply, a, b, offsets, flags), size)
    return guard_overflow(result, count, bound, on_error)


def _measure(a: SparseTensor, b: SparseTensor, flags: _Flags) -> tuple[Array, Array | int, int]:
    """The product's row offsets, its number of entries, and a bound on that."""
    offsets, bound = _count(pattern_alone(a), pattern_alone(b), flags)
    # Patterns that a jitted function closes over are as good as any outside it.
    if not is_concrete(offsets):
        return offsets, offsets[-1], bound.entries
    count = int(np.asarray(offsets)[-1])
    return offsets, count, count


def _default_capacity(count: Array | int, bound: int) -> int:
    if is_concrete(count):
        require_countable(int(count))
        return int(count)
    if bound > _LARGEST_DEFAULT_CAPACITY:
        raise ValueError(
            f"The indices are traced, and the product may have up to {bound} entries. Pass "
            "capacity= to sparse_sparse_matmul, or call plan_matmul outside jit."
        )
    return bound


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Bound:
    entries: int


def _operands(a: SparseTensor, b: SparseTensor, flags: _Flags) -> Operands:
    a = matrix_transpose(a) if flags.transpose_a or flags.adjoint_a else a
    b = matrix_transpose(b) if flags.transpose_b or flags.adjoint_b else b
    return as_matrices(a, b)


@keeps_patterns
@jax.jit(static_argnums=2)
def _count(a: SparseTensor, b: SparseTensor, flags: _Flags) -> tuple[Array, _Bound]:
    operands = _operands(a, b, flags)
    rows, _, cols = operands.sizes
    bound = jax.core.min_dim(rows, a.capacity) * jax.core.min_dim(cols, b.capacity)
    return product_offsets(operands.a, operands.b, operands.sizes), _Bound(bound)


def _factors(a: Array, b: Array, flags: _Flags) -> tuple[Array, Array, np.dtype]:
    """The values as the kernels take them, and the result's dtype."""
    dtype = product_dtype(a, b)
    a, b = (x.astype(accumulator_dtype(dtype)) for x in (a, b))
    return a.conj() if flags.adjoint_a else a, b.conj() if flags.adjoint_b else b, dtype


@keeps_patterns
@jax.jit(static_argnums=(3, 4))
def _multiply(
    a: SparseTensor, b: SparseTensor, offsets: Array, flags: _Flags, capacity: int
) -> SparseTensor:
    operands = _operands(a, b, flags)
    left, right, dtype = _factors(a.values, b.values, flags)
    pairs, values = product_entries(
        left, right, operands.a, operands.b, offsets, operands.sizes, capacity
    )
    return SparseTensor._unchecked(
        operands.result_indices(pairs), values.astype(dtype), operands.shape
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MatmulPlan:
    """The product of two fixed patterns, as a function of the values; see `plan_matmul`.

    It is a pytree. Pass a large one to a jitted function as an argument, which compiles faster
    than closing over it.

    Examples:
        >>> path = jsparse.SparseTensor([[0, 1], [1, 2]], [2.0, 3.0], (3, 3))
        >>> jsparse.plan_matmul(path, path)
        MatmulPlan(shape=(3, 3), capacity=1)
    """

    _operand_indices: tuple[Array, ...]
    _indices: Array
    _patterns: Patterns
    _sizes: ProductShape = dataclasses.field(metadata={"static": True})
    _shapes: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})
    _flags: _Flags = dataclasses.field(metadata={"static": True})

    def __call__(
        self, a: SparseTensor, b: SparseTensor, *, on_error: OnFailure = "raise"
    ) -> SparseTensor:
        """The product of operands with the planned indices, in the same order.

        Args:
            a: The left operand, before any transposition.
            b: The right operand, likewise.
            on_error: If their indices are others: "raise", under `jit` too, or give "nan".
        """
        require_on_failure(on_error)
        pairs, factors = [], []
        for name, x, indices, shape in zip(
            "ab", (a, b), self._operand_indices, self._shapes, strict=False
        ):
            x = as_sparse(x, name)
            if x.shape != shape or x.capacity < len(indices):
                raise ValueError(
                    f"`{name}` has shape {x.shape} and capacity {x.capacity}, but the plan is for "
                    f"shape {shape} and capacity {len(indices)}. Plan this product."
                )
            if x.capacity > len(indices):
                is_entry = all_in_range(indices, shape)
                x, fits = repadded(x, is_entry)
                indices = jnp.where(is_entry[:, None], indices, PADDING)
                pairs.append((fits.astype(np.int32), jnp.int32(1)))
            if x.indices is not indices:
                pairs.append((x.indices, indices))
            factors.append(x.values)
        values = _run_plan(*factors, self._patterns, self._sizes, self._flags)
        if pairs:
            message = "The operands do not have the indices that were planned. Plan this product."
            values = guard(values, _any_differ(pairs), on_error, lambda: message)
        return SparseTensor._unchecked(self._indices, values, self._shapes[-1])

    def __repr__(self) -> str:
        return f"MatmulPlan(shape={self._shapes[-1]}, capacity={len(self._indices)})"


@jax.jit
def _any_differ(pairs: list[tuple[Array, Array]]) -> Array:
    pairs = jax.lax.optimization_barrier(pairs)
    dtype = np.result_type(*(x.dtype for pair in pairs for x in pair))
    return jnp.stack([(x.astype(dtype) != y.astype(dtype)).any() for x, y in pairs]).any()


@jax.jit(static_argnums=(3, 4))
def _run_plan(a: Array, b: Array, patterns: Patterns, sizes: ProductShape, flags: _Flags) -> Array:
    a, b, dtype = _factors(a, b, flags)
    return planned_product(a, b, patterns, sizes).astype(dtype)


def plan_matmul(
    a: SparseTensor,
    b: SparseTensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> MatmulPlan:
    """Finds the pattern of a product once, so that `plan(a, b)` costs only the arithmetic.

    `plan(a, b)` is `sparse_sparse_matmul` with these arguments, for any values in the same slots.
    Its size is exact under `jit` too. The indices of `a` and `b` must be concrete here.

    Examples:
        >>> path = jsparse.SparseTensor([[0, 1], [1, 2]], [2.0, 3.0], (3, 3))
        >>> plan = jsparse.plan_matmul(path, path)
        >>> jax.jit(lambda a: plan(a, a))(path.with_values([4.0, 5.0]))
        SparseTensor(float32[3, 3], capacity=1, {(0, 2): 20.0})
    """
    a, b = as_sparse(a, "a"), as_sparse(b, "b")
    flags = _Flags.checked(transpose_a, transpose_b, adjoint_a, adjoint_b)
    left, right = pattern_alone(a), pattern_alone(b)
    if not is_concrete(left, right):
        raise TypeError(
            "The indices are traced, but a plan's size depends on them. Call plan_matmul outside "
            "jit, or pass capacity= to sparse_sparse_matmul."
        )
    offsets, count, _ = _measure(a, b, flags)
    require_countable(capacity := int(count))
    plan = _plan(left, right, offsets, flags, capacity)
    return dataclasses.replace(plan, _operand_indices=(a.indices, b.indices))


@keeps_patterns
@jax.jit(static_argnums=(3, 4))
def _plan(
    x: SparseTensor, y: SparseTensor, offsets: Array, flags: _Flags, capacity: int
) -> MatmulPlan:
    """The plan, but for the operands' indices, which `jit` would copy."""
    operands = _operands(x, y, flags)
    a, b, (rows, inner, cols) = operands.a, operands.b, operands.sizes
    left, right = (jnp.ones(pattern.capacity, np.float32) for pattern in (a, b))
    pairs, _ = product_entries(left, right, a, b, offsets, operands.sizes, capacity)
    c = Pattern(pairs[:, 0], pairs[:, 1], CompressedRows(offsets, pairs[:, 1], None))
    # The gradient of `b` reads all three by columns.
    shapes = [(inner, rows), (cols, inner), (cols, rows)]
    patterns = (
        with_rows(x.transposed(), *s).transposed() for x, s in zip((a, b, c), shapes, strict=True)
    )
    indices, ends = operands.result_indices(pairs), (x.shape, y.shape, operands.shape)
    return MatmulPlan((), indices, Patterns(*patterns), operands.sizes, ends, flags)
