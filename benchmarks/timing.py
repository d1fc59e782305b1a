"""Times contenders in turns in one process."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# PyTorch's threads spin for a moment after a call, which would slow the next contender.
_PAUSE_SECONDS = 0.03
_TURN_SECONDS = 0.05

Contenders = Mapping[str, Callable[[], Any]]


def race(contenders: Contenders, rounds: int = 7, fewest_calls: int = 1) -> dict[str, float]:
    """Each contender's median seconds a call. In a turn, a quick one is called many times."""
    for run in contenders.values():
        jax.block_until_ready(run())  # Compiles.
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(_PAUSE_SECONDS)
            calls: list[float] = []
            while sum(calls) < _TURN_SECONDS or len(calls) < fewest_calls:
                start = time.perf_counter()
                jax.block_until_ready(run())
                calls.append(time.perf_counter() - start)
            turns[name].append(statistics.median(calls))
    return {name: statistics.median(seconds) for name, seconds in turns.items()}


def require_equal(results: Mapping[str, Any], tolerance: float = 1e-4) -> None:
    """Raises unless all results equal the first, to within `tolerance` of its largest value."""
    (first, expected), *others = ((k, np.asarray(v)) for k, v in results.items())
    scale = float(np.abs(expected).max(initial=0))
    for name, actual in others:
        message = f"{name} differs from {first}"
        np.testing.assert_allclose(actual, expected, 0, tolerance * scale, err_msg=message)


@functools.cache
def copy_rate() -> float:
    """The bytes a second that the device reads plus writes in a pass over 1 GiB, in place."""
    array = jnp.zeros(2**28, np.float32)
    increment = jax.jit(lambda x: x + 1, donate_argnums=0)

    def run() -> Any:
        nonlocal array
        array = increment(array)
        return array

    return 2 * 2**30 / race({"copy": run})["copy"]


def traffic(num_bytes: int, seconds: float) -> str:
    """How fast these bytes moved, beside the copy rate."""
    rate = num_bytes / seconds
    return f"{rate / 1e9:.0f} GB/s, {rate / copy_rate():.0%} of a copy's {copy_rate() / 1e9:.0f}"
