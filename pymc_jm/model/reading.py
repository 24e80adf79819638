"""From users' tables to a checked cohort and its intervals at risk."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from pandas.api.types import is_numeric_dtype

from pymc_jm.errors import DataError, FormulaError
from pymc_jm.model.cohort import Cohort
from pymc_jm.model.course import Course
from pymc_jm.model.follow_up import ROUNDING, Spells, read_spells
from pymc_jm.model.syntax import EventFormula, MarkerFormula, column_names, compared_labels
from pymc_jm.model.tables import Table, as_frame, subject_ids


def linked_tables(tables: Mapping[str, Any], subject: str) -> dict[str, Table]:
    frames = {name: as_frame(table, name, subject) for name, table in tables.items()}
    ids = {name: subject_ids(frame, name, subject) for name, frame in frames.items()}
    if len({is_numeric_dtype(index) for index in ids.values()}) > 1:
        kinds = {name: "numbers" if is_numeric_dtype(i) else "text" for name, i in ids.items()}
        raise DataError(f"Column {subject!r} is text in one table and numbers in another: {kinds}.")
    first, *others = ids.values()
    everyone = first.append(others).unique().sort_values()
    linked = {name: Table(name, frames[name], everyone.get_indexer(ids[name]), everyone) for name in ids}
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


def check_columns(
    text: str, columns: Collection[str], tables: Collection[Table], homes: Collection[Table]
) -> None:
    """See that one of `homes` has each column, and that each label compared with one exists."""
    for column in columns:
        if not any(column in table.frame for table in homes):
            listing = "; ".join(f"`{table.name}` has {list(table.frame.columns)}" for table in homes)
            raise FormulaError(f"Column {column!r} of {text!r} was not found: {listing}.")
    for column, label in compared_labels(text):
        seen = {
            v for table in tables if column in table.frame for v in table.frame[column].dropna().unique()
        }
        if seen and label not in seen:
            raise DataError(
                f"{text!r} compares column {column!r} with {label!r}, which gives no events or no "
                f"contrast: its values are {sorted(map(str, seen))[:8]}. Use one of those."
            )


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
    return Table("visits", groups[constant].first().reindex(everyone), everyone, visits.ids)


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
    raw = linked_tables(tables, subject)
    listed = raw.get("subjects", raw["visits"])
    homes = {name: raw.get(f"{name} data", listed) for name in events}
    responses = [c for marker in markers.values() for c in column_names(marker.response)]
    for marker in markers.values():
        check_columns(marker.text, [time, *column_names(marker.response)], [], [raw["visits"]])
        check_columns(marker.text, marker.predictors, raw.values(), [raw["visits"], listed])
    for name, event in events.items():
        check_columns(event.text, event.outcome, raw.values(), [homes[name]])
        # A transition is also predicted for subjects who have no row of its table.
        sources = [homes[name]] * (not course.is_multistate) + [listed, raw["visits"]]
        check_columns(event.text, event.predictors, [], sources)
        for column in event.may_be_missing:  # R writes an open end as missing or infinite
            listed.frame[column] = listed.frame[column].mask(
                listed.frame[column].isin([np.inf, -np.inf])
            )

    formulas: list[MarkerFormula | EventFormula] = [*markers.values(), *events.values()]
    covariates = [c for formula in formulas for c in formula.predictors if c != time]
    outcome = [c for name, event in events.items() if homes[name] is listed for c in event.outcome]
    if "subjects" in raw:
        visits = raw["visits"].cleaned([time, *responses, *covariates])
        subjects = listed.cleaned([*covariates, *outcome])
        _refuse_disagreement(visits, subjects, covariates)
    else:
        visits = listed.cleaned([time, *responses, *covariates, *outcome])
        subjects = subjects_of_long_table(visits, outcome, [time, *responses])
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
            if course.is_multistate:
                rows = rows.with_frame(rows.frame[event.outcome])
        spells[name] = read_spells(name, event, rows)
    end = course.end_of_follow_up(spells, subjects)
    subjects = subjects.with_frame(subjects.frame[[c for c in subjects.frame if c in covariates]])
    varying = [time, *responses]
    varying += [c for c in covariates if c in visits.frame and c not in subjects.frame]
    visits = visits.with_frame(visits.frame[list(dict.fromkeys(varying))])
    kept, late = timed_visits(visits, time, responses, end, drop_late)
    return Cohort(subjects, kept, time, end), spells, late


def timed_visits(
    visits: Table, time: str, responses: list[str], end: np.ndarray, drop_late: bool
) -> tuple[Table, Table]:
    """The visit rows within follow-up, sorted, and those after it."""
    visits = visits[visits.frame.notna().any(axis=1).to_numpy()]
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
