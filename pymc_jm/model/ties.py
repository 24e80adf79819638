"""Event times that were rounded up to a few dates, such as those of visits.

Taken as exact, they inflate associations severalfold, since a random effect can explain the gaps
between the dates. So each such event is known only to lie between its date and the one before.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from pymc_jm.model.course import ByEvent, entry_times
from pymc_jm.model.follow_up import Spells

type Array = np.ndarray

SAME = 1e-6  # of the last date: times that are closer are one date, also in single precision
COMMONEST = 30  # if more dates are needed to hold half the events, rounding is too fine to matter
HEAVY_TIE = 3  # events on the average one of those dates, which is more than chance would give
MAX_RISE = 10  # a date has at least a tenth of the next one's events, and a chance tie has fewer


@dataclass(frozen=True)
class Grouping:
    """The `events` whose times are grouped, on `dates` from the origin or else `since_entry`."""

    events: tuple[str, ...] = ()
    dates: tuple[float, ...] = ()
    since_entry: bool = False

    def applied(self, events: ByEvent, subjects: int) -> dict[str, Spells]:
        """The spells, with the earliest time of each event that falls on a date."""
        zero = _zeros(events, subjects, self.since_entry)
        return dict(events) | {name: self._applied(events[name], zero) for name in self.events}

    def _applied(self, spells: Spells, zero: Array) -> Spells:
        dates, zero = np.r_[0, self.dates, np.inf], zero[spells.subject]
        slack = SAME * self.dates[-1]
        date = np.searchsorted(dates, spells.stop - zero - slack).clip(1)
        is_on_date = spells.happened & (dates[date] < spells.stop - zero + slack)
        earliest = np.maximum(zero + dates[date - 1], spells.at_risk_since)
        return replace(spells, earliest=np.where(is_on_date, earliest, spells.stop))

    def known_until(self, times: Array) -> Array:
        """The last date up to each time: the data do not say who has had an event since."""
        if not self.events or self.since_entry:
            return times
        dates = np.r_[0, self.dates]
        slack = SAME * dates[-1]
        latest = dates[np.searchsorted(dates, times + slack) - 1]
        return np.where(times > latest + np.diff(dates).max(), times, latest)


def find_grouping(events: ByEvent, candidates: Collection[str], subjects: int) -> Grouping:
    """Dates are counted from the origin or from entry, whichever leaves more events on them."""
    best, most = Grouping(), 0
    for since_entry in False, True:
        zero = _zeros(events, subjects, since_entry)
        times = {n: (s.stop - zero[s.subject])[s.happened] for n, s in events.items() if n in candidates}
        if not (tied := _mostly_tied(times)):
            continue
        distinct, counts, _ = _distinct(np.concatenate([times[name] for name in tied]))
        commonest = np.sort(counts[counts > 1])[::-1][:COMMONEST]
        on_dates = commonest.sum()
        if on_dates > max(most, counts.sum() / 2) and commonest.mean() >= HEAVY_TIE:
            best, most = Grouping(tied, _dates(distinct, counts), since_entry), on_dates
    return best


def _zeros(events: ByEvent, subjects: int, since_entry: bool) -> Array:
    return entry_times(events, subjects) if since_entry else np.zeros(subjects)


def _distinct(times: Array) -> tuple[Array, Array, Array]:
    """The times that differ by more than rounding error, their counts, and the count at each time."""
    ordered = np.sort(times)
    lasts = np.flatnonzero(np.diff(ordered, append=np.inf) > SAME * ordered.max(initial=0) / 2)
    counts = np.diff(lasts, prepend=-1)
    return ordered[lasts], counts, counts[np.searchsorted(ordered[lasts], times)]


def _mostly_tied(times: dict[str, Array]) -> tuple[str, ...]:
    """The events of which most share one of the commonest times with another, of any kind."""
    _, counts, at_each = _distinct(np.concatenate([[], *times.values()]))
    least = max(2, np.sort(counts)[::-1][:COMMONEST].min(initial=len(at_each)))
    parts = np.split(at_each >= least, np.cumsum([len(own) for own in times.values()]))
    return tuple(name for name, own in zip(times, parts, strict=False) if 2 * own.sum() > len(own))


def _dates(times: Array, counts: Array) -> tuple[float, ...]:
    """A chance tie among exact times must not count, as it would cut the next date's interval short."""
    dates, following = [], 0
    for time, count in zip(times[counts > 1][::-1], counts[counts > 1][::-1], strict=True):
        if count * MAX_RISE >= following:
            dates.append(float(time))
            following = count
    return tuple(dates[::-1])
