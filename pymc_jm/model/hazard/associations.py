"""The kinds of association. Each gives features of a subject, which a hazard reads at any time.

Any feature is a function of the parameters, the effects and its `arrays`. One that is linear in them
also has a `design`, from which the hazard takes it faster.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr

from pymc_jm.data.breaks import Breaks
from pymc_jm.data.cohort import Cohort, SubjectTimes, keys
from pymc_jm.data.nodes import cut, gauss_legendre
from pymc_jm.errors import FormulaError
from pymc_jm.formulas.syntax import Association
from pymc_jm.model.clusters import Clusters
from pymc_jm.model.longitudinal.markers import MarkerModel
from pymc_jm.model.longitudinal.nonlinear import Curve
from pymc_jm.model.priors import Named
from pymc_jm.ops.columns import ONE, Column, linear_sums, stacked

type Array = np.ndarray
type Feature = Functional | RandomEffect
type Values = Mapping[Feature, Any]  # arrays or graphs

MAX_HALF_LIVES = 200  # in the follow-up
AREA_NODES = 8  # in each smooth stretch of a curve's area, beyond those of a panel of the hazard
FORGOTTEN = 32  # half-lives, after which a weight is 2e-10
RISE, BEND = np.array([[-1.0], [1]]), np.array([[1.0], [-2], [1]])


class Links(NamedTuple):
    """What a hazard can read of the rest of the model."""

    cohort: Cohort
    markers: Mapping[str, MarkerModel]
    frailties: Mapping[str, int]  # by event, a column of b
    clusters: Clusters


class Factor(NamedTuple):
    label: str
    features: tuple[Feature, ...]
    function: Callable[[Values], Any] | None = None  # by default, its one feature

    def __call__(self, values: Values) -> Any:
        return self.function(values) if self.function else values[self.features[0]]


class Size(NamedTuple):
    """Roughly, of a feature."""

    mean: float
    spread: float  # over subjects and times
    between: float  # subjects at one time, which is what a baseline hazard cannot stand in for
    sample: Array | None = None  # plausible values, if they are far from normal

    def at_scores(self, level: float, z: Array) -> Array:
        """Plausible values about a level, at standard normal scores."""
        return level + self.spread * z if self.sample is None else _central(self.sample, ndtr(z))


def _central(sample: Array, shares: Array) -> Array:
    """Quantiles without the tails, where a curve can be of any size."""
    return np.quantile(sample, 0.05 + 0.9 * shares)


class Stencil(NamedTuple):
    """A feature as sum(weights * trajectory(time)) / unit. Arrays are (point, row), or broadcast so."""

    time: Array
    held_at: Array
    weights: Array = np.ones((1, 1))
    unit: Array = np.ones(1)


class Functional(ABC):
    """A feature that is a weighted sum of a trajectory's values, such as its slope or area."""

    options: tuple[str, ...] = ("lag",)
    is_one_point = False

    def __init__(self, association: Association, trajectory: Any) -> None:
        self.association, self.trajectory = association, trajectory
        self.is_linear = trajectory.is_linear

    @classmethod
    def factors(cls, association: Association, links: Links) -> list[Factor]:
        return [Factor(association.label, (cls(association, links.markers[association.marker].mean),))]

    def arrays(self, at: SubjectTimes, nodes: int = 1) -> dict[str, Array]:
        """`at` holds the same subjects once for each node."""
        subject = at.subject[: len(at.subject) // nodes]
        if self.is_linear:
            design = self.design(at).reshape(nodes, -1, self.trajectory.matrix.shape[1])
            return self.trajectory.arrays(design, at.cohort, subject)
        stencil = self.stencil(*self._lagged(at), nodes)
        time, held_at, weights = np.broadcast_arrays(*stencil[:2], stencil.weights / stencil.unit)
        points = SubjectTimes(at.cohort, np.tile(at.subject, len(time)), time.ravel(), held_at.ravel())
        arrays = self.trajectory.arrays_at(points, len(time) * nodes)
        return (
            arrays if self.is_one_point else arrays | {"weights": weights.reshape(len(time), nodes, -1)}
        )

    def __call__(self, values: Named, b: Any, data: Named, prefix: str = "") -> Any:
        """As (node, subject)."""
        found = self.trajectory(values, b, data, prefix)
        if self.is_linear or self.is_one_point:
            return found
        weights = data[prefix + "weights"]
        return (weights * found.reshape(weights.shape)).sum(axis=0)

    def _lagged(self, at: SubjectTimes) -> tuple[SubjectTimes, Breaks]:
        at = at.earlier(self.association.lag)
        return at, self.trajectory.breaks(
            at.cohort, at.time.max(initial=0)
        )  # or refuses a factor of time

    def design(self, at: SubjectTimes) -> Array:
        """The rows that give the feature at each time, as the trajectory's design gives its value."""
        at, breaks = self._lagged(at)
        return self.of_trajectory(at, breaks) if len(at.time) else self.trajectory.design(at)

    @abstractmethod
    def stencil(self, at: SubjectTimes, breaks: Breaks, nodes: int = 1) -> Stencil:
        """At times from which any lag has been taken. It may grow finer with the hazard's `nodes`."""

    def of_trajectory(self, at: SubjectTimes, breaks: Breaks) -> Array:
        """The design, at such times."""
        time, held_at, weights, unit = self.stencil(at, breaks)
        points = zip(*np.broadcast_arrays(time, held_at), strict=True)
        designs = [self.trajectory.design(at._replace(time=t, held_at=held)) for t, held in points]
        if self.is_one_point:
            return designs[0]
        terms = weights[..., None] * designs
        total = terms.sum(axis=0)
        is_noise = np.abs(total) < 5e-14 * np.abs(terms).sum(axis=0)
        return np.where(is_noise, 0, total) / unit[:, None]

    def columns(self, design: Array, starts: Mapping[str, int], factor: int) -> Iterator[Column]:
        return self.trajectory.columns(design, starts[self.trajectory.beta.name], factor)

    def breaks(self, cohort: Cohort, last: float) -> Breaks:
        """Where it is not smooth."""
        own = self.association
        delays = [delay for delay in (own.lag, own.lag + own.window) if delay < math.inf]
        breaks = reduce(or_, map(self.trajectory.breaks(cohort, last).later, delays))
        if own.half_life == math.inf:
            return breaks
        return breaks | breaks.later(4 * own.half_life)  # where the weights have settled

    def rough_size(self, design: Array, is_event: Array) -> Size:
        """From its design at the ends of the stretches at risk."""
        rough = self.trajectory.variation
        x, z, _ = np.split(design, self.trajectory.ends, axis=1)
        fixed = x @ rough.beta
        z = z[is_event]
        random = float(np.sqrt(np.vdot(z @ rough.covariance, z) / len(z)))
        spread = float(np.hypot(random, fixed.std())) or 1.0  # one that never varies is refused later
        return Size(float(fixed.mean()), spread, random or spread)

    def early(self, at: SubjectTimes) -> dict[str, Array]:
        """A curve's `arrays`, no later than most visits. Beyond them its rough size means nothing."""
        last = self.association.lag + self.trajectory.typical_time
        return self.arrays(at._replace(time=at.time.clip(max=last), held_at=at.held_at.clip(max=last)))

    def sampled_size(self, at: SubjectTimes) -> Size:
        """A curve's, from rough values of its parameters."""
        data = self.early(at)
        with np.errstate(all="ignore"):
            found = [self(values, b, data) for values, b in self.trajectory.rough_draws(at.cohort)]
        sample = np.ravel(found)[np.isfinite(found).ravel()]
        if not len(sample):
            raise FormulaError(f"{self.association.label} is undefined at the events' times.")
        central = _central(sample, np.linspace(0, 1, 101))
        spread = float(central.std()) or 1.0  # one that never varies is refused later
        return Size(float(central.mean()), spread, spread, sample)

    def levels(self, time: Array, rates: Mapping[str, float]) -> Array:
        """Its typical value at each time. `rates` holds that of each `Rate`, by label."""
        return np.full_like(time, self.trajectory.level)


class Value(Functional):
    is_one_point = True

    def stencil(self, at: SubjectTimes, breaks: Breaks, nodes: int = 1) -> Stencil:
        return Stencil(at.time[None], at.held_at)


class ParameterValue(Value):
    @classmethod
    def factors(cls, association: Association, links: Links) -> list[Factor]:
        curve = links.markers[association.marker].mean
        assert isinstance(curve, Curve)
        predictor = curve.by_name[str(association.parameter)]
        return [Factor(association.label, (cls(association, predictor),))]


class ResidualSD(Value):
    @classmethod
    def factors(cls, association: Association, links: Links) -> list[Factor]:
        label, name = association.label, association.marker
        if (log_sigma := links.markers[name].log_sigma) is None:
            raise FormulaError(f"For {label}, give {name!r} a formula such as `sigma='~ (1 | id)'`.")
        feature = cls(association, log_sigma)
        return [Factor(label, (feature,), lambda values: np.exp(values[feature]))]


class Rate(Functional):
    """A feature in which the trajectory's level cancels."""

    def levels(self, time: Array, rates: Mapping[str, float]) -> Array:
        return np.full_like(time, rates.get(self.association.label, 0.0))

    def difference(self, at: SubjectTimes, breaks: Breaks, step: Any) -> tuple[Array, Array]:
        """The middle and step of a difference that crosses no break."""
        start, stop = breaks.around(at.subject, at.time)
        step = np.minimum(step, (stop - start) / 4)
        return at.time.clip(start + 1.5 * step, stop - 1.5 * step), step


class Change(Rate):
    options = "lag", "window"

    def stencil(self, at: SubjectTimes, breaks: Breaks, nodes: int = 1) -> Stencil:
        own = self.association
        if own.window == math.inf:
            raise FormulaError(f"Say over how long, as in `change({own.marker}, window=1)`.")
        then = at.earlier(own.window)
        return Stencil(np.array([then.time, at.time]), np.array([then.held_at, at.held_at]), RISE)


class Slope(Rate):
    def stencil(self, at: SubjectTimes, breaks: Breaks, nodes: int = 1) -> Stencil:
        scale = np.maximum(at.time, 1e-2 * self.trajectory.span)
        middle, step = self.difference(at, breaks, 1e-5 * scale)
        times = middle + step * RISE
        return Stencil(times, at.held_at, RISE, times[1] - times[0])


class Acceleration(Rate):
    def stencil(self, at: SubjectTimes, breaks: Breaks, nodes: int = 1) -> Stencil:
        # A design's rounding must stay below `factorise`'s tolerance, while a curve can bend fast.
        share = 1e-3 if self.is_linear else 1e-4
        middle, step = self.difference(at, breaks, share * self.trajectory.span)
        return Stencil(middle + step * np.arange(-1, 2)[:, None], at.held_at, BEND, step**2)


class Area(Functional):
    options = "lag", "window", "half_life"

    def stencil(self, at: SubjectTimes, breaks: Breaks, nodes: int = 1) -> Stencil:
        own = self.association
        since = at.earlier(min(own.window, FORGOTTEN * own.half_life)).time
        row, start, stop = cut(at.subject, since, at.time, breaks.own, breaks.common)
        place = np.arange(len(row)) - np.searchsorted(row, row)
        points, weights = gauss_legendre(start, stop, AREA_NODES + nodes)
        weights = weights * 0.5 ** ((at.time[row] - points) / own.half_life)
        # Rows with fewer stretches than the most are filled up with points of no weight.
        shape = len(points), place.max(initial=0) + 1, len(at.time)
        time, padded = np.broadcast_to(at.time, shape).copy(), np.zeros(shape)
        time[:, place, row], padded[:, place, row] = points, weights
        return Stencil(np.vstack(list(time)), np.vstack(list(time)), np.vstack(list(padded)))

    def of_trajectory(self, at: SubjectTimes, breaks: Breaks) -> Array:
        """A design's integrals can be summed along each subject's times, which takes fewer points."""
        own = self.association
        if self.trajectory.span > MAX_HALF_LIVES * own.half_life:
            raise FormulaError(f"In {own.label}, so short a half-life is just the value. Use that.")
        rate = np.log(2) / own.half_life
        until, before = np.split(self._integrals(at, rate, breaks), 2)
        return (until - before) * np.exp(-rate * at.time)[:, None]

    def _integrals(self, at: SubjectTimes, rate: float, breaks: Breaks) -> Array:
        """Of the design times exp(rate t), from 0 to the windows' ends and then to their starts."""
        subject, time = np.tile(at.subject, 2), np.r_[at.time, at.earlier(self.association.window).time]
        wanted = keys(subject, time)
        span = self.trajectory.span
        reach = pd.Series(time).groupby(subject).max()
        own = np.r_[wanted, breaks.own]
        common = np.r_[np.linspace(0, span, 25 + int(rate * span)), breaks.common]
        who = reach.index.to_numpy()
        source, start, stop = cut(who, np.zeros(len(reach)), reach.to_numpy(), own, common)
        who = who[source]
        pieces = np.zeros((len(who), self.trajectory.matrix.shape[1]))
        for nodes, weights in zip(*gauss_legendre(start, stop, 3), strict=True):
            design = self.trajectory.design(SubjectTimes(at.cohort, who, nodes, nodes))
            pieces += (weights * np.exp(rate * nodes))[:, None] * design
        totals = np.vstack([pd.DataFrame(pieces).groupby(who).cumsum(), np.zeros(pieces.shape[1])])
        return totals[np.where(time > 0, np.searchsorted(keys(who, stop), wanted), -1)]

    def levels(self, time: Array, rates: Mapping[str, float]) -> Array:
        own = self.association
        longest = min(own.window, own.half_life / np.log(2))
        return self.trajectory.level * np.clip(time - own.lag, 0, longest)


class Average(Functional):
    options = "lag", "window"

    def stencil(self, at: SubjectTimes, breaks: Breaks, nodes: int = 1) -> Stencil:
        area = Area(self.association, self.trajectory).stencil(at, breaks, nodes)
        area.weights[0, ~area.weights.any(axis=0)] = 1  # over no time, it is the value
        return area._replace(unit=area.weights.sum(axis=0))

    def of_trajectory(self, at: SubjectTimes, breaks: Breaks) -> Array:
        length = at.time - at.earlier(self.association.window).time
        is_point = length == 0
        area = Area(self.association, self.trajectory).of_trajectory(at, breaks)
        average = area / np.where(is_point, 1, length)[:, None]
        average[is_point] = self.trajectory.design(at.take(is_point))
        return average


class RandomEffect:
    """Column `index` of b, whose SD is roughly `sd`. It has the methods of a `Functional`."""

    options: tuple[str, ...] = ()
    is_linear = True

    def __init__(self, index: int, sd: float) -> None:
        self.index = index
        self.size = Size(0.0, sd, sd)

    def arrays(self, at: SubjectTimes, nodes: int = 1) -> dict[str, Array]:
        subject = at.subject[: len(at.subject) // nodes]
        column = Column(np.ones(len(subject)), ONE, effect=self.index)
        return stacked([[column]] * nodes, subject[None])

    def __call__(self, values: Named, b: Any, data: Named, prefix: str = "") -> Any:
        return linear_sums([], b, data, prefix)

    def design(self, at: SubjectTimes) -> Array:
        return np.ones((len(at.time), 1))

    def columns(self, design: Array, starts: Mapping[str, int], factor: int) -> Iterator[Column]:
        yield Column(design[0], factor, effect=self.index)

    def rough_size(self, design: Array, is_event: Array) -> Size:
        return self.size

    def levels(self, time: Array, rates: Mapping[str, float]) -> Array:
        return np.zeros_like(time)


class Shared(RandomEffect):
    @classmethod
    def factors(cls, association: Association, links: Links) -> list[Factor]:
        label, name = association.label, association.marker
        factors = []
        for own in links.markers[name].mean.predictors:
            if own.grouped.effects:
                raise FormulaError(
                    f"{label} would mix groups whose SDs differ. Use value({name}), slope({name}) or "
                    f"parameter({name}, ...)."
                )
            of = "" if own.name == name else f"{own.name.removeprefix(name + '_')}: "
            sds = np.sqrt(np.diagonal(own.variation.covariance))
            effects = zip(own.random_labels, own.effects.tolist(), sds, strict=True)
            factors += [Factor(f"{label}[{of}{term}]", (cls(k, sd),)) for term, k, sd in effects]
        return factors


class Frailty(RandomEffect):
    @classmethod
    def factors(cls, association: Association, links: Links) -> list[Factor]:
        label, name = association.label, association.marker
        if name not in links.frailties:
            raise FormulaError(f"For {label}, add `(1 | id)` to the formula of {name!r}.")
        return [Factor(label, (cls(links.frailties[name], 1.0),))]


_BY_CLASS_NAME = Value, Slope, Acceleration, Change, Area, Average, Shared, Frailty
ASSOCIATIONS: dict[str, Any] = {k.__name__.lower(): k for k in _BY_CLASS_NAME}
ASSOCIATIONS |= {"sd": ResidualSD, "parameter": ParameterValue}
