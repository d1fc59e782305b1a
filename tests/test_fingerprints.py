import sys

import numpy as np
import pytest

from jsparse.fingerprints import fingerprint64


def test_fingerprints_are_those_of_farmhash():
    hashes = fingerprint64([["", "a"], [b"", b"a"]])
    assert hashes.dtype == np.uint64
    assert hashes.tolist() == [[0x9AE16A3B2F90404F, 12917804110809363939]] * 2


def test_text_counts_as_utf8_and_zero_bytes_count():
    text, encoded, cut = fingerprint64(["é\0", "é\0".encode(), "é"])
    assert text == encoded != cut


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "farmhash", None)
    with pytest.raises(ImportError, match=r"jsparse\[io\]"):
        fingerprint64(["a"])
