"""Each association as a linear function of a predictor's parameters and random effects."""

import math
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np
import pandas as pd

from pymc_jm.data.breaks import Breaks
from pymc_jm.data.cohort import Cohort, keys
from pymc_jm.data.nodes import cut, gauss_legendre
from pymc_jm.errors import FormulaError
from pymc_jm.formulas.syntax import Association
from pymc_jm.model.longitudinal.predictors import LinearPredictor

MAX_HALF_LIVES = 200  # in the follow-up
RATES = "slope", "acceleration", "change"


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
    breaks = predictor.breaks(cohort, time.max(initial=0))  # it also refuses a factor of time

    def at(times: np.ndarray) -> np.ndarray:
        return predictor.design(cohort, subject, times, held_at)

    if association.kind in ("value", "sd") or not len(time):
        return at(time)

    def stencil(step: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """The middle and step of a difference that crosses no break."""
        start, stop = breaks.around(subject, time)
        step = np.minimum(step, (stop - start) / 4)
        return time.clip(start + 1.5 * step, stop - 1.5 * step), step

    if association.kind == "change":
        held_then = np.maximum(held_at - association.window, 0)
        return at(time) - predictor.design(cohort, subject, since, held_then)
    if association.kind == "slope":
        middle, step = stencil(1e-5 * np.maximum(time, 1e-2 * predictor.span))
        before, after = middle - step, middle + step
        return (at(after) - at(before)) / (after - before)[:, None]
    if association.kind == "acceleration":
        middle, step = stencil(1e-3 * predictor.span)
        before, after = at(middle - step), at(middle + step)
        bend = before - 2 * at(middle) + after
        is_noise = np.abs(bend) < 1e-13 * np.abs([before, after]).sum(0)
        return np.where(is_noise, 0, bend) / step[:, None] ** 2
    if predictor.span > MAX_HALF_LIVES * association.half_life:
        raise FormulaError(f"In {association.label}, so short a half-life is just the value. Use that.")
    rate = np.log(2) / association.half_life
    both = _integral(predictor, cohort, np.tile(subject, 2), np.r_[time, since], rate, breaks)
    area = np.subtract(*np.split(both, 2)) * np.exp(-rate * time)[:, None]
    if association.kind == "area":
        return area
    is_point = time == since
    average = area / np.where(is_point, 1, time - since)[:, None]
    average[is_point] = predictor.design(cohort, subject[is_point], time[is_point], held_at[is_point])
    return average


def _integral(
    predictor: LinearPredictor,
    cohort: Cohort,
    subject: np.ndarray,
    time: np.ndarray,
    rate: float,
    breaks: Breaks,
) -> np.ndarray:
    """Of the design times exp(rate t), from 0 to each time, as running sums over short pieces."""
    wanted = keys(subject, time)
    reach = pd.Series(time).groupby(subject).max()
    grid = np.linspace(0, predictor.span, 25 + int(rate * predictor.span))
    owner, own, common = reach.index.to_numpy(), np.r_[wanted, breaks.own], np.r_[grid, breaks.common]
    source, start, stop = cut(owner, np.zeros(len(reach)), reach.to_numpy(), own, common)
    owner = owner[source]
    pieces = np.zeros((len(owner), predictor.matrix.shape[1]))
    for nodes, weights in zip(*gauss_legendre(start, stop, 3), strict=True):
        design = predictor.design(cohort, owner, nodes, nodes)
        pieces += (weights * np.exp(rate * nodes))[:, None] * design
    totals = np.vstack([pd.DataFrame(pieces).groupby(owner).cumsum(), np.zeros(pieces.shape[1])])
    return totals[np.where(time > 0, np.searchsorted(keys(owner, stop), wanted), -1)]


def association_breaks(
    association: Association, predictor: LinearPredictor, cohort: Cohort, last: float
) -> Breaks:
    """Where the association is not smooth."""
    delays = [d for d in (association.lag, association.lag + association.window) if d < math.inf]
    breaks = reduce(or_, map(predictor.breaks(cohort, last).later, delays))
    if association.half_life == math.inf:
        return breaks
    return breaks | breaks.later(4 * association.half_life)  # where the weights have settled


class Size(NamedTuple):
    """Roughly, of an association."""

    mean: float
    spread: float  # over subjects and times
    between: float  # subjects at one time, which is what a baseline hazard cannot stand in for


def rough_size(predictor: LinearPredictor, design: np.ndarray, is_event: np.ndarray) -> Size:
    """From the association's design at the ends of the stretches at risk."""
    rough, count = predictor.variation, predictor.x.shape[1]
    fixed = design[:, :count] @ rough.beta
    z = design[is_event, count : count + len(predictor.effects)]
    random = float(np.sqrt(np.vdot(z @ rough.covariance, z) / len(z)))
    spread = float(np.hypot(random, fixed.std())) or 1.0  # one that never varies is refused later
    return Size(float(fixed.mean()), spread, random or spread)


def typical_levels(
    association: Association, predictor: LinearPredictor, time: np.ndarray, rate: float
) -> np.ndarray:
    """At each time, given the typical `rate` of those associations that are rates of change."""
    if association.kind == "area":
        longest = min(association.window, association.half_life / np.log(2))
        return predictor.level * np.clip(time - association.lag, 0, longest)
    return np.full_like(time, rate if association.kind in RATES else predictor.level)
