"""From users' tables to a checked cohort and its intervals at risk."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from pymc_jm.data.cohort import Cohort
from pymc_jm.data.follow_up import ROUNDING, Spells
from pymc_jm.data.process import EventProcess
from pymc_jm.data.tables import MARKER, Table, as_frame, subject_ids
from pymc_jm.errors import DataError, DataWarning, FormulaError, warn
from pymc_jm.formulas.expressions import column_names, compared_labels
from pymc_jm.formulas.functions import as_text
from pymc_jm.formulas.grammar import parse
from pymc_jm.formulas.syntax import EventFormula, Formula, MarkerFormula


class Tables:
    """Users' tables, linked by subject, for a fit or a prediction.

    `raw` holds any of "visits", "subjects", and "<event> data" for each table of `intervals`.
    """

    def __init__(
        self, visits: Any, subjects: Any, intervals: Mapping, subject: str, optional: frozenset
    ) -> None:
        given = {"visits": visits, "subjects": subjects} | {f"{n} data": t for n, t in intervals.items()}
        frames = {name: as_frame(t, name, subject) for name, t in given.items() if t is not None}
        if not frames.keys() & {"visits", "subjects"}:
            raise DataError("Pass the subjects' covariates, as `subjects` or in `visits`.")
        ids = {name: subject_ids(frame, name, subject) for name, frame in frames.items()}
        if len({is_numeric_dtype(index) for index in ids.values()}) > 1:
            kinds = {name: "numbers" if is_numeric_dtype(i) else "text" for name, i in ids.items()}
            raise DataError(f"Column {subject!r} is text in one table and numbers in another: {kinds}.")
        first, *others = ids.values()
        self.ids = every = first.append(others).unique().sort_values()
        self.raw = {n: Table(n, frames[n], every.get_indexer(ids[n]), every, optional) for n in ids}
        if listed := self.raw.get("subjects"):
            repeats = ids["subjects"].duplicated(keep=False)
            remedy = "Keep one row each. For one long table, leave `subjects` out."
            listed.refuse(repeats, f"A subject's {subject!r} repeats", remedy)
            problem = f"{subject!r} is not among `subjects`"
            for table in self.raw.values():
                unknown = ~np.isin(table.subject, listed.subject)
                table.refuse(unknown, problem, "Add them there, or remove them.")
            self.raw["subjects"] = listed[np.argsort(listed.subject)]

    @property
    def listed(self) -> Table:
        """The table that holds the subjects' own columns."""
        return self.raw.get("subjects") or self.raw["visits"]

    def visits(self, time: str) -> Table:
        """With no rows, if none were given."""
        blank = self.listed.with_frame(pd.DataFrame({time: []}, dtype=float))
        return self.raw.get("visits") or replace(blank, name="visits", subject=np.arange(0))

    def intervals(self, event: str) -> Table | None:
        return self.raw.get(f"{event} data")

    def values_by_subject(self, column: str, events: Iterable[str]) -> Any:
        tables = [t for t in map(self.intervals, events) if t and column in t.frame]
        values = pd.concat([t.frame[column].set_axis(t.subject) for t in tables] or [pd.Series()])
        return values.groupby(level=0)

    def copy_to_subjects(self, column: str, events: Iterable[str]) -> None:
        """Each subject's first value in the events' rows, unless the subjects have that column."""
        first = self.values_by_subject(column, events).first()
        listed = self.listed
        if len(first) and column not in listed.frame:
            listed.frame[column] = first.reindex(listed.subject).array

    def by_subject(self, columns: Collection[str], any_of: Collection[str] = ()) -> Table:
        """A row for each subject, with the columns, and with `any_of` those that have one value each."""
        check_columns("the model", columns, [self.listed])
        table = self.listed.cleaned([*any_of, *columns])
        if "subjects" in self.raw:
            return table
        groups = table.frame.groupby(table.subject)
        varies = groups.nunique() > 1
        for column in columns:
            table.refuse(
                varies[column].reindex(table.subject),
                f"Column {column!r} varies within a subject",
                "Repeat the subject's last outcome on each row, or pass intervals as `Event(data=...)`.",
            )
        constant = [column for column in table.frame if not varies[column].any()]
        everyone = np.arange(len(self.ids))
        return replace(table, frame=groups[constant].first().reindex(everyone), subject=everyone)


def check_columns(text: str, columns: Collection[str], homes: Collection[Table]) -> None:
    """See that one of `homes` has each column."""
    for column in columns:
        if not any(column in table.frame for table in homes):
            listing = "; ".join(f"`{table.name}` has {list(table.frame.columns)}" for table in homes)
            raise FormulaError(f"Column {column!r} of {text!r} was not found: {listing}.")


def check_labels(expressions: Iterable[str], tables: Collection[Table]) -> None:
    """See that each label that a column is compared with exists. A list may have a few spare ones."""
    for text in dict.fromkeys(expressions):
        for column, labels in compared_labels(parse(text)):
            columns = [table.frame[column].dropna() for table in tables if column in table.frame]
            if all(map(is_numeric_dtype, columns)) and not any(isinstance(x, str) for x in labels):
                continue
            seen = {as_text(value) for own in columns for value in own.unique()}
            if not (seen and (absent := [x for x in labels if as_text(x) not in seen])):
                continue
            problem = (
                f"`{text}` compares column {column!r} with {', '.join(map(repr, absent))}, which "
                f"it never is: its values are {sorted(seen)[:8]}. Use those."
            )
            if len(absent) == len(labels):
                raise DataError(problem)
            warn(problem, DataWarning)


def _refuse_outcome_as_covariate(formula: Formula, events: Iterable[EventFormula], time: str) -> None:
    known = [time, *getattr(formula, "known_at_entry", [])]
    for event in events:
        outcome = set(event.outcome) - {*event.known_at_entry, *known}
        if leaked := [column for column in formula.predictors if column in outcome]:
            raise FormulaError(
                f"In {formula.text!r}, {leaked[0]!r} is part of the outcome, so the model would see the "
                f"future. For an effect that changes over time, use {time!r}, the visits' time."
            )


def _refuse_disagreement(rows: Table, subjects: Table, columns: Collection[str]) -> None:
    for column in columns:
        if column in rows.frame and column in subjects.frame:
            here, there = rows.frame[column], subjects.frame[column].to_numpy(object)[rows.subject]
            rows.refuse(
                here.notna() & (here.to_numpy(object) != there),
                f"Column {column!r} differs from its namesake in `{subjects.name}`",
                "Rename or drop the one that the formula should not use.",
            )


def _check_formulas(
    markers: Collection[MarkerFormula], events: Mapping[str, EventFormula], tables: Tables, time: str
) -> None:
    visits, listed = tables.visits(time), tables.listed
    if not markers:
        check_columns("`time`", [time], [visits])
    on_subjects = [event for name, event in events.items() if not tables.intervals(name)]
    for marker in markers:
        check_columns(marker.text, [time, *column_names(marker.response)], [visits])
        check_columns(marker.text, marker.predictors, [visits, listed])
        _refuse_outcome_as_covariate(marker, on_subjects, time)
    for name, event in events.items():
        home = tables.intervals(name) or listed
        check_columns(event.text, event.outcome, [home])
        check_columns(event.text, event.predictors, [home, listed, visits])
        _refuse_outcome_as_covariate(event, [event, *on_subjects], time)


def read_cohort(
    markers: Collection[MarkerFormula], process: EventProcess, tables: Tables, time: str, drop_late: bool
) -> tuple[Cohort, dict[str, Spells], Table]:
    """The cohort, each event's spells, and the visit rows dropped for being after follow-up."""
    events = {name: kind.formula for name, kind in process.kinds.items()}
    visits = tables.visits(time)
    for column in sorted({c for name in process.transitions for c in events[name].predictors}):
        counts = tables.values_by_subject(column, process.transitions).nunique()
        if column not in visits.frame and (counts == 1).sum() == len(tables.ids):
            tables.copy_to_subjects(column, process.transitions)
    _check_formulas(markers, events, tables, time)
    open_ends = [c for event in events.values() for c in event.may_be_missing]
    listed = tables.listed
    for column in open_ends:  # R writes an open end as missing or infinite
        listed.frame[column] = listed.frame[column].mask(listed.frame[column].isin([np.inf, -np.inf]))

    formulas: list[Formula] = [*markers, *events.values()]
    responses = [c for marker in markers for c in column_names(marker.response)]
    covariates = [c for formula in formulas for c in formula.predictors if c != time]
    outcome = [c for name, event in events.items() if not tables.intervals(name) for c in event.outcome]
    is_long = listed is visits
    visits = visits.cleaned([time, MARKER, *responses, *covariates])
    subjects = tables.by_subject(outcome, [c for c in covariates if not (is_long and c in responses)])
    if not is_long:
        _refuse_disagreement(visits, subjects, covariates)
    subjects.require(c for c in subjects.frame if c in covariates or c not in open_ends)

    spells = {}
    for name, event in events.items():
        rows = tables.intervals(name)
        own = [c for c in event.predictors if c != time]
        if rows:
            rows = rows.cleaned([*event.outcome, *own])
            rows.require(rows.frame)
            _refuse_disagreement(rows, subjects, own)
        if rows and name in process.transitions:  # everyone's columns serve those with no row too
            own = [c for c in own if c not in (*subjects.frame, *visits.frame)]
            rows = rows.with_frame(rows.frame[list(dict.fromkeys([*event.outcome, *own]))])
        spells[name] = process.kinds[name].read(rows or subjects)
    end = process.end_of_follow_up(spells, subjects) if events else np.full(len(tables.ids), np.inf)
    subjects = subjects.with_frame(subjects.frame[[c for c in subjects.frame if c in covariates]])
    varying = [time, *responses]
    varying += [c for c in [MARKER, *covariates] if c in visits.frame and c not in subjects.frame]
    visits = visits.with_frame(visits.frame[list(dict.fromkeys(varying))])
    kept, late = timed_visits(visits, time, responses, end, drop_late)
    if not events:  # then follow-up ends at the last visit
        end = np.zeros(len(end))
        np.maximum.at(end, kept.subject, kept.frame[time].to_numpy())
    return Cohort(subjects, kept, time, end), spells, late


def timed_visits(
    visits: Table, time: str, responses: list[str], end: np.ndarray, drop_late: bool
) -> tuple[Table, Table]:
    """The visit rows within follow-up, sorted, and those after it."""
    visits = visits[visits.frame.drop(columns=MARKER, errors="ignore").notna().any(axis=1).to_numpy()]
    visits.require([time])
    measured = visits.frame[responses].notna().any(axis=1).to_numpy()
    times = visits.numbers(visits.frame[time], time)
    visits = visits.with_frame(visits.frame.assign(**{time: times}))
    is_late = times > end[visits.subject] * (1 + ROUNDING)
    if not drop_late:
        visits.refuse(
            is_late & measured,
            f"A measurement's {time!r} is after the end of follow-up",
            'Check that both times have the same unit and origin, or pass `after_follow_up="drop"`.',
        )
    order = np.lexsort((times, visits.subject))
    return visits[order[~is_late[order]]], visits[is_late]
