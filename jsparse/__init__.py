"""Differentiable sparse operations for JAX."""

from jsparse import io, train
from jsparse.autodiff import grad, value_and_grad
from jsparse.kernels.backends import show_config, use_implementation
from jsparse.ops import *  # noqa: F403
from jsparse.ops.linalg import *  # noqa: F403
from jsparse.slices import IndexedSlices
from jsparse.tensor import SparseTensor

__version__ = "0.1.0"
