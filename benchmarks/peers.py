"""The fastest routines of other libraries for a lookup or a product, each set up at its best."""

import ctypes
import functools
import importlib.metadata
import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import torch

warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")

# Takes the table, the ids, the bags' offsets with their end, and optionally weights.
EmbeddingBag = Callable[..., torch.Tensor]

# The values of MKL's enumerations.
_NON_TRANSPOSE, _GENERAL, _ROW_MAJOR, _ZERO_BASED, _AGGRESSIVE = 10, 20, 101, 0, 81
_EXPECTED_CALLS = 10**6
_ZENTORCH_SUM = 0


def _is_installed(distribution: str) -> bool:
    return any(importlib.metadata.distributions(name=distribution))


def torch_csr(matrix: scipy.sparse.csr_array) -> torch.Tensor:
    arrays = map(torch.tensor, (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(*arrays, matrix.shape)


def embedding_bag(
    table: Any, ids: Any, offsets: Any, weights: Any = None, mode: str = "sum"
) -> torch.Tensor:
    return torch.nn.functional.embedding_bag(
        ids, table, offsets, mode=mode, per_sample_weights=weights, include_last_offset=True
    )


def _zentorch_sum(table: Any, ids: Any, offsets: Any, weights: Any = None) -> torch.Tensor:
    return torch.ops.zentorch.zentorch_embedding_bag(
        table, ids, offsets, False, _ZENTORCH_SUM, False, weights, True
    )


@functools.cache
def embedding_bags(mode: str = "sum") -> dict[str, EmbeddingBag]:
    """PyTorch's, and for sums AMD's where it is installed."""
    # zentorch's mean dies of an illegal instruction on a processor without AVX-512.
    if mode != "sum" or not _is_installed("zentorch"):
        return {"embedding_bag": functools.partial(embedding_bag, mode=mode)}
    if _is_installed("mkl"):
        _mkl()  # First: zentorch makes PyTorch's own, older MKL visible, whose symbols would win.
    importlib.import_module("zentorch")
    return {"embedding_bag": embedding_bag, "zentorch": _zentorch_sum}


class _Description(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int) for name in ("type", "mode", "diagonal"))


@functools.cache
def _mkl() -> ctypes.CDLL:
    os.environ["MKL_THREADING_LAYER"] = "GNU"  # So that it shares PyTorch's threads.
    files = importlib.metadata.files("mkl") or []
    path = next(x.locate() for x in files if x.name.startswith("libmkl_rt.so"))
    library = ctypes.CDLL(str(path))
    library.MKL_Set_Num_Threads(torch.get_num_threads())
    library.cblas_sscal(1, ctypes.c_float(1), ctypes.byref(ctypes.c_float()), 1)  # Loads the rest.
    return library


def _call_mkl(name: str, *arguments: Any) -> None:
    if status := getattr(_mkl(), f"mkl_sparse_{name}")(*arguments):
        raise RuntimeError(f"mkl_sparse_{name} failed with status {status}")


def mkl_products(matrix: scipy.sparse.csr_array, x: torch.Tensor) -> dict[str, Callable[[], Any]]:
    """`matrix @ x` by MKL's inspector-executor routines, into a result that is kept, if they exist.

    The matrix must outlive the function.
    """
    if not _is_installed("mkl"):
        return {}
    handle, general, width = ctypes.c_void_p(), _Description(_GENERAL), x.shape[1]
    arrays = (matrix.indptr, matrix.indptr[1:], matrix.indices, matrix.data)
    pointers = [array.ctypes for array in arrays]
    _call_mkl("s_create_csr", ctypes.byref(handle), _ZERO_BASED, *matrix.shape, *pointers)
    _call_mkl("set_mm_hint", handle, _NON_TRANSPOSE, general, _ROW_MAJOR, width, _EXPECTED_CALLS)
    _call_mkl("set_memory_hint", handle, _AGGRESSIVE)
    _call_mkl("optimize", handle)
    out = torch.zeros(matrix.shape[0], width)
    operand, result = (ctypes.c_void_p(array.data_ptr()) for array in (x, out))
    one, zero = ctypes.c_float(1), ctypes.c_float(0)

    def multiply() -> np.ndarray:
        product = (_NON_TRANSPOSE, one, handle, general, _ROW_MAJOR, operand, width, width)
        _call_mkl("s_mm", *product, zero, result, width)
        return out.numpy()

    return {"MKL inspector": multiply}
