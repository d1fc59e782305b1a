"""Changing a tensor's number of slots."""

from jsparse._core.capacity import compact, fit, is_exact
from jsparse._core.checks import as_size, as_sparse
from jsparse._core.failures import OnError, require_on_error
from jsparse._core.host import on_host
from jsparse._core.strings import moves_strings
from jsparse._core.tensor import SparseTensor


@moves_strings
def with_capacity(
    sp_input: SparseTensor, capacity: int | None = None, *, on_error: OnError = "raise"
) -> SparseTensor:
    """The same entries, in the same order, in `capacity` slots.

    Args:
        sp_input: A tensor.
        capacity: The new number of slots. None removes all padding, except under `jit`, where it
            moves the padding to the end.
        on_error: If the entries do not fit: "raise", under `jit` too; make the values "nan"; or
            "drop" the last entries. The last two need no host callback.

    Examples:
        >>> a = jsparse.SparseTensor([[-1], [2]], [0.0, 5.0], (3,))
        >>> jsparse.with_capacity(a, 4).capacity, jsparse.with_capacity(a)
        (4, SparseTensor(float32[3], capacity=1, {(2,): 5.0}))
    """
    sp_input = as_sparse(sp_input, "sp_input")
    if capacity is not None and as_size(capacity, "capacity") >= sp_input.capacity:
        return fit(sp_input, sp_input.capacity, capacity, on_error)
    compacted, count = compact(sp_input)
    return fit(compacted, count, capacity, on_error)


@moves_strings
@on_host
def trim(
    tensor: SparseTensor, capacity: int | None = None, on_error: OnError = "raise"
) -> SparseTensor:
    """Sizes a result whose padding may be anywhere. By default, under `jit` it stays there."""
    require_on_error(on_error)
    if capacity is None and not is_exact(tensor.indices):
        return tensor
    return with_capacity(tensor, capacity, on_error=on_error)
