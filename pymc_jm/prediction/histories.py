"""What is known about some subjects at a landmark, and nothing later."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from pymc_jm.data.cohort import Cohort, Scenario, keys, rows_of
from pymc_jm.data.course import Course, entry_times, last_times
from pymc_jm.data.follow_up import (
    ROUNDING,
    Spells,
    joined,
    read_spells,
    read_status,
)
from pymc_jm.data.reading import (
    check_columns,
    linked_tables,
    subjects_of_long_table,
    timed_visits,
    with_transitions_columns,
)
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
    course: Course

    @classmethod
    def fitted(cls, spec: Specification) -> Self:
        """The fitted subjects, with all their measurements and their outcomes."""
        return cls(spec.cohort, {name: event.spells for name, event in spec.events.items()}, spec.course)

    @property
    def ids(self) -> pd.Index:
        return self.cohort.subjects.ids

    @property
    def entry(self) -> np.ndarray:
        return entry_times(self.spells, len(self.ids))

    def state(self, time: np.ndarray) -> np.ndarray:
        return self.course.state_at(self.spells, np.arange(len(self.ids)), time)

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
        cohort = self.cohort
        subjects, visits = taken(cohort.subjects)[0], taken(cohort.visits)[0]
        return replace(
            self, cohort=Cohort(subjects, visits, cohort.time, cohort.end[chosen]), spells=spells
        )

    def at(self, landmark: np.ndarray) -> Self:
        """Known to have reached no ending by the landmark, with no later rows."""
        visits, subjects = self.cohort.visits, self.cohort.subjects
        visits = visits[self.cohort.visit_times <= landmark[visits.subject]]
        spells = {name: own[own.start <= landmark[own.subject]] for name, own in self.spells.items()}
        for needed in (
            [spells] if self.course.is_multistate else [{name: own} for name, own in spells.items()]
        ):
            subjects.refuse(
                np.isinf(entry_times(needed, len(landmark))),
                "The landmark is before entry",
                "Choose a later one, or leave those subjects out.",
            )
        for name, own in spells.items():
            limit = landmark[own.subject]
            if not self.course.has_history(name):
                # The last spell runs to the landmark whatever its recorded end, which is an outcome.
                spells[name] = own.between(own.start, np.where(own.is_last, limit, own.stop))
                continue
            happened = own.happened & (own.stop <= limit) & (name not in self.course.terminal)
            spells[name] = replace(own, stop=np.fmin(own.stop, limit), happened=happened, earliest=None)
        known = replace(self, cohort=Cohort(subjects, visits, self.cohort.time, landmark), spells=spells)
        return replace(known, spells={name: known._continued(name) for name in spells})

    def _continued(self, name: str) -> Spells:
        """With one more spell, from the last that is known to the landmark."""
        own, landmark = self.spells[name], self.cohort.end
        if self.course.is_multistate:
            is_at_risk = self.state(landmark) == self.course.moves[name][0]
            start = last_times(self.spells, len(landmark))
            return joined(
                [
                    own,
                    self.stays(
                        name, np.flatnonzero(is_at_risk), start[is_at_risk], landmark[is_at_risk]
                    ),
                ]
            )
        if name not in self.course.recurrent:
            return own
        last = own[own.is_last]
        whole = joined([own, last.between(last.stop, landmark)])
        return whole if own.origin is None else whole.restarting()

    def stays(self, name: str, subject: np.ndarray, start: np.ndarray, stop: np.ndarray) -> Spells:
        """Event-free intervals of a transition, with any covariates of each subject's last row."""
        own, rows = self.spells[name], self.cohort.subjects[subject]
        columns = [column for column in self.course.predictors[name] if column in own.rows.frame]
        frame = rows.frame[[]]
        if columns:
            self.cohort.subjects.refuse(
                np.isin(self.cohort.subjects.subject, np.setdiff1d(subject, own.subject)),
                f"{columns} of transition {name!r} will only be known once its state is entered,",
                "Leave those subjects out, or use covariates that are known of everyone.",
            )
            frame = own.rows[np.searchsorted(own.subject, subject, "right") - 1].frame[columns]
        return Spells(rows.with_frame(frame), start, stop, np.zeros(len(stop), dtype=bool))

    def steps(self, event: EventModel, start: np.ndarray, stop: np.ndarray) -> Spells:
        """(subjects, steps) intervals, each with the covariates and clock of the spell in force."""
        own, subjects = self.spells[event.name], self.cohort.subjects
        subject, start, stop = np.repeat(subjects.subject, start.shape[1]), start.ravel(), stop.ravel()
        if self.course.is_multistate:
            return self.stays(event.name, subject, start, stop)
        problem = f"There is no interval at risk of {event.name!r}"
        subjects.refuse(~np.isin(subjects.subject, own.subject), problem, "Leave those subjects out.")
        latest = np.searchsorted(keys(own.subject, own.start), keys(subject, start), "right") - 1
        steps = own[np.maximum(latest, np.searchsorted(own.subject, subject))].between(start, stop)
        return steps if steps.origin is None else replace(steps, origin=np.minimum(steps.origin, start))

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


def landmarks(value: Any, ids: pd.Index, spec: Specification) -> np.ndarray:
    times = per_subject(value, ids, "`landmark`")
    if times.dtype.kind not in "iuf":
        raise DataError("`landmark` must be a number, on the time scale of the fit.")
    times = spec.within_follow_up(times, "`landmark`")
    if times.min() < spec.time_zero * (1 - ROUNDING):
        raise DataError(
            f"The landmark {times.min():g} is before entry for every fitted subject. The data say "
            f"nothing about hazards before {spec.time_zero:g}, so choose a later landmark."
        )
    return times


class NewTables:
    """Users' tables of new subjects, read in the roles that their columns had in the fit."""

    def __init__(self, spec: Specification, visits: Any, subjects: Any, intervals: Any) -> None:
        self.spec = spec
        self._responses = responses = [
            column for marker in spec.markers.values() for column in marker.response_columns
        ]
        if isinstance(visits, Mapping):
            visits = joined_by_marker(visits, spec.markers, spec.subject)
        elif (
            visits is not None
            and MARKER in spec.cohort.visits.frame
            and len(set(responses)) < len(responses)
        ):
            raise DataError("Markers share a column, so pass `visits` as a dict with a table for each.")
        tables = {"visits": visits, "subjects": subjects}
        if spec.course.is_multistate and not isinstance(intervals, Mapping):
            raise DataError(
                "Pass `intervals` as a dict, with each transition's rows at risk by its name."
            )
        for name in intervals if isinstance(intervals, Mapping) else ():
            check_choice("event in `intervals`:", name, spec.events)
        for name, event in spec.events.items():
            own = intervals.get(name) if isinstance(intervals, Mapping) else intervals
            if event.options.data is not None and own is not None and len(own):
                tables[f"{name} data"] = own
            elif event.options.data is not None and not spec.course.is_multistate:
                raise DataError(f"{name!r} was fitted to intervals, so pass theirs as `intervals=`.")
        given = {name: table for name, table in tables.items() if table is not None}
        if visits is not None and len(visits) == 0:
            del given["visits"]
        self.raw = linked_tables(given, spec.subject, spec.cohort.subjects.optional)
        if spec.course.is_multistate:
            self.raw = with_transitions_columns(self.raw, spec.cohort.subjects.frame)
        self.ids = next(iter(self.raw.values())).ids

    def _by_subject(self, columns: list[str]) -> Table:
        listed = self.raw.get("subjects") or self.raw.get("visits")
        if listed is None:
            raise DataError("Pass the subjects' covariates, as `subjects` or in `visits`.")
        check_columns("the model", columns, [listed])
        table = listed.cleaned(columns)
        table = table if "subjects" in self.raw else subjects_of_long_table(table, columns, [])
        table.require(columns)
        return table

    def _rows(self, event: EventModel, columns: list[str]) -> Table:
        if event.options.data is None:
            return self._by_subject(columns)
        if (table := self.raw.get(f"{event.name} data")) is None:  # nobody is at risk of this transition
            return replace(event.spells.rows[np.arange(0)], ids=self.ids)
        check_columns(event.formula.text, columns, [table])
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
                if not labels.isin(known).all():
                    both = pd.Series([*known, *labels.unique()])
                    refuse_lookalikes(both, f"Column {column!r}, with the fit's,", is_factor=True)
                own.rows.refuse(
                    ~labels.isin(known) & ~own.happened.any(),
                    f"Nobody has event {name!r}, and {column!r} has labels other than {known}",
                    "Use the labels of the fit.",
                )
        return spells, self.spec.course.end_of_follow_up(spells, self._by_subject([]))

    def _visits(self, landmark: np.ndarray) -> Table:
        fitted, time = self.spec.cohort.visits.frame, self.spec.cohort.time
        table = self.raw.get("visits") or Table(
            "visits", fitted.iloc[:0], np.zeros(0, dtype=int), self.ids
        )
        columns = [column for column in fitted if column != MARKER]
        if MARKER in table.frame:  # a marker with no rows yet brings no columns
            table = table.with_frame(
                table.frame.reindex(columns=table.frame.columns.union(sorted(set(self._responses))))
            )
        check_columns("the model", columns, [table])
        times = table.cleaned([time]).frame[time]
        # Later rows go before any check, so that nothing in them can matter.
        table = table[~(pd.to_numeric(times, errors="coerce").to_numpy(float) > landmark[table.subject])]
        visits = timed_visits(table.cleaned([*columns, MARKER]), time, [], landmark, drop_late=True)[0]
        warn_if_far_outside(visits, fitted.drop(columns=[time, MARKER], errors="ignore"))
        return visits

    def until(self, landmark: np.ndarray) -> Histories:
        """Every subject's rows up to its landmark. The outcome columns need not exist."""
        spec, subjects = self.spec, self._by_subject(list(self.spec.cohort.subjects.frame))
        warn_if_far_outside(subjects, spec.cohort.subjects.frame)
        spells = {name: self._known_spells(event, landmark) for name, event in spec.events.items()}
        spec.course.check_paths(spells, subjects)
        return Histories(
            Cohort(subjects, self._visits(landmark), spec.cohort.time, landmark), spells, spec.course
        )

    def _known_spells(self, event: EventModel, landmark: np.ndarray) -> Spells:
        name, formula, course = event.name, event.formula, self.spec.course
        times = [formula.start or "0", *[formula.stop] * (event.options.data is not None)]
        status = column_names(formula.status) if name not in course.terminal else []
        covariates = [
            c for c in formula.predictors if c not in (*event.cohort_columns, self.spec.cohort.time)
        ]
        rows = self._rows(event, [*column_names(*times), *status, *covariates])
        start = rows.numbers(evaluate(times[0], rows.frame), times[0])
        stop = evaluate(times[1], rows.frame).to_numpy(float) if len(times) > 1 else start
        own = Spells(rows, start, stop, np.zeros(len(start), dtype=bool))[
            np.lexsort((start, rows.subject))
        ]
        own = own[own.start <= landmark[own.subject]]
        own.rows.require(covariates)
        warn_if_far_outside(own.rows, event.spells.rows.frame[covariates])
        is_wrong = (own.start > own.stop) | ~own.is_last & ~(own.stop <= np.roll(own.start, -1))
        own.rows.refuse(is_wrong, f"The intervals of {name!r} overlap or lack an end", "Correct them.")
        if status and (is_over := own.stop <= landmark[own.subject]).any():
            own.rows[is_over].require(status)
            own.happened[is_over] = read_status(name, formula.status, own.rows[is_over])
        own = replace(own, stop=np.fmin(own.stop, landmark[own.subject]))
        return own.restarting() if event.spells.origin is not None else own
