import importlib
import re
import sys

import jax
import keras
import numpy as np
import pytest
import scipy.sparse
from keras import layers, optimizers

from jsparse import SparseTensor
from jsparse.keras import Dense, EmbeddingBag, Model

from helpers import assert_close, dense_of, messy_tensor

# A table that turns dense is a warning, which no test may get by surprise.
pytestmark = [pytest.mark.promotes, pytest.mark.filterwarnings("error::UserWarning")]

ROWS, WIDTH = 11, 3
# Ids repeat within a batch, rows rest and return, and rows 8 to 10 are never read.
ID_BATCHES = np.array([[[1, 2], [2, 0]], [[3, 3], [3, 4]], [[1, 5], [7, 0]]], np.int32)
LABELS = np.array([[1.0], [-2.0]], np.float32)

FEATURES = scipy.sparse.random(20, 90, 0.05, "csr", np.float32, np.random.default_rng(0))
TARGETS = np.linspace(-1, 1, 20, dtype=np.float32)


def waves(shape, dtype=None):
    """An initialiser that needs no compilation, and is the same each time."""
    return np.sin(1.0 + np.arange(np.prod(shape))).reshape(shape).astype(np.float32)


def lookup_model(kind, optimizer, **options):
    ids = keras.Input((2,), dtype="int32")
    rows = layers.Embedding(ROWS, WIDTH, waves, name="table", **options)(ids)
    pooled = layers.GlobalAveragePooling1D()(rows)
    model = kind(ids, layers.Dense(1, kernel_initializer=waves)(pooled))
    # Eager references share their compiled operations.
    model.compile(optimizer, "mse", run_eagerly=kind is keras.Model)
    return model


def feature_model(kind=Model, *, sparse=True, dense=Dense, **options):
    features = keras.Input((90,), sparse=sparse)
    model = kind(features, dense(1, "tanh", kernel_initializer=waves)(features))
    model.compile(optimizers.SGD(0.5), "mse", weighted_metrics=["mae"], **options)
    return model


def dense_feature_model():
    return feature_model(keras.Model, sparse=False, dense=layers.Dense)


def state_of(model):
    return [*model.variables, *model.optimizer.variables]


def assert_same_state(model, reference):
    for ours, theirs in zip(state_of(model), state_of(reference), strict=True):
        assert_close(ours.numpy(), theirs.numpy())


def assert_trains_like_keras(model, reference, *, lazily=True):
    """Dense Keras takes each step too. If `lazily`, its untouched rows are then put back."""
    reference.optimizer.build(reference.trainable_variables)
    tables = [v for v in state_of(reference) if lazily and v.shape == (ROWS, WIDTH)]
    for ids in ID_BATCHES:
        before = [table.numpy() for table in tables]
        assert_close(model.train_on_batch(ids, LABELS), reference.train_on_batch(ids, LABELS))
        is_touched = np.isin(np.arange(ROWS), ids)[:, None]
        for table, old in zip(tables, before, strict=True):
            table.assign(np.where(is_touched, table.numpy(), old))
        assert_same_state(model, reference)


@pytest.fixture
def dtype_policy():
    yield keras.config.set_dtype_policy
    keras.config.set_dtype_policy("float32")


DECAY = optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
OPTIMIZERS = {
    "sgd": lambda: optimizers.SGD(DECAY, momentum=0.9, nesterov=True, clipvalue=0.2),
    "adagrad": lambda: optimizers.Adagrad(0.1, clipnorm=0.5, weight_decay=0.3),
    "adam": lambda: optimizers.Adam(0.1, amsgrad=True, global_clipnorm=0.5),
    "adamw": lambda: optimizers.AdamW(DECAY, 0.3, loss_scale_factor=8.0),
    "rmsprop": lambda: optimizers.RMSprop(0.1, momentum=0.5, centered=True),
    "ftrl": lambda: optimizers.Ftrl(0.5, -0.4, 0.1, 0.01, 0.02, 0.03, beta=0.1),
    "loss_scale": lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.1), 4.0, 2),
    "ema_of_dense_layers": lambda: optimizers.MultiOptimizer(
        optimizers.OptimizerMap(optimizers.SGD(use_ema=True), {"table/.*": optimizers.SGD()})
    ),
}


@pytest.mark.sweep(3)
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_touched_rows_get_what_keras_gives_them(make):
    model, reference = (lookup_model(x, make(), mask_zero=True) for x in (Model, keras.Model))
    assert_trains_like_keras(model, reference)


def test_a_constraint_on_each_row_stays_sparse():
    model, reference = (
        lookup_model(x, "adam", embeddings_constraint=keras.constraints.UnitNorm(axis=1))
        for x in (Model, keras.Model)
    )
    assert_trains_like_keras(model, reference)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"embeddings_regularizer": "l2"}, "weight_decay"),
        ({"embeddings_constraint": "unit_norm"}, "axis=1"),
    ],
)
def test_a_table_that_is_needed_whole_trains_densely_with_a_warning(options, advice):
    model, reference = (lookup_model(x, "adam", **options) for x in (Model, keras.Model))
    with pytest.warns(UserWarning, match=f"all 11 rows of table/embeddings, because .*{advice}"):
        assert_trains_like_keras(model, reference, lazily=False)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optimizers.SGD(use_ema=True), "use_ema=True.*callback"),
        (
            lambda: optimizers.LossScaleOptimizer(optimizers.SGD(gradient_accumulation_steps=2)),
            "gradient_accumulation_steps=2.*batch_size",
        ),
        (optimizers.Lamb, r"Lamb cannot update only the touched rows of \['table/embeddings'\]"),
    ],
)
def test_optimizers_that_need_the_whole_table_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        lookup_model(Model, make()).train_on_batch(ID_BATCHES[0], LABELS)


def test_an_uncompiled_step_warns_of_its_copies():
    model = lookup_model(Model, "sgd")
    model.compile("sgd", "mse", run_eagerly=True)
    with pytest.raises(UserWarning, match="each step copies the whole of"):
        model.train_on_batch(ID_BATCHES[0], LABELS)


class Towers(keras.Model):
    """A shared table, a frozen one, and layers with state."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.shared = layers.Embedding(ROWS, WIDTH, waves)
        self.frozen = layers.Embedding(ROWS, WIDTH, waves, trainable=False)
        self.norm, self.dropout = layers.BatchNormalization(), layers.Dropout(0.3, seed=1)

    def call(self, ids):
        left = self.dropout(self.norm(self.shared(ids[:, 0]) + self.frozen(ids[:, 1])))
        return keras.ops.sum(left * self.shared(ids[:, 1]), axis=1, keepdims=True)


class SparseTowers(Towers, Model):
    pass


def test_a_subclass_with_shared_and_frozen_tables_and_state():
    model, reference = SparseTowers(), Towers()
    for x in (model, reference):
        x.build_from_config({"input_shape": (2, 2)})
        x.compile(optimizers.SGD(0.1, momentum=0.9), "mse")
    assert_trains_like_keras(model, reference)


def test_loss_scaling_skips_a_step_that_overflows(dtype_policy):
    dtype_policy("mixed_float16")
    model = lookup_model(Model, optimizers.SGD(1.0))
    table = model.get_layer("table").embeddings
    model.train_on_batch(ID_BATCHES[0], 1000 * LABELS)
    np.testing.assert_array_equal(table.numpy(), waves(table.shape))
    assert model.optimizer.dynamic_scale.numpy() == 2**14

    reference = lookup_model(keras.Model, optimizers.SGD(1.0))
    reference.compile(optimizers.LossScaleOptimizer(optimizers.SGD(1.0), 2.0**14), "mse")
    for x in (model, reference):  # No id repeats, so no sum is rounded to 16 bits.
        x.train_on_batch(ID_BATCHES[2], LABELS / 4)
    assert_close(table.numpy(), reference.get_layer("table").embeddings.numpy())
    assert (table.numpy() != waves(table.shape))[ID_BATCHES[2]].all()


def temporary_bytes(rows):
    """Of the function that `fit` runs. The variables are only traced, and so take no memory."""
    models = []

    def build():
        ids = keras.Input((4,), dtype="int32")
        bags = keras.Input((4,), dtype="int32", sparse=True)
        features = keras.Input((rows,), sparse=True)
        parts = [
            layers.Embedding(rows, 8, "zeros")(ids)[:, 0],
            layers.Embedding(rows, 8, "zeros", trainable=False)(ids)[:, 0],
            EmbeddingBag(rows, 8, embeddings_initializer="zeros")(bags),
            Dense(8, kernel_initializer="zeros")(features),
        ]
        models.append(model := Model([ids, bags, features], layers.Add()(parts)))
        model.compile(optimizers.Adam(global_clipnorm=1.0), "mse")
        model.optimizer.build(model.trainable_variables)
        groups = (model.trainable_variables, model.non_trainable_variables)
        groups += (model.optimizer.variables, model.metrics_variables)
        return jax.tree.map(lambda variable: variable.value, groups)

    state, [model] = jax.eval_shape(build), models
    ids = np.zeros((16, 4), np.int32)
    x = [ids, SparseTensor.from_padded(ids), SparseTensor(ids[:, :2], np.ones(16), (16, rows))]
    model.make_train_function()
    step = jax.jit(lambda state, data: model.train_function(state, iter([data])), donate_argnums=0)
    compiled = step.lower(state, (x, np.ones((16, 8)))).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def test_the_steps_memory_does_not_depend_on_the_rows(dtype_policy):
    dtype_policy("mixed_float16")  # It adds casts of the tables, and loss scaling.
    assert temporary_bytes(10_000_000) == temporary_bytes(100_000) < 100_000


@pytest.fixture(scope="module")
def dense_run():
    """Plain SGD moves no untouched row, so whole runs can be compared."""
    model, options = dense_feature_model(), {"batch_size": 4, "epochs": 2, "verbose": 0}
    options |= {"validation_split": 0.2, "sample_weight": 2 + TARGETS}
    options["callbacks"] = [keras.callbacks.LearningRateScheduler(lambda epoch: 0.5 / (1 + epoch))]
    return model, options, model.fit(FEATURES.toarray(), TARGETS, **options).history


@pytest.mark.parametrize(
    ("convert", "steps_per_execution"), [(SparseTensor.from_scipy, 1), (scipy.sparse.csc_array, 2)]
)
def test_fit_on_sparse_input_shuffles_and_splits_as_keras(dense_run, convert, steps_per_execution):
    reference, options, expected = dense_run
    model = feature_model(steps_per_execution=steps_per_execution)
    history = model.fit(convert(FEATURES), TARGETS, **options).history
    assert history.keys() == expected.keys()
    assert_close(np.array(list(history.values())), np.array(list(expected.values())))
    assert_same_state(model, reference)


def test_every_way_to_evaluate_takes_sparse_input():
    model, tensor = feature_model(), SparseTensor.from_scipy(FEATURES)
    expected = np.tanh(FEATURES @ waves((90, 1)))
    errors = expected[:, 0] - TARGETS
    scores = np.array([np.mean(errors**2), np.mean(abs(errors))])
    assert_close(model(tensor), expected)
    assert_close(model.predict(tensor.to_bcoo(), batch_size=12, verbose=0), expected)
    assert_close(model.predict_on_batch(FEATURES), expected)
    assert_close(np.array(model.test_on_batch(tensor, TARGETS)), scores)
    sparse_targets = scipy.sparse.coo_array(TARGETS[:, None])
    assert_close(np.array(model.evaluate(FEATURES, sparse_targets, verbose=0)), scores)


class Halves(keras.utils.PyDataset):
    epochs = 0

    def __len__(self):
        return 2

    def __getitem__(self, index):
        rows = slice(10 * index, 10 * index + 10)
        return SparseTensor.from_scipy(FEATURES[rows]), TARGETS[rows]

    def on_epoch_begin(self):
        self.epochs += 1


def test_streams_of_sparse_batches():
    reference, model, dataset = dense_feature_model(), feature_model(), Halves()
    reference.fit(FEATURES.toarray(), TARGETS, 10, epochs=3, shuffle=False, verbose=0)
    model.fit(dataset, shuffle=False, verbose=0)
    assert dataset.epochs == 1
    model.fit((batch for batch in dataset), shuffle=False, verbose=0)
    for x, y in dataset:
        model.train_on_batch(x, y)
    assert_same_state(model, reference)


def test_batches_of_any_fullness_share_one_compilation():
    capacities = []

    class Watched(Dense):
        def call(self, inputs, training=None):
            capacities.extend([inputs.nse] if training else [])
            return super().call(inputs)

    uneven = scipy.sparse.csr_array(np.arange(90) < np.arange(20)[:, None] ** 2 // 6)
    feature_model(dense=Watched).fit(uneven, TARGETS, batch_size=1, epochs=2, verbose=0)
    assert capacities == [64]


def test_a_pass_over_the_data_may_span_epochs():
    """Each example has a row of its own, which one step moves from 0 to 1, and two back to 0."""
    features = keras.Input((6,), sparse=True)
    model = Model(features, Dense(1, use_bias=False, kernel_initializer="zeros")(features))
    model.compile(optimizers.SGD(1.0), "mse")
    model.fit(scipy.sparse.eye(6), np.full(6, 0.5), 1, epochs=3, steps_per_epoch=2, verbose=0)
    assert model.get_weights()[0].ravel().tolist() == [1.0] * 6


def test_sparse_input_is_never_dense_in_silence():
    with pytest.raises(TypeError, match=re.escape("keras.Input(shape, sparse=True)")):
        feature_model(sparse=False).predict(FEATURES, verbose=0)
    with pytest.raises(UserWarning, match=r"all 90 rows of .*use jsparse\.keras\.Dense"):
        feature_model(dense=layers.Dense).fit(FEATURES, TARGETS, batch_size=2, verbose=0)


def test_data_that_cannot_be_batched():
    with pytest.raises(ValueError, match=r"one row for every example.*\(20, 90\), \(19,\)"):
        feature_model().fit(FEATURES, TARGETS[1:])
    with pytest.raises(ValueError, match="leaves 0 of 20 examples"):
        feature_model().fit(FEATURES, TARGETS, validation_split=0.99)
    with pytest.raises(ValueError, match="`x` has no rows"):
        feature_model().predict(FEATURES[:0])


def test_dense_with_lora_on_a_messy_tensor(rng):
    tensor, layer = messy_tensor(rng, (2, 3, 5)), Dense(2, kernel_initializer=waves)
    layer.build(tensor.shape)
    layer.enable_lora(2, lora_alpha=3, a_initializer=waves, b_initializer=waves)
    expected = dense_of(tensor) @ (waves((5, 2)) + 1.5 * waves((5, 2)) @ waves((2, 2)))
    assert_close(jax.jit(layer)(tensor), expected)
    assert_close(jax.jit(layer)(dense_of(tensor)), expected)


def test_options_of_layers_hold_or_raise():
    features = SparseTensor([[0, 1]], [1.001], (1, 4))
    options = {"kernel_initializer": "ones", "dtype": "mixed_bfloat16", "autocast": False}
    assert_close(Dense(1, **options)(features), np.array([[1.001]]), 1e-6)
    with pytest.raises(TypeError, match="quantised to int8 cannot take sparse input"):
        Dense(1, dtype="int8_from_float32")(features)
    with pytest.raises(ValueError, match="holds 4294967297"):
        EmbeddingBag(4, 1)(np.array([[2**32 + 1]]))


def test_embedding_bag():
    layer = EmbeddingBag(ROWS, WIDTH, mask_zero=True, embeddings_initializer=waves)
    layer.build()
    ids = np.array([[3, 7, 3], [5, 0, -1], [-1, -1, -1]])
    weights, table = np.arange(1, 10.0).reshape(3, 3), waves((ROWS, WIDTH))
    expected = np.stack([(4 * table[3] + 2 * table[7]) / 6, table[5], np.zeros(WIDTH)])
    bags = SparseTensor.from_padded(ids)
    assert_close(jax.jit(layer)(ids.astype(np.float32), weights), expected)
    assert_close(jax.jit(layer)(bags, bags.with_values(weights.ravel())), expected)
    with pytest.raises(ValueError, match="both sparse or both dense"):
        layer(bags, weights)
    with pytest.raises(ValueError, match="same slots"):
        layer(bags, SparseTensor(bags.indices[::-1], weights.ravel(), bags.shape))
    with pytest.raises(TypeError, match="rounds ids above 256, but the table has 300 rows"):
        EmbeddingBag(300, 1, embeddings_initializer=waves)(ids.astype(jax.numpy.bfloat16))


def bag_layers():
    bag = EmbeddingBag(ROWS, WIDTH, combiner="sqrtn", mask_zero=True)
    return [bag, layers.Dropout(0.5), Dense(1)]


def wrapped_sequential():
    sequential = keras.Sequential([keras.Input((None,), sparse=True), *bag_layers()])
    return Model(sequential.inputs[0], sequential.outputs[0])


@keras.saving.register_keras_serializable("tests")
class Bags(Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.bag, self.dropout, self.head = bag_layers()

    def call(self, bags):
        return self.head(self.dropout(self.bag(bags)))


@pytest.mark.sweep(2)
@pytest.mark.parametrize("make", [wrapped_sequential, Bags])
def test_a_saved_model_resumes_exactly(make, tmp_path):
    model, bags = make(), SparseTensor.from_lists([[1, 2, 2], [0, 7]])
    model.compile("adam", "mse")
    model.fit(bags, LABELS, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded) is type(model)
    for x in (model, loaded):
        x.fit(bags, LABELS, epochs=2, verbose=0)
    for ours, theirs in zip(state_of(loaded), state_of(model), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())


def test_a_subclass_that_builds_a_graph_leaves_other_subclasses_alone():
    class Graph(Model):
        def __init__(self):
            features = keras.Input((90,), sparse=True)
            super().__init__(inputs=features, outputs=Dense(1, kernel_initializer=waves)(features))

    assert Graph().output_shape == (None, 1)
    assert Model.__bases__ == (keras.Model,)


def test_importing_says_what_is_missing(monkeypatch):
    monkeypatch.delitem(sys.modules, "jsparse.keras")
    monkeypatch.setattr(keras.config, "backend", lambda: "torch")
    with pytest.raises(ImportError, match=r"set to use torch.*KERAS_BACKEND=jax"):
        importlib.import_module("jsparse.keras")
    monkeypatch.setitem(sys.modules, "keras", None)
    with pytest.raises(ModuleNotFoundError, match=re.escape("pip install 'jsparse[keras]'")):
        importlib.import_module("jsparse.keras")


def test_a_model_quantises_its_bags_and_is_saved_so(tmp_path):
    ids = keras.Input((2,), dtype="int32")
    model = Model(ids, EmbeddingBag(ROWS, WIDTH, embeddings_initializer="uniform")(ids))
    table = np.asarray(model.weights[0])
    model.quantize("int8", verbose=False)
    assert [(x.dtype, x.shape) for x in model.weights] == [("uint8", (ROWS, WIDTH + 8))]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded(ID_BATCHES[0]), table[ID_BATCHES[0]].mean(axis=1), 3e-4)
