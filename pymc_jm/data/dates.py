"""Finding the dates, such as those of visits, up to which event times were rounded."""

from itertools import pairwise

import numpy as np
from scipy.stats import binom

type Array = np.ndarray

SAME = 1e-6  # of the last time: times that are closer are one, also in single precision
COMMONEST = 30  # if more times are needed to hold half the events, rounding is too fine to matter
HEAVY_TIE = 3  # events on the average one of those, which is more than chance would give
MAX_RISE = 10  # of the event rate from one interval to the next; a chance tie makes a steeper one
CHANCE = 1e-4
LINKS = 1 / 50, 1 / 200  # of the last time: the longest gaps within one round of visits that are tried
MAX_STEPS = 2000  # of a regular schedule between two dates


def distinct(times: Array) -> tuple[Array, Array, Array]:
    """The times that differ by more than rounding error, their counts, and the count at each time."""
    ordered = np.sort(times)
    lasts = np.flatnonzero(np.diff(ordered, append=np.inf) > SAME * ordered.max(initial=0) / 2)
    counts = np.diff(lasts, prepend=-1)
    return ordered[lasts], counts, counts[np.searchsorted(ordered[lasts], times)]


def is_heavily_tied(times: Array) -> Array:
    """Whether each is on one of the commonest times, if those hold most of them."""
    _, counts, at_each = distinct(times)
    commonest = np.sort(counts[counts > 1])[::-1][:COMMONEST]
    if commonest.sum() <= len(times) / 2 or commonest.mean() < HEAVY_TIE:
        return np.zeros(len(times), dtype=bool)
    return at_each >= commonest.min()


def without_jitter(times: Array) -> tuple[Array, float]:
    """The times, with those of each round of visits moved to its middle; and the longest such move.

    A round is a narrow cluster that is too full to be chance, after a gap with few events.
    """
    order = np.argsort(times)
    for link in LINKS:
        clusters = np.split(order, np.flatnonzero(np.diff(times[order]) > link * times.max()) + 1)
        rounds, since, between = [], 0.0, 0
        for cluster in clusters:
            first, last = np.quantile(times[cluster], [0.05, 0.95])
            share = (last - first) / max(last - since, 1e-300)
            if share < 1 / 4 and binom.sf(len(cluster) - 3, len(cluster) + between, share) < CHANCE:
                rounds.append(cluster)
                since, between = last, 0
            else:
                between += len(cluster)
        held = sum(map(len, rounds))
        on_one_time = sum(distinct(times[cluster])[1].max() for cluster in rounds)
        if len(rounds) > 1 and held > len(times) / 2 and on_one_time < 2 * held / 3:
            moved = times.copy()
            for cluster in rounds:
                moved[cluster] = np.median(times[cluster])
            return moved, float(np.quantile(np.abs(moved - times), 0.99))
    return times, 0.0


def find_dates(times: Array, jitter: float) -> Array:
    """The tied times that are not chance, and those between them on a regular schedule."""
    points, counts, _ = distinct(times)
    dates, sizes = _without_chance_ties(points[counts > 1], counts[counts > 1])
    is_sure = sizes >= min(HEAVY_TIE, sizes.max())
    step = np.diff(dates[is_sure], prepend=0).min()
    slack = 2 * jitter + SAME * points[-1]

    def count_at(schedule: Array) -> Array:
        ordered = np.sort(times)
        return np.searchsorted(ordered, schedule + slack) - np.searchsorted(ordered, schedule - slack)

    found = [dates]
    for (start, stop), size in zip(pairwise(np.r_[0, dates]), sizes, strict=True):
        steps = round((stop - start) / step)
        if 1 < steps <= MAX_STEPS and abs(stop - start - steps * step) < slack * steps**0.5:
            inner = np.linspace(start, stop, steps + 1)[1:-1]
            seen = count_at(inner).sum()
            # Too few events before a full date show that the schedule has a long interval there.
            if binom.cdf(seen, seen + size, 1 - 1 / steps) > 10 * CHANCE:
                found.append(inner)
    later = dates[-1] + step * np.arange(1, min((points[-1] + slack - dates[-1]) / step, MAX_STEPS))
    found.append(later[later <= later[count_at(later) > 0].max(initial=0)])
    return np.sort(np.concatenate(found))


def find_heaps(times: Array, least_width: float) -> tuple[Array, Array]:
    """Lone heaps among exact times, as on a closing date, and where the interval of each opens.

    That is at the event before, but no nearer than `least_width`, so that no hazard needs a spike.
    """
    points, counts, _ = distinct(times)
    neighbours = np.maximum(np.r_[1, counts[:-1]], np.r_[counts[1:], 1])
    is_heap = (counts >= MAX_RISE * neighbours) & (counts > len(times) / COMMONEST)
    opens = np.minimum(np.r_[0, points[:-1]], points - least_width).clip(0)
    return points[is_heap], opens[is_heap]


def _without_chance_ties(times: Array, counts: Array) -> tuple[Array, Array]:
    """A chance tie among exact times would cut the next date's interval short."""
    kept = [len(times) - 1]
    for k in range(len(times) - 2, -1, -1):
        rate = counts[k] / (times[k] - (times[k - 1] if k else 0))
        following = counts[kept[-1]] / (times[kept[-1]] - times[k])
        if MAX_RISE * min(counts[k] / counts[kept[-1]], rate / following) >= 1:
            kept.append(k)
    return times[kept[::-1]], counts[kept[::-1]]
