"""Who was at risk when, and what happened: the left side of the event formulas."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from pymc_jm.data.tables import Table
from pymc_jm.errors import DataError
from pymc_jm.formulas.expressions import evaluate
from pymc_jm.formulas.syntax import EventFormula

ROUNDING = 1e-9  # times that differ by less than this fraction are the same


@dataclass(frozen=True)
class Spells:
    """Intervals (start, stop] at risk, in order of subject and time, with their table's rows.

    An event happened at `stop` or, if `earliest` is given, somewhere from there to `stop`. The
    baseline's clock starts at `origin`, if that is given.
    """

    rows: Table
    start: np.ndarray
    stop: np.ndarray
    happened: np.ndarray
    earliest: np.ndarray | None = None
    origin: np.ndarray | None = None

    def __getitem__(self, index: np.ndarray) -> Self:
        return type(self)(*(None if part is None else part[index] for part in vars(self).values()))  # type: ignore[arg-type]

    def between(self, start: np.ndarray, stop: np.ndarray) -> Self:
        """The same rows over other times, with no events."""
        return replace(
            self, start=start, stop=stop, happened=np.zeros(len(stop), dtype=bool), earliest=None
        )

    def from_zero(self) -> Self:
        return replace(self, start=np.where(self.is_first, 0.0, self.start))

    def before_entry(self) -> Self:
        first = self[self.is_first]
        return first.between(np.zeros(len(first.start)), first.start)

    def restarting(self) -> Self:
        """With a clock that starts at entry, and again with the first row after each event."""
        restarts = self.is_after_event
        return replace(self, origin=self.start[restarts][np.cumsum(restarts) - 1])

    @property
    def on_clock(self) -> Self:
        if self.origin is None:
            return self
        start, stop = self.start - self.origin, self.stop - self.origin
        earliest = None if self.earliest is None else self.earliest - self.origin
        return replace(self, start=start, stop=stop, earliest=earliest, origin=None)

    @property
    def is_after_event(self) -> np.ndarray:
        """Whether each is a subject's first, or the first since one of its events."""
        return self.is_first | np.roll(self.happened, 1)

    @property
    def at_risk_since(self) -> np.ndarray:
        """The start of the run that holds each, unbroken by an event or a gap."""
        begins = self.is_after_event | (self.start * (1 - ROUNDING) > np.roll(self.stop, 1))
        return self.start[begins][np.cumsum(begins) - 1]

    @property
    def event_times(self) -> np.ndarray:
        """For an event in an interval, its middle."""
        earliest = self.stop if self.earliest is None else self.earliest
        return ((earliest + self.stop) / 2)[self.happened]

    @property
    def is_exact(self) -> np.ndarray:
        """Whether each ends in an event whose time is known."""
        return self.happened & (True if self.earliest is None else self.earliest >= self.stop)

    @property
    def is_first(self) -> np.ndarray:
        return np.diff(self.subject, prepend=-1) != 0

    @property
    def subject(self) -> np.ndarray:
        return self.rows.subject

    @property
    def is_last(self) -> np.ndarray:
        return np.diff(self.subject, append=-1) != 0


def joined(parts: Sequence[Spells]) -> Spells:
    """The rows of several, in order."""
    frame = pd.concat([part.rows.frame for part in parts], ignore_index=True)
    rows = replace(parts[0].rows, frame=frame, subject=np.concatenate([part.subject for part in parts]))
    fields = list(zip(*(vars(part).values() for part in parts), strict=True))[1:]
    whole = Spells(rows, *(None if own[0] is None else np.concatenate(own) for own in fields))  # type: ignore[arg-type]
    return whole[np.lexsort((whole.stop, whole.start, whole.subject))]


def read_spells(name: str, formula: EventFormula, rows: Table) -> Spells:
    rows.require(column for column in formula.outcome if column not in formula.may_be_missing)

    def times(expression: str, may_be_missing: bool = False) -> np.ndarray:
        values = evaluate(expression, rows.frame)
        is_missing = values.isna().to_numpy() & may_be_missing
        numbers = rows.numbers(values.fillna(0) if is_missing.any() else values, expression)
        rows.refuse(numbers < 0, f"`{expression}` is negative", "Count time from each subject's origin.")
        return np.where(is_missing, np.nan, numbers)

    start, earliest = times(formula.start or "0"), None
    if formula.earliest:
        left, right = times(formula.earliest, True), times(formula.stop, True)
        both = f"`{formula.earliest}` and `{formula.stop}`"
        rows.refuse(np.isnan(left) & np.isnan(right), f"Both {both} are missing", "Give one at least.")
        rows.refuse(
            (left > right) | (left < start), f"The entry, {both} are out of order", "Correct them."
        )
        earliest, stop, happened = np.fmax(left, start), np.fmax(left, right), ~np.isnan(right)
    else:
        stop, happened = times(formula.stop), read_status(name, formula.status, rows)
    remedy = "Correct the times."
    rows.refuse(start > stop, f"`{formula.start}` is later than `{formula.stop}`", remedy)
    rows.refuse(
        happened & (start == stop),
        f"Event {name!r} happens at `{formula.stop}` = {formula.start or 0}, with no time at risk,",
        "Give the event a later time, such as half a day on, or remove those subjects.",
    )
    spells = Spells(rows, start, stop, happened, earliest)[np.lexsort((stop, start, rows.subject))]
    overlaps = ~spells.is_last & (spells.stop * (1 - ROUNDING) > np.roll(spells.start, -1))
    if formula.start is None:
        remedy = "With several rows a subject, use Surv(start, stop, event)."
    spells.rows.refuse(overlaps, f"The intervals of {name!r} overlap", remedy)
    return spells


def read_status(name: str, status: str, rows: Table) -> np.ndarray:
    values = evaluate(status, rows.frame)
    remedy = "If that outcome is unknown, censor those subjects when they were last event-free."
    rows.refuse(values.isna(), f"The status `{status}` is missing", remedy)
    codes = sorted(values.unique().tolist())
    if not set(codes) <= {0, 1}:
        example = f"{codes[-1]:g}" if isinstance(codes[-1], float) else repr(codes[-1])
        raise DataError(
            f"The status `{status}` of {name!r} takes the values {codes[:8]}, so it is unclear which is "
            f"the event. Say so in the formula, as in `Surv(time, {status} == {example})`."
        )
    return values.astype(bool).to_numpy()
