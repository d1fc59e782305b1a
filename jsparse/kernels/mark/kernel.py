"""`marks[rows] = True`, in place. XLA's scatter on a CPU takes several times as long."""

from jax import Array

from jsparse.kernels.shared.backends import call_native
from jsparse.kernels.shared.kernel import Kernel, type_of_first, types_of


def mark(marks: Array, rows: Array) -> Array:
    """Both are vectors. Rows may repeat, and those out of range are skipped."""
    return _kernel(marks, rows) if marks.size and rows.size else marks


def _with_xla(platform: str, marks: Array, rows: Array) -> Array:
    return marks.at[rows].set(True, mode="drop", wrap_negative_indices=False)


def _natively(platform: str, marks: Array, rows: Array) -> Array:
    return call_native(platform, "mark", [types_of(marks)], marks, rows, aliases={0: 0})[0]


_kernel = Kernel(
    "mark", result_types=type_of_first, xla=_with_xla, native=_natively, platforms=("cpu",)
)
