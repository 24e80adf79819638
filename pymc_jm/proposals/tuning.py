"""Step-size adaptation and the warm-up windows."""

from typing import Any

import numpy as np


class StepSize:
    """Robbins-Monro search for the size, or one per subject, that gives an acceptance rate."""

    def __init__(self, size: Any, goal: float, largest: float = np.inf) -> None:
        self.size, self.goal, self.largest = size, goal, largest
        self.count = 0

    def update(self, acceptance: Any) -> None:
        self.count += 1
        gain = 2 / (self.count + 4) ** 0.75
        self.size = np.minimum(self.size * np.exp(gain * (acceptance - self.goal)), self.largest)


def ends_window(count: int) -> bool:
    """Whether this many warm-up moves complete a window; each is twice as long as the last."""
    return count >= 8 and count & (count - 1) == 0


def worst_autocorrelation(draws: list[np.ndarray]) -> float:
    """The largest at lag one, or 0 for too few draws. A short window's ESS is too noisy to tune by."""
    if len(draws) < 50:
        return 0.0
    correlations = 1 - (np.diff(draws, axis=0) ** 2).mean(0) / (2 * np.var(draws, axis=0))
    return float(np.nan_to_num(correlations).max(initial=-1))
