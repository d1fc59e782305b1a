"""Keras layers that take sparse input."""

from typing import Any, get_args

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax import Array
from jax.experimental.sparse import BCOO
from keras.src.backend.common import in_symbolic_scope  # It has no public name.

from jsparse._core.aliases import PyTree
from jsparse._core.checks import as_size, require_choice
from jsparse._core.failures import guard
from jsparse._core.indexing import PADDING, require_fit
from jsparse._core.tensor import SparseTensor
from jsparse.keras.tensors import as_layer_inputs
from jsparse.kernels.pool.combiners import Combiner
from jsparse.kernels.quantized.layout import Layout
from jsparse.ops import embedding_lookup_sparse, sparse_dense_matmul
from jsparse.tables import QuantizedTable, quantize
from jsparse.tables.quantized import BITS

_KerasShape = tuple[int | None, ...]
_BITS_OF_MODES = {f"int{bits}": bits for bits in BITS}


@keras.saving.register_keras_serializable("jsparse")
class Dense(keras.layers.Dense):
    """`keras.layers.Dense`, with its arguments and weights, which also takes sparse input.

    It then reads only the rows of the kernel that the entries name, and in a `jsparse.keras.Model`
    only those rows are updated.

    Examples:
        >>> layer = jsparse.keras.Dense(1, kernel_initializer="ones")
        >>> layer(jsparse.SparseTensor([[0, 7], [1, 999]], [1.0, 2.0], (2, 1000))).tolist()
        [[1.0], [2.0]]
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        args, kwargs = as_layer_inputs((args, kwargs))
        return super().__call__(*args, **kwargs)

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        """Keras's, but mixed precision does not cast the whole kernel whenever it is read."""
        if kwargs.get("name") in ("kernel", "lora_kernel_a"):
            kwargs["autocast"] = False
        return super().add_weight(*args, **kwargs)

    def call(self, inputs: Array | BCOO, training: bool | None = None) -> Array:
        """`activation(inputs @ kernel + bias)`."""
        if isinstance(inputs, BCOO):
            product = self._sparse_product(SparseTensor.from_bcoo(inputs))
        else:
            product = keras.ops.matmul(inputs, keras.ops.cast(self.kernel, self.compute_dtype))
        return self.activation(product if self.bias is None else keras.ops.add(product, self.bias))

    def _sparse_product(self, inputs: SparseTensor) -> Array:
        dtype = keras.backend.result_type(inputs.dtype, self.compute_dtype)  # Under autocast=False.
        inputs = inputs.astype(keras.backend.result_type(dtype, self.variable_dtype))
        product = sparse_dense_matmul(inputs, self._kernel.value)
        if self.lora_enabled:  # `self.kernel` would multiply out both factors.
            narrow = sparse_dense_matmul(inputs, self.lora_kernel_a.value)
            product += self.lora_alpha / self.lora_rank * (narrow @ self.lora_kernel_b.value)
        return product.astype(dtype)

    def quantized_call(self, inputs: Array | BCOO, *args: Any, **kwargs: Any) -> Array:
        """Keras's. Modes that quantise the input too need a dense one."""
        if isinstance(inputs, BCOO) and self.quantization_mode in ("int8", "float8"):
            raise TypeError(
                f"A Dense that is quantised to {self.quantization_mode} cannot take sparse input. "
                "Give this layer a dtype policy of floats, or pass a dense array."
            )
        return super().quantized_call(inputs, *args, **kwargs)


@keras.saving.register_keras_serializable("jsparse")
class EmbeddingBag(keras.layers.Layer):
    """Looks up bags of ids, and combines each into one row; see `embedding_lookup_sparse`.

    Args:
        input_dim: The number of rows of the weight `embeddings`.
        output_dim: The width of a row.
        combiner: "sum", "mean" or "sqrtn".
        mask_zero: Whether id 0 is padding, as negative ids always are.
        embeddings_initializer: As in `keras.layers.Embedding`.
        embeddings_regularizer: Likewise. It reads the whole table, which is then trained densely.
        embeddings_constraint: Likewise.
        bits: 8 or 4 for a layer that `quantize` has made. Its weight then holds bytes.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Examples:
        >>> layer = jsparse.keras.EmbeddingBag(9, 1, combiner="sum", embeddings_initializer="ones")
        >>> layer(jsparse.SparseTensor.from_lists([[3, 7], [], [5]])).tolist()
        [[2.0], [0.0], [1.0]]
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        *,
        combiner: Combiner = "mean",
        mask_zero: bool = False,
        embeddings_initializer: str | keras.Initializer = "uniform",
        embeddings_regularizer: str | keras.Regularizer | None = None,
        embeddings_constraint: str | keras.constraints.Constraint | None = None,
        bits: int | None = None,
        **kwargs: Any,
    ) -> None:
        require_choice(combiner, get_args(Combiner), "combiner")
        require_choice(bits, (None, *BITS), "bits")
        # Mixed precision would round the weights of the ids before they are summed.
        super().__init__(**{"autocast": False, **kwargs})
        self.input_dim = as_size(input_dim, "input_dim")
        self.output_dim = as_size(output_dim, "output_dim")
        self.combiner = combiner
        self.mask_zero = mask_zero
        self.bits = bits
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        self.embeddings_regularizer = keras.regularizers.get(embeddings_regularizer)
        self.embeddings_constraint = keras.constraints.get(embeddings_constraint)

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        ids = args[0] if args else kwargs.get("ids")
        if isinstance(ids, np.ndarray) and ids.dtype.kind in "iu":  # Keras would truncate them.
            require_fit(ids, jax.dtypes.canonicalize_dtype(np.int64), "ids")
        args, kwargs = as_layer_inputs((args, kwargs))
        return super().__call__(*args, **kwargs)

    def build(self, ids_shape: _KerasShape | None = None) -> None:
        """Makes the table."""
        if self.bits:
            self._add_quantized_table(self.bits)
            return
        self.embeddings = self.add_weight(
            name="embeddings",
            shape=(self.input_dim, self.output_dim),
            initializer=self.embeddings_initializer,
            regularizer=self.embeddings_regularizer,
            constraint=self.embeddings_constraint,
            autocast=False,  # The result is cast rather than the table, most of which is not read.
        )

    def quantize(
        self, mode: str | None = None, type_check: bool = True, config: Any = None
    ) -> None:
        """Keras's `model.quantize` calls this. "int8" and "int4" run `jsparse.tables.quantize`.

        As in Keras's own layers, the table is then no longer among the trainable weights.
        """
        mode = mode or getattr(config, "mode", None)
        if mode not in _BITS_OF_MODES or self.bits:
            raise NotImplementedError(
                f"An EmbeddingBag of floats takes {list(_BITS_OF_MODES)}, but this one has "
                f"bits={self.bits} and got {mode!r}."
            )
        if not self.built:
            raise ValueError("This EmbeddingBag has no table yet. Build or call it first.")
        table = quantize(self.embeddings.value, _BITS_OF_MODES[mode])
        self._tracker.unlock()  # Keras has no public way to replace the weight of a built layer.
        del self.embeddings
        self._add_quantized_table(table.bits)
        self._tracker.lock()
        self.embeddings.assign(table.data)
        self.bits = table.bits

    def _add_quantized_table(self, bits: int) -> None:
        shape = (self.input_dim, Layout(bits, (self.output_dim,)).row_bytes)
        self.embeddings = self.add_weight(
            shape, "zeros", "uint8", trainable=False, name="embeddings"
        )

    def call(self, ids: Array | BCOO, weights: Array | BCOO | None = None) -> Array:
        """`ids` is sparse, or `[batch, length]` padded with -1. `weights` is alike."""
        ids = self._as_integers(ids)
        bags = (
            SparseTensor.from_bcoo(ids) if isinstance(ids, BCOO) else SparseTensor.from_padded(ids)
        )
        if self.mask_zero:
            bags = bags.with_values(jnp.where(bags.values == 0, PADDING, bags.values))
        slot_weights = None if weights is None else _slot_weights(weights, ids)
        table = self.embeddings.value
        if self.bits:
            table = QuantizedTable(table, self.bits, np.dtype(np.float32), (self.output_dim,))
        pooled = embedding_lookup_sparse(table, bags, slot_weights, self.combiner)
        return pooled.astype(self.compute_dtype)

    def _as_integers(self, ids: Array | BCOO) -> Array | BCOO:
        """Keras's inputs are floats unless declared otherwise, as are those it builds with."""
        if jnp.issubdtype(ids.dtype, jnp.floating) and not in_symbolic_scope():
            largest_exact = 2 ** (jnp.finfo(ids.dtype).nmant + 1)
            if self.input_dim - 1 > largest_exact:
                raise TypeError(
                    f"`ids` has dtype {ids.dtype}, which rounds ids above {largest_exact:,}, but "
                    f"the table has {self.input_dim:,} rows. Pass integers, and declare them as "
                    'keras.Input(shape, dtype="int32").'
                )
        return ids if jnp.issubdtype(ids.dtype, jnp.signedinteger) else keras.ops.cast(ids, "int32")

    def compute_output_shape(self, ids_shape: _KerasShape) -> _KerasShape:
        """The last axis, which runs along a bag, becomes `output_dim`."""
        return (*ids_shape[:-1], self.output_dim)

    def get_config(self) -> dict[str, PyTree]:
        """The arguments, for saving."""
        return {
            **super().get_config(),
            "input_dim": self.input_dim,
            "output_dim": self.output_dim,
            "combiner": self.combiner,
            "mask_zero": self.mask_zero,
            "bits": self.bits,
            "embeddings_initializer": keras.initializers.serialize(self.embeddings_initializer),
            "embeddings_regularizer": keras.regularizers.serialize(self.embeddings_regularizer),
            "embeddings_constraint": keras.constraints.serialize(self.embeddings_constraint),
        }


def _slot_weights(weights: Array | BCOO, ids: Array | BCOO) -> Array:
    if weights.shape != ids.shape or isinstance(weights, BCOO) != isinstance(ids, BCOO):
        raise ValueError(
            f"`weights` has shape {weights.shape} and `ids` has {ids.shape}, but they must have "
            "one shape, and be both sparse or both dense."
        )
    if not (isinstance(weights, BCOO) and isinstance(ids, BCOO)):
        return keras.ops.ravel(weights)
    problem = (
        "`weights` must have the same slots as `ids`, in the same order. Read it with "
        "jsparse.io.from_arrow(column, like=ids), or give ids.with_values a weight for each slot."
    )
    if weights.nse != ids.nse:
        raise ValueError(problem)
    # Keras traces every call, where the lookup would take a missing weight for zero in silence.
    return guard(weights.data, (weights.indices != ids.indices).any(), "raise", lambda: problem)
