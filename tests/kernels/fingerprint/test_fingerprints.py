import sys

import farmhash
import numpy as np
import pyarrow as pa
import pytest

import jsparse
from jsparse.kernels.fingerprint.strings import fingerprint64


def test_fingerprints_are_those_of_farmhash():
    hashes = fingerprint64([["", "a"], [b"", b"a"]])
    assert hashes.dtype == np.uint64
    assert hashes.tolist() == [[0x9AE16A3B2F90404F, 12917804110809363939]] * 2


def test_text_counts_as_utf8_and_zero_bytes_count():
    text, encoded, cut = fingerprint64(["é\0", "é\0".encode(), "é"])
    assert text == encoded != cut


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "farmhash", None)
    with jsparse.use_implementation("xla"), pytest.raises(ImportError, match=r"jsparse\[io\]"):
        fingerprint64(["a"])


@pytest.mark.parametrize("kind", [str, str.encode])
def test_every_route_gives_the_hashes_of_the_package(kind, implementation):
    strings = [kind("é\0x"[n % 3] * n) for n in range(140)]
    expected = list(map(farmhash.fingerprint64, strings))
    assert fingerprint64(np.array(strings, object)[::-2]).tolist() == expected[::-2]
    assert fingerprint64(pa.array(strings, pa.large_binary())[5:]).tolist() == expected[5:]
    with pytest.raises(TypeError):
        fingerprint64([*strings, None])


def test_any_bytes_of_any_length(implementation, rng):
    """The function has a branch for each range of lengths, and then takes 64 bytes at a time."""
    strings = [rng.bytes(length) for length in [*range(300), 4096, 100_001] for _ in range(4)]
    packed = pa.array(strings, pa.large_binary())
    assert fingerprint64(packed).tolist() == list(map(farmhash.fingerprint64, strings))
