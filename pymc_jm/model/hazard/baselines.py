"""Baseline hazards: where to integrate them, and their bases on the log scale."""

from collections.abc import Collection, Sequence
from numbers import Real

import numpy as np
from scipy.interpolate import BSpline

from pymc_jm.data.follow_up import Spells
from pymc_jm.data.nodes import gauss_radau
from pymc_jm.errors import FormulaError
from pymc_jm.model.hazard.knots import adaptive_knots

type Knots = int | Sequence[float] | None

MAX_SEGMENTS = 100
MAX_PANELS = 100  # of one length, which bounds the work far past the fitted times


class Baseline:
    """log h0 is a B-spline of some degree. With one piece of degree 0, it is the exponential."""

    degree = 0
    takes_knots = False
    fractions: tuple[float, ...] = ()  # of each interval's end, at which panels end as at `breaks`
    # Without knots, few panels of many nodes are the cheapest.
    panels, default_nodes = 3, 8

    def __init__(self, spells: Spells, knots: Knots) -> None:
        at_risk = spells.stop > spells.start
        self.first, self.last = spells.start[at_risk].min(), spells.stop.max()
        self.knots = np.array([self.first, self.last])
        if knots is not None and not self.takes_knots:
            raise FormulaError("Only the spline and piecewise baselines take `knots`.")
        if self.takes_knots:
            self.knots = self._place_knots(spells, knots)
        self.size = len(self.knots) - 1 + self.degree

    def default_knots(self, spells: Spells, segments: int | None) -> np.ndarray:
        raise NotImplementedError

    def _place_knots(self, spells: Spells, knots: Knots) -> np.ndarray:
        problem = f"`knots` must be 1 to {MAX_SEGMENTS} segments, or as many increasing times: {knots!r}"
        if knots is None or isinstance(knots, int | np.integer):
            if knots is not None and not 1 <= knots <= MAX_SEGMENTS:
                raise FormulaError(problem)
            times = self.default_knots(spells, knots)
        else:
            is_list = isinstance(knots, Collection) and all(isinstance(k, Real) for k in knots)
            times = np.array(list(knots) if is_list else [], float)
            is_rising = np.isfinite(times).all() and (np.diff(times) > 0).all()
            if not (is_rising and 0 < len(times) <= MAX_SEGMENTS + 3):
                raise FormulaError(problem)
        return np.unique(np.r_[min(self.first, *times), times, max(self.last, *times)])

    def breaks(self, until: float) -> np.ndarray:
        """Every knot, and between them equal steps, of which `panels` would span the follow-up."""
        longest = max((self.last - self.first) / self.panels, until / MAX_PANELS)
        edges = np.unique(np.r_[0, self.knots, max(until, self.last)])
        counts = np.ceil(np.diff(edges) / longest - 1e-6).astype(int).clip(1)
        return np.concatenate(list(map(np.linspace, edges[:-1], edges[1:], counts + 1)))

    def nodes(self, start: np.ndarray, stop: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        return gauss_radau(start, stop, count)

    def segment(self, times: np.ndarray) -> np.ndarray:
        """Which interval between knots each time lies in, or is nearest to. It includes its end."""
        return (np.searchsorted(self.knots, times) - 1).clip(0, len(self.knots) - 2)

    def basis(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For (nodes, panels) times: each panel's first active coefficient, and the active bases.

        Outside the knots, the baseline keeps its value at the nearest end.
        """
        first = self.segment(times[-1])
        if self.degree == 0 or not times.size:
            return first, np.ones((self.degree + 1, *times.shape))
        inside = times.clip(self.knots[first], np.nextafter(self.knots[first + 1], -np.inf))
        padded = np.pad(self.knots, self.degree, mode="edge")
        active = BSpline.design_matrix(inside.ravel(), padded, self.degree, extrapolate=True).data
        return first, active.reshape(*times.shape, -1).transpose(2, 0, 1)

    def matrix(self, times: np.ndarray) -> np.ndarray:
        """Every basis at each time."""
        first, bases = self.basis(times[None])
        dense = np.zeros((len(times), self.size))
        np.put_along_axis(dense, first[:, None] + np.arange(len(bases)), bases[:, 0].T, axis=1)
        return dense


class Exponential(Baseline):
    pass


class Piecewise(Baseline):
    takes_knots = True
    panels, default_nodes = 9, 4

    def default_knots(self, spells: Spells, segments: int | None) -> np.ndarray:
        event_times = spells.stop[spells.happened]
        segments = segments or int(np.clip(len(event_times) // 10, 1, 8))
        return np.r_[self.first, np.quantile(event_times, np.arange(1, segments) / segments)]


class Spline(Baseline):
    degree = 2
    takes_knots = True
    panels, default_nodes = 9, 4

    def default_knots(self, spells: Spells, segments: int | None) -> np.ndarray:
        if segments:
            return np.linspace(self.first, self.last, segments + 1)
        return adaptive_knots(spells, self.first, self.last)


class Weibull(Baseline):
    """h0 is proportional to shape t^(shape - 1), which is infinite at 0 for a shape below 1.

    So panels shrink towards 0 and are integrated over log t. On the last sliver (0, e] all else is
    constant, and the integral is e^shape: one node at e with weight e, less the factor `shape`.
    """

    fractions = 1e-4, 0.1

    def nodes(self, start: np.ndarray, stop: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        is_sliver = start == 0
        nodes, weights = gauss_radau(np.log(np.where(is_sliver, stop, start)), np.log(stop), count)
        weights[0, is_sliver] = 1
        return np.exp(nodes), weights * np.exp(nodes)


BASELINES = {"spline": Spline, "piecewise": Piecewise, "weibull": Weibull, "exponential": Exponential}
