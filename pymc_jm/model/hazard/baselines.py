"""Baseline hazards. Each kind declares its parameters, their priors, its log hazard and its nodes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.basic import NormalRV
from scipy.interpolate import BSpline
from scipy.linalg import eigh
from scipy.special import erfcx

from pymc_jm.data.follow_up import Spells
from pymc_jm.data.nodes import gauss_radau
from pymc_jm.errors import FormulaError
from pymc_jm.model.hazard.knots import adaptive_knots
from pymc_jm.model.priors import Coords, Named, Parameter, Priors, hyperparameter, partly_centred
from pymc_jm.ops.whitened import WhitenedNormal, unimodular

type Array = np.ndarray
type Knots = int | Sequence[float] | None
type Read = Callable[[Parameter], Array]

MAX_SEGMENTS = 100
MAX_PANELS = 100  # of one length, which bounds the work far past the fitted times
WEAK_SD = 5.0  # of a log hazard
TINY = 1e-300  # in place of 0, under a log


class Baseline:
    """log h0 is a B-spline with coefficients `log_baseline`, plus any function of time.

    That is its `curve`, which may depend on the parameters in any way, plus `time_coefficients` @
    `time_terms`, a form that the hazard integral takes faster.

    Each stratum has its own. `chosen` may hold a stored result's "knots", and a "centre" by term.

    Attributes
    ----------
    shapes, derived
        The parameters of the function of time, and those that are computed for the reader.
    centre
        The "time" at which the `time_terms` are centred, if there are any.
    """

    is_parametric = False  # whether its formula holds past the last follow-up time too
    curve: Callable[[Mapping, Any, Any], Any] | None = None  # takes values, `clock` and `after_zero`
    degree = 0
    panels, default_nodes = 9, 4
    neutral_time = 0.0  # as a centre, it leaves the `time_terms` as they are in the textbook

    def __init__(self, event: str, spells: Spells, knots: Knots, strata: Coords, chosen: Named) -> None:
        self.event = event
        self.strata = strata
        self.basis_dim = f"{event}_basis"
        self.first = spells.start[spells.stop > spells.start].min()
        self.last = spells.stop.max()
        self.knots = self.place_knots(spells, knots, chosen.get("knots"))
        self.size = len(self.knots) - 1 + self.degree
        self.count = Parameter(event, strata).size  # of strata
        self.shapes: list[Parameter] = []
        self.derived: list[Parameter] = []
        self.centre: dict[str, float] = {}
        self.declare(spells, chosen.get("centre", {}))

    def parameter(self, suffix: str, positive: bool = False) -> Parameter:
        return Parameter(f"{self.event}_{suffix}", self.strata, f"{suffix}[{{}}]", positive)

    def place_knots(self, spells: Spells, knots: Knots, stored: Knots) -> Array:
        if knots is not None:
            raise FormulaError("Only the spline and piecewise baselines take `knots`.")
        return np.array([self.first, self.last])

    def declare(self, spells: Spells, centre: Named) -> None:
        self.log_baseline = self.parameter("log_baseline")

    def add_parameters(self, priors: Priors, spells: Spells, event_strata: Array) -> None:
        crude = spells.log_crude_rate
        mean = hyperparameter(f"{self.log_baseline.name}_mean", crude)
        priors.add(self.log_baseline, f"Normal({crude:.3g}, {WEAK_SD:g})", pm.Normal, mean, WEAK_SD)

    def add_derived(self, values: Named, centring: Any) -> None:
        """`centring` is what the centres take from the log hazard."""

    def read(self, given: Collection[str], read: Read, centring: Any) -> Array:
        """`log_baseline`, from whichever parameters are `given` for a simulation."""
        return read(self.log_baseline)

    def penalties(self, values: Named) -> dict[str, TensorVariable]:
        """What maximum likelihood keeps of the prior, by the name of its smoothing parameter."""
        return {}

    def time_terms(self, clock: Any, after_zero: Any) -> list[Any]:
        """`after_zero` is whether the panel of each time starts after 0."""
        return []

    def time_coefficients(self, values: Mapping) -> list[Any]:
        return []

    def centring(self, values: Named) -> Any:
        """What its `centre` takes from the log hazard."""
        terms = self.time_terms(self.neutral_time, False)
        return -sum(c * term for c, term in zip(self.time_coefficients(values), terms, strict=True))

    def hazard(self, posterior: xr.Dataset, times: Array) -> xr.DataArray:
        """h0 at each draw, stratum and time."""
        basis = xr.DataArray(self.matrix(times), dims=("time", self.basis_dim))
        total = (posterior[self.log_baseline.name] * basis).sum(self.basis_dim)
        with np.errstate(divide="ignore"):
            terms = self.time_terms(times, True)
        for coefficient, term in zip(self.time_coefficients(posterior), terms, strict=True):
            total = total + coefficient * xr.DataArray(term, dims="time")
        if self.curve:
            total = total + self.curve(posterior, xr.DataArray(times, dims="time"), True)
        return xr.ufuncs.exp(total)

    def facts(self) -> list[str]:
        return []

    def breaks(self, until: float) -> Array:
        """Every knot, and between them equal steps, of which `panels` would span the follow-up."""
        longest = max((self.last - self.first) / self.panels, until / MAX_PANELS)
        edges = np.unique(np.r_[0, self.knots, max(until, self.last)])
        counts = np.ceil(np.diff(edges) / longest - 1e-6).astype(int).clip(1)
        return np.concatenate(list(map(np.linspace, edges[:-1], edges[1:], counts + 1)))

    def early_breaks(self, stop: Array) -> Array:
        """As (break, interval): where else panels end, in intervals that end at these times."""
        return np.zeros((0, len(stop)))

    def finer_than(self, step: float) -> Array:
        """Times to add to a grid of this step, where the baseline changes fast."""
        is_close = np.diff(self.knots) < 2 * step
        return np.linspace(self.knots[:-1][is_close], self.knots[1:][is_close], 3).ravel()

    def nodes(self, start: Array, stop: Array, count: int) -> tuple[Array, Array]:
        return gauss_radau(start, stop, count)

    def segment(self, times: Array) -> Array:
        """Which interval between knots each time lies in, or is nearest to. It includes its end."""
        return (np.searchsorted(self.knots, times) - 1).clip(0, len(self.knots) - 2)

    def basis(self, times: Array) -> tuple[Array, Array]:
        """For (nodes, panels) times: each panel's first active coefficient, and the active bases.

        Outside the knots, the spline keeps its value at the nearest end.
        """
        first = self.segment(times[-1])
        if self.degree == 0 or not times.size:
            return first, np.ones((self.degree + 1, *times.shape))
        inside = times.clip(self.knots[first], np.nextafter(self.knots[first + 1], -np.inf))
        padded = np.pad(self.knots, self.degree, mode="edge")
        active = BSpline.design_matrix(inside.ravel(), padded, self.degree, extrapolate=True).data
        return first, active.reshape(*times.shape, -1).transpose(2, 0, 1)

    def matrix(self, times: Array) -> Array:
        """Every basis at each time."""
        first, bases = self.basis(times[None])
        dense = np.zeros((len(times), self.size))
        np.put_along_axis(dense, first[:, None] + np.arange(len(bases)), bases[:, 0].T, axis=1)
        return dense


class Piecewise(Baseline):
    def declare(self, spells: Spells, centre: Named) -> None:
        coords = {**self.strata, self.basis_dim: range(self.size)}
        self.log_baseline = self.parameter("log_baseline")._replace(coords=coords)

    def default_knots(self, spells: Spells, segments: int | None) -> Array:
        event_times = spells.stop[spells.happened]
        segments = segments or int(np.clip(len(event_times) // 10, 1, 8))
        return np.r_[self.first, np.quantile(event_times, np.arange(1, segments) / segments)]

    def place_knots(self, spells: Spells, knots: Knots, stored: Knots) -> Array:
        knots = stored if knots is None else knots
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

    def facts(self) -> list[str]:
        return [f"{len(self.knots) - 1} baseline segments"]


class Spline(Piecewise):
    """Its coefficients have a level, a trend, and second differences that are N(0, 1 / smoothing)."""

    degree = 2

    def declare(self, spells: Spells, centre: Named) -> None:
        super().declare(spells, centre)
        self.smoothing = self.parameter("smoothing", positive=True)
        self.differences = np.diff(np.eye(self.size), 2, axis=0)

    def default_knots(self, spells: Spells, segments: int | None) -> Array:
        if segments:
            return np.linspace(self.first, self.last, segments + 1)
        return adaptive_knots(spells, self.first, self.last)

    def penalties(self, values: Named) -> dict[str, TensorVariable]:
        if self.smoothing.name not in values:  # the user's prior has taken the penalty's place
            return {}
        roughness = ((values[self.log_baseline.name] @ self.differences.T) ** 2).sum(-1)
        return {self.smoothing.name: -values[self.smoothing.name] * roughness / 2}

    def add_parameters(self, priors: Priors, spells: Spells, event_strata: Array) -> None:
        name, size = self.log_baseline.name, self.size
        if name in priors.given:
            return super().add_parameters(priors, spells, event_strata)
        smoothing = priors.add(self.smoothing, "Gamma(5, 0.5)", pm.Gamma, 5, 0.5)[..., None]
        level, level_sd = _moments(priors, f"{self.event}_level", spells.log_crude_rate)
        trend, trend_sd = _moments(priors, f"{self.event}_trend", 0)  # from the middle to the end
        ramp = np.linspace(-1, 1, size)
        line = np.array([np.full(size, 1 / size), ramp / (ramp @ ramp)])
        line_sds = np.array([level_sd, trend_sd])
        contrasts, factor = unimodular(np.vstack([line, self.differences]))
        sd = pt.where(np.arange(size) >= 2, smoothing**-0.5, np.resize(line_sds, size)) / factor

        # The information in the data is about the sum, over events, of the squared basis.
        at_events = self.matrix(spells.on_clock.event_times)
        by_stratum = [at_events[event_strata == k] for k in range(self.count)]
        found = [self._axes(own.T @ own + line.T / line_sds**2 @ line) for own in by_stratum]
        axes, information, roughness = (
            hyperparameter(f"{name}_{field}", parts if self.strata else parts[0])
            for field, *parts in zip(["axes", "information", "roughness"], *found, strict=True)
        )
        # The sampler's coordinates shrink with the posterior as smoothing grows, so there is no funnel.
        unit = (information + smoothing * roughness) ** -0.5
        mean = hyperparameter(f"{name}_mean", level + trend * ramp)
        contrasts = hyperparameter(f"{name}_contrasts", contrasts)
        text = "a level, a trend, and second differences N(0, 1 / smoothing)"
        priors.add(self.log_baseline, text, WhitenedNormal, mean, contrasts, sd, axes, unit)

    def _axes(self, information: Array) -> tuple[Array, Array, Array]:
        """Axes on which the information and the penalty are both diagonal, and those diagonals."""
        # A small ramp and a sign rule make the axes unique, so that no row order can change them.
        ramp = np.linspace(1, 2, self.size) / 1000
        penalty = self.differences.T @ self.differences + np.diag(ramp)
        roughness, axes = eigh(penalty, information + np.eye(self.size) / 1000 + penalty)
        axes, stretch = unimodular(axes * np.sign(np.sqrt(ramp) @ axes))
        return axes, (1 - roughness).clip(0) / stretch**2, roughness.clip(0) / stretch**2


def _moments(priors: Priors, name: str, mean: float) -> tuple[float, float]:
    """Of a normal prior that is part of another."""
    sd = WEAK_SD
    if (given := priors.given.get(name)) is not None:
        if not isinstance(given.owner.op, NormalRV) or given.ndim:
            raise FormulaError(f"The prior of {name!r} must be one `pm.Normal.dist(mean, sd)`.")
        mean, sd = (float(x.eval(mode="FAST_COMPILE")) for x in given.owner.op.dist_params(given.owner))
        priors.record(name, given)
    priors.text[name] = f"Normal({mean:.3g}, {sd:.3g})"
    return mean, sd


class Parametric(Baseline):
    is_parametric = True
    panels, default_nodes = 3, 8  # without knots, few panels of many nodes are the cheapest


class OverLogTime(Parametric):
    """A hazard with a positive `shape`, which can make it steep or infinite near 0.

    So panels shrink towards 0 and are integrated over log t. On the last sliver (0, e] all else is
    constant. It has one node, at e with weight e, where h0 gives way to its mean over the sliver.
    """

    def declare(self, spells: Spells, centre: Named) -> None:
        super().declare(spells, centre)
        self.shape = self.parameter("shape", positive=True)
        self.scale = self.parameter("scale", positive=True)
        self.shapes, self.derived = [self.shape], [self.scale]

    def add_parameters(self, priors: Priors, spells: Spells, event_strata: Array) -> None:
        priors.add(self.shape, "LogNormal(0, 1)", pm.LogNormal, 0, 1)
        super().add_parameters(priors, spells, event_strata)

    def early_breaks(self, stop: Array) -> Array:
        return np.outer([1e-4, 0.1], stop)

    def finer_than(self, step: float) -> Array:
        return step / 4.0 ** np.arange(1, 5)

    def nodes(self, start: Array, stop: Array, count: int) -> tuple[Array, Array]:
        is_sliver = start == 0
        nodes, weights = gauss_radau(np.log(np.where(is_sliver, stop, start)), np.log(stop), count)
        weights[0, is_sliver] = 1
        return np.exp(nodes), weights * np.exp(nodes)


class Exponential(Parametric):
    """h0(t) = rate. The Weibull and the Gompertz add a shape to it."""

    def declare(self, spells: Spells, centre: Named) -> None:
        super().declare(spells, centre)
        self.intercept = self.parameter("intercept")
        self.derived = [self.parameter("rate", positive=True)]

    def add_derived(self, values: Named, centring: Any) -> None:
        intercept = self.intercept.deterministic(values[self.log_baseline.name] - centring)
        self.derived[0].deterministic(self.from_intercept(intercept, values))

    def read(self, given: Collection[str], read: Read, centring: Any) -> Array:
        if self.log_baseline.name in given:
            return read(self.log_baseline)
        intercept = read(self.intercept) if self.intercept.name in given else self.to_intercept(read)
        return intercept + centring

    def from_intercept(self, intercept: TensorVariable, values: Named) -> TensorVariable:
        return pt.exp(intercept)

    def to_intercept(self, read: Read) -> Array:
        return np.log(read(self.derived[0]))


class Weibull(OverLogTime, Exponential):
    """h0(t) = (shape / scale) (t / scale)^(shape - 1). Its mean from 0 lacks the factor `shape`."""

    neutral_time = 1.0

    def declare(self, spells: Spells, centre: Named) -> None:
        super().declare(spells, centre)
        self.centre = {"time": centre.get("time", np.exp(np.log(spells.event_times).mean()))}
        if self.centre["time"] <= 0:
            raise FormulaError(f"{self.centre['time']!r} cannot be the centre of 'time'.")

    def time_terms(self, clock: Any, after_zero: Any) -> list[Any]:
        return [after_zero * np.ones_like(clock), np.log(clock / self.centre["time"])]

    def time_coefficients(self, values: Mapping) -> list[Any]:
        shape = values[self.shape.name]
        return [np.log(shape), shape - 1]

    def from_intercept(self, intercept: TensorVariable, values: Named) -> TensorVariable:
        return pt.exp(-intercept / values[self.shape.name])

    def to_intercept(self, read: Read) -> Array:
        return -read(self.shape) * np.log(read(self.scale))


class Gompertz(Exponential):
    """h0(t) = rate exp(shape t), which falls if the shape is negative."""

    def declare(self, spells: Spells, centre: Named) -> None:
        super().declare(spells, centre)
        self.shapes = [self.parameter("shape")]
        self.centre = {"time": centre.get("time", spells.event_times.mean())}

    def add_parameters(self, priors: Priors, spells: Spells, event_strata: Array) -> None:
        # The prior is that of a spline's trend. The sampler's unit too follows the unit of time.
        (shape,) = self.shapes
        span = self.last - self.first
        sd = 2 * WEAK_SD / span
        events = np.bincount(event_strata, minlength=self.count).reshape(shape.shape)
        scale = hyperparameter(f"{shape.name}_scale", sd)
        priors.add(shape, f"Normal(0, {sd:.3g})", partly_centred, scale, events * span**2 / 12)
        super().add_parameters(priors, spells, event_strata)

    def time_terms(self, clock: Any, after_zero: Any) -> list[Any]:
        return [clock - self.centre["time"]]

    def time_coefficients(self, values: Mapping) -> list[Any]:
        return [values[shape.name] for shape in self.shapes]


class LogLocationScale(OverLogTime, ABC):
    """The hazard of a time T for which z = power log(T / scale) has a standard distribution.

    A multiple of such a hazard is not of its family, so it has no free level: `log_baseline` is
    -log(scale), and T is the time of a subject whose terms are at their centres.
    """

    @abstractmethod
    def power(self, shape: Any) -> Any: ...

    @abstractmethod
    def standard(self, z: Any) -> tuple[Any, Any]:
        """The log hazard and the cumulative hazard of z."""

    def early_breaks(self, stop: Array) -> Array:
        # At powers of 2, subjects share all panels but their last, which leaves a third of the points.
        shares = super().early_breaks(stop) / self.last
        return self.last * 2 ** np.round(np.log2(shares + TINY)) * (shares > 0)

    def curve(self, values: Mapping, clock: Any, after_zero: Any) -> Any:
        power = self.power(values[self.shape.name])
        log_time = values[self.log_baseline.name] + np.log(clock + TINY)
        log_hazard, cumulative = self.standard(power * log_time)
        from_zero = np.log(cumulative + TINY)
        return after_zero * (np.log(power) + log_hazard) + (1 - after_zero) * from_zero - log_time

    def add_derived(self, values: Named, centring: Any) -> None:
        self.scale.deterministic(pt.exp(-values[self.log_baseline.name]))

    def read(self, given: Collection[str], read: Read, centring: Any) -> Array:
        if self.log_baseline.name in given:
            return read(self.log_baseline)
        return -np.log(read(self.scale))


class LogLogistic(LogLocationScale):
    """S0(t) = 1 / (1 + (t / scale)^shape)."""

    def power(self, shape: Any) -> Any:
        return shape

    def standard(self, z: Any) -> tuple[Any, Any]:
        above = (z > 0) * z
        cumulative = above + np.log1p(np.exp(z - 2 * above))
        return z - cumulative, cumulative


class LogNormal(LogLocationScale):
    """log T is normal, with mean log(scale) and SD `shape`."""

    def power(self, shape: Any) -> Any:
        return 1 / shape

    def standard(self, z: Any) -> tuple[Any, Any]:
        # The smaller tail, through erfcx, neither underflows nor loses digits.
        is_above = 1.0 * (z > 0)
        scaled = pt.erfcx if isinstance(z, TensorVariable) else erfcx
        log_kernel = -(z**2) / 2
        log_tail = np.log(scaled((2 * is_above - 1) * z / np.sqrt(2)) / 2) + log_kernel
        cumulative = -is_above * log_tail - (1 - is_above) * np.log1p(-np.exp(log_tail))
        return log_kernel - np.log(2 * np.pi) / 2 + cumulative, cumulative


_BY_CLASS_NAME = Spline, Piecewise, Weibull, Exponential, Gompertz, LogLogistic, LogNormal
BASELINES: dict[str, Any] = {kind.__name__.lower(): kind for kind in _BY_CLASS_NAME}
