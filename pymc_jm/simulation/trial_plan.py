"""How a trial goes on: its calendar, who is still followed, who is yet to come, and for how long."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pymc_jm.data.follow_up import ROUNDING
from pymc_jm.data.reading import Tables, check_columns, check_labels
from pymc_jm.data.tables import Table, as_frame, joined_by_marker, subject_ids
from pymc_jm.errors import DataError, DataWarning, FormulaError, warn
from pymc_jm.formulas.expressions import column_names, evaluate, tested_for_missing
from pymc_jm.formulas.options import check_choice
from pymc_jm.model.built import BuiltModel
from pymc_jm.model.slips import warn_if_far_outside
from pymc_jm.model.specification import Specification
from pymc_jm.prediction.histories import Histories, per_subject
from pymc_jm.simulation.new_tables import check_design, is_finite

type Array = np.ndarray

ENROLLED = "enrolled"  # the column of entry dates, unless the user names another
LONG_SILENCE = 0.25  # of the trial so far, since a subject was last seen
AS_NUMBERS = "in the model's unit of time, such as `(date - first_date).dt.days / 365.25`"


class TrialPlan:
    """The checked arguments of `JointModel.forecast`.

    Attributes
    ----------
    origin
        The date of each fitted subject's time 0.
    today
        The last date in the data.
    continued
        The positions of the fitted subjects who have time at risk ahead.
    """

    def __init__(
        self,
        built: BuiltModel,
        *,
        until: float,
        enrolled: Any,
        ongoing: Any,
        recruits: Any,
        dropout: float,
        follow_up: float | None,
        visit_times: Sequence[float] | None,
    ) -> None:
        spec = built.spec
        spec.require("events", "A forecast")
        check_design(visit_times, follow_up)
        if not (is_finite(dropout) and dropout >= 0):
            raise FormulaError(f"`dropout` must be a rate per unit of time, from 0 up, not {dropout!r}.")
        self.dropout, self.visit_times = dropout, visit_times
        self._follow_up = follow_up or np.inf
        self.enrolled = spec.entry if enrolled is None else _entry_dates(built, enrolled)
        self.origin = self.enrolled - spec.entry
        self.today = float((self.origin + spec.cohort.end).max())
        self.until = self.checked_date(until, "`until`")
        is_ongoing = spec.cause < 0
        if ongoing is not None:
            is_ongoing &= _is_ongoing(built, ongoing)
        elif enrolled is not None:
            self._warn_of_silence(spec, is_ongoing)
        has_time = self.last_times(self.origin, spec.entry) > spec.cohort.end * (1 + ROUNDING)
        self.continued = np.flatnonzero(is_ongoing & has_time)
        self.recruits = Recruits(spec, recruits, enrolled, self.until)
        self._refuse_to_extend_knots(spec)

    def checked_date(self, date: Any, what: str) -> float:
        if not is_finite(date):
            raise DataError(f"{what} must be one number: a date {AS_NUMBERS}.")
        if date < self.today - ROUNDING * abs(self.today):
            raise DataError(
                f"{what} is {date:g}, but the data already reach the date {self.today:g}. It is a date "
                "on the calendar of `enrolled`, not a length of time. To end each subject's follow-up "
                "sooner, use `follow_up`."
            )
        return float(date)

    def last_times(self, origin: Array, entry: Array) -> Array:
        """When follow-up ends for subjects who neither drop out nor reach an ending."""
        return np.minimum(self.until - origin, entry + self._follow_up)

    def _refuse_to_extend_knots(self, spec: Specification) -> None:
        latest_entry = spec.entry.max()  # which a recruit may have too
        of_recruits = self.last_times(self.recruits.dates - latest_entry, latest_entry)
        last = np.r_[0, of_recruits, self.last_times(self.origin, spec.entry)[self.continued]].max()
        try:
            spec.within_follow_up(last, "A subject's time in the forecast", extrapolate=True)
        except DataError as error:
            raise DataError(f"{error} Refit with one, or limit the time with `follow_up`.") from None

    def _warn_of_silence(self, spec: Specification, is_ongoing: Array) -> None:
        longest = LONG_SILENCE * (self.today - self.enrolled.min())
        end = spec.cohort.end
        is_silent = is_ongoing & (self.origin + end < self.today - longest)
        if (is_silent := is_silent & (end < spec.entry + self._follow_up)).any():
            warn(
                f"Follow-up ended over {longest:.3g} before the last date in the data, {self.today:g}, "
                f"in {spec.cohort.subjects.locate(is_silent)}, yet the forecast continues them. If they "
                "have left the trial, say who has not with `ongoing`; if not, pass `ongoing=True`.",
                DataWarning,
            )


def _evaluated(expression: str, table: Table) -> pd.Series:
    columns = column_names(expression)
    check_columns(expression, columns, [table])
    table = table.cleaned(columns)
    table.require(columns)
    return evaluate(expression, table.frame)


def _by_subject(built: BuiltModel, value: Any, what: str) -> Array:
    """From an expression of the subjects' columns, which no formula need read, or from values by id."""
    spec = built.spec
    if not isinstance(value, str):
        return per_subject(value, spec.ids, what)
    visits, subjects = built.arguments["visits"], built.arguments["subjects"]
    if subjects is not None:
        visits = None
    elif isinstance(visits, Mapping):
        visits = joined_by_marker(visits, spec.markers, spec.subject)
    tables = Tables(visits, subjects, {}, spec.subject, tested_for_missing([value]))
    check_columns(value, column_names(value), [tables.listed])
    check_labels([value], [tables.listed])
    return _evaluated(value, tables.by_subject(column_names(value))).to_numpy()


def _entry_dates(built: BuiltModel, enrolled: Any) -> Array:
    dates = _by_subject(built, enrolled, "`enrolled`")
    if not is_finite(dates, ndim=1):
        raise DataError(f"`enrolled` must be finite numbers: dates {AS_NUMBERS}.")
    return dates.astype(float)


def _is_ongoing(built: BuiltModel, ongoing: Any) -> Array:
    flags = _by_subject(built, ongoing, "`ongoing`")
    if not pd.Series(flags).isin([0, 1, False, True]).all():
        raise DataError("`ongoing` must be true or false for each subject, as \"status == 'alive'\" is.")
    return flags.astype(bool)


class Recruits:
    """Subjects yet to enter, who take from fitted ones whatever is not given of them."""

    def __init__(self, spec: Specification, given: Any, enrolled: Any, until: float) -> None:
        self._spec = spec
        expression = enrolled if isinstance(enrolled, str) else ENROLLED
        if not hasattr(given, "columns"):
            dates = np.zeros(0) if given is None else given
            if not is_finite(dates, ndim=1):
                raise DataError(f"`recruits` must be a table, or a list of entry dates {AS_NUMBERS}.")
            given, expression = pd.DataFrame({ENROLLED: np.asarray(dates, float)}), ENROLLED
        table = _recruits_table(spec, given)
        dates = table.numbers(_evaluated(expression, table), expression) if len(given) else np.zeros(0)
        table = _covariates(spec, table, [spec.subject, *column_names(expression)])
        in_time = np.flatnonzero(dates < until)
        self.dates, self.ids, self._covariates = dates[in_time], table.ids[in_time], table[in_time].frame

    def draw(self, rng: np.random.Generator) -> Histories:
        """Copies of fitted subjects, drawn with replacement, with the given covariates throughout."""
        chosen = rng.integers(len(self._spec.ids), size=len(self.ids))
        copies = Histories.fitted(self._spec).take(chosen, self.ids)

        def given(table: Table) -> Table:
            own = {
                c: x.array.take(table.subject) for c, x in self._covariates.items() if c in table.frame
            }
            return replace(table, name="recruits", frame=table.frame.assign(**own))

        cohort = copies.cohort
        cohort = replace(cohort, subjects=given(cohort.subjects), visits=given(cohort.visits))
        spells = {name: replace(own, rows=given(own.rows)) for name, own in copies.spells.items()}
        return replace(copies, cohort=cohort, spells=spells)


def _covariates(spec: Specification, table: Table, others: list[str]) -> Table:
    """Those that the table gives, with the fit's levels."""
    known = [*spec.covariates, *spec.clusters.columns]
    of_entry = [column for event in spec.events.values() for column in event.formula.known_at_entry]
    for column in table.frame.columns.difference(others):
        if column in of_entry:
            raise DataError(
                f"Recruits' times of entry are resampled, so leave {column!r} out of `recruits`."
            )
        check_choice("covariate in `recruits`:", column, known)
    table = table.cleaned(known)
    table.require(table.frame)
    homes = spec.cohort.subjects, spec.cohort.visits, *(own.rows for own in spec.spells.values())
    for column, values in table.frame.items():
        fitted = next(home.frame for home in homes if column in home.frame)
        if fitted[column].dtype != float:
            levels = fitted[column].dropna().unique().tolist()
            problem = f"Column {column!r} is none of the fitted levels, {levels[:8]},"
            table.refuse(~values.isin(levels), problem, "Use those.")
        else:
            table.numbers(values, str(column))
        table.frame[column] = values.astype(object).astype(fitted[column].dtype)
        warn_if_far_outside(table, fitted[[column]])
    return table


def _recruits_table(spec: Specification, given: Any) -> Table:
    """With ids that no fitted subject has."""
    count, is_numeric = len(given), pd.api.types.is_numeric_dtype(spec.ids)
    if not count:
        return Table("recruits", pd.DataFrame(), np.arange(0), spec.ids[:0])
    has_ids = spec.subject in (*given.columns, *getattr(getattr(given, "index", None), "names", ()))
    frame = as_frame(given, "recruits", spec.subject if has_ids else str(given.columns[0]))
    numbers = 1 + np.arange(len(frame))
    if has_ids:
        ids = subject_ids(frame, "recruits", spec.subject)
    else:
        ids = pd.Index(spec.ids.max() + numbers if is_numeric else [f"recruit {k}" for k in numbers])
    table = Table("recruits", frame, numbers - 1, ids)
    is_wrong = ids.duplicated() | ids.isin(spec.ids) | (pd.api.types.is_numeric_dtype(ids) != is_numeric)
    problem = f"{spec.subject!r} is already taken, or is not of the fitted subjects' type,"
    table.refuse(is_wrong, problem, "Give each recruit a new id, or leave that column out.")
    return table
