"""Trials simulated with NumPy alone, so that they share no code with the models fitted to them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

type Array = np.ndarray
type Curve = Callable[[Array], Array]  # of (subjects, times)

STEPS = 2000


def event_times(rng: np.random.Generator, log_hazard: Curve, start: Array, stop: Array) -> Array:
    """When the hazard from `start` on first strikes, by the midpoint rule; infinite if after `stop`."""
    width = (stop - start)[:, None] / STEPS
    middles = start[:, None] + width * (np.arange(STEPS) + 0.5)
    exposure = width * np.exp(np.minimum(log_hazard(middles) + 0 * middles, 600))
    remaining = rng.exponential(size=(len(start), 1)) - (exposure.cumsum(axis=1) - exposure)
    steps = np.clip(remaining / np.maximum(exposure, 1e-300), 0, 1).sum(axis=1)
    return np.where(remaining[:, -1] > exposure[:, -1], np.inf, start + width[:, 0] * steps)


def visit_table(times: Array, end: Array, **measurements: Any) -> pd.DataFrame:
    """From (subjects, visits) arrays, the visits up to each subject's end."""
    columns = {"id": np.arange(len(end))[:, None], "t": times} | measurements
    kept = times <= end[:, None]
    return pd.DataFrame({name: np.broadcast_to(x, times.shape)[kept] for name, x in columns.items()})
