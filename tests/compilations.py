"""Counts what XLA compiles."""

import contextlib

import jax


@contextlib.contextmanager
def count_compilations():
    """Yields a list, which gets the time of each compilation."""
    times = []

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            times.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield times
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
