"""From users' tables to a checked cohort and its intervals at risk."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from pymc_jm.data.cohort import Cohort
from pymc_jm.data.course import Course
from pymc_jm.data.follow_up import ROUNDING, Spells, read_spells
from pymc_jm.data.tables import MARKER, Table, as_frame, subject_ids
from pymc_jm.errors import DataError, DataWarning, FormulaError, warn
from pymc_jm.formulas.expressions import column_names, compared_labels, tested_for_missing
from pymc_jm.formulas.functions import as_text
from pymc_jm.formulas.grammar import parse
from pymc_jm.formulas.syntax import EventFormula, MarkerFormula


def linked_tables(tables: Mapping[str, Any], subject: str, optional: frozenset[str]) -> dict[str, Table]:
    frames = {name: as_frame(table, name, subject) for name, table in tables.items()}
    ids = {name: subject_ids(frame, name, subject) for name, frame in frames.items()}
    if len({is_numeric_dtype(index) for index in ids.values()}) > 1:
        kinds = {name: "numbers" if is_numeric_dtype(i) else "text" for name, i in ids.items()}
        raise DataError(f"Column {subject!r} is text in one table and numbers in another: {kinds}.")
    first, *others = ids.values()
    everyone = first.append(others).unique().sort_values()
    linked = {
        name: Table(name, frames[name], everyone.get_indexer(ids[name]), everyone, optional)
        for name in ids
    }
    if listed := linked.get("subjects"):
        remedy = "Keep one row each. For one long table, leave `subjects` out."
        listed.refuse(ids["subjects"].duplicated(keep=False), f"A subject's {subject!r} repeats", remedy)
        for table in linked.values():
            unknown = ~np.isin(table.subject, listed.subject)
            table.refuse(
                unknown, f"{subject!r} is not among `subjects`", "Add them there, or remove them."
            )
        linked["subjects"] = listed[np.argsort(listed.subject)]
    return linked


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


def _refuse_outcome_as_covariate(
    formula: MarkerFormula | EventFormula, events: Iterable[EventFormula], time: str
) -> None:
    known = [time, *getattr(formula, "known_at_entry", [])]
    for event in events:
        outcome = set(event.outcome) - {*event.known_at_entry, *known}
        if leaked := [column for column in formula.predictors if column in outcome]:
            raise FormulaError(
                f"In {formula.text!r}, {leaked[0]!r} is part of the outcome, so the model would see the "
                f"future. For an effect that changes over time, use {time!r}, the visits' time."
            )


def with_transitions_columns(raw: dict[str, Table], columns: Iterable[str]) -> dict[str, Table]:
    """The tables, with each subject's value of these columns copied from the transitions' rows."""
    home = "subjects" if "subjects" in raw else "visits"
    for column in columns:
        if home in raw and column not in raw[home].frame and len(values := _by_subject(raw, column)):
            first = values.groupby(level=0).first().reindex(raw[home].subject).array
            raw = raw | {home: raw[home].with_frame(raw[home].frame.assign(**{column: first}))}
    return raw


def _by_subject(raw: Mapping[str, Table], column: str) -> pd.Series:
    tables = [table for name, table in raw.items() if name.endswith(" data") and column in table.frame]
    return pd.concat([table.frame[column].set_axis(table.subject) for table in tables] or [pd.Series()])


def _is_constant(raw: Mapping[str, Table], column: str) -> bool:
    """Whether the transitions' rows give every subject one value, and the visits do not give it."""
    counts = _by_subject(raw, column).groupby(level=0).nunique()
    return column not in raw["visits"].frame and (counts == 1).sum() == len(raw["visits"].ids)


def subjects_of_long_table(visits: Table, outcome: Collection[str], varying: Collection[str]) -> Table:
    groups = visits.frame.groupby(visits.subject)
    varies = groups.nunique() > 1
    for column in outcome:
        visits.refuse(
            varies[column].reindex(visits.subject),
            f"Column {column!r} varies within a subject",
            "Repeat the subject's final outcome on each row, or pass intervals as `Event(data=...)`.",
        )
    constant = [c for c in visits.frame if c in outcome or (c not in varying and not varies[c].any())]
    everyone = np.arange(len(visits.ids))
    return replace(visits, frame=groups[constant].first().reindex(everyone), subject=everyone)


def _refuse_disagreement(rows: Table, subjects: Table, columns: Collection[str]) -> None:
    for column in columns:
        if column in rows.frame and column in subjects.frame:
            here, there = rows.frame[column], subjects.frame[column].to_numpy(object)[rows.subject]
            rows.refuse(
                here.notna() & (here.to_numpy(object) != there),
                f"Column {column!r} differs from its namesake in `{subjects.name}`",
                "Rename or drop the one that the formula should not use.",
            )


def read_cohort(
    markers: Mapping[str, MarkerFormula],
    events: Mapping[str, EventFormula],
    course: Course,
    tables: Mapping[str, Any],
    *,
    time: str,
    subject: str,
    drop_late: bool,
) -> tuple[Cohort, dict[str, Spells], Table]:
    """The cohort, each event's spells, and the visit rows dropped for being after follow-up.

    `tables` holds "visits", perhaps "subjects", and "<event> data" for each table of intervals.
    """
    expressions = [text for marker in markers.values() for text in marker.expressions]
    expressions += [text for event in events.values() for text in event.expressions]
    raw = linked_tables(tables, subject, tested_for_missing(expressions))
    check_labels(expressions, raw.values())
    if course.is_multistate:
        wanted = {column for event in events.values() for column in event.predictors}
        raw = with_transitions_columns(raw, sorted(c for c in wanted if _is_constant(raw, c)))
    listed = raw.get("subjects", raw["visits"])
    homes = {name: raw.get(f"{name} data", listed) for name in events}
    responses = [c for marker in markers.values() for c in column_names(marker.response)]
    on_subjects = [event for name, event in events.items() if homes[name] is listed]
    for marker in markers.values():
        check_columns(marker.text, [time, *column_names(marker.response)], [raw["visits"]])
        check_columns(marker.text, marker.predictors, [raw["visits"], listed])
        _refuse_outcome_as_covariate(marker, on_subjects, time)
    for name, event in events.items():
        check_columns(event.text, event.outcome, [homes[name]])
        check_columns(event.text, event.predictors, [homes[name], listed, raw["visits"]])
        _refuse_outcome_as_covariate(event, [event, *on_subjects], time)
        for column in event.may_be_missing:  # R writes an open end as missing or infinite
            listed.frame[column] = listed.frame[column].mask(
                listed.frame[column].isin([np.inf, -np.inf])
            )

    formulas: list[MarkerFormula | EventFormula] = [*markers.values(), *events.values()]
    covariates = [c for formula in formulas for c in formula.predictors if c != time]
    outcome = [c for name, event in events.items() if homes[name] is listed for c in event.outcome]
    if "subjects" in raw:
        visits = raw["visits"].cleaned([time, MARKER, *responses, *covariates])
        subjects = listed.cleaned([*covariates, *outcome])
        _refuse_disagreement(visits, subjects, covariates)
    else:
        visits = listed.cleaned([time, MARKER, *responses, *covariates, *outcome])
        subjects = subjects_of_long_table(visits, outcome, [time, MARKER, *responses])
    optional = [column for event in events.values() for column in event.may_be_missing]
    subjects.require(
        column for column in subjects.frame if column in covariates or column not in optional
    )

    spells = {}
    for name, event in events.items():
        rows = subjects
        if homes[name] is not listed:
            rows = homes[name].cleaned([*event.outcome, *(c for c in event.predictors if c != time)])
            rows.require(rows.frame)
            _refuse_disagreement(rows, subjects, [c for c in event.predictors if c != time])
            if course.is_multistate:  # what is known of everyone serves those with no row too
                own = [c for c in event.predictors if c not in (*subjects.frame, *visits.frame)]
                rows = rows.with_frame(rows.frame[list(dict.fromkeys([*event.outcome, *own]))])
        spells[name] = read_spells(name, event, rows)
    end = course.end_of_follow_up(spells, subjects)
    subjects = subjects.with_frame(subjects.frame[[c for c in subjects.frame if c in covariates]])
    varying = [time, *responses]
    varying += [c for c in [MARKER, *covariates] if c in visits.frame and c not in subjects.frame]
    visits = visits.with_frame(visits.frame[list(dict.fromkeys(varying))])
    kept, late = timed_visits(visits, time, responses, end, drop_late)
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
