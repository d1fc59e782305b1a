"""TensorFlow's wire form of a sparse tensor: a `TensorProto` each of indices, values and shape."""

import itertools
import math

import jax.numpy as jnp
import numpy as np

from jsparse._core.aliases import ArrayLike, DTypeLike, Shape
from jsparse._core.checks import require_sparse
from jsparse._core.tensor import SparseTensor
from jsparse.io.files import naming
from jsparse.io.host import cut_strings, encoded, host_entries, host_tensor, sorted_entries
from jsparse.io.messages import messages

# For each dtype: its number in TensorFlow, and the field that may hold it in place of raw bytes.
_DTYPES = {
    "float32": (1, "float_val"),
    "float64": (2, "double_val"),
    "int32": (3, "int_val"),
    "uint8": (4, "int_val"),
    "int16": (5, "int_val"),
    "int8": (6, "int_val"),
    "object": (7, "string_val"),
    "complex64": (8, "scomplex_val"),
    "int64": (9, "int64_val"),
    "bool": (10, "bool_val"),
    "bfloat16": (14, "half_val"),
    "uint16": (17, "int_val"),
    "complex128": (18, "dcomplex_val"),
    "float16": (19, "half_val"),
    "uint32": (22, "uint32_val"),
    "uint64": (23, "uint64_val"),
}
# The fields that hold parts or bits of values, and the dtype of those.
_PARTS = {"scomplex_val": np.float32, "dcomplex_val": np.float64, "half_val": np.uint16}


def serialize_sparse(sp_input: SparseTensor) -> np.ndarray:
    """Three byte strings, as `tf.io.serialize_sparse` gives. Entries are sorted, without padding.

    Duplicates stay, and many of TensorFlow's ops refuse them; `coalesce` sums them.

    Examples:
        >>> strings = jsparse.io.serialize_sparse(jsparse.SparseTensor([[2]], [5.0], (3,)))
        >>> jsparse.io.deserialize_many_sparse([strings], jnp.float32)
        SparseTensor(float32[1, 3], capacity=1, {(0, 2): 5.0})
    """
    entries = host_entries(require_sparse(sp_input, "sp_input"), "sp_input")
    return np.array(_encode_parts(*sorted_entries(*entries), sp_input.shape), object)


def serialize_many_sparse(sp_input: SparseTensor) -> np.ndarray:
    """`[len, 3]` byte strings: `serialize_sparse` of each slice along the first axis.

    Examples:
        >>> jsparse.io.serialize_many_sparse(jsparse.SparseTensor([[0, 2]], [5.0], (2, 3))).shape
        (2, 3)
    """
    if require_sparse(sp_input, "sp_input").ndim < 2:
        raise ValueError(
            f"`sp_input` has shape {sp_input.shape}, but needs a batch axis and at least one more. "
            "For one tensor use serialize_sparse."
        )
    indices, values = sorted_entries(*host_entries(sp_input, "sp_input"))
    bounds = np.searchsorted(indices[:, 0], np.arange(sp_input.shape[0] + 1))
    rows = [
        _encode_parts(indices[start:end, 1:], values[start:end], sp_input.shape[1:])
        for start, end in itertools.pairwise(bounds)
    ]
    return np.array(rows, object).reshape(-1, 3)


def deserialize_many_sparse(
    serialized_sparse: ArrayLike, dtype: DTypeLike, rank: int | None = None
) -> SparseTensor:
    """Stacks serialised tensors along a new first axis. Each other axis takes its largest length.

    Args:
        serialized_sparse: `[len, 3]` byte strings, from jsparse or TensorFlow.
        dtype: That of the serialised values; `bytes` for strings.
        rank: If given, the rank that the result must have.

    Examples:
        >>> a = jsparse.SparseTensor([[1, 2]], [5.0], (2, 3))
        >>> jsparse.io.deserialize_many_sparse(jsparse.io.serialize_many_sparse(a), a.dtype)
        SparseTensor(float32[2, 3], capacity=1, {(1, 2): 5.0})
    """
    rows, dtype = np.asarray(serialized_sparse, object), _wire_dtype(dtype)
    if rows.shape[1:] != (3,) or len(rows) == 0:
        raise ValueError(
            f"`serialized_sparse` has shape {rows.shape}, but must be [len, 3] with at least one "
            "row. Put a single tensor's strings in a list."
        )
    parts: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
    with naming(lambda: f"`serialized_sparse[{len(parts)}]`", TypeError, messages().DecodeError):
        for row in rows:
            parts.append(_decode_parts(row, dtype, rank))
            rank = 1 + len(parts[0][2])
    indices, values, shapes = zip(*parts, strict=True)
    owners = np.repeat(np.arange(len(rows)), list(map(len, values)))
    return host_tensor(
        np.column_stack([owners, np.concatenate(indices)]),
        np.concatenate(values),
        (len(rows), *np.max(shapes, axis=0)),
        "serialized_sparse",
    )


def _wire_dtype(dtype: DTypeLike) -> np.dtype:
    dtype = jnp.dtype(getattr(dtype, "as_numpy_dtype", dtype))
    dtype = np.dtype(object) if dtype.kind in "SUT" else dtype
    if dtype.name not in _DTYPES:
        raise TypeError(f"The wire form has no dtype {dtype}, only {list(_DTYPES)}.")
    return dtype


def _encode_parts(indices: np.ndarray, values: np.ndarray, shape: Shape) -> list[bytes]:
    return list(map(_encode, (indices.astype(np.int64), values, np.array(shape, np.int64))))


def _encode(array: np.ndarray) -> bytes:
    data = {"string_val": encoded(array)} if array.dtype == object else {"content": array.tobytes()}
    shape = {"dimensions": [{"size": size} for size in array.shape]}
    number, _ = _DTYPES[_wire_dtype(array.dtype).name]
    return messages().Tensor(dtype=number, shape=shape, **data).SerializeToString()


def _decode_parts(
    row: np.ndarray, dtype: np.dtype, rank: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    int64 = np.dtype(np.int64)
    indices, values, shape = map(_decode, row, (int64, dtype, int64))
    if values.ndim != 1 or shape.ndim != 1 or indices.shape != (len(values), len(shape)):
        raise ValueError(
            f"indices {indices.shape}, values {values.shape} and shape {shape.shape} do not fit."
        )
    if rank not in (None, 1 + len(shape)):
        raise ValueError(f"it has rank {len(shape)}, but the stack of them must have rank {rank}.")
    if (shape < 0).any() or ((indices < 0) | (indices >= shape)).any():
        raise ValueError(f"its coordinates do not lie inside its shape {shape.tolist()}.")
    return indices, values, shape


def _decode(serialized: bytes, dtype: np.dtype) -> np.ndarray:
    tensor = messages().Tensor.FromString(serialized)
    number, field = _DTYPES[dtype.name]
    if tensor.dtype != number:
        found = next((name for name, (n, _) in _DTYPES.items() if n == tensor.dtype), "unknown")
        raise ValueError(f"it holds values of dtype {found}, but {dtype} was expected.")
    shape = [dimension.size for dimension in tensor.shape.dimensions]
    if not (content := tensor.content):
        flat = np.array(getattr(tensor, field)[:], _PARTS.get(field, dtype)).view(dtype)
    elif dtype == object:
        flat = _decode_strings(content, math.prod(shape))
    elif dtype == bool:
        flat = np.frombuffer(content, np.uint8) != 0
    else:
        flat = np.frombuffer(content, dtype)
    if min(shape, default=0) < 0 or flat.size != math.prod(shape):
        raise ValueError(f"it holds {flat.size} values for the shape {shape}.")
    return flat.reshape(shape)


def _decode_strings(content: bytes, count: int) -> np.ndarray:
    """The content is each string's length as a varint, then all their bytes."""
    varint_ends = np.flatnonzero(np.frombuffer(content, np.uint8) < 0x80) + 1
    if not 0 < count <= len(varint_ends):
        raise ValueError(f"it holds too few bytes for {count} strings.")
    proto, start = messages(), varint_ends[count - 1]
    # A run of varints is the body of a packed list.
    lengths = proto.Int64List.FromString(
        proto.BytesList(values=[content[:start]]).SerializeToString()
    )
    return cut_strings(content[start:], lengths.values[:])
