"""Who was at risk when, and what happened."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from pymc_jm.data.tables import Table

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
        return replace(self, start=start, stop=stop, happened=np.zeros(len(stop), bool), earliest=None)

    def in_order(self) -> Self:
        return self[np.lexsort((self.stop, self.start, self.subject))]

    def censored_at(self, end: np.ndarray) -> Self:
        """Without what comes after each subject's `end`."""
        stop = np.fmin(self.stop, end[self.subject])
        return replace(self, stop=stop, happened=self.happened & (self.stop == stop), earliest=None)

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
    def opens(self) -> np.ndarray:
        """The earliest time at which each one's event can have happened."""
        return self.stop if self.earliest is None else self.earliest

    @property
    def event_times(self) -> np.ndarray:
        """For an event in an interval, its middle."""
        return ((self.opens + self.stop) / 2)[self.happened]

    @property
    def is_exact(self) -> np.ndarray:
        """Whether each ends in an event whose time is known."""
        return self.happened & (self.opens >= self.stop)

    @property
    def is_vague(self) -> np.ndarray:
        """Whether each ends in an event that is known only to lie in an interval."""
        return self.happened & ~self.is_exact

    @property
    def log_crude_rate(self) -> float:
        return np.log(self.happened.sum() / (self.stop - self.start).sum())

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
    return whole.in_order()
