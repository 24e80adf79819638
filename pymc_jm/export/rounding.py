"""Rounding the numbers of a model that can be one subject's value, such as a knot or a range's end.

Each is rounded to a share of its distance from its neighbours, so the unit does not matter. A
`fineness` above 1 divides those shares.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_jm.data.ties import Grouping
from pymc_jm.formulas.natural_spline import natural_spline
from pymc_jm.model.hazard.baselines import Baseline

type Array = np.ndarray

RANGE, FOLLOW_UP = 1 / 5, 1 / 100
# The error is of second order in a knot's shift where the function is fitted again on the new knots
# and is smooth. It is of first order for a step, and for a B-spline whose coefficients must stay.
SMOOTH_BASELINE, STEPPED_BASELINE, NATURAL_SPLINE, OTHER_SPLINE = 1 / 20, 1 / 50, 1 / 50, 1 / 500
VALUES = 1 / 1000  # of a basis at its knots, whose exact values would give the knots away
LOCATIONS = "knots", "lower_bound", "upper_bound"  # in the state of a formula's spline


def rounded(value: float, longest: float, how: Callable[[float], float] = round) -> float:
    """To a multiple of the longest step of 1, 2 or 5 times a power of ten."""
    if not longest:
        return float(value)
    power = 10.0 ** math.floor(math.log10(longest))
    step = max(k * power for k in (1, 2, 5) if k * power <= longest * (1 + 1e-9))
    return float(f"{step * how(round(value / step, 9)):.12g}")


def _middle(steps: float) -> float:
    """Of the step that holds a value, since a whole number would survive plain rounding."""
    return math.floor(steps) + 0.5


def widened(low: float, high: float, share: float) -> tuple[float, float]:
    longest = share * ((high - low) or abs(high))
    return rounded(low, longest, math.floor), rounded(high, longest, math.ceil)


def _moved(knots: Array, share: float, public: Collection[float]) -> Array:
    """Increasing knots, each rounded to a share of its distance to the nearest, unless it is public."""
    gaps = np.diff(knots, prepend=-np.inf, append=np.inf)
    pairs = zip(knots.tolist(), share * np.minimum(gaps[:-1], gaps[1:]), strict=True)
    return np.array([k if k == 0 or k in public else rounded(k, step, _middle) for k, step in pairs])


def rounded_state(state: Mapping[str, Any], public: Collection[float], fineness: int) -> dict[str, Any]:
    """What a formula's function froze. Only a spline's holds more than averages and labels."""
    if not (located := [name for name in LOCATIONS if state.get(name) is not None]):
        return dict(state)
    old = np.unique(np.hstack([state[name] for name in located]))
    if "values" not in state:
        new = _moved(old, OTHER_SPLINE / fineness, public)
        return dict(state) | {name: new[np.searchsorted(old, state[name])].tolist() for name in located}
    new = _moved(old, NATURAL_SPLINE / fineness, public)
    if np.array_equal(new, old):
        return dict(state)
    columns = natural_spline(new, _state=dict(state)).values()
    values = [[rounded(x, VALUES / fineness) for x in row] for row in zip(*columns, strict=True)]
    return {"knots": new.tolist(), "values": values}


def rounded_knots(baseline: Baseline, public: Collection[float], fineness: int) -> Array:
    knots = baseline.knots
    share = (SMOOTH_BASELINE if baseline.degree else STEPPED_BASELINE) / fineness
    moved = _moved(knots, share, public)
    if public or not baseline.degree:
        return moved
    # These lie on a grid between the ends. Rounded one by one, together they would locate the ends.
    stretched = np.interp(knots, knots[[0, -1]], moved[[0, -1]])
    return np.r_[moved[0], _moved(stretched, share, ())[1:-1], moved[-1]]


def projection(old: Baseline, new: Baseline, first: float, last: float) -> Array:
    """The matrix that takes a baseline's coefficients to the nearest, by least squares, of another."""
    edges = np.unique(np.r_[first, old.knots, new.knots, last])
    shares = (np.arange(10) + 0.5) / 10
    times = (edges[:-1, None] + np.diff(edges)[:, None] * shares).ravel()
    weights = np.sqrt(np.diff(edges)).repeat(len(shares))[:, None]
    return np.linalg.lstsq(weights * new.matrix(times), weights * old.matrix(times))[0]


def rounded_grouping(grouping: Grouping, last: float) -> Grouping:
    """Exact dates are shared. The middle of a round of visits, or the event before a heap, is not."""
    jitter = grouping.jitter
    dates = {date: rounded(date, jitter / 5, _middle) for date in grouping.dates} | {0.0: 0.0}
    opens = [dates.get(start, rounded(start, FOLLOW_UP * last / 5, _middle)) for start in grouping.opens]
    jitter = rounded(1.1 * jitter, jitter / 5, math.ceil)  # which covers the dates' own shifts
    return replace(
        grouping, dates=tuple(map(dates.__getitem__, grouping.dates)), opens=tuple(opens), jitter=jitter
    )
