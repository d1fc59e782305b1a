"""`SparseTensor`: coordinates and values, with a static shape and capacity."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeGuard, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey

from jsparse._core.aliases import (
    AnyArray,
    ArrayLike,
    AxisOrAxes,
    DTypeLike,
    PyTree,
    Scalar,
    ScipyMatrix,
    Shape,
    TorchTensor,
)
from jsparse._core.dimensions import as_shape, exceeds
from jsparse._core.host import on_host as _on_host
from jsparse._core.indexing import all_in_range, as_indices, computed_at_once, is_concrete
from jsparse._core.keys import has_type_of_keys, integers_of_keys
from jsparse._core.ragged import Rows, slots_of_lists, slots_of_padded
from jsparse._core.seals import is_sealed, resealed, seal, unseal
from jsparse._core.values import as_values, check_values

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO, BCSR, JAXSparse


@jax.tree_util.register_pytree_with_keys_class
class SparseTensor:
    """A sparse array of any rank, as a pytree.

    Each *slot* holds a coordinate and a value. Slots may come in any order, and those with equal
    coordinates add. A slot with a coordinate out of range, by convention -1, is *padding*: it is
    ignored whatever its value. Tensors of one shape and *capacity* (number of slots) share one
    compilation.

    Args:
        indices: `[capacity, rank]` integers. In lists and NumPy arrays a too-large coordinate
            is an error; in a JAX array it is padding.
        values: `[capacity]` values, or `[capacity, 2]` keys from `jsparse.io.as_keys`. A tensor of
            strings stays on the host, outside `jit`.
        dense_shape: The shape, which is static.
        on_host: Gives a tensor of NumPy arrays and starts no device, as a forked worker must.
            `from_lists`, `from_padded`, `from_scipy` and `with_values` take it too.

    Examples:
        >>> a = jsparse.SparseTensor([[0, 1], [1, 0], [-1, -1]], [3.0, 4.0, 0.0], (2, 2))
        >>> a.capacity, int(a.count_entries())
        (3, 2)
        >>> print(a @ jnp.array([1.0, 10.0]))
        [30.  4.]
    """

    values: Array
    dense_shape: Shape
    # The compressed rows and columns that `prepare` adds.
    _compressed: PyTree

    # Python would otherwise iterate by indexing, at the cost of all entries for each row.
    __iter__ = None

    def __init__(
        self,
        indices: ArrayLike,
        values: ArrayLike,
        dense_shape: Sequence[int],
        *,
        on_host: bool = False,
    ) -> None:
        shape = as_shape(dense_shape)
        values = as_values(values, on_host)
        is_host_data = not isinstance(indices, Array) and is_concrete(indices)
        if is_host_data:
            indices = np.asarray(indices)
            if indices.size == 0 and indices.dtype.kind == "f":  # From empty lists.
                indices = np.zeros((len(indices), len(shape)), np.int32)
        # A pattern from the host stays concrete under `jit`, where a factorisation can read it.
        with jax.ensure_compile_time_eval() if is_host_data else contextlib.nullcontext():
            checked = as_indices(indices, "indices", on_host)
        if checked.ndim != 2 or checked.shape[1] != len(shape):
            raise ValueError(
                f"`indices` has shape {checked.shape}, but dense_shape {shape} needs "
                f"[capacity, {len(shape)}]: one row of coordinates for each value."
            )
        check_values(values, checked.shape[:1])
        if is_host_data:
            _check_coordinates(np.asarray(indices), shape)
        self._assign(checked, values, shape, None)

    def _assign(
        self, indices: AnyArray, values: AnyArray | None, shape: Shape, compressed: PyTree
    ) -> None:
        vars(self).update(indices=indices, values=values, dense_shape=shape, _compressed=compressed)

    @classmethod
    def _unchecked(
        cls,
        indices: AnyArray,
        values: AnyArray | None,
        dense_shape: Shape,
        compressed: PyTree = None,
    ) -> Self:
        """For parts that are known to fit together. Neither converts nor copies them."""
        tensor = object.__new__(cls)
        tensor._assign(indices, values, dense_shape, compressed)
        return tensor

    @property
    def indices(self) -> Array:
        """`[capacity, rank]` coordinates."""
        leaf = self._index_leaf
        if not is_sealed(leaf):
            return leaf
        with computed_at_once(leaf):
            return unseal(leaf)

    @property
    def _index_leaf(self) -> PyTree:
        """The coordinates as the pytree holds them. Those of a gradient are sealed."""
        return vars(self)["indices"]

    @property
    def _has_coordinates(self) -> bool:
        """False if `jax.grad`, or arithmetic on the leaves, has left no integers in their place."""
        leaf = self._index_leaf
        return is_sealed(leaf) or jnp.issubdtype(getattr(leaf, "dtype", float), jnp.integer)

    def _require_coordinates(self) -> None:
        if not self._has_coordinates:
            raise TypeError(
                "This SparseTensor has lost its coordinates, as the result of plain jax.grad does, "
                "or of a jax.tree.map that makes floats of every leaf. Put its values on the "
                "original's slots with original.with_values(tensor.values). jsparse.grad and "
                "jsparse.map_values keep the coordinates. optax must be inside jsparse.train.lazy."
            )

    def _as_gradient(self) -> Self:
        """The same tensor, whose coordinates optax cannot take for numbers."""
        with computed_at_once(indices := self.indices):
            sealed = seal(indices, "SparseTensor coordinates")
        return self._unchecked(sealed, self.values, self.dense_shape, self._compressed)

    @property
    def shape(self) -> Shape:
        """The same as `dense_shape`."""
        return self.dense_shape

    @property
    def ndim(self) -> int:
        """The rank."""
        return len(self.dense_shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values."""
        return self.values.dtype

    @property
    def capacity(self) -> int:
        """The number of slots, padding included."""
        return self._index_leaf.shape[-2]

    @property
    def is_prepared(self) -> bool:
        """Whether this matrix holds the compressed rows and columns that `jsparse.prepare` adds."""
        return self._compressed is not None

    def row_offsets(self) -> Array:
        """Where each row of a prepared matrix starts among its slots, like SciPy's `indptr`.

        There are `rows + 1` offsets. Row `i` has the slots from `offsets[i]` up to
        `offsets[i + 1]`, and the padding comes last.

        Examples:
            >>> a = jsparse.SparseTensor([[2, 0], [0, 1], [0, 2]], [1.0, 2.0, 3.0], (3, 3))
            >>> print(jsparse.prepare(a).row_offsets())
            [0 2 2 3]
        """
        if not self.is_prepared or self._compressed[0].slots is not None:
            cause = "is the transpose of a prepared one" if self.is_prepared else "is not prepared"
            raise ValueError(
                f"This tensor {cause}, so its slots need not be in the order of its rows. Take "
                "the offsets, and the slots, from jsparse.prepare(tensor)."
            )
        return self._compressed[0].offsets

    def entry_mask(self) -> Array:
        """`[capacity]` booleans: true for an entry, false for padding."""
        self._require_coordinates()
        return self._of_indices(all_in_range)

    def count_entries(self) -> Array:
        """The number of slots that are not padding."""
        self._require_coordinates()
        return self._of_indices(_count_in_range)

    def _of_indices(self, function: Callable[[Array, Shape], Array]) -> Array:
        """A tensor of NumPy arrays touches no device."""
        indices = self.indices
        return (_on_host(function) if isinstance(indices, Array) else function)(indices, self.shape)

    def with_values(self, new_values: ArrayLike, *, on_host: bool = False) -> Self:
        """The same slots with other values. A prepared matrix stays prepared.

        `new_values` must be in the order of this tensor's own slots. `prepare` and `reorder` sort
        the slots, so call them with `return_order=True` and pass `new_values[order]` here.

        Examples:
            >>> jsparse.eye(2).with_values([5.0, 7.0])
            SparseTensor(float32[2, 2], capacity=2, {(0, 0): 5.0, (1, 1): 7.0})
        """
        new_values = as_values(new_values, on_host)
        check_values(new_values, self._index_leaf.shape[:-1])
        return self._unchecked(self._index_leaf, new_values, self.dense_shape, self._compressed)

    @classmethod
    def from_lists(
        cls,
        rows: Rows,
        *,
        capacity: int | None = None,
        max_length: int | None = None,
        dtype: DTypeLike | None = None,
        on_host: bool = False,
    ) -> Self:
        """Makes a `[len(rows), max_length]` tensor of ragged lists, such as bags of ids.

        Args:
            rows: The values of each row. None is an empty row.
            capacity: The number of slots. By default, the number of values.
            max_length: The second dimension. By default `capacity` if that is given, so that
                batches share one compilation, and otherwise the longest row's length.
            dtype: The dtype of the values. By default it is inferred, and int32 if there are none.
            on_host: Gives a tensor of NumPy arrays and starts no device, as a forked worker must.

        Examples:
            >>> bags = jsparse.SparseTensor.from_lists([[7, 2], [], [5]], capacity=4)
            >>> bags.indices.tolist(), bags.values.tolist(), bags.shape
            ([[0, 0], [0, 1], [2, 0], [-1, -1]], [7, 2, 5, 0], (3, 4))
        """
        return cls(*slots_of_lists(rows, capacity, max_length, dtype), on_host=on_host)

    @classmethod
    def from_padded(cls, ids: ArrayLike, *, on_host: bool = False) -> Self:
        """Makes a tensor of ids from a `[batch, length]` array that is padded with -1.

        Every position keeps its slot, so the capacity is `ids.size` and weights of the same shape
        line up as `tensor.with_values(weights.ravel())`. More leading axes are allowed.

        Examples:
            >>> bags = jsparse.SparseTensor.from_padded(jnp.array([[4, 9], [3, -1]]))
            >>> bags.indices.tolist()
            [[0, 0], [0, 1], [1, 0], [-1, -1]]
        """
        return cls._unchecked(*slots_of_padded(ids, on_host))

    @property
    def _is_batch(self) -> bool:
        """Whether this is a result of `vmap` or `scan`, whose `shape` is that of one example."""
        has_more_values = getattr(self.values, "ndim", 1) > 1 and not self._holds_keys
        return getattr(self._index_leaf, "ndim", 2) > 2 or has_more_values

    @property
    def _holds_keys(self) -> bool:
        slots = getattr(self._index_leaf, "shape", ())[:-1]
        return has_type_of_keys(self.values) and self.values.shape[:-1] == slots

    def __setstate__(self, state: dict[str, object]) -> None:
        """Pickles of release 0.1 have another name for `_compressed`."""
        vars(self).update({"_compressed" if k == "_layouts" else k: x for k, x in state.items()})

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"A SparseTensor is immutable, so `{name}` cannot be set.")

    if not TYPE_CHECKING:  # Type checkers would take it for an `ArrayLike`.

        def __array__(self, *args: object, **kwargs: object) -> NoReturn:
            raise TypeError(_NEVER_DENSE)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: object) -> Any:
        """NumPy's operators come here, as in `array @ tensor`. Its other functions are refused."""
        name = _REFLECTED.get(ufunc.__name__)
        if name is None or method != "__call__" or options or inputs[1] is not self:
            raise TypeError(_NEVER_DENSE)
        return getattr(self, name)(inputs[0])

    def __jax_array__(self) -> object:
        # Raising here would break `array * tensor`: JAX's operators call this before they defer.
        return _NotAnArray()

    def __repr__(self) -> str:
        if not (hasattr(self.values, "dtype") and getattr(self.indices, "ndim", None) == 2):
            return f"SparseTensor({self.indices!r}, {self.values!r}, {self.dense_shape})"
        kind = "keys" if self._holds_keys else self.dtype
        parts = [f"{kind}{list(self.dense_shape)}", f"capacity={self.capacity}"]
        if self.is_prepared:
            parts.append("prepared")
        arrays = (self.indices, self.values)
        if not self._has_coordinates:
            parts.append(f"no coordinates, values={self.values}")
        elif all(isinstance(x, Array | np.ndarray) for x in arrays) and is_concrete(*arrays):
            indices, values = map(np.asarray, arrays)
            values = integers_of_keys(values).view(np.int64) if self._holds_keys else values
            parts.append(_describe_entries(indices, values, self.dense_shape))
        return f"SparseTensor({', '.join(parts)})"

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], Shape]:
        if holds_strings(self.values):
            refuse_strings()
        return (self._index_leaf, self.values, self._compressed), self.dense_shape

    def tree_flatten_with_keys(self) -> tuple[tuple[PyTree, ...], Shape]:
        children, shape = self.tree_flatten()
        return tuple(zip(_KEYS, children, strict=True)), shape

    @classmethod
    def tree_unflatten(cls, shape: Shape, children: Sequence[PyTree]) -> Self:
        indices, values, compressed = children
        if is_sealed(indices) and indices.ndim > 1:  # A lone key is a user's, one for each leaf.
            indices = resealed(indices, "SparseTensor coordinates")
        return cls._unchecked(indices, values, shape, compressed)

    if TYPE_CHECKING:  # `jsparse.ops.operators` attaches these.

        @property
        def T(self) -> Self: ...
        def astype(self, dtype: DTypeLike) -> Self: ...
        def __getitem__(self, key: object) -> Any: ...  # A tensor, or a scalar if no axis is left.
        def __neg__(self) -> Self: ...
        def __abs__(self) -> Self: ...
        @overload
        def __add__(self, other: Self) -> Self: ...
        @overload
        def __add__(self, other: ArrayLike) -> Array: ...
        def __add__(self, other: object) -> object: ...
        @overload
        def __radd__(self, other: int) -> Self: ...  # Where `sum` starts.
        @overload
        def __radd__(self, other: AnyArray) -> Array: ...
        def __radd__(self, other: object) -> object: ...
        def __rsub__(self, other: ArrayLike) -> Array: ...
        def __mul__(self, other: Self | ArrayLike) -> Self: ...
        def __rmul__(self, other: ArrayLike) -> Self: ...
        def __truediv__(self, other: ArrayLike) -> Self: ...
        def __pow__(self, exponent: Scalar) -> Self: ...
        def __rmatmul__(self, other: ArrayLike) -> Array: ...

        def __lt__(self, other: Self | ArrayLike) -> Any: ...  # Dense, if `other` is an array.

        __sub__ = __matmul__ = __add__
        __le__ = __gt__ = __ge__ = __lt__

        # Those of `jsparse.ops.methods` and `jsparse.ops.conversions`.
        @property
        def nnz(self) -> int | Array: ...
        @property
        def real(self) -> "SparseTensor": ...
        @property
        def imag(self) -> "SparseTensor": ...
        def sum(
            self, axis: AxisOrAxes | None = None, dtype: DTypeLike | None = None, out: None = None
        ) -> Array: ...
        def max(
            self, axis: AxisOrAxes | None = None, out: None = None, *, explicit: bool = False
        ) -> Any: ...
        def toarray(self) -> Array: ...
        def diagonal(self, k: int = 0) -> Array: ...
        def trace(self, offset: int = 0) -> Array: ...
        def conj(self) -> "SparseTensor": ...
        def reshape(self, *shape: int | Sequence[int], order: str = "C") -> "SparseTensor": ...
        def transpose(self, axes: Sequence[int] | None = None) -> "SparseTensor": ...
        @classmethod
        def from_csr(
            cls, data: ArrayLike, indices: ArrayLike, indptr: ArrayLike, shape: Sequence[int]
        ) -> Self: ...
        @classmethod
        def from_scipy(cls, matrix: ScipyMatrix, *, on_host: bool = False) -> Self: ...
        def to_scipy(self) -> ScipyMatrix: ...
        @classmethod
        def from_bcoo(cls, matrix: JAXSparse) -> Self: ...
        def to_bcoo(self) -> BCOO: ...
        def to_bcsr(self) -> BCSR: ...
        @classmethod
        def from_torch(cls, tensor: TorchTensor) -> Self: ...
        def to_torch(self) -> TorchTensor: ...

        mean, min, todense, from_csc, from_bcsr = sum, max, toarray, from_csr, from_bcoo


# Checkpoints store these names.
_KEYS = (GetAttrKey("indices"), GetAttrKey("values"), GetAttrKey("layouts"))


# For NumPy's functions, the operator of a tensor that stands on their right.
_REFLECTED = {
    "add": "__radd__",
    "subtract": "__rsub__",
    "multiply": "__rmul__",
    "matmul": "__rmatmul__",
    "equal": "__eq__",
    "not_equal": "__ne__",
    "less": "__gt__",
    "less_equal": "__ge__",
    "greater": "__lt__",
    "greater_equal": "__le__",
}

_NEVER_DENSE = (
    "A SparseTensor is never made dense in silence. Call jsparse.to_dense(tensor), for ids with "
    "default_value=-1. To stay sparse, use jsparse's own op, such as reduce_sum or map_values, and "
    "convert a SciPy or JAX sparse operand with SparseTensor.from_scipy or from_bcoo."
)


class _NotAnArray:
    """What `jax.numpy` gets for a tensor. Any use of it raises, and any message shows the fix."""

    def __getattr__(self, name: str) -> NoReturn:
        raise TypeError(_NEVER_DENSE)

    def __repr__(self) -> str:
        return f"<{_NEVER_DENSE}>"


def is_sparse(x: object) -> TypeGuard[SparseTensor]:
    """For `is_leaf`."""
    return isinstance(x, SparseTensor)


def refuse_strings() -> NoReturn:
    raise TypeError(
        "A SparseTensor of strings lives on the host, so JAX cannot trace or map it. "
        "Hash the strings first, with jsparse.io.hash_bucket."
    )


def holds_strings(values: object) -> bool:
    """Whether these are the host-side values of a tensor of strings."""
    return isinstance(values, np.ndarray) and values.dtype.kind == "O"


def _check_coordinates(indices: np.ndarray, shape: Shape) -> None:
    for axis, length in enumerate(shape):
        if len(indices) and exceeds(largest := int(indices[:, axis].max()), length - 1):
            raise ValueError(
                f"`indices` holds {largest} on axis {axis}, but dense_shape {shape} allows less "
                f"than {length}. Enlarge dense_shape, or write padding as -1."
            )


def _count_in_range(indices: Array, shape: Shape) -> Array:
    return all_in_range(indices, shape).sum(dtype=np.int32)


def _describe_entries(indices: np.ndarray, values: np.ndarray, shape: Shape) -> str:
    most = 6
    slots = np.flatnonzero(all_in_range(indices, shape))
    shown = [f"{tuple(indices[slot].tolist())}: {_describe(values[slot])}" for slot in slots[:most]]
    if len(slots) > most:
        shown.append(f"... {len(slots) - most} more")
    return "{" + ", ".join(shown) + "}"


def _describe(value: object) -> str:
    return repr(value) if isinstance(value, str | bytes) else str(value)
