"""The effect of a treatment on a population, by the g-formula, and its parts (Pearl, 2001)."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.integrate import cumulative_trapezoid

from pymc_jm.data.follow_up import Spells
from pymc_jm.errors import DataError, FormulaError
from pymc_jm.formulas.expressions import column_names
from pymc_jm.model.hazard.events import EventModel
from pymc_jm.model.specification import Specification
from pymc_jm.prediction.histories import Histories
from pymc_jm.prediction.marginal import survival
from pymc_jm.prediction.marginal.groups import Grouping, Levels, groups_of, levels_of
from pymc_jm.prediction.marginal.means import averages, marker_sums, warn_of_lost_means
from pymc_jm.prediction.marginal.population import Population, Sums, assigned, like, tables_of
from pymc_jm.prediction.predictor import Predictor
from pymc_jm.reports.notes import with_note
from pymc_jm.reports.summary import check_probability

type Array = np.ndarray
type Row = tuple[str, str, Any, Array]  # quantity, marker or event, level, (chain, draw, time)

ANY_ENDING = "(any)"  # no event's name has brackets
INSTANT = 1e-6  # of the follow-up: a hazard at a time is the rate over so short a step
NOTE = (
    "Against {column} = {reference}, on the same subjects. A marker's difference is had nobody died or "
    "dropped out. The effects are causal if {column} was randomised, or the formulas hold all its "
    "confounders. The indirect part runs through the markers, and the direct part is the rest. That "
    "split also assumes that the formulas hold every common cause of markers and events, and that "
    "{column} affects none of those."
)


@dataclass(frozen=True)
class Crossed(Histories):
    """Subjects whose hazards have `column` at `level`, while their markers keep the cohort's value."""

    column: str
    level: Any

    def steps(self, event: EventModel, start: Array, stop: Array) -> Spells:
        steps = super().steps(event, start, stop)
        example = next(table.frame for table in tables_of(self) if self.column in table.frame)
        values = like(example[self.column], np.full(len(steps.stop), self.level))
        frame = steps.rows.frame.assign(**{self.column: values})
        return replace(steps, rows=steps.rows.with_frame(frame))


def _refuse_changing(spec: Specification, treatment: str, scenario: Mapping[str, Any]) -> None:
    """Holding such a covariate still would hide whatever the treatment does through it."""
    formulas = [marker.formula for marker in spec.markers.values()]
    in_terms = {column for formula in formulas for side in formula.sides for column in side.columns}
    in_terms.update(*(event.formula.predictors for event in spec.events.values()))
    of_measuring = {c for formula in formulas for c in column_names(*formula.by_row.values())} - in_terms
    tables = tables_of(Histories.fitted(spec))
    for column in dict.fromkeys([treatment, *spec.covariates]):
        if column != treatment and (column in scenario or column in of_measuring):
            continue
        values = pd.concat([t.frame[column].set_axis(t.subject) for t in tables if column in t.frame])
        counts = values.groupby(level=0).nunique()
        if len(changed := spec.ids[counts.index[counts > 1]]):
            remedy = (
                "Refit with the arm that was assigned at baseline."
                if column == treatment
                else f"Leave it out, make it a marker or a function of {spec.cohort.time!r}, or fix it "
                f"for everyone with `scenario={{{column!r}: ...}}`."
            )
            raise DataError(
                f"{column!r} changes after baseline in {len(changed)} subjects, such as "
                f"{changed.tolist()[:5]}, and the model does not say what course it would take under "
                f"another treatment. {remedy}"
            )


class _Trial:
    """Every arm given to the same subjects, with the same effects."""

    def __init__(self, spec: Specification, column: str, levels: list[Any], times: Array) -> None:
        self.spec, self.column, self.levels, self.times = spec, column, levels, times
        instant = INSTANT * spec.cohort.last
        just_after = np.maximum(times, spec.time_zero + instant)
        self.ends, steps = survival.step_ends(spec, np.r_[times, just_after, just_after - instant])
        self.at_times, self.after, self.before = np.split(steps, 3)

    def _markers(self, name: str, level: Any, batch: Histories, weights: Array) -> Sums:
        treated = assigned(batch, {self.column: level})
        return marker_sums(self.spec, name, self.times, "everyone", treated, weights)

    def _events(self, direct: Any, of_markers: Any, batch: Histories, weights: Array) -> Sums:
        treated = assigned(batch, {self.column: of_markers})
        crossed = Crossed(**vars(treated), column=self.column, level=direct)
        return survival.event_sums(self.spec, self.ends, crossed, weights)

    def rows(self, population: Population) -> Iterator[Row]:
        reference, *others = self.levels
        summands: dict[tuple, Any] = {
            ("marker", name, level): partial(self._markers, name, level)
            for name in self.spec.markers
            for level in self.levels
        }
        if self.spec.events:
            pairs = [(level, level) for level in self.levels] + [(own, reference) for own in others]
            summands |= {("events", *pair): partial(self._events, *pair) for pair in pairs}
        sums = population.sums(summands)
        for name in self.spec.markers:
            control, *arms = (averages(sums["marker", name, level]) for level in self.levels)
            for level, arm in zip(others, arms, strict=True):
                mean, median = (arm[scale] - control[scale] for scale in ("mean", "median"))
                warn_of_lost_means(name, mean, median, self.times)
                yield "marker_difference", name, level, mean
                yield "marker_median_difference", name, level, median
        measures = {key[1:]: self._measures(own) for key, own in sums.items() if key[0] == "events"}
        for level in others if measures else ():
            keys = (reference, reference), (level, reference), (level, level)
            yield from self._contrasts(level, *(measures[key] for key in keys))

    def _measures(self, sums: Mapping[str, Array]) -> dict[str, Array]:
        """What each quantity compares, as (chain, draw, any ending and then each event, time)."""
        curves = survival.product_limit(sums, self.spec.process)
        risk = np.concatenate([1 - curves["survival"][..., None, :], curves["risk"]], axis=-2)
        time_lost = cumulative_trapezoid(risk, self.ends, initial=0)
        exposure = survival.hazard_increments(sums).cumsum(axis=-1)
        return {
            "risk_difference": risk[..., self.at_times],
            "risk_ratio": risk[..., self.at_times],
            "hazard_ratio": exposure[..., self.after] - exposure[..., self.before],
            "cumulative_hazard_ratio": exposure[..., self.at_times],
            "restricted_mean_difference": -time_lost[..., self.at_times],
        }

    def _contrasts(self, level: Any, control: dict, crossed: dict, treated: dict) -> Iterator[Row]:
        events = dict(enumerate(self.spec.events, start=1))
        if len(self.spec.process.terminal) > 1:
            events[0] = ANY_ENDING
        parts = {"": (treated, control), "direct_": (crossed, control), "indirect_": (treated, crossed)}
        for part, (new, old) in parts.items():
            for quantity in control:
                compare = np.divide if quantity.endswith("ratio") else np.subtract
                contrast = compare(new[quantity], old[quantity])
                for k, name in events.items():
                    yield part + quantity, name, level, contrast[:, :, k]


def _summary(draws: Array, is_ratio: bool, ci_prob: float) -> Array:
    """A ratio's mean is geometric, so that its parts multiply to it, and swapping arms inverts it."""
    draws = draws.reshape(-1, draws.shape[-1])
    mean = np.exp(np.log(draws).mean(axis=0)) if is_ratio else draws.mean(axis=0)
    limits = np.quantile(draws, [0.5 - ci_prob / 2, 0.5 + ci_prob / 2], axis=0)
    return np.c_[mean, draws.std(axis=0), limits.T]


def treatment_effect(
    predictor: Predictor,
    treatment: Levels,
    times: ArrayLike,
    subgroups: Grouping,
    scenario: Mapping[str, Any],
    ci_prob: float,
) -> pd.DataFrame:
    spec = predictor.spec
    check_probability(ci_prob)
    column, levels = levels_of(predictor.built, treatment, "`treatment`")
    if len(levels) < 2 or column in scenario:
        raise FormulaError(f"Give {column!r} two values or more in `treatment`, and none in `scenario`.")
    _refuse_changing(spec, column, scenario)
    times = np.unique(spec.within_follow_up(times, "`times`", predictor.extrapolate))
    if times.min() < spec.time_zero:
        raise DataError(f"Nobody entered before {spec.time_zero:g}, so choose later `times`.")
    groups, trial = groups_of(predictor.built, subgroups), _Trial(spec, column, levels, times)
    labels, numbers = [], []
    with np.errstate(all="ignore"):  # a ratio of risks at time 0 is NaN
        for group, members in groups.members.items():
            population = Population(predictor, members, {**scenario, column: levels[0]})
            for quantity, name, level, draws in trial.rows(population):
                labels += [(quantity, name, level, time, group) for time in times]
                numbers.append(_summary(draws, quantity.endswith("ratio"), ci_prob))
    keys = pd.DataFrame(labels, columns=["quantity", "outcome", "level", "time", "subgroup"])
    table = _in_order(np.vstack(numbers), keys if groups.name else keys.drop(columns="subgroup"))
    if predictor.extrapolate:
        table["extrapolated"] = spec.is_extrapolated(table.index.get_level_values("time").to_numpy())
    return with_note(table, NOTE.format(column=column, reference=levels[0]))


def _in_order(numbers: Array, keys: pd.DataFrame) -> pd.DataFrame:
    """Labels are coded as they first appear, so the index is both in our order and sorted for `.loc`."""
    codes, labels = zip(*(column.factorize() for _, column in keys.items()), strict=True)
    index = pd.MultiIndex(labels, codes, names=list(keys))
    return pd.DataFrame(numbers, index, ["mean", "sd", "lower", "upper"]).iloc[np.lexsort(codes[::-1])]
