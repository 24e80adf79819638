"""Step sizes."""

from typing import Any

import numpy as np

JITTER = 0.2  # a path of fixed length can resonate with the target (Neal, 2011, section 3.2)
MAX_MEMORY = 50  # updates kept at a restart, so that a size that collapsed recovers within a window


class StepSize:
    """Robbins-Monro search for the size, or one per subject, that gives an acceptance rate."""

    def __init__(self, size: Any, goal: float, largest: float = np.inf) -> None:
        self.size, self.goal, self.largest = size, goal, largest
        self._count = 0

    def update(self, acceptance: Any) -> None:
        self._count += 1
        gain = 2 / (self._count + 4) ** 0.75  # any power from 0.5 to 1 converges
        self.size = np.minimum(self.size * np.exp(gain * (acceptance - self.goal)), self.largest)

    def restart(self) -> None:
        """Search faster again, as the target's scales have changed."""
        self._count = min(self._count // 2, MAX_MEMORY)


def jittered(size: float, rng: np.random.Generator) -> float:
    return size * (1 + JITTER * (2 * rng.random() - 1))
