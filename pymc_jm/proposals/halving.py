"""Shorter leaps where the curvature is far above its average, since a chain would stick there."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_jm.density.target import State


class Path(NamedTuple):
    start: State
    end: State
    momentum: np.ndarray  # at the end
    log_correction: float

    @property
    def error(self) -> float:
        """How far the energy is from conserved. A path and its reverse agree on this."""
        return abs(self.end.log_density - self.start.log_density + self.log_correction)


class Halved(NamedTuple):
    tries: list[Path]  # each with leaps half as long as the one before
    is_reversible: bool  # whether the way back needs as many halvings


def halve_until_stable(
    follow: Callable[[State, np.ndarray, int], Path],
    start: State,
    momentum: np.ndarray,
    tolerance: float,
    most: int,
) -> Halved:
    """`follow(start, momentum, k)` splits each leap of one path in k."""
    tries = []
    for halvings in range(most + 1):
        tries.append(path := follow(start, momentum, 2**halvings))
        if path.error < tolerance:
            break
    is_shorter_back = math.isfinite(path.end.log_density) and any(
        follow(path.end, -path.momentum, 2**k).error < tolerance for k in range(halvings)
    )
    return Halved(tries, not is_shorter_back)
