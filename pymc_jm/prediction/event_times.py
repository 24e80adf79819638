"""Drawing censoring and event times."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy import stats
from scipy.optimize.elementwise import find_root

from pymc_jm.data.cohort import Cohort, rows_of
from pymc_jm.data.follow_up import Spells, joined
from pymc_jm.errors import FormulaError
from pymc_jm.model.hazard.events import EventModel
from pymc_jm.model.specification import Specification
from pymc_jm.prediction.curves import Exposure, Values
from pymc_jm.prediction.histories import Histories

MAX_EVENTS = 500  # of one subject
MAX_REDRAWS = 10_000


def draw_prior_effects(values: Values, count: int, rng: np.random.Generator) -> np.ndarray:
    sd = values["random_sd"]
    return sd * rng.multivariate_normal(np.zeros(len(sd)), values["random_corr"], count)


class NewEffects:
    """Random effects for new subjects like some others."""

    def __init__(self, spec: Specification, batch: Histories) -> None:
        self._count = len(batch.ids)
        early = {
            spec.events[name]: own.before_entry()
            for name, own in batch.spells.items()
            if spec.from_origin
        }
        self._before_entry = [
            (own.subject, Exposure(event, batch.cohort, own, spec.refinement))
            for event, own in early.items()
        ]

    def at_entry(self, values: Values, rng: np.random.Generator) -> np.ndarray:
        """If the effects are defined at the origin, those of subjects who survive until they enter."""
        b, is_lost = np.empty((self._count, len(values["random_sd"]))), np.ones(self._count, dtype=bool)
        for _ in range(MAX_REDRAWS):
            b[is_lost] = draw_prior_effects(values, self._count, rng)[is_lost]
            exposure = sum(
                np.bincount(who, part(values, b), self._count) for who, part in self._before_entry
            )
            if not (is_lost := is_lost & (exposure > rng.exponential(size=self._count))).any():
                return b
        raise FormulaError("At these values, almost nobody survives until entry. Lower the hazard.")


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
    cut = spells.between(spells.start, np.minimum(spells.stop, end[spells.subject]))
    return cut[(cut.stop > cut.start) | (cut.is_first & (cut.stop == cut.start))]


def draw_event_times(
    event: EventModel,
    cohort: Cohort,
    spells: Spells,
    values: Values,
    b: np.ndarray,
    rng: np.random.Generator,
    refinement: int,
) -> np.ndarray:
    """When each subject's cumulative hazard reaches a unit exponential; infinity if it never does."""

    def cumulative_hazard(own: Spells) -> np.ndarray:
        return np.bincount(own.subject, Exposure(event, cohort, own, refinement)(values, b), len(b))

    threshold = rng.exponential(size=len(b))
    fails = np.flatnonzero(cumulative_hazard(spells) > threshold)

    def excess(time: np.ndarray, subject: np.ndarray) -> np.ndarray:
        subject, end = subject.astype(int), np.zeros(len(b))
        end[subject] = time
        own = until(spells[rows_of(spells.subject, subject)[0]], end)
        reached = cumulative_hazard(own)[subject]
        return np.log1p(np.minimum(reached, 1e300)) - np.log1p(threshold[subject])

    times = np.full(len(b), np.inf)
    if len(fails):
        bracket = np.zeros(len(fails)), cohort.end[fails]
        times[fails] = find_root(excess, bracket, args=(fails,), tolerances={"xrtol": 1e-7}).x
    return times


def draw_paths(
    spec: Specification,
    batch: Histories,
    at_risk: Mapping[str, Spells],
    values: Values,
    b: np.ndarray,
    rng: np.random.Generator,
) -> dict[str, Spells]:
    """Some events' spells, one event after another, until an ending or the cohort's `end`."""
    process, end = spec.process, batch.cohort.end
    now, state, pieces = batch.entry, batch.state(batch.entry), []
    to = np.array([process.moves[name][1] for name in at_risk])
    for _ in range(MAX_EVENTS):
        rows = {}
        for name, own in at_risk.items():
            since = np.maximum(own.start, now[own.subject])
            own = replace(own, start=since, origin=None if own.origin is None else now[own.subject])
            rows[name] = until(
                own[(state[own.subject] == process.moves[name][0]) & (since <= own.stop)], end
            )
        times = [
            draw_event_times(spec.events[name], batch.cohort, own, values, b, rng, spec.refinement)
            for name, own in rows.items()
        ]
        now, first = np.min(times, axis=0), np.argmin(times, axis=0)
        ended = [until(own, now) for own in rows.values()]
        pieces.append([
            replace(own, happened=(first[own.subject] == k) & (own.stop == now[own.subject]))
            for k, own in enumerate(ended)
        ])  # fmt: skip
        state = np.where(np.isfinite(now), to[first], -1)
        if not np.isin(state, [process.moves[name][0] for name in at_risk]).any():
            return dict(zip(at_risk, map(joined, zip(*pieces, strict=True)), strict=True))
    raise FormulaError(f"At these values, a subject has over {MAX_EVENTS} events. Lower the hazard.")
