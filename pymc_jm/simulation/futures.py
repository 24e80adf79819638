"""One future of a trial for each posterior draw."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pymc_jm.data.cohort import keys
from pymc_jm.memory import refuse_beyond_memory
from pymc_jm.model.specification import Specification
from pymc_jm.prediction.curves import Values
from pymc_jm.prediction.event_times import NewEffects
from pymc_jm.prediction.histories import Histories
from pymc_jm.prediction.predictor import Predictor, in_batches
from pymc_jm.simulation.next_events import SteppedHazards
from pymc_jm.simulation.paths import AtRisk
from pymc_jm.simulation.trial_plan import TrialPlan

type Array = np.ndarray

RESAMPLES = 20  # of the recruits' covariates, each of which needs the hazards laid out anew


class Future(NamedTuple):
    """Of a batch of subjects, at one draw. `origin` is the date of each one's time 0."""

    at_risk: AtRisk
    is_recruited: bool
    origin: Array
    b: Array
    censoring: Array
    events: dict[str, Array]  # keys, by name

    def dates(self, name: str) -> Array:
        events = self.events[name]
        return self.origin[events.real.astype(int)] + events.imag


class _Batch:
    def __init__(
        self, spec: Specification, plan: TrialPlan, histories: Histories, enrolled: Array, is_new: bool
    ) -> None:
        self._dropout, self._is_new = plan.dropout, is_new
        self._at_risk = AtRisk.from_entry(histories) if is_new else AtRisk.from_end(histories)
        self._origin = enrolled - histories.entry
        self._last = plan.last_times(self._origin, histories.entry)
        self._hazards = SteppedHazards(spec, self._at_risk, self._last)

    def future(self, values: Values, b: Array, rng: np.random.Generator) -> Future:
        censoring = self._last
        if self._dropout:
            stays = rng.exponential(1 / self._dropout, len(b))
            censoring = np.minimum(censoring, self._at_risk.since + stays)
        spells, _ = self._at_risk.followed(censoring, self._hazards.at(values, b, rng))
        events = {name: keys(own.subject, own.stop)[own.happened] for name, own in spells.items()}
        return Future(self._at_risk, self._is_new, self._origin, b.copy(), censoring, events)


def draw_futures(predictor: Predictor, plan: TrialPlan) -> list[list[Future]]:
    """By draw and batch."""
    spec, count = predictor.spec, len(predictor.draws)
    size = 8 * count * (len(plan.continued) + len(plan.recruits.ids)) * (len(spec.effect_labels) + 5)
    refuse_beyond_memory(size, "The forecast", "Ask for fewer `draws`.")
    futures: list[list[Future]] = [[] for _ in range(count)]
    with np.errstate(all="ignore"):
        for source in _of_fitted, _of_recruits:
            for draw, future in source(predictor, plan):
                futures[draw].append(future)
    return futures


def _of_fitted(predictor: Predictor, plan: TrialPlan) -> Iterator[tuple[int, Future]]:
    """Their effects are drawn given their measurements and their outcomes so far."""
    if not len(plan.continued):
        return
    spec, enrolled = predictor.spec, plan.enrolled[plan.continued]
    continued = Histories.fitted(spec).take(plan.continued)
    effects = predictor.batches(continued, lambda histories, chosen: lambda values, b: {"b": b})
    for by_draw, (histories, chosen) in zip(effects, in_batches(continued), strict=True):
        batch = _Batch(spec, plan, histories, enrolled[chosen], is_new=False)
        for draw, (values, own) in enumerate(zip(predictor.draws, by_draw, strict=True)):
            yield draw, batch.future(values, own["b"], predictor.rng)


def _of_recruits(predictor: Predictor, plan: TrialPlan) -> Iterator[tuple[int, Future]]:
    spec, recruits, rng = predictor.spec, plan.recruits, predictor.rng
    if not len(recruits.ids):
        return
    predictor.built.refuse_added_effects("A forecast with recruits")
    count = len(predictor.draws)
    for first in range(min(RESAMPLES, count)):
        for histories, chosen in in_batches(recruits.draw(rng)):
            batch = _Batch(spec, plan, histories, recruits.dates[chosen], is_new=True)
            effects = NewEffects(spec, histories)
            for draw in range(first, count, RESAMPLES):
                values = predictor.draws[draw]
                yield draw, batch.future(values, effects.at_entry(values, rng), rng)
