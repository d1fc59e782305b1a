"""A model and layers for Keras 3 on JAX. They need the `keras` extra, and `import jsparse.keras`.

Build a `jsparse.keras.Model` in place of a `keras.Model`, and `fit` updates only the rows of each
embedding table that a batch reads.
"""

_USE_JAX = (
    "jsparse.keras needs Keras's JAX back end, but Keras is set to use {}. Set the environment "
    "variable KERAS_BACKEND=jax before Keras is first imported."
)

try:
    import keras
except ModuleNotFoundError as error:
    if error.name == "keras":
        raise ModuleNotFoundError(
            "jsparse.keras needs Keras. Install it with: pip install 'jsparse[keras]'", name="keras"
        ) from error
    # Keras imports its back end at once, and the default one is TensorFlow.
    if (_backend := str(error.name).partition(".")[0]) in ("openvino", "tensorflow", "torch"):
        raise ImportError(_USE_JAX.format(_backend)) from error
    raise

if keras.config.backend() != "jax":
    raise ImportError(_USE_JAX.format(keras.config.backend()))

from jsparse.keras.layers import Dense, EmbeddingBag  # noqa: E402
from jsparse.keras.model import Model  # noqa: E402

__all__ = ["Dense", "EmbeddingBag", "Model"]
