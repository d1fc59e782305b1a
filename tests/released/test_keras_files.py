"""A `.keras` file with our model and layers.

Release 0.2 ran this file to write it. Later ones must open that: never run it again.
"""

import gzip
import tempfile
from pathlib import Path

import numpy as np
import pytest

import jsparse

from released.stored_training import FOLDER

keras = pytest.importorskip("keras", exc_type=ImportError)
pytest.importorskip("jsparse.keras")
pytestmark = pytest.mark.promotes

STORED = FOLDER / "model.keras.gz"
IDS, TARGETS = np.array([[1, 0]], np.int32), np.zeros((1, 1), np.float32)


def trained_model():
    """Its output is `(row + 1) * kernel`, where the 1 is from a quantised table."""
    ids = keras.Input((2,), dtype="int32")
    options = {"combiner": "sum", "mask_zero": True, "embeddings_initializer": "ones"}
    trained, fixed = (jsparse.keras.EmbeddingBag(3, 1, **options) for _ in range(2))
    rows = keras.layers.Dropout(1e-9, seed=0)(trained(ids) + fixed(ids))
    fixed.quantize("int4")
    dense = jsparse.keras.Dense(1, use_bias=False, kernel_initializer="ones")
    model = jsparse.keras.Model(ids, dense(rows))
    model.compile(keras.optimizers.SGD(0.125, momentum=0.5), "mae")
    model.train_on_batch(IDS, TARGETS)
    return model


def test_a_model_of_0_2_trains_on(tmp_path):
    (tmp_path / "model.keras").write_bytes(gzip.decompress(STORED.read_bytes()))
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert isinstance(model, jsparse.keras.Model)
    assert model.layers[-2].seed_generator.state.numpy().tolist() == [0, 1]
    assert model.train_on_batch(IDS, TARGETS) == 1.875 * 0.75
    table, kernel = (x.numpy().ravel().tolist() for x in model.trainable_weights)
    assert table == [1, 0.875 - 0.125 / 2 - 0.125 * 0.75, 1]
    assert kernel == [0.75 - 0.25 / 2 - 0.125 * 1.875]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trained_model().save(path := Path(folder, "model.keras"))
        STORED.write_bytes(gzip.compress(path.read_bytes()))
