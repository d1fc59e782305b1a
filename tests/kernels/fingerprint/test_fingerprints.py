import hashlib
import sys

import numpy as np
import pyarrow as pa
import pytest

import jsparse
from jsparse.kernels.fingerprint.strings import fingerprint64
from jsparse.kernels.shared import host_loops


@pytest.fixture(params=["native", "package"])
def route(request, monkeypatch):
    """Leaves only the CPU library, or only pyfarmhash."""
    if request.param == "package":
        pytest.importorskip("farmhash")
        monkeypatch.setattr(host_loops, "host_library", lambda: None)
    elif host_loops.host_library():
        monkeypatch.setitem(sys.modules, "farmhash", None)
    else:
        pytest.skip("needs the native kernels")


def test_text_and_bytes_may_be_mixed_whichever_kernels_are_chosen(route):
    with jsparse.use_implementation("xla"):
        hashes = fingerprint64([["", "a"], [b"", b"a"]])
    assert hashes.dtype == np.uint64
    assert hashes.tolist() == [[0x9AE16A3B2F90404F, 12917804110809363939]] * 2


def test_any_bytes_of_any_length_hash_as_in_tensorflow(route):
    """The function has a branch for each range of lengths, and then takes 64 bytes at a time."""
    lengths = [*range(300), 4096, 100_001] * 4
    strings = [hashlib.shake_128(b"%d" % i).digest(length) for i, length in enumerate(lengths)]
    digest_of_tf_fingerprint = "db393f54c78286271ade7254656aff16"
    for given in (strings, pa.array(strings, pa.large_binary())):
        assert hashlib.sha256(fingerprint64(given)).hexdigest()[:32] == digest_of_tf_fingerprint


def test_text_counts_as_utf8_in_any_layout(route):
    text = ["é\0x"[n % 3] * n for n in range(140)]
    expected = fingerprint64([x.encode() for x in text]).tolist()
    assert fingerprint64(np.array(text, object)[::-2]).tolist() == expected[::-2]
    assert fingerprint64(pa.array(text, pa.large_binary())[5:]).tolist() == expected[5:]
    with pytest.raises(TypeError):
        fingerprint64([*text, None])


def test_with_neither_the_error_names_both(monkeypatch):
    monkeypatch.setattr(host_loops, "host_library", lambda: None)
    monkeypatch.setitem(sys.modules, "farmhash", None)
    with pytest.raises(ImportError, match=r"from a wheel .* `pip install pyfarmhash`"):
        fingerprint64(["a"])
