"""Feeds the readers generated and damaged input. `scripts/fuzz.sh` runs this under the sanitizers.

A reader must raise a `ValueError` that names its input, or give a sound result. Each target makes
one case from a generator of random numbers, so a failure is repeated by its seed and its number.
"""

import argparse
import contextlib
import ctypes
import gzip
import io as streams
import json
import random
import struct
import tempfile
import time
import warnings
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import scipy.sparse

from jsparse import SparseTensor, io
from jsparse.io.example_columns import _decode_each, _decode_gathered
from jsparse.io.tfrecord import _masked_crc
from jsparse.kernels.shared import host_loops

EDGES = [0, 1, 2, 3, -1, -2, 127, 128, 2**28, 2**31 - 2, 2**31, 2**32 + 1, 2**63 - 1, -(2**63)]
DTYPES = ["i1", "u1", "i4", ">i4", "i8", "u8", "f2", "f4", ">f8", "g", "c8", "?", "S2", "U2", "m8"]
KINDS = {"a": "bytes", "b": "float32", "": "int64"}
MAX_BYTES = 2**24
MIN_CASES = 100  # Under the sanitizers, the first cases' imports can take up all the time.


def mutated(rng, data):
    """With a few bytes changed, added, removed or repeated; sometimes with none."""
    data = bytearray(data)
    for _ in range(rng.choice([0, 1, 1, 2, 4])):
        at, length = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 8, len(data)])
        edge = rng.choice(EDGES)
        new = [rng.randbytes(1), b"", data[at : at + length] * 2, varint(edge), b"%d" % edge]
        data[at : at + rng.choice([0, 1, length])] = rng.choice(new)
    return bytes(data)


def varint(number):
    rest = number % 2**64
    return bytes([rest]) if rest < 128 else bytes([rest & 127 | 128]) + varint(rest >> 7)


@contextlib.contextmanager
def refusal_names(name):
    try:
        yield
    except ValueError as error:
        assert str(name) in str(error), error


def assert_sound(tensor):
    assert tensor.indices.shape == (len(tensor.values), tensor.ndim) and tensor.values.ndim == 1
    for coordinates in tensor.indices.tolist():
        assert all(-1 <= x < size for x, size in zip(coordinates, tensor.shape, strict=True))


def tfrecord(rng, path):
    """Against a plain loop over the frames. Some false lengths have a true checksum."""
    checksum = _masked_crc()

    def checked(data):
        return data + struct.pack("<I", checksum(data))

    content = b""
    for record in [rng.randbytes(rng.randrange(40)) for _ in range(rng.randrange(4))]:
        length = len(record) if rng.random() < 0.9 else rng.choice(EDGES) % 2**64
        content += checked(struct.pack("<Q", length)) + checked(record)
    rest = content = mutated(rng, content)
    expected = []
    while len(rest) >= 16 and checked(rest[:8]) == rest[:12]:
        end = 12 + int.from_bytes(rest[:8], "little")
        if end > len(rest) or checked(rest[12:end]) != rest[12 : end + 4]:
            break
        expected.append(rest[12:end])
        rest = rest[end + 4 :]
    packed = rng.choice([bytes, gzip.compress, zlib.compress])(content)
    stored = mutated(rng, packed) if packed != content and rng.random() < 0.5 else packed
    path.write_bytes(stored)
    read, is_refused = [], True
    with refusal_names(path):
        for record in io.read_tfrecord(path, max_record_bytes=MAX_BYTES):
            read.append(record)
        is_refused = False
    if stored == packed:
        assert read == expected and is_refused == bool(rest)
    elif stored and not is_refused:  # Compressors' headers have bytes that do not matter.
        assert read[: len(expected)] == expected


def example(rng, path):
    """The native loop against protobuf. Damage inside a field keeps the lengths around it true."""

    def field(number, body):
        body = mutated(rng, body) if rng.random() < 0.02 else body
        return varint(number << 3 | 2) + varint(len(body)) + body

    def some(make):
        return b"".join(make() for _ in range(rng.choice([0, 1, 1, 1, 2, 3])))

    def feature(kind):
        bodies = {
            "bytes": lambda: field(1, rng.randbytes(rng.choice([0, 3, 130]))),
            "float32": lambda: field(1, some(lambda: rng.randbytes(4))),
            "int64": lambda: field(1, some(lambda: varint(rng.choice(EDGES)))),
        }
        return field(list(bodies).index(kind) + 1, some(bodies[kind]))

    def entry(is_list):
        name, kind = rng.choice([*KINDS.items(), ("other", "int64")])
        value = some(lambda: field(1, feature(kind))) if is_list else feature(kind)
        return field(1, field(1, name.encode()) + field(2, value))

    def record():
        lists = field(2, some(lambda: entry(True))) if rng.random() < 0.1 else b""
        whole = field(1, some(lambda: entry(False))) + lists
        return mutated(rng, whole) if rng.random() < 0.1 else whole

    records, expected = [record() for _ in range(rng.randrange(4))], None
    kinds = dict(rng.sample(list(KINDS.items()), rng.randint(1, 3)))
    with refusal_names("record"):
        expected = _decode_each(records, kinds, "record {}".format)
    gathered = _decode_gathered(records, kinds)
    if gathered and expected:
        np.testing.assert_equal(gathered, expected)
    elif gathered:  # The loop does not look inside features that are unwanted or overwritten.
        assert all(x.lengths.sum() == len(x.values) for x in gathered.values())


def _write_archive(rng, path, arrays):
    """Damages an array's meaning, its bytes or the zip file around it."""
    name, level = rng.choice(list(arrays)), rng.randrange(6)
    array = arrays[name] = np.array(arrays[name])
    if level == 0 and array.size and array.dtype.kind in "iu":
        arrays[name] = array.astype(np.int64)
        arrays[name].flat[rng.randrange(array.size)] = rng.choice(EDGES)
    elif level == 1 and array.dtype.kind != "S":
        arrays[name] = array.astype(rng.choice(DTYPES))
    elif level == 2:
        shape = [rng.choice([0, 1, 2, *array.shape]) for _ in range(rng.randrange(4))]
        arrays[name] = np.resize(array, shape)
    elif level == 3:
        arrays[name] = np.zeros(rng.choice([(0, 2**40), (2**40, 0), (2**31, 0, 1)]), array.dtype)
    with zipfile.ZipFile(path, "w", rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])) as file:
        for key, array in arrays.items():
            np.save(member := streams.BytesIO(), array)
            content = member.getvalue()
            file.writestr(
                f"{key}.npy", mutated(rng, content) if (key, level) == (name, 4) else content
            )
    if level == 5:
        path.write_bytes(mutated(rng, path.read_bytes()))


def archive(rng, path):
    dtype = rng.choice(["float32", "float32", "str", "bytes", "bfloat16", "O", "V0", *DTYPES])
    shape = [rng.choice([3, 3, 3, 3, 3, *EDGES, 2**70, 1.5, None, True]) for _ in range(2)]
    header = {"format": "jsparse.SparseTensor", "version": 1, "dense_shape": shape, "dtype": dtype}
    text = json.dumps(header).encode() if rng.random() < 0.99 else b"[" * 10**5
    arrays = {
        "header": np.frombuffer(mutated(rng, text) if rng.random() < 0.1 else text, np.uint8),
        "indices": [[0, 2], [-1, -1], [1, 0], [2, 2]],
        "values": np.frombuffer(b"0123456789abcdef", np.uint8),
        "lengths": [0, 7, 1, 8],
    }
    _write_archive(rng, path, arrays)
    with refusal_names(path):
        assert_sound(io.load(path, max_bytes=MAX_BYTES, on_host=True))


def npz(rng, path):
    matrix = scipy.sparse.csr_array([[1.0, 0, 0, 2], [0, 3, 0, 0]])
    layout = rng.choice(["csr", "csc", "coo", "bsr", "dia"])
    scipy.sparse.save_npz(stored := streams.BytesIO(), matrix.asformat(layout))
    arrays = dict(np.load(streams.BytesIO(stored.getvalue())))
    if rng.random() < 0.2:
        arrays["shape"] = [rng.choice([2, 4, *EDGES]) for _ in range(2)]
    _write_archive(rng, path, arrays)
    with refusal_names(path):
        assert_sound(io.read_npz(path, max_bytes=MAX_BYTES, on_host=True))


def wire(rng, path):
    values = rng.choice([np.array([b"ab", b""], object), np.float32([1, 2]), np.array([True] * 2)])
    row = io.serialize_sparse(SparseTensor._unchecked(np.int32([[0], [2]]), values, (3,))).tolist()
    part = rng.randrange(3)
    row[part] = mutated(rng, row[part])
    with refusal_names("serialized_sparse"):
        assert_sound(io.deserialize_many_sparse([row], values.dtype))


def text(rng, path):
    read, content = rng.choice(
        [
            (io.read_matrix_market, b"coordinate integer skew-symmetric\n3 3 2\n2 1 5\n3 1 -2\n"),
            (io.read_matrix_market, b"coordinate complex general\n2 3 1\n2 3 5 1e3\n"),
            (io.read_matrix_market, b"array real symmetric\n2 2\n1\n0\n3\n"),
            (io.read_matrix_market, b"array integer general\n1 2\n1\n3\n"),
            (io.read_svmlight, b"# zero-based\n1 qid:2 3:1 0:2.5\n-1\n"),
            (io.read_svmlight, b"1,2 3:1\n 2:1\n"),
            (io.read_edge_list, b"# From, to\n0 2\n11\t2\n"),
        ]
    )
    banner = b"%%MatrixMarket matrix " if read is io.read_matrix_market else b""
    path.write_bytes(banner + mutated(rng, content))
    with refusal_names(path):
        result = read(path, on_host=True)
        assert_sound(result[0] if isinstance(result, tuple) else result)


def hashing(rng, path):
    """The native loops against pyfarmhash, for objects and for a slice of an Arrow array."""
    import farmhash  # The other targets also run where it has no wheel.

    strings = [rng.randbytes(rng.randrange(rng.choice([20, 300]))) for _ in range(4)]
    expected = [farmhash.fingerprint64(string) % 2**31 for string in strings]
    assert io.hash_bucket(strings, 2**31).tolist() == expected
    assert io.hash_bucket(pa.array(strings)[1:], 2**31).tolist() == expected[1:]


TARGETS = {x.__name__: x for x in (tfrecord, example, archive, npz, wire, text, hashing)}


def run_case(name, seed, number, folder):
    with warnings.catch_warnings(action="ignore"):
        try:
            TARGETS[name](random.Random(f"{seed} {number}"), Path(folder) / "input")
        except Exception as error:
            error.add_note(f"To repeat it: run_case({name!r}, {seed}, {number}, folder)")
            raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=TARGETS, help=f"of {list(TARGETS)}")
    parser.add_argument("--seconds", type=float, default=60, help="for each target")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--library", type=ctypes.CDLL, help="another build of the native loops")
    args = parser.parse_args()
    if args.library:
        host_loops.host_library = lambda: args.library
    with tempfile.TemporaryDirectory() as folder:
        for name in args.targets:
            end, number = time.monotonic() + args.seconds, 0
            while time.monotonic() < end or number < MIN_CASES:
                run_case(name, args.seed, number, folder)
                number += 1
            print(f"{name}: {number} cases passed", flush=True)


if __name__ == "__main__":
    main()
