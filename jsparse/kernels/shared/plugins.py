"""Finds accelerator plugins that do not match JAX, which then falls back to the CPU."""

import re
from fnmatch import fnmatch
from importlib import metadata
from itertools import islice


def describe_mismatches() -> list[str]:
    """A sentence for each installed plugin of the wrong version, with the way to repair it."""
    jax_version, jaxlib_version = metadata.version("jax"), metadata.version("jaxlib")
    needs = {
        f"jax-{extra}-{part}": (jaxlib_version, extra)
        for extra in ("cuda12", "cuda13")
        for part in ("plugin", "pjrt")
    }
    for pinned in re.findall(r"^libtpu==([^; ]+)", "\n".join(metadata.requires("jax") or []), re.M):
        needs["libtpu"] = (pinned, "tpu")
    return [
        f"{name} is {found.version}, but this JAX needs {version} and may not use the "
        f"accelerator. Run: pip install 'jax[{extra}]=={jax_version}'"
        for name, (version, extra) in needs.items()
        for found in islice(metadata.distributions(name=name), 1)
        if not _matches(found.version, version)
    ]


def _matches(version: str, pattern: str) -> bool:
    return version == pattern.removesuffix(".*") or fnmatch(version, pattern)
