"""Hazard ratios that one coefficient does not give: per SD or other unit, and along a curve."""

import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from pymc_jm.data.cohort import SubjectTimes
from pymc_jm.errors import DataError, FormulaError
from pymc_jm.formulas.expressions import columns_of
from pymc_jm.formulas.options import check_choice
from pymc_jm.model.built import BuiltModel
from pymc_jm.model.hazard.associations import Feature, ResidualSD
from pymc_jm.model.hazard.events import EventModel
from pymc_jm.prediction.histories import Histories
from pymc_jm.prediction.marginal.population import like
from pymc_jm.prediction.predictor import Predictor, Quantities

type Array = np.ndarray
type Per = str | Mapping[str, float | str] | None

SAMPLE_DRAWS, SAMPLE_SUBJECTS, SAMPLE_TIMES = 100, 2000, 5  # for the spread of the associations
POINTS = 100  # of a curve


def feature_sample(built: BuiltModel, idata: xr.DataTree) -> dict[Feature, Array]:
    """Each feature at evenly spaced times of each subject's follow-up, given all the subject's data."""
    spec = built.for_result(idata).spec
    terms = [term for event in spec.events.values() for term in event.terms]
    features = list(dict.fromkeys(feature for term in terms for feature in term.features))
    if not features:
        return {}
    count = min(len(spec.ids), SAMPLE_SUBJECTS)
    subjects = Histories.fitted(spec).take(np.arange(count) * len(spec.ids) // count)
    shares = (np.arange(SAMPLE_TIMES) + 0.5) / SAMPLE_TIMES

    def prepare(batch: Histories, chosen: Array) -> Quantities:
        times = (batch.entry[:, None] + np.outer(batch.cohort.end - batch.entry, shares)).ravel()
        at = SubjectTimes(batch.cohort, np.arange(len(chosen)).repeat(SAMPLE_TIMES), times, times)
        arrays = {feature: feature.arrays(at) for feature in features}
        return lambda values, b: {
            "all": np.stack([f(values, b, own).reshape(len(b), -1) for f, own in arrays.items()], -1)
        }

    # A table or a figure must not change from one call to the next, so the seed is fixed.
    predictor = Predictor(built, idata, SAMPLE_DRAWS, random_seed=0, progressbar=False)
    sample = predictor.stacked(subjects, prepare)["all"]
    return dict(zip(features, sample.reshape(-1, len(features)).T, strict=True))


def _at_baseline(event: EventModel) -> pd.DataFrame:
    """The hazard's columns in each subject's first row."""
    return event.rows.frame[np.diff(event.rows.subject, prepend=-1) != 0].reset_index(drop=True)


def _covariate_factors(event: EventModel, column: int) -> list[str]:
    """Those whose product is a column of the design."""
    term = next(term for term, columns in event.design.spec.term_indices.items() if column in columns)
    names = [factor.expr for factor in term.factors]
    return [n for n in names if n in event.design.factors and n not in event.formula.placeholders]


def _covariate_sd(event: EventModel, time: str, name: str) -> float:
    """1 for time, a factor, or a covariate with two values: their contrasts are kept."""
    tree = event.design.factors[name]
    _, encoding = event.design.spec.encoder_state.get(name, (None, None))
    values = event.design.part(tree, event.rows.frame)
    if encoding or time in columns_of(tree) or len(np.unique(values)) <= 2:
        return 1.0
    at_baseline = event.design.part(tree, _at_baseline(event))
    return float((at_baseline if np.ptp(at_baseline) else values).std(ddof=1))


def units(built: BuiltModel, idata: xr.DataTree, per: Per) -> dict[tuple[str, str], float] | None:
    """By event and term, the change that its hazard ratio is for: the product of its factors' units."""
    if per is None:
        return None
    if not isinstance(per, Mapping):
        check_choice("`per`", per, ["sd"])
    spec = built.for_result(idata).spec
    sample = cache(partial(feature_sample, built, idata))
    sds: dict[tuple[str, str], dict[str, Callable[[], float]]] = {}
    for name, event in spec.events.items():
        columns = {event.design.labels[j]: j for j in event.covariates}
        for label, j in (columns | {term.label: term.column for term in event.terms}).items():
            sd = partial(_covariate_sd, event, spec.cohort.time)
            sds[name, label] = {factor: partial(sd, factor) for factor in _covariate_factors(event, j)}
        for term in event.terms:
            for own in term.factors:
                sds[name, term.label][own.label] = partial(lambda f: float(f(sample()).std()), own)
    factors = list(dict.fromkeys(factor for own in sds.values() for factor in own))
    given = per if isinstance(per, Mapping) else dict.fromkeys(factors, "sd")
    for factor, unit in given.items():
        check_choice("term in `per`:", factor, factors)
        if unit != "sd" and not (isinstance(unit, Real) and math.isfinite(unit) and unit):
            raise FormulaError(f"The unit of {factor!r} must be 'sd' or a number other than 0.")
    return {
        row: math.prod(sd() if given.get(f) == "sd" else float(given.get(f, 1)) for f, sd in own.items())
        for row, own in sds.items()
    }


class _Variable(NamedTuple):
    """Something that a hazard reads: an association's feature, or else a covariate."""

    sample: pd.Series
    columns: list[int]  # of the design, in the terms that hold it
    is_linear: bool
    feature: Feature | None = None

    @property
    def is_factor(self) -> bool:
        return self.sample.dtype == "category" or self.sample.nunique() <= 2

    @property
    def typical(self) -> Any:
        return self.sample.sort_values().iloc[0 if self.is_factor else len(self.sample) // 2]


def _variables(event: EventModel, time: str, sample: Mapping[Feature, Array]) -> dict[str, _Variable]:
    found = {}
    labels: dict[Feature, str] = {f: f.association.label for f in event.associations.of_trajectories}
    labels |= {f.features[0]: f.label for term in event.terms for f in term.factors if not f.function}
    for feature, label in labels.items():
        if terms := [term for term in event.terms if feature in term.features]:
            is_linear = all(
                own.label == label for term in terms for own in term.factors if feature in own.features
            )
            values = np.exp(sample[feature]) if isinstance(feature, ResidualSD) else sample[feature]
            found[label] = _Variable(
                pd.Series(values, name=label), [t.column for t in terms], is_linear, feature
            )
    for name in event.formula.predictors:
        holding = [label for label, tree in event.design.factors.items() if name in columns_of(tree)]
        if holding and name != time:
            every = range(len(event.design.labels))
            columns = [j for j in every if set(holding) & set(_covariate_factors(event, j))]
            values, first = event.rows.frame[name], _at_baseline(event)[name]
            is_linear = [label.strip("`") for label in holding] == [name]
            found[name] = _Variable(first if first.nunique() > 1 else values, columns, is_linear)
    return found


def _terms(
    event: EventModel,
    time: str,
    times: Array,
    variables: Mapping[str, _Variable],
    settings: Mapping[str, Array],
) -> Array:
    """(row, coefficient): what gamma and then alpha multiply, with each variable at its settings."""
    frame = (
        event.rows.frame.iloc[np.zeros(len(times), int)].reset_index(drop=True).assign(**{time: times})
    )
    features: dict[Feature, Array] = {
        f: np.zeros(len(times)) for f in event.associations.effects.values()
    }
    for name, variable in variables.items():
        values = like(variable.sample, settings[name])
        if variable.feature is None:
            frame[name] = values
        else:
            features[variable.feature] = (
                np.log(values) if isinstance(variable.feature, ResidualSD) else values
            )
    design = event.design(frame)
    return np.column_stack(
        [design[:, event.covariates], *(t(features) * design[:, t.column] for t in event.terms)]
    )


def _default_values(variable: _Variable, reference: Any, is_timed: bool) -> Array:
    if variable.is_factor:
        levels = variable.sample.drop_duplicates().sort_values().to_numpy()
        return levels[levels != reference]
    if is_timed and variable.is_linear:
        return np.array([reference + 1])
    low, high = variable.sample.quantile([0.025, 0.975])
    return np.linspace(low, high, POINTS)


def _default_times(event: EventModel, is_timed: bool, values: int) -> Array:
    if not is_timed:
        return np.median(event.spells.event_times, keepdims=True)
    if values == POINTS:
        return np.unique(np.quantile(event.spells.event_times, [0.25, 0.5, 0.75]))
    return np.linspace(event.spells.start.min(), event.spells.stop.max(), POINTS + 1)[1:]


def hazard_ratio(
    built: BuiltModel,
    idata: xr.DataTree,
    term: str,
    name: str | None,
    values: ArrayLike | None,
    reference: Any,
    times: ArrayLike | None,
    scenario: Mapping[str, Any],
    extrapolate: bool = False,
) -> xr.DataArray:
    spec, posterior = built.for_result(idata).spec, idata["posterior"].to_dataset()
    spec.require("events", "A hazard ratio")
    time = spec.cohort.time
    if name is None and len(spec.events) == 1:
        (name,) = spec.events
    check_choice("`event`", name, spec.events)
    event = spec.events[str(name)]
    variables = _variables(event, time, feature_sample(built, idata))
    check_choice(f"covariate or association of {name!r}:", term, variables)
    if term in event.formula.strata:
        raise FormulaError(f"{term!r} has strata of its own, so compare their `baseline_hazard`.")
    for other in scenario:
        check_choice("term in `scenario`:", other, [label for label in variables if label != term])
    variable = variables[term]
    trees = [event.design.factors[f] for j in variable.columns for f in _covariate_factors(event, j)]
    is_timed = any(time in columns_of(tree) for tree in trees)
    reference = variable.typical if reference is None else reference
    like(variable.sample, np.array([reference]))
    values = _default_values(variable, reference, is_timed) if values is None else np.atleast_1d(values)
    times = _default_times(event, is_timed, len(values)) if times is None else times
    times = spec.within_follow_up(times, "`times`", extrapolate, reads_hazards=False)
    held = {label: scenario.get(label, own.typical) for label, own in variables.items() if label != term}

    def terms(settings: Array, **changed: Any) -> Array:
        rows = len(settings) * len(times)
        every = {label: np.full(rows, value) for label, value in (held | changed).items()}
        every[term] = settings.repeat(len(times))
        with np.errstate(all="ignore"):
            found = _terms(event, time, np.tile(times, len(settings)), variables, every)
        return found.reshape(len(settings), len(times), -1)

    def contrast(**changed: Any) -> Array:
        return terms(values, **changed) - terms(np.array([reference]), **changed)

    if not np.isfinite(found := contrast()).all():
        raise DataError(f"The hazard is undefined at some of those values of {term!r}.")
    highest = {label: variables[label].sample.sort_values().iloc[-1] for label in held}
    lowest = {label: variables[label].sample.sort_values().iloc[0] for label in held}
    modifiers = [
        m for m in held if not np.allclose(contrast(**{m: highest[m]}), contrast(**{m: lowest[m]}))
    ]
    parts = [posterior[p.name].transpose("chain", "draw", ...).to_numpy() for p in event.coefficients]
    ratios = np.exp(np.einsum("cdk,vtk->cdvt", np.concatenate(parts, axis=-1), found))
    coords = {"chain": posterior["chain"], "draw": posterior["draw"], "value": values, "time": times}
    is_per_unit = (
        variable.is_linear and not variable.is_factor and np.array_equal(values, [reference + 1])
    )
    against = "per unit" if is_per_unit else f"against {_short(reference)}"
    attrs = {"event": name, "term": term, "against": against, "changes_over_time": int(is_timed)}
    attrs["at"] = ", ".join(f"{label} = {_short(held[label])}" for label in modifiers)
    result = xr.DataArray(ratios, coords, list(coords), "hazard_ratio", attrs)
    return spec.marked(result.to_dataset())["hazard_ratio"] if extrapolate else result


def _short(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
