"""New visit and subject tables, drawn from a model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pymc_jm.errors import FormulaError
from pymc_jm.model.cohort import Cohort, keys, ranges
from pymc_jm.model.follow_up import Spells
from pymc_jm.model.markers import MarkerModel
from pymc_jm.model.specification import Specification
from pymc_jm.model.syntax import column_names
from pymc_jm.model.tables import Table
from pymc_jm.prediction.curves import Trajectory
from pymc_jm.prediction.event_times import draw_censoring, draw_event_times, until
from pymc_jm.prediction.histories import Histories
from pymc_jm.prediction.inversion import as_columns, labels_for
from pymc_jm.prediction.parameters import Values

MAX_ROWS = 100_000_000


@dataclass(frozen=True)
class Simulation:
    """Unpacks as `visits, subjects`, with the columns that the model's formulas read."""

    visits: pd.DataFrame
    subjects: pd.DataFrame
    intervals: dict[str, pd.DataFrame]  # for each event that has a table of its own
    random_effects: pd.DataFrame

    def __iter__(self) -> Iterator[pd.DataFrame]:
        return iter((self.visits, self.subjects))


def simulate(
    spec: Specification,
    values: Values,
    rng: np.random.Generator,
    *,
    n_subjects: int | None,
    visit_times: Sequence[float] | None,
    follow_up: float | None,
) -> Simulation:
    _check_design(spec, n_subjects, visit_times, follow_up)
    fitted = len(spec.ids)
    chosen = np.arange(fitted) if n_subjects is None else rng.integers(fitted, size=n_subjects)
    ids = spec.ids if n_subjects is None else pd.RangeIndex(1, n_subjects + 1)
    everyone = Histories.fitted(spec)
    entry, had_event = everyone.entry, spec.cause >= 0
    if follow_up is None:
        censoring = draw_censoring(spec.cohort.end, had_event, entry, rng, chosen)
    else:
        censoring = entry[chosen] + follow_up

    resampled = everyone.take(chosen, ids)
    cohort = replace(resampled.cohort, end=censoring)
    sd = values["random_sd"]
    b = sd * rng.multivariate_normal(np.zeros(len(sd)), values["random_corr"], len(ids))
    at_risk, times = {}, []
    for name, event in spec.events.items():
        own = resampled.spells[name]
        goes_on = own.stop == resampled.cohort.end[own.subject]
        at_risk[name] = until(replace(own, stop=np.where(goes_on, np.inf, own.stop)), censoring)
        times.append(draw_event_times(event, cohort, at_risk[name], values, b, rng))
    cause, end = np.argmin([censoring, *times], axis=0) - 1, np.min([censoring, *times], axis=0)

    subjects, intervals = _outcome_tables(spec, cohort, at_risk, cause, end)
    schedule = _schedule(spec, cohort, chosen, entry[chosen], end, visit_times)
    visits = _visit_table(spec, replace(cohort, end=end), schedule, values, b, rng)
    effects = pd.DataFrame(b, index=ids.rename(spec.subject), columns=spec.effect_labels)
    return Simulation(visits, subjects, intervals, effects)


def _check_design(
    spec: Specification,
    n_subjects: int | None,
    visit_times: Sequence[float] | None,
    follow_up: float | None,
) -> None:
    if n_subjects is not None and not (isinstance(n_subjects, int | np.integer) and n_subjects > 0):
        raise FormulaError("`n_subjects` must be a positive whole number.")
    if visit_times is not None and not (np.ndim(visit_times) == 1 and np.isfinite(visit_times).all()):
        raise FormulaError("`visit_times` must be a list of finite times.")
    if follow_up is not None and not 0 < follow_up < np.inf:
        raise FormulaError("`follow_up` must be a positive length of time.")
    each = len(spec.cohort.visit_times) / len(spec.ids) if visit_times is None else len(visit_times)
    if (n_subjects or len(spec.ids)) * max(each, 10) > MAX_ROWS:
        raise FormulaError(f"That would take more than {MAX_ROWS:,} rows. Simulate in batches.")


def _outcome_tables(
    spec: Specification, cohort: Cohort, at_risk: dict[str, Spells], cause: np.ndarray, end: np.ndarray
) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
    ids = cohort.subjects.ids
    subjects = pd.concat([pd.DataFrame({spec.subject: ids}), cohort.subjects.frame], axis=1)
    intervals = {}
    for k, (name, event) in enumerate(spec.events.items()):
        spells, formula, examples = until(at_risk[name], end), event.formula, event.spells.rows.frame
        outcome = np.where(spells.stop == end[spells.subject], cause[spells.subject], -1)
        columns = as_columns(formula.stop, spells.stop, examples) | _status(spec, k, outcome)
        if event.options.data is None:
            table = spells.rows.frame[formula.outcome].assign(**columns).set_axis(spells.subject)
            subjects[list(table)] = table
        else:
            intervals[name] = spells.rows.frame.assign(**columns)
            intervals[name].insert(0, spec.subject, ids[spells.subject], allow_duplicates=True)
    return subjects, intervals


def _status(spec: Specification, position: int, outcome: np.ndarray) -> dict[str, pd.Series]:
    """An event's status columns, in the user's codes. Outcomes are event positions, or -1."""
    events = list(spec.events.values())
    names = column_names(events[position].formula.status)
    sharing = {k: e for k, e in enumerate(events) if column_names(e.formula.status) == names}
    examples = pd.concat([e.spells.rows.frame[names] for e in sharing.values()], ignore_index=True)
    conditions = {k: e.formula.status for k, e in sharing.items()}
    return dict(labels_for(conditions, outcome, examples).items())


def _schedule(
    spec: Specification,
    cohort: Cohort,
    chosen: np.ndarray,
    entry: np.ndarray,
    end: np.ndarray,
    visit_times: Sequence[float] | None,
) -> Table:
    """Visit rows, with a column per marker that says whether it is measured there."""
    visits, everyone = cohort.visits, np.arange(len(end))
    if visit_times is None:
        # Subjects keep their own visits, and come back at the usual interval if they now live longer.
        gaps = np.diff(spec.cohort.visit_times)[np.diff(spec.cohort.visits.subject) == 0]
        gap = np.median(gaps[gaps > 0]) if (gaps > 0).any() else np.inf
        last = spec.cohort.end[chosen]
        number, subject = ranges(
            np.zeros_like(everyone), np.round((end - last).clip(0) / gap).astype(int)
        )
        time = last[subject] + (number + 0.5) * gap
        own = {name: marker.is_measured(visits) for name, marker in spec.markers.items()}
    else:
        subject = np.repeat(everyone, len(visit_times))
        time = entry[subject] + np.tile(visit_times, len(end))
        own = dict.fromkeys(spec.markers, np.zeros(len(visits.subject), dtype=bool))
    frames = [
        visits.frame.assign(**{f"{name}/measured": flags for name, flags in own.items()}),
        pd.DataFrame({cohort.time: time} | {f"{name}/measured": True for name in spec.markers}),
    ]
    return Table(
        "visits", pd.concat(frames, ignore_index=True), np.r_[visits.subject, subject], visits.ids
    )


def _visit_table(
    spec: Specification,
    cohort: Cohort,
    rows: Table,
    values: Values,
    b: np.ndarray,
    rng: np.random.Generator,
) -> pd.DataFrame:
    responses = {column for marker in spec.markers.values() for column in marker.response_columns}
    used = [c for marker in spec.markers.values() for c in marker.formula.predictors]
    used += [c for event in spec.events.values() for c in event.cohort_columns]
    if fed_back := responses.intersection(used).intersection(cohort.visits.frame):
        raise FormulaError(
            f"{sorted(fed_back)} is both a marker and a covariate, so its simulated values would have "
            "to feed back into the model. Use value(marker) in the hazard, or copy the column."
        )
    varying = [c for c in cohort.visits.frame if c not in responses and c != cohort.time]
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
    for marker, measured in zip(spec.markers.values(), flags.T, strict=True):
        frame = cohort.with_subject_columns(rows.with_frame(table)[measured]).frame
        for column, drawn in _measure(marker, frame, rows.subject[measured], values, b, rng).items():
            table[column] = pd.Series(drawn).set_axis(table.index[measured])
    return table


def _measure(
    marker: MarkerModel,
    frame: pd.DataFrame,
    subject: np.ndarray,
    values: Values,
    b: np.ndarray,
    rng: np.random.Generator,
) -> dict:
    mean = marker.family.mean(Trajectory(marker, marker.rows_design(frame), subject)(values, b))
    y = marker.family.draw(rng, mean, *marker.sigma(values))
    response, examples = marker.formula.response, marker.rows.frame
    if marker.response_levels:
        return {marker.response_columns[0]: pd.Categorical.from_codes(y, marker.response_levels)}
    if marker.family_name == "bernoulli":
        return dict(labels_for({1: response}, y, examples).items())
    return as_columns(response, y, examples, marker.response_state)
