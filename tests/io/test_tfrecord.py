import gzip
import struct
import tracemalloc
import zlib

import pytest

from jsparse import io
from jsparse.io.tfrecord import _masked_crc

RECORDS = [b"one", b"", b"three" * 9]


def test_writes_the_bytes_that_tensorflow_wrote(fixtures, tmp_path):
    original = fixtures / "by_tensorflow.tfrecord"
    for name in ("plain", "packed.gz", "packed.zlib"):
        io.write_tfrecord(tmp_path / name, io.read_tfrecord(original))
    assert (tmp_path / "plain").read_bytes() == original.read_bytes()
    assert gzip.decompress((tmp_path / "packed.gz").read_bytes()) == original.read_bytes()
    assert zlib.decompress((tmp_path / "packed.zlib").read_bytes()) == original.read_bytes()


@pytest.mark.parametrize("level", [1, 3, 6, 9])
def test_zlib_is_told_by_content(level, tmp_path):
    records = [bytes(0x9C78), *RECORDS]  # The first length starts as a zlib file does.
    io.write_tfrecord(tmp_path / "a", records)
    (tmp_path / "b").write_bytes(zlib.compress((tmp_path / "a").read_bytes(), level))
    assert list(io.read_tfrecord([tmp_path / "a", tmp_path / "b"])) == records * 2


def test_gzip_is_told_by_content(tmp_path):
    lookalike = [bytes(0x088B1F)]  # Its length starts as a gzip file does.
    io.write_tfrecord(tmp_path / "a", lookalike)
    io.write_tfrecord(tmp_path / "b.gz", RECORDS)
    io.write_tfrecord(tmp_path / "c", [])
    (tmp_path / "b.gz").rename(tmp_path / "b")
    assert list(io.read_tfrecord(sorted(tmp_path.iterdir()))) == lookalike + RECORDS


@pytest.mark.parametrize("name", ["data", "data.gz", "data.zlib"])
def test_damage_never_yields_a_wrong_record(name, damage, tmp_path):
    path = tmp_path / name
    io.write_tfrecord(path, RECORDS)
    for damaged in damage(path.read_bytes(), 400):
        path.write_bytes(damaged)
        read = []
        try:
            for record in io.read_tfrecord(path):
                read.append(record)
        except ValueError as error:
            assert f"{path}, record {len(read)}: " in str(error)
        else:  # Unless gzip's own header took the damage, the cut fell between two records.
            assert read == RECORDS or len(damaged) == sum(len(x) + 16 for x in read)
        assert read == RECORDS[: len(read)]


def test_a_huge_length_is_refused_before_it_is_read(tmp_path):
    length = struct.pack("<Q", 2**60)
    (tmp_path / "a").write_bytes(length + struct.pack("<I", _masked_crc()(length)))
    with pytest.raises(ValueError, match=f"record 0: it has {2**60} bytes.*max_record_bytes"):
        next(io.read_tfrecord(tmp_path / "a"))


def test_a_failed_write_leaves_the_old_file(tmp_path):
    io.write_tfrecord(tmp_path / "a", RECORDS)
    with pytest.raises(TypeError, match="item 1 is a dict"):
        io.write_tfrecord(tmp_path / "a", [b"new", {}])
    assert list(io.read_tfrecord(tmp_path.iterdir())) == RECORDS


def test_ten_times_the_file_takes_the_same_memory(tmp_path):
    def peak(count):
        io.write_tfrecord(tmp_path / "a.gz", [io.serialize_example({"x": range(500)})] * count)
        tracemalloc.start()
        batches = io.read_examples(tmp_path / "a.gz", {"x": io.VarLenFeature(int)}, 50)
        assert sum(batch.mask.sum() for batch in batches) == count
        _, highest = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return highest

    assert peak(3000) < 1.2 * peak(300)
