"""Event times that were rounded up to a few dates, such as those of visits.

Taken as exact, they inflate associations severalfold, since a random effect can explain the gaps
between the dates. So each such event is known only to lie between its date and the one before.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from pymc_jm.data.dates import SAME, distinct, find_dates, find_heaps, is_heavily_tied, without_jitter
from pymc_jm.data.follow_up import Spells
from pymc_jm.data.process import ByEvent, entry_times

type Array = np.ndarray

# Rounding to under 1% of the follow-up is harmless, unless one date has a tenth of the subjects.
FINE, CROWDED = 0.01, 0.1


@dataclass(frozen=True)
class Grouping:
    """The `events` whose times are grouped, on `dates` from the origin or else `since_entry`.

    An event within `jitter` of a date is on it, and lies between that date's `opens` and its own time.
    """

    events: tuple[str, ...] = ()
    dates: tuple[float, ...] = ()
    opens: tuple[float, ...] = ()
    since_entry: bool = False
    jitter: float = 0.0

    def applied(self, events: ByEvent, subjects: int) -> dict[str, Spells]:
        """The spells, with the earliest time of each event that falls on a date."""
        zero = _zeros(events, subjects, self.since_entry)
        return dict(events) | {name: self._applied(events[name], zero) for name in self.events}

    def _applied(self, spells: Spells, zero: Array) -> Spells:
        zero = zero[spells.subject]
        slack = self.jitter + SAME * self.dates[-1]
        date = np.searchsorted(self.dates, spells.stop - zero - slack)
        is_on_date = spells.happened & (np.r_[self.dates, np.inf][date] < spells.stop - zero + slack)
        earliest = np.maximum(zero + np.r_[self.opens, 0][date], spells.at_risk_since)
        return replace(spells, earliest=np.where(is_on_date, earliest, spells.stop))

    def known_until(self, times: Array) -> Array:
        """Each time or, in an interval, its start: the data do not say who has had an event since."""
        if not self.events or self.since_entry:
            return times
        date = np.searchsorted(self.dates, times + SAME * self.dates[-1])
        opens = np.r_[self.opens, np.inf][date]
        start = np.where(opens > 0, opens + self.jitter, opens)
        return np.where(opens < times * (1 + SAME), start, times)


def find_grouping(events: ByEvent, candidates: Collection[str], subjects: int) -> Grouping:
    """Dates are counted from the origin or from entry, whichever leaves more events on them."""
    names = [name for name in events if name in candidates and events[name].happened.any()]
    found = [(0, Grouping())]
    for since_entry in False, True:
        zero = _zeros(events, subjects, since_entry)
        clocks = {name: events[name].stop - zero[events[name].subject] for name in names}
        times = {name: clock[events[name].happened] for name, clock in clocks.items()}
        span = max((clock.max() for clock in clocks.values()), default=0)
        # Exact times of one kind must not hide the dates of another, and a rare kind shares the others'.
        for pooled in dict.fromkeys([tuple(names), *((name,) for name in names)] if names else []):
            own = {name: times[name] for name in pooled}
            count, grouping = _on_schedule(own, span, subjects) or _heaped(own, span)
            found.append((count, replace(grouping, since_entry=since_entry)))
    return max(found, key=lambda pair: pair[0])[1]


def _on_schedule(events: Mapping[str, Array], span: float, subjects: int) -> tuple[int, Grouping] | None:
    """How many of the events are heavily tied, and their grouping, if most are."""
    kind = np.repeat(list(events), [len(own) for own in events.values()])
    times, jitter = without_jitter(np.concatenate(list(events.values())))
    is_tied = is_heavily_tied(times)
    if not (tied := tuple(name for name in events if is_tied[kind == name].mean() > 0.5)):
        return None
    times = times[np.isin(kind, tied)]
    dates = find_dates(times, jitter).tolist()
    if not _matters(times, np.array(dates), span, subjects):
        return None
    return is_tied.sum(), Grouping(tied, tuple(dates), (0.0, *dates[:-1]), jitter=jitter)


def _heaped(events: Mapping[str, Array], span: float) -> tuple[int, Grouping]:
    dates, opens = find_heaps(np.concatenate(list(events.values())), FINE * span)
    counts = {name: (np.abs(own[:, None] - dates) < SAME * span).sum() for name, own in events.items()}
    heaped = tuple(name for name in events if counts[name])
    return sum(counts.values()), Grouping(heaped, tuple(dates.tolist()), tuple(opens.tolist()))


def _matters(times: Array, dates: Array, span: float, subjects: int) -> bool:
    date = np.searchsorted(dates, times * (1 - SAME)).clip(max=len(dates) - 1)
    widths = np.diff(dates, prepend=0)[date]
    return np.median(widths) > FINE * span or distinct(times)[1].max() > CROWDED * subjects


def _zeros(events: ByEvent, subjects: int, since_entry: bool) -> Array:
    return entry_times(events, subjects) if since_entry else np.zeros(subjects)
