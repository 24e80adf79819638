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

from pymc_jm.data.breaks import Breaks
from pymc_jm.data.cohort import Cohort, SubjectTimes, keys
from pymc_jm.data.nodes import cut, gauss_legendre
from pymc_jm.errors import FormulaError
from pymc_jm.formulas.syntax import Association
from pymc_jm.model.clusters import Clusters
from pymc_jm.model.longitudinal.markers import MarkerModel
from pymc_jm.model.longitudinal.predictors import LinearPredictor
from pymc_jm.model.priors import Named
from pymc_jm.ops.columns import ONE, Column, linear_sums, stacked

type Array = np.ndarray
type Feature = Functional | RandomEffect
type Values = Mapping[Feature, Any]  # arrays or graphs

MAX_HALF_LIVES = 200  # in the follow-up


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


class Functional(ABC):
    """A feature that is a linear functional of a trajectory, such as its value, slope or area."""

    options: tuple[str, ...] = ("lag",)

    def __init__(self, association: Association, trajectory: LinearPredictor) -> None:
        self.association, self.trajectory = association, trajectory

    @classmethod
    def factors(cls, association: Association, links: Links) -> list[Factor]:
        return [Factor(association.label, (cls(association, links.markers[association.marker].mean),))]

    def arrays(self, at: SubjectTimes, nodes: int = 1) -> dict[str, Array]:
        """`at` holds the same subjects once for each node."""
        design = self.design(at).reshape(nodes, -1, self.trajectory.matrix.shape[1])
        return self.trajectory.arrays(design, at.cohort, at.subject[: design.shape[1]])

    def __call__(self, values: Named, b: Any, data: Named, prefix: str = "") -> Any:
        """As (node, subject)."""
        return self.trajectory(values, b, data, prefix)

    def design(self, at: SubjectTimes) -> Array:
        """The rows that give the feature at each time, as the trajectory's design gives its value."""
        at = at.earlier(self.association.lag)
        breaks = self.trajectory.breaks(at.cohort, at.time.max(initial=0))  # or refuses a factor of time
        return self.of_trajectory(at, breaks) if len(at.time) else self.trajectory.design(at)

    @abstractmethod
    def of_trajectory(self, at: SubjectTimes, breaks: Breaks) -> Array:
        """The design, at times from which any lag has been taken."""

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

    def levels(self, time: Array, rates: Mapping[str, float]) -> Array:
        """Its typical value at each time. `rates` holds that of each `Rate`, by label."""
        return np.full_like(time, self.trajectory.level)


class Value(Functional):
    def of_trajectory(self, at: SubjectTimes, breaks: Breaks) -> Array:
        return self.trajectory.design(at)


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

    def stencil(self, at: SubjectTimes, breaks: Breaks, step: Any) -> tuple[Array, Array]:
        """The middle and step of a difference that crosses no break."""
        start, stop = breaks.around(at.subject, at.time)
        step = np.minimum(step, (stop - start) / 4)
        return at.time.clip(start + 1.5 * step, stop - 1.5 * step), step


class Change(Rate):
    options = "lag", "window"

    def of_trajectory(self, at: SubjectTimes, breaks: Breaks) -> Array:
        own = self.association
        if own.window == math.inf:
            raise FormulaError(f"Say over how long, as in `change({own.marker}, window=1)`.")
        return self.trajectory.design(at) - self.trajectory.design(at.earlier(own.window))


class Slope(Rate):
    def of_trajectory(self, at: SubjectTimes, breaks: Breaks) -> Array:
        middle, step = self.stencil(at, breaks, 1e-5 * np.maximum(at.time, 1e-2 * self.trajectory.span))
        times = middle - step, middle + step
        before, after = (self.trajectory.design(at._replace(time=time)) for time in times)
        return (after - before) / (times[1] - times[0])[:, None]


class Acceleration(Rate):
    def of_trajectory(self, at: SubjectTimes, breaks: Breaks) -> Array:
        middle, step = self.stencil(at, breaks, 1e-3 * self.trajectory.span)
        times = middle - step, middle, middle + step
        before, now, after = (self.trajectory.design(at._replace(time=time)) for time in times)
        bend = before - 2 * now + after
        is_noise = np.abs(bend) < 1e-13 * np.abs([before, after]).sum(0)
        return np.where(is_noise, 0, bend) / step[:, None] ** 2


class Area(Functional):
    options = "lag", "window", "half_life"

    def of_trajectory(self, at: SubjectTimes, breaks: Breaks) -> Array:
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
        own = links.markers[association.marker].mean
        sds = np.sqrt(np.diagonal(own.variation.covariance))
        effects = zip(own.random_labels, own.effects.tolist(), sds, strict=True)
        return [Factor(f"{association.label}[{term}]", (cls(k, sd),)) for term, k, sd in effects]


class Frailty(RandomEffect):
    @classmethod
    def factors(cls, association: Association, links: Links) -> list[Factor]:
        label, name = association.label, association.marker
        if name not in links.frailties:
            raise FormulaError(f"For {label}, add `(1 | id)` to the formula of {name!r}.")
        return [Factor(label, (cls(links.frailties[name], 1.0),))]


_BY_CLASS_NAME = Value, Slope, Acceleration, Change, Area, Average, Shared, Frailty
ASSOCIATIONS: dict[str, Any] = {k.__name__.lower(): k for k in _BY_CLASS_NAME} | {"sd": ResidualSD}
