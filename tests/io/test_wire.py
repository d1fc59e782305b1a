import jax.numpy as jnp
import numpy as np
import pytest

import jsparse
from jsparse import io

from helpers import assert_close, dense_of, messy_tensor

# What TensorFlow gives for {0: b"ab", 2: b"c"} of shape (4,).
BY_TENSORFLOW = [
    bytes.fromhex("080912081202080212020801221000000000000000000200000000000000"),
    bytes.fromhex("080712041202080222050201616263"),
    bytes.fromhex("080912041202080122080400000000000000"),
]


def test_strings_from_and_for_tensorflow():
    ours = io.serialize_sparse(jsparse.SparseTensor([[2], [-1], [0]], ["c", "", "ab"], (4,)))
    assert ours[::2].tolist() == BY_TENSORFLOW[::2]
    both = io.deserialize_many_sparse([BY_TENSORFLOW, ours], bytes)
    assert both.shape == (2, 4) and both.indices.tolist() == [[0, 0], [0, 2], [1, 0], [1, 2]]
    assert both.values.tolist() == [b"ab", b"c"] * 2


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8, bool, np.complex64])
def test_round_trip(dtype, rng):
    tensor = messy_tensor(rng, (9, 3, 2), dtype=dtype)
    again = io.deserialize_many_sparse(io.serialize_many_sparse(tensor), dtype, rank=3)
    assert again.dtype == dtype and again.indices.tolist() == sorted(again.indices.tolist())
    assert_close(again, tensor)


def test_shapes_grow_to_the_largest():
    parts = [jsparse.SparseTensor([[0, 0]], [1.0], shape) for shape in [(1, 2), (2, 1)]]
    stacked = io.deserialize_many_sparse(list(map(io.serialize_sparse, parts)), np.float32)
    assert dense_of(stacked).tolist() == [[[1, 0], [0, 0]]] * 2


def test_errors_name_the_row(rng):
    rows = [io.serialize_sparse(messy_tensor(rng, shape)) for shape in [(2,), (2, 2)]]
    with pytest.raises(ValueError, match=r"\[1\].*rank 2"):
        io.deserialize_many_sparse(rows, np.float32)
    with pytest.raises(ValueError, match=r"\[0\].*float32, but int32"):
        io.deserialize_many_sparse(rows, np.int32)
    with pytest.raises(ValueError, match=r"\[len, 3\]"):
        io.deserialize_many_sparse(rows[0], np.float32)


@pytest.mark.parametrize("part", range(3))
def test_damage_raises_or_gives_a_sound_tensor(part, damage):
    for damaged in damage(BY_TENSORFLOW[part], 500):
        row = [damaged if i == part else x for i, x in enumerate(BY_TENSORFLOW)]
        try:
            tensor = io.deserialize_many_sparse([row], bytes)
        except ValueError as error:
            assert "serialized_sparse" in str(error)
        else:
            assert tensor.indices.shape == (2, 2) and tensor.count_entries() == 2
