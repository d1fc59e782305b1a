import functools

import pytest

from helpers import messy_tensor

_KINDS = {
    "rank1": {"shape": (7,)},
    "rank2": {"shape": (4, 5)},
    "rank3": {"shape": (3, 2, 4)},
    "rank4": {"shape": (2, 3, 1, 3)},
    "zero-length": {"shape": (3, 0, 2)},
    "no slots": {"shape": (4, 5), "entries": 0, "padding": 0},
}


@pytest.fixture(params=_KINDS)
def draw(request, rng):
    """Makes awkward tensors of one shape. Takes the options of `messy_tensor`."""
    return functools.partial(messy_tensor, rng, **_KINDS[request.param])
