"""New visit and subject tables, drawn from a model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pymc_jm.data.cohort import Cohort, keys, ranges
from pymc_jm.data.follow_up import Spells
from pymc_jm.data.process import last_times
from pymc_jm.data.tables import MARKER, Table
from pymc_jm.errors import FormulaError
from pymc_jm.formulas.expressions import evaluate
from pymc_jm.formulas.families import Bernoulli
from pymc_jm.model.hazard.events import EventModel
from pymc_jm.model.longitudinal.markers import MarkerModel
from pymc_jm.model.specification import Specification
from pymc_jm.prediction.curves import Observations, Values
from pymc_jm.prediction.event_times import NewEffects, draw_censoring
from pymc_jm.prediction.histories import Histories
from pymc_jm.simulation.inversion import as_columns, labels_for
from pymc_jm.simulation.next_events import exact_times
from pymc_jm.simulation.paths import AtRisk, NextTimes

type Array = np.ndarray

MAX_ROWS = 100_000_000


@dataclass(frozen=True)
class Simulation:
    """Simulated tables, which have the columns that the formulas read and unpack as `visits, subjects`.

    Attributes
    ----------
    visits
        A row for each visit; or a table for each marker, if the model was given those.
    subjects
        A row for each subject.
    intervals
        The rows at risk of each event that has a table of its own.
    random_effects
        Of each subject who was simulated, by id and effect.
    """

    visits: Any
    subjects: pd.DataFrame
    intervals: dict[str, pd.DataFrame]
    random_effects: pd.DataFrame

    def __iter__(self) -> Iterator[pd.DataFrame]:
        return iter((self.visits, self.subjects))


def check_design(visit_times: Any, follow_up: Any) -> None:
    if visit_times is not None and not is_finite(visit_times, ndim=1):
        raise FormulaError("`visit_times` must be a list of finite times.")
    if follow_up is not None and not (is_finite(follow_up) and follow_up > 0):
        raise FormulaError("`follow_up` must be a positive length of time.")


def is_finite(value: Any, ndim: int = 0) -> bool:
    array = np.asarray(value)
    return array.ndim == ndim and array.dtype.kind in "iuf" and bool(np.isfinite(array).all())


def simulate(
    spec: Specification,
    values: Values,
    rng: np.random.Generator,
    *,
    n_subjects: int | None,
    visit_times: Sequence[float] | None,
    follow_up: float | None,
) -> Simulation:
    if n_subjects is not None and not (isinstance(n_subjects, int | np.integer) and n_subjects > 0):
        raise FormulaError("`n_subjects` must be a positive whole number.")
    check_design(visit_times, follow_up)
    each = len(spec.cohort.visit_times) / len(spec.ids) if visit_times is None else len(visit_times)
    if (n_subjects or len(spec.ids)) * max(each, 10) > MAX_ROWS:
        raise FormulaError(f"That would take more than {MAX_ROWS:,} rows. Simulate in batches.")

    fitted = len(spec.ids)
    chosen = np.arange(fitted) if n_subjects is None else rng.integers(fitted, size=n_subjects)
    ids = spec.ids if n_subjects is None else pd.RangeIndex(1, n_subjects + 1)
    censoring = spec.entry[chosen] + follow_up if follow_up else draw_censoring(spec, chosen, rng)

    resampled = Histories.fitted(spec).take(chosen, ids)
    b = NewEffects(spec, resampled).at_entry(values, rng)
    at_risk = AtRisk.from_entry(resampled)
    next_times = exact_times(spec, resampled.cohort, values, b, rng)
    followed = Followed(spec, at_risk, censoring, next_times, visit_times)
    return Simulation(followed.visits(values, b, rng), *followed.outcomes(), effects_table(spec, ids, b))


class Followed:
    """Subjects at risk, followed until an ending or their `censoring` time."""

    def __init__(
        self,
        spec: Specification,
        at_risk: AtRisk,
        censoring: Array,
        next_times: NextTimes,
        visit_times: Sequence[float] | None,
    ) -> None:
        self._spec = spec
        drawn, end = at_risk.followed(censoring, next_times)
        cohort = replace(at_risk.histories.cohort, end=censoring)
        # Visits go on until an interval-censored event is seen.
        last_visit = censoring if spec.process.interval_censored else end
        self._schedule = _schedule(spec, at_risk.histories, last_visit, visit_times)
        self._spells, end = _as_inspected(spec, drawn, end, self._schedule, cohort)
        self._cohort = replace(cohort, end=end)

    def outcomes(self) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
        """The subjects' table, and the events' own."""
        rows = {name: _outcome_rows(self._spec, name, self._spells) for name in self._spec.events}
        return outcome_tables(self._spec, self._cohort, rows)

    def visits(self, values: Values, b: Array, rng: np.random.Generator) -> Any:
        return _visit_table(self._spec, self._cohort, self._schedule, values, b, rng)


def effects_table(spec: Specification, ids: pd.Index, b: Array) -> pd.DataFrame:
    return pd.DataFrame(b, index=ids.rename(spec.subject), columns=spec.effect_labels)


def _as_inspected(
    spec: Specification, drawn: dict[str, Spells], end: Array, schedule: Table, cohort: Cohort
) -> tuple[dict[str, Spells], Array]:
    """The spells and ends of follow-up, which for every event go on until one is seen."""
    seen = {n: _between_visits(drawn[n], schedule, cohort) for n in spec.process.interval_censored}
    later = np.maximum(end, last_times(seen, len(end)))
    spells = {}
    for name, own in (drawn | seen).items():
        goes_on = ~own.happened & (own.stop == end[own.subject])
        stop = np.where(goes_on, later[own.subject], own.stop)
        earliest = None if own.earliest is None else np.where(own.happened, own.earliest, stop)
        spells[name] = replace(own, stop=stop, earliest=earliest)
    return spells, later


def _between_visits(spells: Spells, schedule: Table, cohort: Cohort) -> Spells:
    """Each event as it is seen at the visits, or at a last one when the subject would be censored."""
    times = schedule.frame[cohort.time].to_numpy()
    visits = keys(schedule.subject, np.minimum(times, cohort.end[schedule.subject]))
    seen = np.unique(np.r_[visits, keys(spells.subject, spells.start), keys(spells.subject, cohort.end)])
    after = np.searchsorted(seen, keys(spells.subject, spells.stop))
    earliest, stop = (np.where(spells.happened, seen.imag[k], spells.stop) for k in (after - 1, after))
    return replace(spells, earliest=earliest, stop=stop)


def outcome_tables(
    spec: Specification, cohort: Cohort, rows: Mapping[str, Table]
) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
    """The subjects' table and the events' own, from each event's rows."""
    ids = cohort.subjects.ids
    subjects = pd.concat([pd.DataFrame({spec.subject: ids}), cohort.subjects.frame], axis=1)
    intervals = {}
    for name, own in rows.items():
        if spec.events[name].options.data is None:
            table = own.frame.set_axis(own.subject)
            subjects[list(table)] = table
        else:
            intervals[name] = own.frame.copy()
            intervals[name].insert(0, spec.subject, ids[own.subject], allow_duplicates=True)
    return subjects, intervals


def written_columns(event: EventModel, rows: Table) -> Table:
    """Among the subjects' columns, an event writes only its own outcome."""
    return rows if event.options.data is not None else rows.with_frame(rows.frame[event.formula.outcome])


def _outcome_rows(spec: Specification, name: str, drawn: dict[str, Spells]) -> Table:
    """An event's rows, with the drawn outcomes in the user's columns."""
    event, spells = spec.events[name], drawn[name]
    formula, examples = event.formula, event.spells.rows.frame
    if event.kind.has_history:
        start = formula.start or "0"
        held = pd.DataFrame(as_columns(start, spells.start, examples), index=range(len(spells.stop)))
    else:
        held = spells.rows.frame[formula.known_at_entry]
    columns = dict(held.items()) | as_columns(formula.stop, spells.stop, examples, held=held)
    if formula.earliest:
        for column in columns.keys() - set(held):
            columns[column] = np.where(spells.happened, columns[column], np.nan)
        columns |= as_columns(formula.earliest, spells.opens, examples, held=held)
    else:
        columns |= _status(spec, event, drawn, pd.DataFrame(columns))
    return spells.rows.with_frame(written_columns(event, spells.rows).frame.assign(**columns))


def _status(
    spec: Specification, event: EventModel, drawn: dict[str, Spells], times: pd.DataFrame
) -> dict[str, Any]:
    """An event's status columns, in the user's codes, which other events of its table may share."""
    names = event.status_columns
    own = drawn[event.name]
    if not names:
        return {}
    same_table = [other for other in spec.events.values() if other.options.data is event.options.data]
    sharing = [other for other in same_table if other.status_columns == names]
    outcome = np.full(len(own.stop), -1)
    for k, spells in enumerate(drawn[other.name] for other in sharing):
        events = keys(spells.subject, spells.stop)[spells.happened]
        outcome[np.isin(keys(own.subject, own.stop), events)] = k
    conditions = dict(enumerate(other.formula.status for other in sharing))
    return dict(labels_for(conditions, outcome, event.spells.rows.frame[names], times).items())


def _schedule(
    spec: Specification, batch: Histories, end: Array, visit_times: Sequence[float] | None
) -> Table:
    """Visit rows, with a column per marker that says whether it is measured there."""
    cohort = batch.cohort
    visits = cohort.visits
    everyone = np.arange(len(end))
    if visit_times is None:
        # Subjects keep their own visits, and come back at the usual interval if they now live longer.
        gaps = np.diff(spec.cohort.visit_times)[np.diff(spec.cohort.visits.subject) == 0]
        gap = np.median(gaps[gaps > 0]) if (gaps > 0).any() else np.inf
        added = np.round((end - cohort.end).clip(0) / gap).astype(int)
        number, subject = ranges(np.zeros_like(everyone), added)
        time = cohort.end[subject] + (number + 0.5) * gap
        own = {name: marker.is_measured(visits) for name, marker in spec.markers.items()}
    else:
        subject = np.repeat(everyone, len(visit_times))
        time = batch.entry[subject] + np.tile(visit_times, len(end))
        own = dict.fromkeys(spec.markers, np.zeros(len(visits.subject), dtype=bool))
    frames = [
        visits.frame.assign(**{f"{name}/measured": flags for name, flags in own.items()}),
        pd.DataFrame({cohort.time: time} | {f"{name}/measured": True for name in spec.markers}),
    ]
    frame = pd.concat(frames, ignore_index=True)
    return Table("visits", frame, np.r_[visits.subject, subject], visits.ids)


def _visit_table(
    spec: Specification, cohort: Cohort, rows: Table, values: Values, b: Array, rng: np.random.Generator
) -> pd.DataFrame | dict[str, pd.DataFrame]:
    responses = {column for marker in spec.markers.values() for column in marker.response_columns}
    used = [c for marker in spec.markers.values() for c in marker.formula.predictors]
    used += [c for event in spec.events.values() for c in event.cohort_columns]
    # In `cbind(k, failures)`, the two only give the trials, which are kept.
    counts = [c for m in spec.markers.values() if m.formula.failures for c in m.response_columns]
    responses -= set(counts).intersection(used)
    if fed_back := responses.intersection(used).intersection(cohort.visits.frame):
        raise FormulaError(
            f"{sorted(fed_back)} is both a marker and a covariate, so its simulated values would have "
            "to feed back into the model. Use value(marker) in the hazard, or copy the column."
        )
    varying = [c for c in cohort.visits.frame if c not in (*responses, cohort.time, MARKER)]
    time = rows.frame[cohort.time].to_numpy()
    is_first = rows.subject != np.r_[-1, rows.subject[:-1]]
    for column in varying:
        stand_in = cohort.history(column).at(rows.subject, time).set_axis(rows.frame.index)
        rows.frame[column] = rows.frame[column].where(rows.frame[column].notna(), stand_in)
    flags = rows.frame[[f"{name}/measured" for name in spec.markers]].to_numpy(bool)
    is_followed = time <= cohort.end[rows.subject]
    flags = flags & is_followed[:, None]
    # A first visit after the new end of follow-up moves to that end, unmeasured, to keep its covariates.
    is_first[len(cohort.visit_times) :] = False
    kept = np.flatnonzero(flags.any(axis=1) | (bool(varying) & (is_followed | is_first)))
    kept = kept[np.argsort(keys(rows.subject, time)[kept], kind="stable")]
    rows, flags = rows[kept], flags[kept]
    table = rows.frame[[cohort.time, *varying]].copy()
    table[cohort.time] = np.minimum(time[kept], cohort.end[rows.subject])
    table.insert(0, spec.subject, rows.ids[rows.subject])
    tables = {}
    for marker, measured in zip(spec.markers.values(), flags.T, strict=True):
        own = cohort.with_subject_columns(rows.with_frame(table)[measured])
        drawn = _as_recorded(marker, Observations(marker, cohort, own).draw(values, b, rng), own.frame)
        tables[marker.name] = {c: pd.Series(x).set_axis(table.index[measured]) for c, x in drawn.items()}
    if MARKER not in cohort.visits.frame:
        return table.assign(**{column: x for own in tables.values() for column, x in own.items()})
    # Rows that only record a covariate go with the first marker.
    flags[:, 0] |= ~flags.any(axis=1)
    return {name: table.assign(**tables[name])[flags[:, k]] for k, name in enumerate(tables)}


def _as_recorded(marker: MarkerModel, y: Array, rows: pd.DataFrame) -> dict:
    response, examples, levels = marker.formula.response, marker.rows.frame, marker.response_levels
    column, failures = marker.response_columns[0], marker.formula.failures
    if levels and examples[column].dtype == "category":
        return {column: pd.Categorical.from_codes(y, levels, examples[column].cat.ordered)}
    if failures and set(marker.response_columns) & set(marker.formula.predictors):
        trials = evaluate(marker.formula.by_row["trials"], rows).to_numpy()
        return as_columns(response, y, examples) | as_columns(failures, trials - y, examples)
    if isinstance(marker.family, Bernoulli):
        return dict(labels_for({1: response}, y, examples, pd.DataFrame(index=range(len(y)))).items())
    return as_columns(response, np.array(levels)[y] if levels else y, examples, marker.response_state)
