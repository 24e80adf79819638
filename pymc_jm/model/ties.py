"""Event times that were rounded up to a few dates, such as those of visits.

Taken as exact, they inflate associations severalfold, since a random effect can explain the gaps
between the dates. So each such event is known only to lie between its date and the one before.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from pymc_jm.model.course import ByEvent, entry_times
from pymc_jm.model.dates import SAME, distinct, find_dates, is_heavily_tied, without_jitter
from pymc_jm.model.follow_up import Spells

type Array = np.ndarray

# Rounding to under 1% of the follow-up is harmless, unless one date has a tenth of the subjects.
FINE, CROWDED = 0.01, 0.1


@dataclass(frozen=True)
class Grouping:
    """The `events` whose times are grouped, on `dates` from the origin or else `since_entry`.

    An event within `jitter` of a date is on it.
    """

    events: tuple[str, ...] = ()
    dates: tuple[float, ...] = ()
    since_entry: bool = False
    jitter: float = 0.0

    def applied(self, events: ByEvent, subjects: int) -> dict[str, Spells]:
        """The spells, with the earliest time of each event that falls on a date."""
        zero = _zeros(events, subjects, self.since_entry)
        return dict(events) | {name: self._applied(events[name], zero) for name in self.events}

    def _applied(self, spells: Spells, zero: Array) -> Spells:
        dates, zero = np.r_[0, self.dates, np.inf], zero[spells.subject]
        slack = self.jitter + SAME * self.dates[-1]
        date = np.searchsorted(dates, spells.stop - zero - slack).clip(1)
        is_on_date = spells.happened & (dates[date] < spells.stop - zero + slack)
        earliest = np.maximum(zero + dates[date - 1], spells.at_risk_since)
        return replace(spells, earliest=np.where(is_on_date, earliest, spells.stop))

    def known_until(self, times: Array) -> Array:
        """The end of the last date up to each time: the data do not say who has had an event since."""
        if not self.events or self.since_entry:
            return times
        dates = np.r_[0, self.dates]
        slack = SAME * dates[-1]
        latest = dates[np.searchsorted(dates, times + slack) - 1]
        is_long_after = times > latest + np.diff(dates).max()
        return np.where(is_long_after, times, latest + self.jitter * (latest > 0))


def find_grouping(events: ByEvent, candidates: Collection[str], subjects: int) -> Grouping:
    """Dates are counted from the origin or from entry, whichever leaves more events on them."""
    best, most = Grouping(), 0
    names = [name for name in events if name in candidates and events[name].happened.any()]
    for since_entry in [False, True] if names else []:
        zero = _zeros(events, subjects, since_entry)
        clocks = [events[name].stop - zero[events[name].subject] for name in names]
        own = [clock[events[name].happened] for name, clock in zip(names, clocks, strict=True)]
        kind = np.repeat(np.arange(len(names)), list(map(len, own)))
        # Exact times of one kind must not hide the dates of another, and a rare kind shares the others'.
        for pooled in [kind >= 0, *(kind == k for k in range(len(names)) if len(names) > 1)]:
            times, jitter = without_jitter(np.concatenate(own)[pooled])
            is_tied = is_heavily_tied(times)
            tied = [k for k in np.unique(kind[pooled]) if is_tied[kind[pooled] == k].mean() > 0.5]
            if not tied or is_tied.sum() <= most:
                continue
            times = times[np.isin(kind[pooled], tied)]
            dates = find_dates(times, jitter)
            if _matters(times, dates, max(clock.max() for clock in clocks), subjects):
                chosen = tuple(names[k] for k in tied)
                best, most = Grouping(chosen, tuple(dates.tolist()), since_entry, jitter), is_tied.sum()
    return best


def _matters(times: Array, dates: Array, span: float, subjects: int) -> bool:
    date = np.searchsorted(dates, times * (1 - SAME)).clip(max=len(dates) - 1)
    widths = np.diff(dates, prepend=0)[date]
    return np.median(widths) > FINE * span or distinct(times)[1].max() > CROWDED * subjects


def _zeros(events: ByEvent, subjects: int, since_entry: bool) -> Array:
    return entry_times(events, subjects) if since_entry else np.zeros(subjects)
