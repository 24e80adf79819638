"""What is known about some subjects at a landmark, and nothing later."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from pymc_jm.data.cohort import Cohort, Scenario, rows_of
from pymc_jm.data.follow_up import ROUNDING, Spells
from pymc_jm.data.process import EventProcess, entry_times
from pymc_jm.data.reading import Tables, check_columns, timed_visits
from pymc_jm.data.tables import MARKER, Table, joined_by_marker, refuse_lookalikes
from pymc_jm.errors import DataError
from pymc_jm.formulas.expressions import column_names, evaluate
from pymc_jm.formulas.options import check_choice
from pymc_jm.model.hazard.events import EventModel
from pymc_jm.model.slips import warn_if_far_outside
from pymc_jm.model.specification import Specification


@dataclass(frozen=True)
class Histories:
    """A cohort, whose `end` is each subject's landmark, and its time at risk until then."""

    cohort: Cohort
    spells: dict[str, Spells]
    process: EventProcess

    @classmethod
    def fitted(cls, spec: Specification) -> Self:
        """The fitted subjects, with all their measurements and their outcomes."""
        return cls(spec.cohort, dict(spec.spells), spec.process)

    @property
    def ids(self) -> pd.Index:
        return self.cohort.subjects.ids

    @property
    def entry(self) -> np.ndarray:
        return entry_times(self.spells, len(self.ids))

    def state(self, time: np.ndarray) -> np.ndarray:
        return self.process.state_at(self.spells, np.arange(len(self.ids)), time)

    def take(self, chosen: np.ndarray, ids: pd.Index | None = None) -> Self:
        """Some subjects, by position; with new `ids` they may repeat."""
        ids = self.ids[chosen] if ids is None else ids

        def taken(table: Table) -> tuple[Table, np.ndarray]:
            rows, subject = rows_of(table.subject, chosen)
            return replace(table[rows], subject=subject, ids=ids), rows

        spells = {}
        for name, own in self.spells.items():
            table, rows = taken(own.rows)
            spells[name] = replace(own[rows], rows=table)
        subjects, visits = taken(self.cohort.subjects)[0], taken(self.cohort.visits)[0]
        cohort = Cohort(subjects, visits, self.cohort.time, self.cohort.end[chosen])
        return replace(self, cohort=cohort, spells=spells)

    def at(self, landmark: np.ndarray) -> Self:
        """Known to have reached no ending by the landmark, with no later rows."""
        visits, subjects = self.cohort.visits, self.cohort.subjects
        visits = visits[self.cohort.visit_times <= landmark[visits.subject]]
        spells = {name: own[own.start <= landmark[own.subject]] for name, own in self.spells.items()}
        known = self.process.known_at(spells, subjects, landmark)
        return replace(self, cohort=Cohort(subjects, visits, self.cohort.time, landmark), spells=known)

    def steps(self, event: EventModel, start: np.ndarray, stop: np.ndarray) -> Spells:
        """(subjects, steps) intervals, each with the covariates and clock of the spell in force."""
        subjects = self.cohort.subjects
        subject = np.repeat(subjects.subject, start.shape[1])
        return event.kind.steps(self.spells[event.name], subjects, subject, start.ravel(), stop.ravel())

    def under(
        self, scenario: Mapping[str, Any], spec: Specification, start: np.ndarray, since: float
    ) -> Self:
        """With covariates set to the scenario's values from each subject's `start`; see `Scenario`."""
        values = {}
        for column, value in scenario.items():
            check_choice("covariate in `scenario`:", column, spec.covariates)
            values[column] = per_subject(value, self.ids, f"`scenario[{column!r}]`")
        if not values:
            return self
        return replace(self, cohort=replace(self.cohort, scenario=Scenario(values, start, since)))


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


def landmarks(value: Any, ids: pd.Index, spec: Specification, extrapolate: bool = False) -> np.ndarray:
    times = per_subject(value, ids, "`landmark`")
    if times.dtype.kind not in "iuf":
        raise DataError("`landmark` must be a number, on the time scale of the fit.")
    times = spec.within_follow_up(times, "`landmark`", extrapolate)
    if times.min() < spec.time_zero * (1 - ROUNDING):
        raise DataError(
            f"The landmark {times.min():g} is before entry for every fitted subject. The data say "
            f"nothing about hazards before {spec.time_zero:g}, so choose a later landmark."
        )
    return times


def _unless_empty(table: Any) -> Any:
    return table if table is not None and len(table) else None


class NewTables(Tables):
    """Users' tables of new subjects, read in the roles that their columns had in the fit."""

    def __init__(self, spec: Specification, visits: Any, subjects: Any, intervals: Any) -> None:
        self.spec = spec
        self._responses = responses = [c for m in spec.markers.values() for c in m.response_columns]
        is_shared = MARKER in spec.cohort.visits.frame and len(set(responses)) < len(responses)
        if isinstance(visits, Mapping):
            visits = joined_by_marker(visits, spec.markers, spec.subject)
        elif visits is not None and is_shared:
            raise DataError("Markers share a column, so pass `visits` as a dict with a table for each.")
        transitions = spec.process.transitions
        fitted_to_rows = [name for name, event in spec.events.items() if event.options.data is not None]
        if not isinstance(intervals, Mapping):
            if transitions:
                raise DataError("Pass `intervals` as a dict, with each transition's rows by its name.")
            intervals = dict.fromkeys(fitted_to_rows, intervals)
        for name in intervals:
            check_choice("event in `intervals`:", name, spec.events)
        given = {name: _unless_empty(intervals.get(name)) for name in fitted_to_rows}
        if lacking := [name for name in given if given[name] is None and name not in transitions]:
            raise DataError(f"{lacking[0]!r} was fitted to intervals, so pass theirs as `intervals=`.")
        fitted = spec.cohort.subjects
        super().__init__(_unless_empty(visits), subjects, given, spec.subject, fitted.optional)
        for column in fitted.frame:
            self.copy_to_subjects(column, transitions)

    def _subjects(self, columns: list[str]) -> Table:
        table = self.by_subject(columns)
        table.require(columns)
        return table

    def _rows(self, event: EventModel, columns: list[str]) -> Table:
        if event.options.data is None:
            return self._subjects(columns)
        if (table := self.intervals(event.name)) is None:  # nobody is at risk of this transition
            return replace(event.spells.rows[np.arange(0)], ids=self.ids)
        check_columns(event.formula.text, columns, [table])
        return table.cleaned(columns)

    def outcomes(self) -> tuple[dict[str, Spells], np.ndarray]:
        """Each event's spells, and each subject's end of follow-up."""
        events = self.spec.events.values()
        spells = {e.name: e.kind.read(self._rows(e, e.formula.outcome)) for e in events}
        for name, own in spells.items():
            fitted = self.spec.seen[f"{name} data"]
            for column, labels in own.rows.frame.select_dtypes("category").items():
                known = fitted[column].unique().tolist()
                if not labels.isin(known).all():
                    both = pd.Series([*known, *labels.unique()])
                    refuse_lookalikes(both, f"Column {column!r}, with the fit's,", is_factor=True)
                own.rows.refuse(
                    ~labels.isin(known) & ~own.happened.any(),
                    f"Nobody has event {name!r}, and {column!r} has labels other than {known}",
                    "Use the labels of the fit.",
                )
        return spells, self.spec.process.end_of_follow_up(spells, self._subjects([]))

    def _visits(self, landmark: np.ndarray) -> Table:
        fitted = self.spec.seen["visits"]
        time = self.spec.cohort.time
        table = self.raw.get("visits")
        columns = [column for column in fitted if column != MARKER]
        if table is None or columns == [time]:  # the second, if a model of events alone reads no visits
            table = replace(self.spec.cohort.visits[np.arange(0)], ids=self.ids)
        if MARKER in table.frame:  # a marker with no rows yet brings no columns
            every = table.frame.columns.union(sorted(set(self._responses)))
            table = table.with_frame(table.frame.reindex(columns=every))
        check_columns("the model", columns, [table])
        times = table.cleaned([time]).frame[time]
        # Later rows go before any check, so that nothing in them can matter.
        table = table[~(pd.to_numeric(times, errors="coerce").to_numpy(float) > landmark[table.subject])]
        visits = timed_visits(table.cleaned([*columns, MARKER]), time, [], landmark, drop_late=True)[0]
        warn_if_far_outside(visits, fitted.drop(columns=[time, MARKER], errors="ignore"))
        return visits

    def until(self, landmark: np.ndarray) -> Histories:
        """Every subject's rows up to its landmark. The outcome columns need not exist."""
        spec = self.spec
        subjects = self._subjects(list(spec.cohort.subjects.frame))
        warn_if_far_outside(subjects, spec.seen["subjects"])
        spells = {name: self._known_spells(event, landmark) for name, event in spec.events.items()}
        spec.process.check_paths(spells, subjects)
        cohort = Cohort(subjects, self._visits(landmark), spec.cohort.time, landmark)
        return Histories(cohort, spells, spec.process)

    def _known_spells(self, event: EventModel, landmark: np.ndarray) -> Spells:
        name, formula = event.name, event.formula
        entry = formula.start or "0"
        until = None if event.options.data is None else formula.stop  # else it is an outcome
        status = [] if name in self.spec.process.terminal else column_names(formula.status)
        others = *event.cohort_columns, self.spec.cohort.time
        covariates = [column for column in formula.predictors if column not in others]
        rows = self._rows(event, [*column_names(entry, until), *status, *covariates])
        start = rows.numbers(evaluate(entry, rows.frame), entry)
        stop = evaluate(until, rows.frame).to_numpy(float) if until else start
        own = Spells(rows, start, stop, np.zeros(len(start), dtype=bool)).in_order()
        own = own[own.start <= landmark[own.subject]]
        own.rows.require(covariates)
        warn_if_far_outside(own.rows, self.spec.seen[f"{name} data"][covariates])
        is_wrong = (own.start > own.stop) | ~own.is_last & ~(own.stop <= np.roll(own.start, -1))
        own.rows.refuse(is_wrong, f"The intervals of {name!r} overlap or lack an end", "Correct them.")
        if status and (is_over := own.stop <= landmark[own.subject]).any():
            own.rows[is_over].require(status)
            own.happened[is_over] = event.kind.read_status(own.rows[is_over])
        return event.kind.with_clock(own.censored_at(landmark))
