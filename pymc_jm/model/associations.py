"""Each association as a linear function of a predictor's parameters and random effects."""

import math

import numpy as np
import pandas as pd

from pymc_jm.errors import FormulaError
from pymc_jm.model.cohort import Cohort, keys
from pymc_jm.model.predictors import LinearPredictor
from pymc_jm.model.quadrature import cut, gauss_legendre
from pymc_jm.model.syntax import Association

MAX_HALF_LIVES = 200  # in the follow-up


def association_design(
    association: Association,
    predictor: LinearPredictor,
    cohort: Cohort,
    subject: np.ndarray,
    time: np.ndarray,
    held_at: np.ndarray,
) -> np.ndarray:
    """The rows that give the association at each time, as a design's rows give the value."""
    time, held_at = (np.maximum(t - association.lag, 0) for t in (time, held_at))
    since = np.maximum(time - association.window, 0)

    def at(times: np.ndarray) -> np.ndarray:
        return predictor.design(cohort, subject, times, held_at)

    if association.kind in ("value", "sd") or not len(time):
        return at(time)
    if association.kind == "change":
        held_then = np.maximum(held_at - association.window, 0)
        return at(time) - predictor.design(cohort, subject, since, held_then)
    if association.kind == "slope":
        step = 1e-5 * np.maximum(time, 1e-3 * predictor.span)
        before, after = np.maximum(time - step, 0), time + step
        return (at(after) - at(before)) / (after - before)[:, None]
    if association.kind == "acceleration":
        step = 1e-3 * predictor.span
        before, middle, after = (at(np.maximum(time, step) + k * step) for k in (-1, 0, 1))
        bend = before - 2 * middle + after
        return np.where(np.abs(bend) < 1e-13 * np.abs([before, after]).sum(0), 0, bend) / step**2
    if predictor.span > MAX_HALF_LIVES * association.half_life:
        raise FormulaError(f"In {association.label}, so short a half-life is just the value. Use that.")
    rate = np.log(2) / association.half_life
    both = _integral(predictor, cohort, np.tile(subject, 2), np.r_[time, since], rate)
    area = np.subtract(*np.split(both, 2)) * np.exp(-rate * time)[:, None]
    if association.kind == "area":
        return area
    is_point = time == since
    average = area / np.where(is_point, 1, time - since)[:, None]
    average[is_point] = predictor.design(cohort, subject[is_point], time[is_point], held_at[is_point])
    return average


def _integral(
    predictor: LinearPredictor, cohort: Cohort, subject: np.ndarray, time: np.ndarray, rate: float
) -> np.ndarray:
    """Of the design times exp(rate t), from 0 to each time, as running sums over short pieces."""
    wanted = keys(subject, time)
    reach = pd.Series(time).groupby(subject).max()
    grid = np.linspace(0, predictor.span, 25 + int(rate * predictor.span))
    breaks = np.r_[wanted, cohort.changes(predictor.terms.columns)]
    owner = reach.index.to_numpy()
    source, start, stop = cut(owner, np.zeros(len(reach)), reach.to_numpy(), breaks, grid)
    owner = owner[source]
    pieces = np.zeros((len(owner), predictor.matrix.shape[1]))
    for nodes, weights in zip(*gauss_legendre(start, stop, 3), strict=True):
        pieces += (weights * np.exp(rate * nodes))[:, None] * predictor.design(
            cohort, owner, nodes, nodes
        )
    totals = np.vstack([pd.DataFrame(pieces).groupby(owner).cumsum(), np.zeros(pieces.shape[1])])
    return totals[np.where(time > 0, np.searchsorted(keys(owner, stop), wanted), -1)]


def kinks(
    association: Association, predictor: LinearPredictor, cohort: Cohort
) -> tuple[np.ndarray, list[float]]:
    """Where the association is not smooth: as keys for single subjects, and as times for all."""
    delays = [d for d in (association.lag, association.lag + association.window) if d < math.inf]
    changes = cohort.changes(predictor.terms.columns)
    settling = [d + 4 * association.half_life for d in delays if association.half_life < math.inf]
    return np.concatenate([changes + 1j * delay for delay in delays]), delays + settling


def rough_size(
    association: Association, predictor: LinearPredictor, time: np.ndarray
) -> tuple[np.ndarray, float]:
    """A typical value at each time, and a typical spread, from the raw measurements."""
    level, spread, unit = predictor.level, predictor.spread, predictor.time.std() or time.mean()
    if association.kind == "area":
        length = np.clip(
            time - association.lag, 0, min(association.window, association.half_life / np.log(2))
        )
        return level * length, spread * np.sqrt(np.mean(length**2))
    per_spread = {
        "slope": 1 / unit,
        "acceleration": 1 / unit**2,
        "change": min(1, association.window / unit),
    }
    if association.kind in per_spread:
        return np.zeros_like(time), spread * per_spread[association.kind]
    return np.full_like(time, level), spread
