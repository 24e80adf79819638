"""What is known about some subjects at a landmark, and nothing later."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from pymc_jm.errors import DataError
from pymc_jm.model.cohort import Cohort, History, rows_of
from pymc_jm.model.design import evaluate
from pymc_jm.model.events import EventModel
from pymc_jm.model.follow_up import Spells, end_of_follow_up, read_spells
from pymc_jm.model.options import check_choice
from pymc_jm.model.reading import check_columns, linked_tables, subjects_of_long_table, timed_visits
from pymc_jm.model.specification import Specification
from pymc_jm.model.syntax import column_names
from pymc_jm.model.tables import Table, refuse_lookalikes


@dataclass(frozen=True)
class Histories:
    """A cohort, whose `end` is each subject's landmark, and its time at risk until then."""

    cohort: Cohort
    spells: dict[str, Spells]

    @classmethod
    def fitted(cls, spec: Specification) -> Self:
        """The fitted subjects, with all their measurements and their outcomes."""
        return cls(spec.cohort, {name: event.spells for name, event in spec.events.items()})

    @property
    def ids(self) -> pd.Index:
        return self.cohort.subjects.ids

    @property
    def entry(self) -> np.ndarray:
        return entry_times(self.spells, len(self.ids))

    def take(self, chosen: np.ndarray, ids: pd.Index | None = None) -> Self:
        """Some subjects, by position; with new `ids` they may repeat."""
        ids = self.ids[chosen] if ids is None else ids

        def taken(table: Table) -> tuple[Table, np.ndarray]:
            rows, subject = rows_of(table.subject, chosen)
            return Table(table.name, table[rows].frame, subject, ids), rows

        spells = {}
        for name, own in self.spells.items():
            table, rows = taken(own.rows)
            spells[name] = Spells(table, own.start[rows], own.stop[rows], own.happened[rows])
        cohort = self.cohort
        subjects, visits = taken(cohort.subjects)[0], taken(cohort.visits)[0]
        return type(self)(Cohort(subjects, visits, cohort.time, cohort.end[chosen]), spells)

    def at(self, landmark: np.ndarray) -> Self:
        """Known to be event-free at the landmark, with no later rows."""
        visits = self.cohort.visits
        visits = visits[self.cohort.visit_times <= landmark[visits.subject]]
        spells = {}
        for name, own in self.spells.items():
            own = own[own.start <= landmark[own.subject]]
            self.cohort.subjects.refuse(
                np.bincount(own.subject, minlength=len(landmark)) == 0,
                "The landmark is before entry",
                "Choose a later one, or leave those subjects out.",
            )
            # The last spell runs to the landmark whatever its recorded end, which is an outcome.
            stop = np.where(own.is_last, np.maximum(landmark[own.subject], own.start + 1e-12), own.stop)
            spells[name] = Spells(own.rows, own.start, stop, np.zeros(len(stop), dtype=bool))
        return type(self)(Cohort(self.cohort.subjects, visits, self.cohort.time, landmark), spells)

    def under(self, scenario: Mapping[str, Any], spec: Specification) -> Self:
        """With covariates set to the scenario's values from the landmark on."""
        cohort, spells, everyone = self.cohort, dict(self.spells), np.arange(len(self.ids))
        subjects, histories = cohort.subjects, {}
        for column, value in scenario.items():
            check_choice("covariate in `scenario`:", column, spec.covariates)
            new = per_subject(value, self.ids, f"`scenario[{column!r}]`")
            for name, own in spells.items():
                if column in own.rows.frame:
                    frame = own.rows.frame.assign(**{column: new[own.subject]})
                    spells[name] = replace(own, rows=own.rows.with_frame(frame))
            if column in subjects.frame:
                past = History(everyone, np.full(len(new), -1e300), subjects.frame[column])
                subjects = subjects.with_frame(subjects.frame.drop(columns=column))
            elif column in cohort.visits.frame:
                past = cohort.history(column)
            else:
                continue
            subject, time = np.r_[past.subject, everyone], np.r_[past.time, cohort.end]
            order = np.lexsort((time, subject))
            values = pd.Series([*past.values.tolist(), *new.tolist()])
            histories[column] = History(subject[order], time[order], values.iloc[order])
        return type(self)(replace(cohort, subjects=subjects, histories=histories), spells)


def entry_times(spells: Mapping[str, Spells], subjects: int) -> np.ndarray:
    entry = np.full(subjects, np.inf)
    for own in spells.values():
        np.minimum.at(entry, own.subject, own.start)
    return entry


def per_subject(value: Any, ids: pd.Index, what: str) -> np.ndarray:
    """One value for all, or a Series or dict by id. A bare list has no ids, and is refused."""
    if isinstance(value, Mapping | pd.Series) and pd.Series(value).index.is_unique:
        values = pd.Series(value).reindex(ids)
    elif np.isscalar(value):
        values = pd.Series(value, index=ids)
    else:
        raise DataError(f"{what} must be one value, or a Series or dict with one per subject id.")
    if values.isna().any():
        raise DataError(f"{what} has no value for subjects {ids[values.isna()].tolist()[:5]}.")
    return values.to_numpy()


def landmarks(value: Any, ids: pd.Index, spec: Specification) -> np.ndarray:
    times = per_subject(value, ids, "`landmark`")
    if times.dtype.kind not in "iuf":
        raise DataError("`landmark` must be a number, on the time scale of the fit.")
    return spec.within_follow_up(times, "`landmark`")


class NewTables:
    """Users' tables of new subjects, read in the roles that their columns had in the fit."""

    def __init__(self, spec: Specification, visits: Any, subjects: Any, intervals: Any) -> None:
        self.spec = spec
        tables = {"visits": visits, "subjects": subjects}
        for name, event in spec.events.items():
            if event.options.data is not None:
                tables[f"{name} data"] = (
                    intervals.get(name) if isinstance(intervals, Mapping) else intervals
                )
                if tables[f"{name} data"] is None:
                    raise DataError(f"{name!r} was fitted to intervals, so pass theirs as `intervals=`.")
        given = {name: table for name, table in tables.items() if table is not None}
        if visits is not None and len(visits) == 0:
            del given["visits"]
        self.raw = linked_tables(given, spec.subject)
        self.ids = next(iter(self.raw.values())).ids

    def _by_subject(self, columns: list[str]) -> Table:
        listed = self.raw.get("subjects") or self.raw.get("visits")
        if listed is None:
            raise DataError("Pass the subjects' covariates, as `subjects` or in `visits`.")
        check_columns("the model", columns, [], [listed])
        table = listed.cleaned(columns)
        table = table if "subjects" in self.raw else subjects_of_long_table(table, columns, [])
        table.require(columns)
        return table

    def _rows(self, event: EventModel, columns: list[str]) -> Table:
        if (table := self.raw.get(f"{event.name} data")) is None:
            return self._by_subject(columns)
        check_columns(event.formula.text, columns, [], [table])
        return table.cleaned(columns)

    def outcomes(self) -> tuple[dict[str, Spells], np.ndarray]:
        """Each event's spells, and each subject's end of follow-up."""
        events = self.spec.events.values()
        spells = {
            e.name: read_spells(e.name, e.formula, self._rows(e, e.formula.outcome)) for e in events
        }
        for name, own in spells.items():
            fitted = self.spec.events[name].spells.rows.frame
            for column, labels in own.rows.frame.select_dtypes("category").items():
                known = fitted[column].unique().tolist()
                refuse_lookalikes(
                    pd.Series([*known, *labels.unique()]), f"Column {column!r}, with the fit's,"
                )
                own.rows.refuse(
                    ~labels.isin(known) & ~own.happened.any(),
                    f"Nobody has event {name!r}, and {column!r} has labels other than {known}",
                    "Use the labels of the fit.",
                )
        return spells, end_of_follow_up(spells, self._by_subject([]))

    def _visits(self, landmark: np.ndarray) -> Table:
        fitted, time = self.spec.cohort.visits.frame, self.spec.cohort.time
        table = self.raw.get("visits") or Table(
            "visits", fitted.iloc[:0], np.zeros(0, dtype=int), self.ids
        )
        check_columns("the model", list(fitted), [], [table])
        times = table.cleaned([time]).frame[time]
        # Later rows go before any check, so that nothing in them can matter.
        table = table[~(pd.to_numeric(times, errors="coerce").to_numpy(float) > landmark[table.subject])]
        return timed_visits(table.cleaned(fitted), time, [], landmark, drop_late=True)[0]

    def until(self, landmark: np.ndarray) -> Histories:
        """Every subject's rows up to its landmark. The outcome columns need not exist."""
        spec, spells = self.spec, {}
        for name, event in spec.events.items():
            formula, is_intervals = event.formula, event.options.data is not None
            times = [formula.start or "0", *[formula.stop] * is_intervals]
            covariates = [
                c for c in formula.predictors if c not in event.cohort_columns and c != spec.cohort.time
            ]
            rows = self._rows(event, [*column_names(" + ".join(times)), *covariates])
            start = rows.numbers(evaluate(times[0], rows.frame), times[0])
            stop = evaluate(times[1], rows.frame).to_numpy(float) if is_intervals else start
            own = Spells(rows, start, stop, np.zeros(len(start), dtype=bool))
            own = own[np.lexsort((start, rows.subject))]
            spells[name] = own = own[own.start <= landmark[own.subject]]
            own.rows.require(covariates)
            is_wrong = ~own.is_last & ~((own.start <= own.stop) & (own.stop <= np.roll(own.start, -1)))
            own.rows.refuse(
                is_wrong, f"The intervals of {name!r} overlap or lack an end", "Correct them."
            )
        subjects = self._by_subject(list(spec.cohort.subjects.frame))
        return Histories(Cohort(subjects, self._visits(landmark), spec.cohort.time, landmark), spells)
