"""Who was at risk when, and what happened: the left side of the event formulas."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_jm.errors import DataError
from pymc_jm.model.design import evaluate
from pymc_jm.model.syntax import EventFormula
from pymc_jm.model.tables import Table

ROUNDING = 1e-9  # times that differ by less than this fraction are the same


@dataclass(frozen=True)
class Spells:
    """Intervals (start, stop] at risk, in order of subject and time, with their table's rows."""

    rows: Table
    start: np.ndarray
    stop: np.ndarray
    happened: np.ndarray

    def __getitem__(self, index: np.ndarray) -> Self:
        return type(self)(self.rows[index], self.start[index], self.stop[index], self.happened[index])

    @property
    def subject(self) -> np.ndarray:
        return self.rows.subject

    @property
    def is_last(self) -> np.ndarray:
        return np.diff(self.subject, append=-1) != 0


def read_spells(name: str, formula: EventFormula, rows: Table) -> Spells:
    rows.require(formula.outcome)

    def times(expression: str) -> np.ndarray:
        values = rows.numbers(evaluate(expression, rows.frame), expression)
        rows.refuse(values < 0, f"`{expression}` is negative", "Count time from each subject's origin.")
        return values

    stop = times(formula.stop)
    start = times(formula.start) if formula.start else np.zeros_like(stop)
    happened = _happened(name, formula.status, rows)
    remedy = "Correct the times."
    rows.refuse(start > stop, f"`{formula.start}` is later than `{formula.stop}`", remedy)
    rows.refuse(
        happened & (start == stop),
        f"Event {name!r} happens at `{formula.stop}` = {formula.start or 0}, with no time at risk,",
        "Give the event a later time, such as half a day on, or remove those subjects.",
    )
    spells = Spells(rows, start, stop, happened)[np.lexsort((stop, start, rows.subject))]
    overlaps = ~spells.is_last & (spells.stop * (1 - ROUNDING) > np.roll(spells.start, -1))
    if formula.start is None:
        remedy = "With several rows a subject, use Surv(start, stop, event)."
    spells.rows.refuse(overlaps, f"The intervals of {name!r} overlap", remedy)
    return spells


def _happened(name: str, status: str, rows: Table) -> np.ndarray:
    values = evaluate(status, rows.frame)
    codes = sorted(values.dropna().unique().tolist())
    if not set(codes) <= {0, 1}:
        example = f"{codes[-1]:g}" if isinstance(codes[-1], float) else repr(codes[-1])
        raise DataError(
            f"The status `{status}` of {name!r} takes the values {codes[:8]}, so it is unclear which is "
            f"the event. Say so in the formula, as in `Surv(time, {status} == {example})`."
        )
    return values.astype(bool).to_numpy()


def end_of_follow_up(events: Mapping[str, Spells], subjects: Table) -> np.ndarray:
    """Each subject's last time at risk. Any event must come then, as events compete."""
    end = np.full(len(subjects.ids), -np.inf)
    count = np.zeros(len(end), dtype=int)
    for spells in events.values():
        np.maximum.at(end, spells.subject, spells.stop)
        np.add.at(count, spells.subject, spells.happened)
    subjects.refuse(
        np.isinf(end), "There is no interval at risk", "Add their intervals, or remove them."
    )
    for name, spells in events.items():
        spells.rows.refuse(
            spells.happened & (spells.stop < end[spells.subject] * (1 - ROUNDING)),
            f"Follow-up goes on after event {name!r}",
            "Events compete: end follow-up at the first, and mark it only on the last interval.",
        )
    remedy = "Events compete: make their conditions exclusive."
    subjects.refuse(count > 1, f"More than one of {list(events)} happens", remedy)
    return end


def causes(events: Mapping[str, Spells], subjects: int) -> np.ndarray:
    """The position of each subject's event, or -1 if it is censored."""
    cause = np.full(subjects, -1)
    for position, spells in enumerate(events.values()):
        cause[spells.subject[spells.happened]] = position
    return cause
