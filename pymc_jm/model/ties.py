"""Events that share a time."""

import warnings

import numpy as np

from pymc_jm.model.follow_up import ROUNDING, Spells

HEAVY_TIE = 5  # events at one time
FEW_TIMES = 12


def distinct(times: np.ndarray, longest: float) -> tuple[np.ndarray, np.ndarray]:
    """The times that differ by more than rounding error, and how often each occurs."""
    _, firsts, counts = np.unique(
        np.round(times / longest / ROUNDING), return_index=True, return_counts=True
    )
    return times[firsts], counts


def warn_if_coarse(name: str, spells: Spells) -> None:
    """A random effect can explain the gaps between such times, so the fit inflates its association."""
    times, counts = distinct(spells.stop[spells.is_exact], spells.stop.max())
    if 0 < len(times) <= FEW_TIMES and counts.mean() >= HEAVY_TIE:
        warnings.warn(
            f"The {counts.sum()} events of {name!r} fall on only {len(times)} time(s). Taken as exact, "
            "such times can inflate associations severalfold and keep chains from converging. If "
            "events were found at visits, and the model has no other event and no `data=`, write "
            "`Surv(last_free, first_seen, type='interval2')`.",
            stacklevel=3,
        )
