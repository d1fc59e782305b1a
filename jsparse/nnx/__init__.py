"""Sparse gradients and layers for Flax NNX. They need the `flax` extra and `import jsparse.nnx`."""

try:
    from flax import nnx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jsparse.nnx needs Flax. Install it with: pip install 'jsparse[flax]'", name=error.name
    ) from error

from jsparse._core.tensor import SparseTensor as _SparseTensor
from jsparse.nnx.gradients import grad, value_and_grad
from jsparse.nnx.layers import EmbeddingBag, EmbeddingCollection, Linear
from jsparse.nnx.quantization import quantize

__all__ = ["EmbeddingBag", "EmbeddingCollection", "Linear", "grad", "quantize", "value_and_grad"]

# A module can then hold a fixed matrix as a plain attribute, as it can an array.
nnx.register_data_type(_SparseTensor)
