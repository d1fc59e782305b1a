"""TFRecord files: each record is its length, that length's checksum, its bytes and theirs."""

import os
import struct
from collections.abc import Callable, Iterable, Iterator

from jsparse._core.extras import require
from jsparse.io.files import FilePath, decompressed, naming, replacing_compressed

_HEADER, _LENGTH, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<Q"), struct.Struct("<I")
MAX_RECORD_BYTES = 2**28


def read_tfrecord(
    paths: FilePath | Iterable[FilePath], *, max_record_bytes: int = MAX_RECORD_BYTES
) -> Iterator[bytes]:
    """Streams the records of TFRecord files, plain or compressed, and checks their checksums.

    A damaged or cut record raises `ValueError`, which names the file and the record, from 0.

    Args:
        paths: A file, or several that are read in turn.
        max_record_bytes: A longer record is refused. The default is 256 MiB.

    Examples:
        >>> jsparse.io.write_tfrecord("data.tfrecord.gz", [b"one", b"two"])
        >>> list(jsparse.io.read_tfrecord("data.tfrecord.gz"))
        [b'one', b'two']
    """
    for path in as_paths(paths):
        yield from _read_file(path, max_record_bytes)


def as_paths(paths: FilePath | Iterable[FilePath]) -> list[FilePath]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not listed:
        raise ValueError("`paths` is empty, but must name at least one file.")
    return listed


def _read_file(path: FilePath, max_record_bytes: int) -> Iterator[bytes]:
    checksum, number = _masked_crc(), 0

    def length_in(header: bytes) -> int | None:
        if len(header) < _HEADER.size:
            return None
        length, expected = _HEADER.unpack_from(header)
        return length if checksum(header[: _LENGTH.size]) == expected else None

    with open(path, "rb") as raw, naming(lambda: f"{path}, record {number}"):
        # A plain file's first length can spell gzip's magic number.
        file = decompressed(raw) if length_in(raw.peek(_HEADER.size)) is None else raw
        while header := file.read(_HEADER.size):
            if (length := length_in(header)) is None:
                raise ValueError(
                    "the file is cut short."
                    if len(header) < _HEADER.size
                    else "the checksum of its length is wrong. The file is damaged, or is not a "
                    "TFRecord file, plain, gzip or zlib."
                )
            if length > max_record_bytes:
                raise ValueError(
                    f"it has {length} bytes, but `max_record_bytes` is {max_record_bytes}."
                )
            record, footer = file.read(length), file.read(_CHECKSUM.size)
            if len(footer) < _CHECKSUM.size:
                raise ValueError("the file is cut short.")
            if _CHECKSUM.pack(checksum(record)) != footer:
                raise ValueError("its checksum is wrong, so the file is damaged.")
            yield record
            number += 1


def write_tfrecord(path: FilePath, records: Iterable[bytes]) -> None:
    """Streams records to a TFRecord file, all or nothing.

    A suffix of .gz or .zlib compresses it, as TensorFlow's "GZIP" or "ZLIB" does.

    Examples:
        >>> jsparse.io.write_tfrecord("a.tfrecord", map(jsparse.io.serialize_example, [{"y": 1}]))
        >>> len(list(jsparse.io.read_tfrecord("a.tfrecord")))
        1
    """
    checksum = _masked_crc()
    with replacing_compressed(path) as file:
        for number, record in enumerate(records):
            if not isinstance(record, bytes):
                raise TypeError(
                    f"`records` must hold bytes, but item {number} is a {type(record).__name__}. "
                    "Encode a dict with jsparse.io.serialize_example."
                )
            header = _HEADER.pack(len(record), checksum(_LENGTH.pack(len(record))))
            file.write(header + record + _CHECKSUM.pack(checksum(record)))


def _masked_crc() -> Callable[[bytes], int]:
    crc32c = require("google_crc32c").value

    def checksum(data: bytes) -> int:
        crc = crc32c(data)
        return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF

    return checksum
