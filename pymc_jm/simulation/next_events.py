"""The time of each subject's next event: when its cumulative hazard reaches a unit exponential."""

from collections.abc import Mapping

import numpy as np
from scipy.optimize.elementwise import find_root

from pymc_jm.data.cohort import NO_KEYS, Cohort, keys, rows_of
from pymc_jm.data.follow_up import Spells
from pymc_jm.data.nodes import cut
from pymc_jm.data.process import entry_times, last_times
from pymc_jm.model.specification import Specification
from pymc_jm.model.terms import exposure_data, log_survival
from pymc_jm.prediction.curves import Exposure, Values
from pymc_jm.prediction.dynamic import time_grid
from pymc_jm.simulation.paths import AtRisk, NextTimes, until

type Array = np.ndarray

CERTAIN = 1e4  # an exposure that nobody outlasts, and that leaves a running sum its digits


def exact_times(
    spec: Specification, cohort: Cohort, values: Values, b: Array, rng: np.random.Generator
) -> NextTimes:
    """By root finding, which lays out the hazard integral anew at each trial."""
    count = len(b)

    def next_times(name: str, spells: Spells) -> Array:
        def exposure(spells: Spells) -> Array:
            data = exposure_data(spec, cohort, {name: spells}, spec.refinement)
            return -log_survival(spec, values, b, data)

        def excess(time: Array, subject: Array) -> Array:
            subject = subject.astype(int)
            end = np.zeros(count)
            end[subject] = time
            reached = exposure(until(spells[rows_of(spells.subject, subject)[0]], end))[subject]
            return np.log1p(np.minimum(reached, 1e300)) - np.log1p(threshold[subject])

        threshold = rng.exponential(size=count)
        times = np.full(count, np.inf)
        if len(fails := np.flatnonzero(exposure(spells) > threshold)):
            bracket = np.zeros(len(fails)), last_times({name: spells}, count)[fails]
            times[fails] = find_root(excess, bracket, args=(fails,), tolerances={"xrtol": 1e-7}).x
        return times

    return next_times


class SteppedHazards:
    """Exposures over a prediction's steps, laid out once for all draws, and even within each step."""

    def __init__(self, spec: Specification, at_risk: AtRisk, end: Array) -> None:
        self._spec, self._cohort = spec, at_risk.histories.cohort
        self._grid = time_grid(spec, end.max(keepdims=True), np.inf)
        # A clock that restarts needs a new layout after each event.
        self._layouts = {
            name: self._layout(name, until(own, end))
            for name, own in at_risk.spells.items()
            if own.origin is None
        }

    def _layout(self, name: str, spells: Spells) -> tuple[Spells, Exposure]:
        own, common = NO_KEYS, self._grid
        if spells.origin is not None:
            own = keys(spells.subject, spells.origin + (common - common[0])[:, None]).ravel()
            common = np.zeros(0)
        source, start, stop = cut(spells.subject, spells.start, spells.stop, own, common)
        steps = spells[source].between(start, stop)
        return steps, Exposure(self._spec.events[name], self._cohort, steps, self._spec.refinement)

    def at(self, values: Values, b: Array, rng: np.random.Generator) -> NextTimes:
        exposures = {name: exposure(values, b) for name, (_, exposure) in self._layouts.items()}

        def next_times(name: str, spells: Spells) -> Array:
            if name in exposures:
                steps, exposure = self._layouts[name][0], exposures[name]
            else:
                steps, of_steps = self._layout(name, spells)
                exposure = of_steps(values, b)
            first, last = (f({name: spells}, len(b)) for f in (entry_times, last_times))
            return _first_passage(steps, exposure, first, last, rng.exponential(size=len(b)))

        return next_times


def _first_passage(steps: Spells, exposure: Array, first: Array, last: Array, threshold: Array) -> Array:
    """When each subject's exposure from `first` on reaches its threshold; infinity if after `last`."""
    rate = np.fmin(exposure, CERTAIN) / (steps.stop - steps.start)
    start = np.maximum(steps.start, first[steps.subject])
    total = np.r_[0, np.cumsum(rate * (steps.stop - start).clip(0))]
    everyone = np.arange(len(first))
    level = total[np.searchsorted(steps.subject, everyone)] + threshold
    step = np.searchsorted(total[1:], level)
    fails = np.flatnonzero(np.append(steps.subject, -1)[step] == everyone)
    step = step[fails]
    times = np.full(len(first), np.inf)
    times[fails] = np.minimum(start[step] + (level[fails] - total[step]) / rate[step], steps.stop[step])
    return np.where(times <= last, times, np.inf)


def replayed(events: Mapping[str, Array], count: int) -> NextTimes:
    """Of events that were drawn before, as sorted keys by name."""

    def next_times(name: str, spells: Spells) -> Array:
        first, last = (f({name: spells}, count) for f in (entry_times, last_times))
        subject, time = events[name].real.astype(int), events[name].imag
        is_inside = (first[subject] < time) & (time <= last[subject])
        times = np.full(count, np.inf)
        np.minimum.at(times, subject[is_inside], time[is_inside])
        return times

    return next_times
