"""Quantised tables against NumPy's reading of their bytes, and against PyTorch's recorded rows."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jsparse
from jsparse.tables import QuantizedTable, quantization, quantize, unstack_tables

from helpers import assert_close, random_values
from lowering import lowered_for_tpu
from tables import cases
from tables.quantized_cases import decoded, random_table

# 24 normal rows of width 32, with what PyTorch 2.13's `embedding_bag_byte_prepack` and
# `embedding_bag_4bit_prepack` made of them, and its `unpack` of that.
BY_PYTORCH = np.load(Path(__file__).parent / "fixtures" / "by_pytorch.npz")


@pytest.mark.parametrize("bits", [8, 4])
def test_rows_convert_from_pytorch_and_back(bits):
    packed = BY_PYTORCH[f"packed{bits}"]
    table = QuantizedTable.from_packed(packed, bits)
    assert_close(table.dequantize(), BY_PYTORCH[f"unpacked{bits}"], 1e-6)
    np.testing.assert_array_equal(table.to_packed(), packed)


def test_eight_bits_give_the_codes_of_pytorch():
    ours, theirs = quantize(BY_PYTORCH["table"]).to_packed(), BY_PYTORCH["packed8"]
    np.testing.assert_array_equal(ours[:, :-8], theirs[:, :-8])
    np.testing.assert_allclose(*(x[:, -8:].copy().view("<f4") for x in (ours, theirs)), rtol=2e-7)


def test_four_bits_err_less_than_pytorch_and_convert_without_loss():
    original = BY_PYTORCH["table"]
    table = quantize(original, 4)
    errors = [np.linalg.norm(x - original) for x in (decoded(table), BY_PYTORCH["unpacked4"])]
    assert errors[0] < 0.92 * errors[1]
    np.testing.assert_array_equal(QuantizedTable.from_packed(table.to_packed(), 4).data, table.data)


@pytest.mark.parametrize("bits", [8, 4])
def test_awkward_rows(bits, rng):
    noise = rng.uniform(-1, 1, (5, 7))
    rows = noise * [[1], [1e-20], [1e30], [0.01], [1e-6]] + [[0], [0], [0], [1000], [0]]
    constants = np.array([0.1, -3e38, 0, 1e-37, 70001.0])[:, None] * np.ones(7)
    original = np.vstack([rows, constants]).astype(np.float32)
    table = quantize(original, bits)
    assert (table.shape, table.nbytes) == ((10, 7), 10 * (8 + -(-7 * bits // 8)))
    np.testing.assert_array_equal(table.dequantize()[5:], original[5:])
    steps = np.ptp(original[:5].astype(float), axis=1) / (2**bits - 1)
    assert (np.sqrt(((decoded(table) - original)[:5] ** 2).mean(axis=1)) < 0.5 * steps).all()
    if bits == 4:
        with pytest.raises(ValueError, match="Row 2 has numbers beyond 65,504"):
            table.to_packed()


@pytest.mark.parametrize("bits", [8, 4])
def test_a_row_has_the_same_bytes_in_any_piece(bits, rng, monkeypatch):
    original = random_values(rng, (2500, 33))  # More than one chunk.
    whole = jax.jit(quantize, static_argnums=1)(original, bits)
    monkeypatch.setattr(quantization, "NUMBERS_IN_A_PIECE", 33 * 301)
    np.testing.assert_array_equal(quantize(original, bits).data, whole.data)
    original[2499, 5] = np.nan
    with pytest.raises(ValueError, match=r"`table` holds NaN, .* in row 2499"):
        quantize(original, bits)


def test_no_copy_of_the_table_is_made():
    table = jax.ShapeDtypeStruct((10**6, 64), np.float32)
    small = jax.eval_shape(quantize, table)
    lookup = jax.jit(jsparse.embedding_lookup_sparse).lower(small, np.zeros((8, 4), np.int32))
    assert lookup.compile().memory_analysis().temp_size_in_bytes < 10**5
    assert jax.jit(quantize).lower(table).compile().memory_analysis().temp_size_in_bytes < 8e6


@pytest.mark.parametrize(
    ("table", "bits", "error", "message"),
    [
        (np.array([[1.0], [np.inf]]), 8, ValueError, "in row 1"),
        (np.array([[1.0, 1.0], [-3e38, 3e38]]), 8, ValueError, "beyond float32 in row 1"),
        (np.ones((2, 2), np.int8), 8, TypeError, "must hold floats"),
        (np.ones((2, 0)), 8, ValueError, "rows that hold numbers"),
        (np.ones((2, 2)), 2, ValueError, r"`bits` is 2, but must be one of \[8, 4\]"),
        ({"table": np.ones((2, 2))}, 8, TypeError, "one array of floats, or Tables"),
    ],
)
def test_what_cannot_be_quantised(table, bits, error, message):
    with pytest.raises(error, match=message):
        quantize(table, bits)


def test_bad_packed_rows():
    with pytest.raises(ValueError, match="30 codes of 8 bits"):
        QuantizedTable.from_packed(BY_PYTORCH["packed8"], width=30)
    with pytest.raises(ValueError, match="must be finite"):
        QuantizedTable.from_packed(np.full((1, 12), 255, np.uint8))


def test_every_lookup_and_transform_takes_it(rng):
    table = quantize(random_values(rng, (6, 3)), 4)
    ids = np.array([[4, 0, -1], [-1, -1, -1], [2, 2, 5]], np.int32)

    @jax.jit
    def lookups(table):
        def total(weights):
            return jsparse.embedding_lookup_sparse(table, ids, weights, "sqrtn").sum()

        return [
            table[ids],
            table[1:3, 0],
            jsparse.embedding_lookup(table, ids, max_norm=1.0),
            jsparse.safe_embedding_lookup_sparse(table, ids, default_id=1),
            jsparse.embedding_lookup_sparse(table, ids[:, :0]),
            jsparse.sparse_segment_sum(table, [1, 5, 3], [0, 0, 2], 3),
            jsparse.nce_loss(table, None, [1, 4], jnp.ones((2, 3)), 2, 6, key=jax.random.key(0)),
            jax.vmap(lambda x: jsparse.embedding_lookup_sparse(table, x))(ids[:, None]),
            jax.grad(total)(jnp.arange(9.0).reshape(3, 3)),
        ]

    assert_close(lookups(table), lookups(decoded(table).astype(np.float32)))
    lowered_for_tpu(jax.jit(jsparse.embedding_lookup_sparse), table, ids)
    assert_close(pickle.loads(pickle.dumps(table)).data, table.data, 0)


@pytest.mark.parametrize(("shape", "dtype"), [((4,), np.float16), ((4, 2, 3), jnp.bfloat16)])
def test_shape_and_dtype_are_kept(shape, dtype, rng):
    original = random_values(rng, shape, dtype)
    pooled = jsparse.embedding_lookup_sparse(quantize(original), [[1], [3]])
    assert pooled.dtype == dtype
    assert_close(pooled, original[1::2], 0.02)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("devices", [2, None])
def test_a_collection_takes_it(devices, rng):
    mesh = devices and jax.make_mesh((devices,), ("x",), (jax.sharding.AxisType.Explicit,))
    collection = cases.make_collection(mesh)
    small = quantize(jax.jit(collection.init)(cases.KEY))
    ids, weights = cases.padded_batch(rng)
    lookup = jax.jit(collection.lookup)
    full = jax.tree.map(lambda x: x.dequantize(), small, is_leaf=lambda x: hasattr(x, "bits"))
    assert_close(lookup(small, ids, weights), lookup(full, ids, weights))
    assert_close(decoded(unstack_tables(small)["users"]), unstack_tables(full)["users"])


@pytest.mark.promotes
def test_it_cannot_be_trained_or_decoded_in_silence(rng):
    table = random_table(rng, 6, 3, 8)
    grads = jsparse.IndexedSlices(jnp.ones((1, 3)), [1], table.shape)
    for attempt in [
        lambda: jsparse.train.adagrad(0.1).init({"table": table}),
        lambda: jsparse.train.lazy(optax.adam(0.1)).init({"table": table}),
        lambda: jsparse.train.apply_updates(table, grads),
        lambda: jsparse.grad(lambda x: x[1].sum())(table),
    ]:
        with pytest.raises(TypeError, match="QuantizedTable cannot be trained"):
            attempt()
    for attempt in [np.asarray, lambda x: jnp.take(x, jnp.array([1]), axis=0)]:
        with pytest.raises(TypeError, match="never decoded whole"):
            attempt(table)
