"""Baseline hazards: where to integrate them, and their bases on the log scale."""

from collections.abc import Collection, Sequence
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike
from scipy.interpolate import BSpline

from pymc_jm.errors import FormulaError
from pymc_jm.model.follow_up import Spells
from pymc_jm.model.quadrature import gauss_legendre
from pymc_jm.model.ties import HEAVY_TIE, distinct

type Knots = int | Sequence[float] | None

MAX_SEGMENTS = 100


class Baseline:
    """log h0 is a B-spline of some degree. With one piece of degree 0, it is the exponential."""

    degree = 0
    takes_knots = False
    fractions: tuple[float, ...] = ()  # of each interval's end, at which panels end as at `breaks`

    def __init__(self, spells: Spells, knots: Knots, event_strata: ArrayLike = 0) -> None:
        at_risk = spells.stop > spells.start
        self.first, self.last = spells.start[at_risk].min(), spells.stop.max()
        self.knots = np.array([self.first, self.last])
        if knots is not None and not self.takes_knots:
            raise FormulaError("Only the spline and piecewise baselines take `knots`.")
        if self.takes_knots:
            self.knots = self._place_knots(spells.stop[spells.happened], knots)
        self.size = len(self.knots) - 1 + self.degree

    def default_knots(self, event_times: np.ndarray, segments: int | None) -> np.ndarray:
        raise NotImplementedError

    def _place_knots(self, event_times: np.ndarray, knots: Knots) -> np.ndarray:
        problem = f"`knots` must be 1 to {MAX_SEGMENTS} segments, or as many increasing times: {knots!r}"
        if knots is None or isinstance(knots, int | np.integer):
            if knots is not None and not 1 <= knots <= MAX_SEGMENTS:
                raise FormulaError(problem)
            times = self.default_knots(event_times, knots)
        else:
            is_list = isinstance(knots, Collection) and all(isinstance(k, Real) for k in knots)
            times = np.array(list(knots) if is_list else [], float)
            is_rising = np.isfinite(times).all() and (np.diff(times) > 0).all()
            if not (is_rising and 0 < len(times) <= MAX_SEGMENTS + 1):
                raise FormulaError(problem)
        return np.unique(np.r_[min(self.first, *times), times, max(self.last, *times)])

    def breaks(self) -> np.ndarray:
        return np.r_[self.knots, self._thirds()]

    def _thirds(self) -> np.ndarray:
        return np.linspace(self.first, self.last, 4)

    def nodes(self, start: np.ndarray, stop: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        return gauss_legendre(start, stop, count)

    def segment(self, times: np.ndarray) -> np.ndarray:
        """Which interval between knots each time lies in, or is nearest to."""
        return (np.searchsorted(self.knots, times, "right") - 1).clip(0, len(self.knots) - 2)

    def basis(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For (nodes, panels) times: each panel's first active coefficient, and the active bases.

        Outside the knots, the baseline keeps its value at the nearest end.
        """
        padded = np.pad(self.knots, self.degree, mode="edge")
        times = times.clip(self.knots[0], self.knots[-1])
        # A segment includes its right end.
        low, high = (self.segment(t * (1 - 1e-12)) for t in (times[0], times[-1]))
        if self.degree == 0:
            return low, np.ones((1, *times.shape), dtype=np.float32)
        width = (high - low).max(initial=0) + self.degree + 1
        first = np.minimum(low, self.size - width)
        bases = np.empty((width, *times.shape), dtype=np.float32)
        for shared in np.unique(first):
            spline = BSpline(padded, np.eye(self.size)[:, shared : shared + width], self.degree)
            bases[:, :, first == shared] = np.moveaxis(spline(times[:, first == shared]), -1, 0)
        return first, bases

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

    def default_knots(self, event_times: np.ndarray, segments: int | None) -> np.ndarray:
        segments = segments or int(np.clip(len(event_times) // 10, 1, 8))
        return np.r_[self.first, np.quantile(event_times, np.arange(1, segments) / segments)]


class Spline(Baseline):
    degree = 2
    takes_knots = True

    def __init__(self, spells: Spells, knots: Knots, event_strata: ArrayLike = 0) -> None:
        is_exact = spells.is_exact
        strata = np.broadcast_to(event_strata, spells.happened.sum())[is_exact[spells.happened]]
        self._times_by_stratum = [spells.stop[is_exact][strata == k] for k in np.unique(strata)]
        super().__init__(spells, knots)

    def default_knots(self, event_times: np.ndarray, segments: int | None) -> np.ndarray:
        knots = np.linspace(self.first, self.last, (segments or 9) + 1)
        for times in [] if segments else self._times_by_stratum:
            knots = self._without_room_to_spike(knots, times)
        return knots

    def _without_room_to_spike(self, knots: np.ndarray, event_times: np.ndarray) -> np.ndarray:
        """The likelihood has no bound if the spline can spike at a tied time.

        It can beside a segment without events, or with as many segments as there are times.
        """
        times, tied = distinct(event_times, self.last)
        if tied.max() < HEAVY_TIE:
            return knots
        if len(tied) == 1:
            raise FormulaError(
                f"All {tied[0]} events of a stratum are at time {event_times[0]:g}, so a spline has no "
                "shape to find. Use interval censoring, or baseline='exponential'."
            )
        closing = np.unique(np.searchsorted(knots, times))[:-1]
        return np.r_[self.first, knots[closing[: len(tied) - 2]], self.last]

    def _closing_breaks(self) -> np.ndarray:
        """Events heaped on the closing date pull the hazard up steeply.

        Without shorter panels, it could grow without bound between the last node and the event.
        """
        width = self.last - self.knots[self.knots < self.last][-1]
        is_heaped = any(
            (early < 0.1).sum() >= max(HEAVY_TIE, (early < 1).sum() / 2)
            for early in ((self.last - times) / width for times in self._times_by_stratum)
        )
        return self.last - width * np.array([0.3, 0.03] if is_heaped else [])

    def breaks(self) -> np.ndarray:
        # A panel spans up to three segments, so few coefficients are active in it.
        times, thirds = np.r_[self.knots[::3], self.knots[-1]], self._thirds()
        apart = np.abs(thirds[:, None] - times).min(axis=1) > 1e-6 * self.last
        return np.r_[times, thirds[apart], self._closing_breaks()]


class Weibull(Baseline):
    """h0 is proportional to shape t^(shape - 1), which is infinite at 0 for a shape below 1.

    So panels shrink towards 0 and are integrated over log t. On the last sliver (0, e] all else is
    constant, and the integral is e^shape: one node at e with weight e, less the factor `shape`.
    """

    fractions = 1e-4, 0.1

    def nodes(self, start: np.ndarray, stop: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        is_sliver = start == 0
        nodes, weights = gauss_legendre(np.log(np.where(is_sliver, stop, start)), np.log(stop), count)
        weights[0, is_sliver] = 1
        return np.exp(nodes), weights * np.exp(nodes)


BASELINES = {"spline": Spline, "piecewise": Piecewise, "weibull": Weibull, "exponential": Exponential}
