import io as streams
import json
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jsparse
from jsparse import io

from helpers import assert_close, messy_tensor


def assert_same_slots(actual, expected):
    kept = np.asarray(expected.entry_mask())
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(actual.entry_mask(), kept)
    np.testing.assert_array_equal(
        np.asarray(actual.indices)[kept], np.asarray(expected.indices)[kept]
    )
    assert np.asarray(actual.values).tobytes() == np.asarray(expected.values).tobytes()


@pytest.mark.parametrize(
    "dtype", [np.float32, jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4, bool, np.complex64]
)
def test_save_keeps_every_slot(dtype, rng, tmp_path):
    tensor = messy_tensor(rng, (3, 4, 5), dtype=dtype)
    io.save(tmp_path / "a", tensor)
    assert_same_slots(io.load(tmp_path / "a"), tensor)


def test_save_of_rank_zero_of_nothing_and_of_64_bits(tmp_path, x64):
    for tensor in [
        jsparse.SparseTensor(np.zeros((1, 0), int), [1 / 3], ()),
        jsparse.SparseTensor([], [], (0, 2)),
        jsparse.SparseTensor([[2**40]], [2**60 + 1], (2**70,)),
    ]:
        io.save(tmp_path / "a", tensor)
        assert_same_slots(io.load(tmp_path / "a"), tensor)
    io.save(tmp_path / "a", jsparse.SparseTensor([[0], [1]], [b"\xff\0", "é"], (2,)))
    assert io.load(tmp_path / "a").values.tolist() == [b"\xff\0", "é".encode()]


def test_version_1_loads(fixtures):
    numbers, strings = (io.load(fixtures / f"{x}_v1.jsparse") for x in ("numbers", "strings"))
    assert numbers.shape == (2, 2, 2**40) and numbers.dtype == jnp.bfloat16
    assert numbers.indices.tolist() == [[1, 0, 2], [-1, -1, -1], [0, 1, 0]]
    assert numbers.values.tolist() == [1.5, 0, -2]
    assert strings.indices.tolist() == [[2], [0]] and strings.values.tolist() == ["é\0", ""]


def test_a_later_version_asks_for_an_upgrade(tmp_path):
    header = json.dumps({"format": "jsparse.SparseTensor", "version": 2}).encode()
    np.savez(tmp_path / "a.npz", header=np.frombuffer(header, np.uint8))
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        io.load(tmp_path / "a.npz")


def test_a_failed_save_leaves_the_old_file(rng, tmp_path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    (tmp_path / "a").write_bytes(b"old")
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        io.save(tmp_path / "a", messy_tensor(rng, (3, 4)))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(("write", "read"), [(io.save, io.load), (io.write_npz, io.read_npz)])
def test_damage_raises_or_changes_nothing(write, read, damage, rng, tmp_path):
    tensor, path = messy_tensor(rng, (3, 4)), tmp_path / "a.npz"
    write(path, tensor)
    for content in damage(path.read_bytes(), 400):
        path.write_bytes(content)
        try:
            loaded = read(path)
        except ValueError as error:
            assert str(path) in str(error)
        else:
            assert_close(loaded, tensor)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_npz_to_and_from_scipy(layout, rng, tmp_path):
    tensor, path = messy_tensor(rng, (3, 4)), tmp_path / "a.npz"
    io.write_npz(path, tensor)
    scipy.sparse.save_npz(path, scipy.sparse.load_npz(path).asformat(layout))
    assert_close(io.read_npz(path), tensor)


@pytest.mark.parametrize("read", [io.load, io.read_npz])
def test_archives_that_are_refused_unread(read, tmp_path):
    path, header = tmp_path / "a.npz", streams.BytesIO()
    np.savez(path, format=np.array([print]))
    with pytest.raises(ValueError, match="pickle"):
        read(path)
    np.savez_compressed(path, format=np.zeros(1000))
    with pytest.raises(ValueError, match="`max_bytes` is 4000"):
        read(path, max_bytes=4000)
    claim = {"descr": "<f8", "fortran_order": False, "shape": (2**50,)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("format.npy", header.getvalue())
    with pytest.raises(ValueError, match="shape of format"):
        read(path)
    np.savez(path, other=np.zeros(1))
    with pytest.raises(ValueError, match="is not a "):
        read(path)


def test_small_files_that_claim_much_are_refused(tmp_path):
    path, size = tmp_path / "a.npz", 2**31 - 2
    np.savez(path, format="dia", shape=[size, size], data=[[1.0]], offsets=[0])
    with pytest.raises(ValueError, match=r"a\.npz.*diagonals.*max_bytes"):
        io.read_npz(path)
    np.savez(path, format="bsr", shape=[2, 2], data=np.ones((1, 0, 0)), indices=[0], indptr=[0, 1])
    with pytest.raises(ValueError, match=r"a\.npz.*blocks are empty"):
        io.read_npz(path)


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize(
    ("dtype", "arrays", "message"),
    [
        ("bytes", {"lengths": np.zeros((2**40, 0), int)}, "do not add up"),
        ("S4", {}, "JAX lacks"),
        ("float32", {"indices": [[2**32]]}, "coordinate 4294967296"),
        ("float32", {"indices": [[0.5]]}, "do not fit"),
        ("int16", {}, "do not fit"),
    ],
)
def test_arrays_that_disagree_are_refused(dtype, arrays, message, on_host, tmp_path):
    header = {"format": "jsparse.SparseTensor", "version": 1, "dense_shape": [3], "dtype": dtype}
    sound = {"header": np.uint8([*json.dumps(header).encode()]), "values": np.zeros(4, np.uint8)}
    np.savez(tmp_path / "a.npz", **sound | {"indices": [[0]]} | arrays)
    with pytest.raises(ValueError, match=rf"a\.npz.*{message}"):
        io.load(tmp_path / "a.npz", on_host=on_host)


@pytest.mark.parametrize("offsets", [[0, 99, 1], [0, 99, 0]])
def test_offsets_out_of_order_are_refused(offsets, tmp_path):
    np.savez(tmp_path / "a.npz", format="csr", shape=[2, 2], data=[1], indices=[0], indptr=offsets)
    with pytest.raises(ValueError, match=r"a\.npz"):
        io.read_npz(tmp_path / "a.npz")
