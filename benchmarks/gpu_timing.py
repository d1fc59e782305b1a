"""Times contenders on a GPU, where a call returns before its work is done."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from benchmarks.gpu_inputs import torch_device
from benchmarks.results import Row
from benchmarks.timing import race, traffic

OURS, OUR_XLA = "jsparse", "our XLA kernels"
# Calls are queued for about this long, as in a training loop, which does not wait for each.
_QUEUE_SECONDS = 0.02
_MOST_QUEUED = 64


class Work(NamedTuple):
    name: str
    # Each returns a contender, and the results of its first call or None if not comparable.
    makers: Mapping[str, Callable[[], tuple[Callable[[], Any], list[torch.Tensor] | None]]]
    dtype: np.dtype
    num_bytes: int


def queued(run: Callable[[], Any], calls: int) -> Callable[[], None]:
    def run_and_wait() -> None:
        for _ in range(calls):
            result = run()
        jax.block_until_ready(result)
        if torch_device() == "cuda":
            torch.cuda.synchronize()

    return run_and_wait


def calls_to_queue(run: Callable[[], Any]) -> int:
    queued(run, 1)()
    start = time.perf_counter()
    queued(run, 1)()
    return int(np.clip(_QUEUE_SECONDS / (time.perf_counter() - start), 1, _MOST_QUEUED))


def require_equal(name: str, results: Any, expected: Any, tolerance: float) -> None:
    """Raises unless they are equal, to within `tolerance` of each array's largest value."""
    for actual, ours in zip(results, expected, strict=True):
        error = (actual.float() - ours.float()).abs().max() / ours.float().abs().max()
        if not error <= tolerance:
            raise AssertionError(f"{name} differs from {OURS} by {error:.2g} of the largest value")


def measure(work: Work) -> Row:
    """A peer that cannot do the work, which happens with bfloat16, is left out with a note."""
    runs, notes, expected = {}, [], None
    for name, make in work.makers.items():
        try:
            runs[name], first = make()
        except (RuntimeError, NotImplementedError) as error:
            if name in (OURS, OUR_XLA):
                raise
            notes.append(f"{name} failed: {str(error).splitlines()[0][:80]}")
            continue
        if name == OURS:
            expected = first
        # Some peers also sum in bfloat16, and so are far off on long rows.
        elif first is not None and (work.dtype == np.float32 or name == OUR_XLA):
            require_equal(name, first, expected, 1e-3 if work.dtype == np.float32 else 2e-2)
    calls = {name: calls_to_queue(run) for name, run in runs.items()}
    totals = race({name: queued(run, calls[name]) for name, run in runs.items()}, rounds=3)
    seconds = {name: total / calls[name] for name, total in totals.items()}
    versus = min(seconds.keys() - {OURS, OUR_XLA}, key=seconds.__getitem__)
    notes.insert(0, traffic(work.num_bytes, seconds[OURS]))
    return Row(work.name, seconds, versus, "; ".join(notes))


def print_kernels(work: Work, contender: str, calls: int = 8) -> None:
    """The device's time in each kernel. PyTorch's profiler sees JAX's kernels too."""
    run = queued(work.makers[contender]()[0], calls)
    run()
    with torch.profiler.profile() as profile:
        run()
    print(f"\n### {work.name}: {contender}\n\n| kernel | launches a call | microseconds a call |")
    print("| --- | --- | --- |")
    for kernel in profile.key_averages():
        if microseconds := kernel.self_device_time_total:
            name = kernel.key.replace("jsparse::cuda::", "")[:60]
            print(f"| {name} | {kernel.count / calls:g} | {microseconds / calls:.1f} |")
