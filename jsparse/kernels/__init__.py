"""The few primitives that carry all the speed. Every op is plain JAX on top of them."""

from jsparse.kernels.compress import Layout, compress
from jsparse.kernels.group import Groups, group
from jsparse.kernels.pattern import Pattern
from jsparse.kernels.products import gather, sddmm, spmm, sum_by_row

__all__ = [
    "Groups",
    "Layout",
    "Pattern",
    "compress",
    "gather",
    "group",
    "sddmm",
    "spmm",
    "sum_by_row",
]
