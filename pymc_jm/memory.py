"""Refusing work that would not fit in memory, before it starts."""

import psutil

from pymc_jm.errors import ModelError


def refuse_beyond_memory(size: float, work: str, remedy: str) -> None:
    """`size` is an estimate, in bytes."""
    if size > (available := psutil.virtual_memory().available):
        raise ModelError(
            f"{work} would need about {size / 1e9:.3g} GB of memory, and {available / 1e9:.3g} GB is "
            f"available. {remedy}"
        )
