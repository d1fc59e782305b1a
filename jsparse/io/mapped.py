"""Safetensors files whose arrays XLA can read where they are mapped.

That needs each array to start at a multiple of 64 bytes, which the format allows but its library's
writer cannot arrange. So the library checks a file, and this module lays it out and maps it.
"""

import dataclasses
import json
import math
import mmap
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jsparse._core.aliases import Shape
from jsparse._core.extras import require
from jsparse._core.host import ALIGNMENT
from jsparse.io.files import FilePath, replacing

_DTYPES = {
    **{f"{kind.upper()}{8 * n}": np.dtype(f"<{kind}{n}") for kind in "iu" for n in (1, 2, 4, 8)},
    **{f"F{8 * n}": np.dtype(f"<f{n}") for n in (2, 4, 8)},
    "BF16": np.dtype(jnp.bfloat16),
    "BOOL": np.dtype(bool),
    "C64": np.dtype("<c8"),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_METADATA, _MANIFEST, _CHECKSUMS = "__metadata__", "jsparse", "jsparse_checksums"
_LENGTH_BYTES, _BLOCK_BYTES = 8, 2**20
# Without this flag Linux refuses a private map that is larger than its memory.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


class Tensor(NamedTuple):
    """An array that is yet to be written. `pieces` hold its rows, and are read once, in turn."""

    name: str
    dtype: np.dtype
    shape: Shape
    pieces: Iterable[np.ndarray]

    @classmethod
    def of(cls, name: str, array: np.ndarray) -> "Tensor":
        return cls(name, array.dtype, array.shape, [array])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_tensors(path: FilePath, manifest: object, runs: Iterable[Sequence[Tensor]]) -> None:
    """Writes all or nothing. The tensors of a run lie end to end, so they can be mapped as one."""
    crc32c, tensors = require("google_crc32c").extend, list(_aligned(runs))
    places, text, checksum = _places(tensors), json.dumps(manifest), 0
    with replacing(path) as file:
        file.write(_header(places, text, checksum))
        for piece in (piece for tensor in tensors for piece in tensor.pieces):
            data = np.ascontiguousarray(piece).reshape(-1).view(np.uint8)
            checksum = crc32c(checksum, data)
            file.write(data.data)
        file.seek(0)
        file.write(_header(places, text, checksum))


def _aligned(runs: Iterable[Sequence[Tensor]]) -> Iterator[Tensor]:
    """The format allows no gaps, so tensors fill them. The order keeps those few."""

    def gap_after(run: Sequence[Tensor]) -> int:
        return -sum(x.nbytes for x in run) % ALIGNMENT

    gap = 0
    for number, run in enumerate(sorted(runs, key=gap_after)):
        if gap:
            yield Tensor.of(f"__padding__.{number}", np.zeros(gap, np.uint8))
        yield from run
        gap = gap_after(run)


def _places(tensors: Sequence[Tensor]) -> dict[str, Any]:
    places, offset = {}, 0
    for tensor in tensors:
        if tensor.name in places or tensor.name == _METADATA:
            raise ValueError(f"The name {tensor.name!r} is taken in the file. Rename that array.")
        if tensor.dtype not in _CODES:
            raise TypeError(f"{tensor.name!r} has dtype {tensor.dtype}, which cannot be saved.")
        span = [offset, offset := offset + tensor.nbytes]
        code = _CODES[tensor.dtype]
        places[tensor.name] = {"dtype": code, "shape": tensor.shape, "data_offsets": span}
    return places


def _header(places: dict[str, Any], manifest: str, data_checksum: int) -> bytes:
    metadata = {_MANIFEST: manifest, _CHECKSUMS: _checksums(places, manifest, data_checksum)}
    header = json.dumps({_METADATA: metadata, **places}).encode()
    header += b" " * (-(_LENGTH_BYTES + len(header)) % ALIGNMENT)
    return len(header).to_bytes(_LENGTH_BYTES, "little") + header


def _checksums(places: dict[str, Any], manifest: str, of_data: int) -> str:
    """That of the data, then one of all that the header says."""
    header = json.dumps([places, manifest, of_data], sort_keys=True).encode()
    return f"{of_data:08x} {require('google_crc32c').value(header):08x}"


@dataclasses.dataclass(frozen=True)
class MappedFile:
    """What is written to its arrays stays in this process, and never reaches the file."""

    manifest: Any  # None in a file of another tool's.
    places: dict[str, Any]
    data: np.ndarray

    def array(self, *run: str) -> np.ndarray:
        """One tensor, or the rows of a whole run."""
        first, last = self.places[run[0]], self.places[run[-1]]
        if first["dtype"] not in _DTYPES:
            raise ValueError(f"{run[0]!r} has dtype {first['dtype']}, which jsparse cannot read.")
        shape = first["shape"] if len(run) == 1 else (-1, *first["shape"][1:])
        data = self.data[first["data_offsets"][0] : last["data_offsets"][1]]
        return data.view(_DTYPES[first["dtype"]]).reshape(shape)


def map_tensors(file: IO[bytes], most_verified: float) -> MappedFile:
    """Checks the header and the length, and the data too if it has at most so many bytes."""
    library = require("safetensors")
    try:
        with library.safe_open(file.name, "numpy"):
            places = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
    except library.SafetensorError as error:
        raise ValueError(f"it is cut short, damaged or no safetensors file ({error}).") from None
    metadata = places.pop(_METADATA, None) or {}
    memory = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _NO_RESERVE)
    memory.madvise(mmap.MADV_RANDOM)  # Or the disk reads far ahead of each row that is looked up.
    data = np.ndarray(len(memory) - file.tell(), np.uint8, memory, file.tell())
    if not metadata.keys() & {_MANIFEST, _CHECKSUMS}:
        return MappedFile(None, places, data)
    manifest, stated = metadata.get(_MANIFEST, ""), metadata.get(_CHECKSUMS, "0")
    checksum = _checksum_of_rest(file) if len(data) <= most_verified else int(stated[:8], 16)
    if _checksums(places, manifest, checksum) != stated:
        raise ValueError("it is damaged: its checksums do not match. Copy or write it again.")
    return MappedFile(json.loads(manifest), places, data)


def _checksum_of_rest(file: IO[bytes]) -> int:
    crc32c, checksum = require("google_crc32c").extend, 0
    while block := file.read(_BLOCK_BYTES):
        checksum = crc32c(checksum, block)
    return checksum
