"""Each association as a linear function of a marker's coefficients and random effects."""

import math

import numpy as np
import pandas as pd

from pymc_jm.model.cohort import NO_KEYS, Cohort, keys
from pymc_jm.model.markers import MarkerModel
from pymc_jm.model.quadrature import cut, gauss_legendre
from pymc_jm.model.syntax import Association


def association_design(
    association: Association,
    marker: MarkerModel,
    cohort: Cohort,
    subject: np.ndarray,
    time: np.ndarray,
    held_at: np.ndarray,
) -> np.ndarray:
    """The rows that multiply (beta, b) to give a value, slope, area or average at each time."""
    time, held_at = (np.maximum(t - association.lag, 0) for t in (time, held_at))
    if association.kind == "value":
        return marker.design(cohort, subject, time, held_at)
    if association.kind == "slope":
        step = 1e-5 * np.maximum(time, 1e-3 * marker.span)
        before, after = np.maximum(time - step, 0), time + step
        rise = marker.design(cohort, subject, after, held_at) - marker.design(
            cohort, subject, before, held_at
        )
        return rise / (after - before)[:, None]
    since = np.maximum(time - association.window, 0)
    upper, lower = np.split(_integral(marker, cohort, np.tile(subject, 2), np.r_[time, since]), 2)
    if association.kind == "area":
        return upper - lower
    is_point = time == since
    average = (upper - lower) / np.where(is_point, 1, time - since)[:, None]
    average[is_point] = marker.design(cohort, subject[is_point], time[is_point], held_at[is_point])
    return average


def _integral(marker: MarkerModel, cohort: Cohort, subject: np.ndarray, time: np.ndarray) -> np.ndarray:
    """The design's integral from 0 to each time, as running sums over each subject's short pieces."""
    wanted = keys(subject, time)
    reach = pd.Series(time).groupby(subject).max()
    grid = np.linspace(0, marker.span, 25)
    breaks = np.r_[wanted, cohort.changes(marker.formula.predictors)]
    owner = reach.index.to_numpy()
    source, start, stop = cut(owner, np.zeros(len(reach)), reach.to_numpy(), breaks, grid)
    owner = owner[source]
    pieces = np.zeros((len(owner), marker.matrix.shape[1]))
    for nodes, weights in zip(*gauss_legendre(start, stop, 3), strict=True):
        pieces += weights[:, None] * marker.design(cohort, owner, nodes, nodes)
    totals = np.vstack([pd.DataFrame(pieces).groupby(owner).cumsum(), np.zeros(pieces.shape[1])])
    return totals[np.where(time > 0, np.searchsorted(keys(owner, stop), wanted), -1)]


def kinks(
    association: Association, marker: MarkerModel, cohort: Cohort
) -> tuple[np.ndarray, list[float]]:
    """Where the association is not smooth: as keys for single subjects, and as times for all."""
    if association.kind == "shared":
        return NO_KEYS, []
    delays = [d for d in (association.lag, association.lag + association.window) if d < math.inf]
    changes = cohort.changes(marker.formula.predictors)
    return np.concatenate([changes + 1j * delay for delay in delays]), delays


def rough_size(
    association: Association, marker: MarkerModel, time: np.ndarray
) -> tuple[np.ndarray, float]:
    """A typical value at each time, and a typical spread, from the raw measurements."""
    if association.kind == "slope":
        return np.zeros_like(time), marker.spread / (marker.time.std() or time.mean())
    if association.kind == "area":
        length = np.clip(time - association.lag, 0, association.window)
        return marker.level * length, marker.spread * np.sqrt(np.mean(length**2))
    return np.full_like(time, marker.level), marker.spread
