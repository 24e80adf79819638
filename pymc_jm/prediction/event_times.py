"""Drawing censoring and event times."""

from dataclasses import replace

import numpy as np
from scipy import stats
from scipy.optimize.elementwise import find_root

from pymc_jm.model.cohort import Cohort, rows_of
from pymc_jm.model.events import EventModel
from pymc_jm.model.follow_up import Spells
from pymc_jm.prediction.curves import Exposure
from pymc_jm.prediction.parameters import Values


def draw_censoring(
    end: np.ndarray,
    had_event: np.ndarray,
    entry: np.ndarray,
    rng: np.random.Generator,
    chosen: np.ndarray,
) -> np.ndarray:
    """Chosen subjects' censoring times: their own, or a later one from the reverse Kaplan-Meier."""
    length = end - entry
    curve = stats.ecdf(stats.CensoredData(uncensored=length[~had_event], right=length[had_event])).sf
    level = curve.evaluate(length[chosen]) * rng.random(len(chosen))
    later = np.append(curve.quantiles, np.inf)[np.searchsorted(-curve.probabilities, -level)]
    return np.where(
        had_event[chosen], np.clip(entry[chosen] + later, end[chosen], end.max()), end[chosen]
    )


def until(spells: Spells, end: np.ndarray) -> Spells:
    """Spells cut at each subject's `end`, with no events."""
    cut = replace(
        spells, stop=np.minimum(spells.stop, end[spells.subject]), happened=spells.happened & False
    )
    return cut[
        (cut.stop > cut.start) | ((np.diff(cut.subject, prepend=-1) != 0) & (cut.stop == cut.start))
    ]


def cumulative_hazard(
    event: EventModel, cohort: Cohort, spells: Spells, values: Values, b: np.ndarray
) -> np.ndarray:
    return np.bincount(spells.subject, Exposure(event, cohort, spells)(values, b), len(b))


def draw_event_times(
    event: EventModel,
    cohort: Cohort,
    spells: Spells,
    values: Values,
    b: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """When each subject's cumulative hazard reaches a unit exponential; infinity if it never does."""
    threshold = rng.exponential(size=len(b))
    fails = np.flatnonzero(cumulative_hazard(event, cohort, spells, values, b) > threshold)

    def excess(time: np.ndarray, subject: np.ndarray) -> np.ndarray:
        subject, end = subject.astype(int), np.zeros(len(b))
        end[subject] = time
        own = until(spells[rows_of(spells.subject, subject)[0]], end)
        reached = cumulative_hazard(event, cohort, own, values, b)[subject]
        return np.log1p(np.minimum(reached, 1e300)) - np.log1p(threshold[subject])

    times = np.full(len(b), np.inf)
    if len(fails):
        bracket = np.zeros(len(fails)), cohort.end[fails]
        times[fails] = find_root(excess, bracket, args=(fails,), tolerances={"xrtol": 1e-7}).x
    return times
