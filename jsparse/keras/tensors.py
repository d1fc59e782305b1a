"""The two forms in which a `SparseTensor` passes through Keras, which does not know that type."""

from typing import NamedTuple, NoReturn, Self

import jax
import keras
import numpy as np
from jax.experimental.sparse import BCOO

from jsparse._core.aliases import AnyArray, DTypeLike, PyTree
from jsparse._core.tensor import SparseTensor
from jsparse.io.padding import as_entries, is_tensor


class Packed(NamedTuple):
    """A sparse batch as plain arrays, which Keras can stack for `steps_per_execution`."""

    # Of shape `[*dense_shape, 0]`. It is first, where Keras looks for the size of the batch.
    outline: AnyArray
    indices: AnyArray
    values: AnyArray

    @classmethod
    def of(cls, tensor: SparseTensor) -> Self:
        return cls(np.empty((*tensor.shape, 0), np.float32), tensor.indices, tensor.values)

    def unpacked(self) -> SparseTensor:
        return SparseTensor(self.indices, self.values, self.outline.shape[:-1])


@jax.tree_util.register_pytree_node_class
class LayerInput(BCOO):
    """A `BCOO`, the sparse type that Keras lets into layers, which it cannot make dense.

    Keras would do so in silence, and a bag of ids would then be filled up with id 0.
    """

    @classmethod
    def of(cls, matrix: BCOO) -> Self:
        return cls((matrix.data, matrix.indices), shape=matrix.shape)

    def astype(self, dtype: DTypeLike) -> Self:  # type: ignore[override]
        return type(self)((self.data.astype(dtype), self.indices), shape=self.shape)

    def todense(self) -> NoReturn:
        raise TypeError(
            f"Keras is about to make a sparse input of shape {self.shape} dense. Declare it as "
            "keras.Input(shape, sparse=True), also at the start of a Sequential, and give it to "
            "jsparse.keras.Dense or jsparse.keras.EmbeddingBag. Or pass a dense array."
        )


def is_sparse_input(x: object) -> bool:
    """Whether this is a sparse tensor of jsparse, SciPy, JAX or TensorFlow."""
    return is_tensor(x) or isinstance(x, BCOO)


def holds_sparse_input(data: PyTree) -> bool:
    return any(map(is_sparse_input, keras.tree.flatten(data)))


def as_tensor(x: PyTree) -> SparseTensor:
    """Any sparse input, packed or not, as a `SparseTensor`."""
    if isinstance(x, SparseTensor):
        return x
    if isinstance(x, Packed):
        return x.unpacked()
    if isinstance(x, BCOO):
        return SparseTensor.from_bcoo(x)
    entries = as_entries(x, "x")
    return SparseTensor(entries.indices, entries.values, entries.shape)


def as_layer_inputs(data: PyTree) -> PyTree:
    """`data`, with a `LayerInput` for each sparse tensor in it."""

    def convert(x: PyTree) -> LayerInput | None:
        if isinstance(x, Packed) or is_tensor(x):
            return LayerInput.of(as_tensor(x).to_bcoo())
        return None  # Keras then looks inside `x`.

    return keras.tree.traverse(convert, data)
