"""Opening files: compression, errors that name the place, and writes that are all or nothing."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import uuid
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, Self

from jsparse._core.extras import require

FilePath = str | os.PathLike[str]


def _open_zlib(file: IO[bytes], mode: str) -> Any:
    """Python has no file object for zlib, but Arrow's reader of gzip takes it too."""
    if mode == "wb":
        return _zlib_writer(file)
    return require("pyarrow").CompressedInputStream(file, "gzip")


@contextlib.contextmanager
def _zlib_writer(file: IO[bytes]) -> Iterator[SimpleNamespace]:
    compressor = zlib.compressobj()
    yield SimpleNamespace(write=lambda data: file.write(compressor.compress(data)))
    file.write(compressor.flush())


# By suffix: the bytes that such a file can start with, and its opener.
_COMPRESSIONS: dict[str, tuple[bytes | tuple[bytes, ...], Callable[..., Any]]] = {
    ".gz": (b"\x1f\x8b", lambda file, mode: gzip.GzipFile("", mode, 6, file, mtime=0)),
    ".bz2": (b"BZh", bz2.open),
    ".xz": (b"\xfd7zXZ", lzma.open),
    ".zlib": ((b"x\x01", b"x\x5e", b"x\x9c", b"x\xda"), _open_zlib),
}
# What the libraries raise for a damaged file.
_DAMAGE = (
    ValueError,
    OverflowError,
    EOFError,
    OSError,
    lzma.LZMAError,
    zipfile.BadZipFile,
    zlib.error,
)


def decompressed(file: io.BufferedReader) -> IO[bytes]:
    """The contents of a file that may be compressed."""
    for magic, opener in _COMPRESSIONS.values():
        if file.peek().startswith(magic):
            return io.BufferedReader(opener(file, "rb"), 2**16)
    return file


@contextlib.contextmanager
def naming(place: Callable[[], str], *also: type[Exception]) -> Iterator[None]:
    """Turns a reader's failure into a `ValueError` that starts with the place of the fault."""
    caught: tuple[type[Exception], ...] = _DAMAGE + also
    try:
        yield
    except caught as error:
        raise ValueError(f"{place()}: {error}") from error


class Lines:
    """A text file's lines, which remembers the one that is being read."""

    def __init__(self, path: FilePath, file: IO[str]) -> None:
        self._path, self._file = path, file
        self._number, self._line, self._has_ended = 0, "\n", False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if line := self._file.readline():
            self._number += 1
            self._line = line
            return line
        self._has_ended = True
        raise StopIteration

    def place(self) -> str:
        if self._has_ended or self._number == 0:
            return str(self._path)
        hint = ", which is not UTF-8 text" if "\0" in self._line else ""
        return f"{self._path}, line {self._number} ({self._line.strip()[:60]!r}{hint})"

    def warn_if_cut_short(self) -> None:
        if not self._line.endswith("\n"):
            message = f"{self._path}: line {self._number} has no line end, so it may be cut short."
            warnings.warn(message, stacklevel=5)


@contextlib.contextmanager
def text_lines(path: FilePath) -> Iterator[Lines]:
    """Opens UTF-8 text. A failure inside the block is reported with the file and the line."""
    with open(path, "rb") as file:
        # Only comments can hold anything but ASCII, so their encoding does not matter.
        lines = Lines(path, io.TextIOWrapper(decompressed(file), "utf-8-sig", "replace"))
        with naming(lines.place):
            yield lines
        lines.warn_if_cut_short()


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it has been written whole."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}.")
    if target.exists() and not target.is_file():
        raise FileExistsError(f"Cannot write {path}: it exists, and is not a regular file.")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing_compressed(path: FilePath) -> Iterator[IO[bytes]]:
    """Like `replacing`, and compresses as the suffix says."""
    compression = _COMPRESSIONS.get(Path(path).suffix.lower())
    with replacing(path) as file:
        if compression is None:
            yield file
        else:
            with compression[1](file, "wb") as compressor:
                yield compressor


def require_format(header: object, name: str, newest_version: int) -> None:
    """Checks the JSON header of one of jsparse's own formats."""
    if not isinstance(header, dict) or header.get("format") != name:
        raise ValueError(f"this is not a saved {name}.")
    if not isinstance(version := header.get("version"), int) or version < 1:
        raise ValueError(f"its `version` is {version!r}, but must be a positive integer.")
    if version > newest_version:
        raise ValueError(
            f"it has format version {version}, but this release of jsparse reads "
            f"only up to {newest_version}. Upgrade jsparse."
        )
