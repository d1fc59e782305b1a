"""`Model`: Keras's model, with a sparse training step and sparse input."""

from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from keras.src.models import Functional as KerasFunctional  # It has no public name.

from jsparse._core.aliases import PyTree
from jsparse.autodiff import value_and_grad
from jsparse.keras.batching import Batches, Examples, batched, packed_batch, split_rows
from jsparse.keras.tensors import as_layer_inputs, holds_sparse_input
from jsparse.keras.updates import apply_gradients

_SEEDS_FILE = "jsparse_seeds.npz"


@keras.saving.register_keras_serializable("jsparse")
class Model(keras.Model):
    """A `keras.Model` whose training step costs the batch, whatever the height of its tables.

    Build it from inputs and outputs, or subclass it. The rows that a batch reads get what Keras's
    optimiser would give them. Other rows, and the optimiser's state for them, stay as they are.
    A table that the model uses whole is trained as Keras trains it, with a warning.

    Wherever `keras.Model` takes an array, this also takes a `SparseTensor` or a SciPy matrix.

    Examples:
        >>> import keras, numpy as np
        >>> ids = keras.Input((), dtype="int32")
        >>> table = keras.layers.Embedding(4, 1, embeddings_initializer="zeros")
        >>> model = jsparse.keras.Model(ids, table(ids))
        >>> model.compile(keras.optimizers.SGD(0.5), "mse")
        >>> _ = model.fit(np.array([1, 1]), np.array([2.0, 4.0]), verbose=0)
        >>> table.embeddings.numpy().ravel().tolist()
        [0.0, 3.0, 0.0, 0.0]
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if cls is Model and _describes_graph(args, kwargs):
            return Functional.__new__(Functional, *args, **kwargs)  # type: ignore[return-value]
        return super().__new__(cls, *args, **kwargs)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if _describes_graph(args, kwargs) and not isinstance(self, Functional):
            # Keras would change the bases of this class, and so of every other subclass of it.
            _make_functional(type(self))
        super().__init__(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> PyTree:
        args, kwargs = as_layer_inputs((args, kwargs))
        return super().__call__(*args, **kwargs)

    def stateless_call(
        self,
        trainable_variables: PyTree,
        non_trainable_variables: PyTree,
        *args: Any,
        **kwargs: Any,
    ) -> PyTree:
        """Keras's, which also takes sparse input."""
        args, kwargs = as_layer_inputs((args, kwargs))
        return super().stateless_call(trainable_variables, non_trainable_variables, *args, **kwargs)

    def train_step(self, state: PyTree, data: PyTree) -> tuple[PyTree, PyTree]:
        """Keras's step, with sparse gradients and an update of the touched rows."""
        trainable, non_trainable, optimizer_state, metrics = state
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        x = as_layer_inputs(x)
        (_, (loss, y_pred, non_trainable, metrics)), grads = value_and_grad(
            self.compute_loss_and_updates, has_aux=True
        )(trainable, non_trainable, metrics, x, y, sample_weight, True, optimizer_state)
        trainable, optimizer_state = apply_gradients(self, grads, optimizer_state, trainable, x)
        logs, metrics = self._update_metrics_variables(metrics, loss, x, y, y_pred, sample_weight)
        return logs, (trainable, non_trainable, optimizer_state, metrics)

    def fit(
        self,
        x: PyTree = None,
        y: PyTree = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: list[keras.callbacks.Callback] | None = None,
        validation_split: float = 0.0,
        validation_data: PyTree = None,
        shuffle: bool | str = True,
        class_weight: dict[int, float] | None = None,
        sample_weight: PyTree = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | list[int] = 1,
    ) -> keras.callbacks.History:
        """Keras's, which also batches and shuffles sparse input.

        Data in memory are batched on the host. Every batch is padded to the fullest one's number of
        entries, rounded up to a power of two, so the step is compiled again only for a smaller last
        batch, or when a shuffle outgrows that capacity. Sparse targets are made dense one batch at
        a time. Each batch of a generator or a `PyDataset` is padded to a power of two of its own;
        give its bags one `max_length`, since each shape is compiled apart.

        A `train_step` or `compute_loss` of your own may receive `x` in a packed form, which is only
        meant to be passed on to the model.
        """
        validation_batch_size = validation_batch_size or batch_size
        if validation_split and validation_data is None and holds_sparse_input((x, y)):
            examples = Examples(x, y, sample_weight)
            trained, held_out = split_rows(examples.count, validation_split)
            x = Batches(examples, trained, batch_size, steps_per_epoch, shuffle)
            validation_data = Batches(examples, held_out, validation_batch_size, validation_steps)
            y = sample_weight = None
        x, y, sample_weight = batched(x, y, sample_weight, batch_size, steps_per_epoch, shuffle)
        if validation_data is not None:
            val_x, val_y, val_weight = keras.utils.unpack_x_y_sample_weight(validation_data)
            validation_data = batched(
                val_x, val_y, val_weight, validation_batch_size, validation_steps
            )
        return super().fit(
            x,
            y,
            batch_size=batch_size,
            epochs=epochs,
            verbose=verbose,
            callbacks=callbacks,
            validation_split=validation_split,
            validation_data=validation_data,
            shuffle=False if isinstance(x, Batches) else shuffle,
            class_weight=class_weight,
            sample_weight=sample_weight,
            initial_epoch=initial_epoch,
            steps_per_epoch=steps_per_epoch,
            validation_steps=validation_steps,
            validation_batch_size=validation_batch_size,
            validation_freq=validation_freq,
        )

    def evaluate(
        self,
        x: PyTree = None,
        y: PyTree = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: PyTree = None,
        steps: int | None = None,
        callbacks: list[keras.callbacks.Callback] | None = None,
        return_dict: bool = False,
        **kwargs: Any,
    ) -> PyTree:
        """Keras's, which also batches sparse input."""
        x, y, sample_weight = batched(x, y, sample_weight, batch_size, steps)
        return super().evaluate(
            x, y, batch_size, verbose, sample_weight, steps, callbacks, return_dict, **kwargs
        )

    def predict(
        self,
        x: PyTree,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: list[keras.callbacks.Callback] | None = None,
    ) -> PyTree:
        """Keras's, which also batches sparse input."""
        x, _, _ = batched(x, None, None, batch_size, steps)
        return super().predict(x, batch_size, verbose, steps, callbacks)

    def train_on_batch(self, x: PyTree, y: PyTree = None, *args: Any, **kwargs: Any) -> PyTree:
        """Keras's, which also takes sparse input."""
        return super().train_on_batch(*packed_batch(x, y), *args, **kwargs)

    def test_on_batch(self, x: PyTree, y: PyTree = None, *args: Any, **kwargs: Any) -> PyTree:
        """Keras's, which also takes sparse input."""
        return super().test_on_batch(*packed_batch(x, y), *args, **kwargs)

    def predict_on_batch(self, x: PyTree) -> PyTree:
        """Keras's, which also takes sparse input."""
        return super().predict_on_batch(packed_batch(x)[0])

    def save_assets(self, dir_path: str) -> None:
        """Adds the state of random layers to a `.keras` file. Keras itself leaves it out."""
        if seeds := self._seed_states():
            np.savez(Path(dir_path, _SEEDS_FILE), *(seed.numpy() for seed in seeds))

    def load_assets(self, dir_path: str | None) -> None:
        """Restores the state of random layers, so that Dropout goes on where it stopped."""
        if dir_path and (path := Path(dir_path, _SEEDS_FILE)).exists():
            with np.load(path) as saved:
                for seed, value in zip(self._seed_states(), saved.values(), strict=True):
                    seed.assign(value)

    def _seed_states(self) -> list[keras.Variable]:
        weights = set(map(id, self.weights))
        return [variable for variable in self.variables if id(variable) not in weights]


@keras.saving.register_keras_serializable("jsparse")
class Functional(Model, KerasFunctional):
    """What `Model(inputs, outputs)` makes. Saved models hold this name."""


def _describes_graph(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return len(args) == 2 or "outputs" in kwargs


def _make_functional(cls: type) -> None:
    """Puts `Functional` in the place of `Model` among the ancestors of a user's class."""
    for base in cls.__bases__:
        if base is not Model and issubclass(base, Model):
            _make_functional(base)
    cls.__bases__ = tuple(Functional if base is Model else base for base in cls.__bases__)
