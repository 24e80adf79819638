"""The subjects, their visits, and the value of any covariate at any time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from pymc_jm.data.tables import Table

NO_KEYS = np.zeros(0, dtype=complex)


def keys(subject: np.ndarray, time: np.ndarray) -> np.ndarray:
    """One sortable key per (subject, time): NumPy orders complex numbers by real part first."""
    return subject + 1j * time


def ranges(first: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All of first[k], ..., first[k] + count[k] - 1, with the k that each comes from."""
    source = np.repeat(np.arange(len(first)), count)
    return first[source] + np.arange(len(source)) - (np.cumsum(count) - count)[source], source


def rows_of(subject: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each wanted subject in a sorted table, and the position in `wanted` of each."""
    first = np.searchsorted(subject, wanted)
    return ranges(first, np.searchsorted(subject, wanted, side="right") - first)


@dataclass(frozen=True)
class History:
    """A visit-level covariate as a step function: its first value and each change, by subject."""

    subject: np.ndarray
    time: np.ndarray
    values: pd.Series

    def at(self, subject: np.ndarray, time: np.ndarray) -> pd.Series:
        latest = np.searchsorted(keys(self.subject, self.time), keys(subject, time), side="right") - 1
        return self.values.iloc[np.maximum(latest, np.searchsorted(self.subject, subject))]

    @property
    def changes(self) -> np.ndarray:
        return keys(self.subject, self.time)[np.diff(self.subject, prepend=-1) == 0]


@dataclass(frozen=True)
class Scenario:
    """Covariates that take other `values`, by subject, from each subject's `start`.

    Their effect then runs the course that the formulas give it from the time `since`.
    """

    values: dict[str, np.ndarray]
    start: np.ndarray
    since: float

    def changed(self, frame: pd.DataFrame, subject: np.ndarray) -> pd.DataFrame:
        return frame.assign(**{name: new[subject] for name, new in self.values.items() if name in frame})


@dataclass
class Cohort:
    subjects: Table  # one row each, in the order of the ids
    visits: Table  # in order of subject and time
    time: str
    end: np.ndarray  # of each subject's follow-up
    histories: dict[str, History] = field(default_factory=dict)
    scenario: Scenario | None = None
    until: float | None = None  # stands for the last follow-up time in an outline

    @property
    def is_outline(self) -> bool:
        """Whether it is an exported model's, which has the fitted columns but no subjects."""
        return self.until is not None

    @property
    def last(self) -> float:
        """The last follow-up time."""
        return self.end.max() if self.until is None else self.until

    @property
    def visit_times(self) -> np.ndarray:
        return self.visits.frame[self.time].to_numpy()

    def with_subject_columns(self, rows: Table) -> Table:
        columns = {name: column.array.take(rows.subject) for name, column in self.subjects.frame.items()}
        return rows.with_frame(rows.frame.assign(**columns))

    def history(self, column: str) -> History:
        if column in self.histories:
            return self.histories[column]
        rows = self.visits[self.visits.frame[column].notna().to_numpy()]
        self.subjects.refuse(
            np.bincount(rows.subject, minlength=len(self.end)) == 0,
            f"Covariate {column!r} has no value at any visit",
            "Add a visit row that holds it, or remove those subjects.",
        )
        time, values = rows.frame[self.time].to_numpy(), rows.frame[column]
        is_first = np.diff(rows.subject, prepend=-1) != 0
        differs = np.diff(pd.factorize(values)[0], prepend=0) != 0
        rows.refuse(
            ~is_first & differs & (np.diff(time, prepend=0) == 0),
            f"Covariate {column!r} has two values at one time",
            "Keep one of them.",
        )
        kept = is_first | differs
        self.histories[column] = History(rows.subject[kept], time[kept], values[kept])
        return self.histories[column]

    def changes(self, columns: Iterable[str]) -> np.ndarray:
        """The keys at which any of the covariates changes."""
        varying = [c for c in columns if c != self.time and c not in self.subjects.frame]
        return np.concatenate([NO_KEYS, *(self.history(column).changes for column in varying)])

    def covariates(
        self, columns: Sequence[str], subject: np.ndarray, time: np.ndarray, held_at: np.ndarray
    ) -> pd.DataFrame:
        """Rows for a formula at the given times, with covariates as they stood at `held_at`."""
        frame = pd.DataFrame({self.time: time})
        for column in columns:
            if column in self.subjects.frame and column != self.time:
                frame[column] = self.subjects.frame[column].array.take(subject)
            elif column != self.time:
                frame[column] = self.history(column).at(subject, held_at).array
        return frame

    def in_force(self, frame: pd.DataFrame, subject: np.ndarray, held_at: np.ndarray) -> pd.DataFrame:
        """The rows, with the values of any scenario that has started."""
        if self.scenario is None:
            return frame
        has_started = held_at >= self.scenario.start[subject]
        changed = self.scenario.changed(frame[has_started], subject[has_started])
        return pd.concat([frame[~has_started], changed]).sort_index()

    def accrued(
        self,
        design: Callable[[pd.DataFrame], np.ndarray],
        frame: pd.DataFrame,
        subject: np.ndarray,
        held_at: np.ndarray,
    ) -> np.ndarray:
        """The design at the rows, plus what any scenario has added in the time since it started."""
        if self.scenario is None:
            return design(frame)
        start = self.scenario.start[subject]
        has_started = held_at >= start
        elapsed = np.maximum(frame[self.time].to_numpy() - start, 0)
        early = frame.assign(**{self.time: self.scenario.since + elapsed})[has_started]
        matrix = design(frame).copy()
        matrix[has_started] += design(self.scenario.changed(early, subject[has_started])) - design(early)
        return matrix


class SubjectTimes(NamedTuple):
    """Times of some of a cohort's subjects, whose covariates are as they stood at `held_at`."""

    cohort: Cohort
    subject: np.ndarray
    time: np.ndarray
    held_at: np.ndarray

    def earlier(self, by: float) -> Self:
        return self._replace(time=(self.time - by).clip(0), held_at=(self.held_at - by).clip(0))

    def take(self, chosen: np.ndarray) -> Self:
        return type(self)(self.cohort, self.subject[chosen], self.time[chosen], self.held_at[chosen])
