"""Where a default spline baseline needs more knots: wherever the crude event rate changes fast."""

import numpy as np
from scipy.special import rel_entr
from scipy.stats import chi2

from pymc_jm.data.cohort import keys
from pymc_jm.data.follow_up import ROUNDING, Spells

SEGMENTS, MAX_ADDED = 9, 16
HALVINGS = 10  # to 4 hours in 4 years
FALSE_ALARM = 0.02  # the chance, at each halving, that a constant hazard gets a knot
MIN_RATIO = 1.5  # of two halves' rates; a large study finds smaller changes, which need no knot
MIN_TIMES = 3  # distinct event times in a stretch, below which a knot would only fit a tie
MAX_SHARE = 1 / 3  # of the events in one segment


def adaptive_knots(spells: Spells, first: float, last: float) -> np.ndarray:
    """Equal segments, halved repeatedly towards each stretch whose halves differ.

    This is the multiscale test of a Poisson intensity (Kolaczyk and Nowak, 2004, Annals of Statistics).
    """
    grid = np.linspace(first, last, SEGMENTS * 2**HALVINGS + 1)
    middles = (grid[1:] + grid[:-1]) / 2
    edges = grid * (1 + ROUNDING)
    event_times = _untied(spells, first)
    starts, stops = np.sort(spells.start), np.sort(np.r_[spells.stop[~spells.happened], event_times])
    at_risk = (np.searchsorted(starts, middles) - np.searchsorted(stops, middles)).clip(0)
    events = np.histogram(event_times, edges)[0]
    has_time = np.histogram(spells.stop[spells.happened], edges)[0] > 0

    wanted = []
    for level in range(HALVINGS):
        cells = 2 ** (HALVINGS - level - 1)
        counts, exposures, times = (a.reshape(-1, 2, cells).sum(-1) for a in (events, at_risk, has_time))
        deviance, differs = _compare_halves(counts, exposures)
        is_crowded = counts.sum(1) > max(MAX_SHARE * events.sum(), 20)
        for k in np.flatnonzero((differs | is_crowded) & (times.sum(1) >= MIN_TIMES)).tolist():
            wanted.append((-round(deviance[k], 6), level, k))

    chosen = set(range(0, len(grid), 2**HALVINGS))
    for _, level, k in sorted(wanted):
        # The middle of the stretch, and of each that holds it, so that lengths change gradually.
        added = {(2 * (k >> up) + 1) << (HALVINGS - level - 1 + up) for up in range(level + 1)}
        if len(chosen | added) <= SEGMENTS + 1 + MAX_ADDED:
            chosen |= added
    # The test stops where it runs out of events, not where the hazard is smooth. Without one more
    # halving, intervals for the risk just after an early peak covered 53% of the time, not 92%.
    knots = grid[sorted(chosen)]
    is_short = np.diff(sorted(chosen)) < 2**HALVINGS
    return np.union1d(knots, ((knots[1:] + knots[:-1]) / 2)[is_short])


def _compare_halves(counts: np.ndarray, exposures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The deviance of one rate for both halves, and whether they differ enough to matter."""
    exposures = np.maximum(exposures, counts)  # an event's subject was at risk, however briefly
    shares = exposures / np.maximum(exposures.sum(1, keepdims=True), 1)
    deviance = 2 * rel_entr(counts, counts.sum(1, keepdims=True) * shares).sum(1)
    tests = max(int(np.count_nonzero(counts.sum(1))), 1)
    crossed = counts * exposures[:, ::-1]
    is_large = crossed.max(1) > MIN_RATIO * crossed.min(1)
    return deviance, is_large & (deviance > chi2.isf(FALSE_ALARM / tests, 1))


def _untied(spells: Spells, first: float) -> np.ndarray:
    """Event times, with those that share an interval or a time spread evenly over where they can lie."""
    stop, is_exact = spells.stop[spells.happened], spells.is_exact[spells.happened]
    distinct = np.unique(stop)
    start = np.r_[first, distinct][np.searchsorted(distinct, stop * (1 - ROUNDING))]
    start = np.where(is_exact, start, spells.opens[spells.happened])
    intervals = np.sort(keys(start, stop))
    before, after = (np.searchsorted(intervals, intervals, side) for side in ("left", "right"))
    share = (np.arange(len(stop)) - before + 1) / (after - before + 1)
    return intervals.real + share * (intervals.imag - intervals.real)
