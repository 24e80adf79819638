"""Drawing censoring and event times."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import stats
from scipy.optimize.elementwise import find_root

from pymc_jm.data.cohort import rows_of
from pymc_jm.data.follow_up import Spells, joined
from pymc_jm.errors import FormulaError
from pymc_jm.model.specification import Specification
from pymc_jm.model.terms import exposure_data, log_survival
from pymc_jm.prediction.curves import Values
from pymc_jm.prediction.histories import Histories

MAX_EVENTS = 500  # of one subject
MAX_REDRAWS = 10_000


def draw_prior_effects(values: Values, count: int, rng: np.random.Generator) -> np.ndarray:
    if "random_sd" not in values:  # a model of events alone
        return np.zeros((count, 0))
    sd = values["random_sd"]
    return sd * rng.multivariate_normal(np.zeros(len(sd)), values["random_corr"], count)


class NewEffects:
    """Random effects for new subjects like some others."""

    def __init__(self, spec: Specification, batch: Histories) -> None:
        self._spec = spec
        self._count = len(batch.ids)
        early = {name: own.before_entry() for name, own in batch.spells.items() if spec.from_origin}
        self._before_entry = exposure_data(spec, batch.cohort, early, spec.refinement)

    def at_entry(self, values: Values, rng: np.random.Generator) -> np.ndarray:
        """If the effects are defined at the origin, those of subjects who survive until they enter."""
        b = np.empty((self._count, len(self._spec.effect_labels)))
        is_lost = np.ones(self._count, dtype=bool)
        for _ in range(MAX_REDRAWS):
            b[is_lost] = draw_prior_effects(values, self._count, rng)[is_lost]
            exposure = -log_survival(self._spec, values, b, self._before_entry)
            is_lost &= exposure > rng.exponential(size=self._count)
            if not is_lost.any():
                return b
        raise FormulaError("At these values, almost nobody survives until entry. Lower the hazard.")


def draw_censoring(spec: Specification, chosen: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Chosen subjects' censoring times: their own, or a later one from the reverse Kaplan-Meier."""
    entry, end = spec.entry, spec.cohort.end
    had_event = spec.cause >= 0
    length = end - entry
    curve = stats.ecdf(stats.CensoredData(uncensored=length[~had_event], right=length[had_event])).sf
    level = curve.evaluate(length[chosen]) * rng.random(len(chosen))
    later = np.append(curve.quantiles, np.inf)[np.searchsorted(-curve.probabilities, -level)]
    later = np.clip(entry[chosen] + later, end[chosen], end.max())
    return np.where(had_event[chosen], later, end[chosen])


def until(spells: Spells, end: np.ndarray) -> Spells:
    """Spells cut at each subject's `end`, with no events."""
    cut = spells.between(spells.start, np.minimum(spells.stop, end[spells.subject]))
    return cut[(cut.stop > cut.start) | (cut.is_first & (cut.stop == cut.start))]


def draw_event_times(
    exposure: Callable[[Spells], np.ndarray], spells: Spells, last: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """When each subject's cumulative hazard reaches a unit exponential; infinity if not by `last`."""
    count = len(last)
    threshold = rng.exponential(size=count)
    fails = np.flatnonzero(exposure(spells) > threshold)

    def excess(time: np.ndarray, subject: np.ndarray) -> np.ndarray:
        subject = subject.astype(int)
        end = np.zeros(count)
        end[subject] = time
        own = until(spells[rows_of(spells.subject, subject)[0]], end)
        reached = exposure(own)[subject]
        return np.log1p(np.minimum(reached, 1e300)) - np.log1p(threshold[subject])

    times = np.full(count, np.inf)
    if len(fails):
        bracket = np.zeros(len(fails)), last[fails]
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
    process = spec.process
    end = batch.cohort.end
    now = batch.entry
    state = batch.state(batch.entry)
    pieces = []
    to = np.array([process.moves[name][1] for name in at_risk])

    def exposure(name: str, spells: Spells) -> np.ndarray:
        data = exposure_data(spec, batch.cohort, {name: spells}, spec.refinement)
        return -log_survival(spec, values, b, data)

    for _ in range(MAX_EVENTS):
        rows = {}
        for name, own in at_risk.items():
            since = np.maximum(own.start, now[own.subject])
            own = replace(own, start=since, origin=None if own.origin is None else now[own.subject])
            is_in_state = state[own.subject] == process.moves[name][0]
            rows[name] = until(own[is_in_state & (since <= own.stop)], end)
        times = [draw_event_times(partial(exposure, name), own, end, rng) for name, own in rows.items()]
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
