from pathlib import Path

import pytest


@pytest.fixture
def fixtures():
    """Files that earlier releases and TensorFlow wrote. They must never be written again."""
    return Path(__file__).parent / "fixtures"


@pytest.fixture
def damage(rng):
    """Yields copies of some bytes with one changed, added or removed, or with the end cut off."""

    def copies(data, count):
        for _ in range(count):
            at, byte = rng.integers(len(data)), rng.bytes(1)
            flipped = bytes([data[at] ^ 1 << rng.integers(8)])
            head, tail = data[:at], data[at + 1 :]
            edits = [head + flipped + tail, head + byte + data[at:], head + tail, head]
            yield edits[rng.integers(len(edits))]

    return copies
