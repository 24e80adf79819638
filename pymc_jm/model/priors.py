"""Default priors, which scale with the data, and users' replacements for them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.multivariate import LKJCorrRV
from pymc.distributions.shape_utils import change_dist_size
from pymc.logprob.abstract import MeasurableOp
from pymc.printing import str_for_dist
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.basic import HalfNormalRV, NormalRV
from scipy.linalg import block_diag, eigh

from pymc_jm.errors import FormulaError
from pymc_jm.formulas.families import RESIDUAL_SD
from pymc_jm.formulas.options import check_choice, check_kind
from pymc_jm.model.clusters import ClusterEffects
from pymc_jm.model.hazard.baselines import Spline
from pymc_jm.model.hazard.events import EventModel
from pymc_jm.model.longitudinal.markers import MarkerModel
from pymc_jm.model.longitudinal.predictors import LinearPredictor, coefficient_spreads
from pymc_jm.model.longitudinal.variation import whitening
from pymc_jm.model.specification import Specification
from pymc_jm.ops.whitened import PartlyCentredNormal, WhitenedNormal, unimodular

type Dims = tuple[str, ...]

WIDTH = 2.5  # of the prior of an effect's SD, over that SD's rough size


def data(name: str, value: Any) -> TensorVariable:
    """Numbers that compiled code reads at run time, so that new data need no compiling.

    Unlike `pm.Data`, they are not copied into every result.
    """
    return pytensor.shared(np.array(value, order="C"), name=name)


def shared(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, TensorVariable]:
    return {field: data(f"{prefix}_{field}", array) for field, array in arrays.items()}


def _check_distribution(name: str, prior: Any) -> None:
    if not isinstance(getattr(getattr(prior, "owner", None), "op", None), MeasurableOp) or prior.name:
        raise FormulaError(f"The prior of {name!r} must be like `pm.Normal.dist(0, 1)`.")


def _allows(prior: TensorVariable, value: float) -> bool:
    return bool(np.isfinite(pm.logp(prior, value).eval(mode="FAST_COMPILE")).any())


def _fixed_size(name: str, value: Any) -> TensorVariable:
    return pytensor.shared(np.array(value, float, order="C"), name=name, shape=np.shape(value))


class _WideHalfNormalRV(HalfNormalRV):
    pass


class _WideHalfNormal(pm.HalfNormal):
    """It starts at the rough size of an SD, not at its own scale, which is `WIDTH` times that.

    From a large SD, each subject can fit its few visits exactly, and chains stay there. An `initval`
    would do the same, but PyMC cannot transform a model that has one.
    """

    rv_op = _WideHalfNormalRV()

    def support_point(rv: TensorVariable, size: Any, loc: Any, sigma: TensorVariable) -> TensorVariable:
        return pt.broadcast_to(sigma / WIDTH, rv.shape)


def _listed(values: Any) -> str:
    text = ", ".join(f"{value:.3g}" for value in np.atleast_1d(values))
    return f"[{text}]" if np.ndim(values) else text


class Priors:
    """Adds each population parameter to the model in context, and keeps a record of its prior.

    `chosen` is what a stored result holds of `choices`, which fix the prior of the random effects.
    """

    def __init__(self, given: Mapping[str, Any], chosen: Mapping[str, Any]) -> None:
        check_kind("priors", given, Mapping, "{'death_alpha': pm.Normal.dist(0, 1)}")
        self.given = dict(given)
        self.choices = dict(chosen)
        self.text: dict[str, str] = {}
        self.details: dict[str, str] = {}  # for people alone
        self.numbers: dict[str, Any] = {}  # what the text leaves out, to tell two models apart
        for name, prior in self.given.items():
            _check_distribution(name, prior)

    def refuse_unused(self) -> None:
        for name in self.given:
            check_choice("prior name", name, self.text)

    def _add(
        self,
        name: str,
        dims: Dims,
        text: str,
        default: Callable[..., TensorVariable] | TensorVariable,
        positive: bool = False,
    ) -> TensorVariable:
        model = pm.modelcontext(None)
        shape = tuple(len(model.coords[dim]) for dim in dims)
        if name not in self.given and callable(default):
            self.text[name] = text
            return default(name, dims=dims, shape=shape)
        prior = self._record(name, self.given.get(name, default))
        own_shape = tuple(prior.shape.eval(mode="FAST_COMPILE").tolist())
        if prior.dtype != "float64" or own_shape != shape[len(shape) - len(own_shape) :]:
            labels = [list(model.coords[dim]) for dim in dims]
            raise FormulaError(
                f"The prior of {name!r} must be continuous: scalar, or shape {shape} for {labels}."
            )
        if positive and _allows(prior, -1e-9):
            raise FormulaError(
                f"{name!r} is positive, so its prior must be: use one like pm.HalfNormal."
            )
        size = shape[: len(shape) - prior.owner.op.ndim_supp]
        return model.register_rv(change_dist_size(prior, size), name, dims=dims)

    def _record(self, name: str, prior: TensorVariable) -> TensorVariable:
        self.text[name] = str_for_dist(prior)
        constants = [c.data for c in ancestors([prior]) if isinstance(c, Constant)]
        self.numbers[name] = [c for c in constants if isinstance(c, np.ndarray)]
        return prior

    def _normal(self, name: str, dims: Dims, text: str, mean: Any, root: np.ndarray, sd: float) -> Any:
        """mean + root @ N(0, sd^2 I)."""

        def default(name: str, **shape: Any) -> TensorVariable:
            axes, factor = unimodular(root)
            unit = _fixed_size(f"{name}_unit", np.repeat(factor, len(root)))
            spread = _fixed_size(f"{name}_spread", np.repeat(sd * factor, len(root)))
            contrasts = _fixed_size(f"{name}_contrasts", np.linalg.inv(axes))
            self.numbers[name] = root @ root.T
            self.details[name] = f", which makes the SDs {_listed(sd * np.linalg.norm(root, axis=1))}"
            axes = _fixed_size(f"{name}_axes", axes)
            return WhitenedNormal(name, mean, contrasts, spread, axes, unit, **shape)

        return self._add(name, dims, text, default)

    def _half_normal(
        self, name: str, dims: Dims, scale: Any, kind: Any = pm.HalfNormal
    ) -> TensorVariable:
        text = f"HalfNormal({_listed(scale)})"
        sigma = _fixed_size(f"{name}_scale", scale)
        return self._add(name, dims, text, lambda n, **shape: kind(n, sigma, **shape), positive=True)

    def beta(self, marker: LinearPredictor, dim: str) -> TensorVariable:
        name, root = f"{marker.name}_beta", whitening(marker.x)
        flat = root @ (marker.x @ root).mean(axis=0) * marker.level
        text = f"Normal: flat at {marker.level:.3g}, SD {5 * marker.spread:.3g} per orthonormal term"
        return self._normal(
            name, (dim,), text, _fixed_size(f"{name}_mean", flat), marker.spread * root, 5
        )

    def of_family(self, marker: MarkerModel, parameter: str, dims: Dims) -> TensorVariable:
        name, default = f"{marker.name}_{parameter}", marker.family.parameters[parameter]
        if default is RESIDUAL_SD:
            # With one visit each, the data cannot tell noise from level, so this keeps it off zero.
            rate = 1 / marker.mean.spread
            default = partial(pm.Gamma, alpha=2, beta=_fixed_size(f"{name}_rate", rate))
            return self._add(name, dims, f"Gamma(2, {rate:.3g})", default, positive=True)
        _check_distribution(name, default)
        if name in self.given and any(
            _allows(self.given[name], x) > _allows(default, x) for x in (-1e-9, 1 + 1e-9)
        ):
            raise FormulaError(
                f"The prior of {name!r} must keep to the range of {str_for_dist(default)}."
            )
        return self._add(name, dims, "", default)

    def cluster(
        self, owner: str, effects: ClusterEffects, dim: str, spread: float, information: np.ndarray
    ) -> None:
        """`information` is roughly each effect's, from the data."""
        spreads = coefficient_spreads(effects.matrix, spread)
        sd = self._half_normal(f"{owner}_cluster_sd", (dim,), spreads)
        _partly_centred(f"{owner}_cluster", sd[:, None], information, (dim, "cluster"))

    def effect_axes(self, spec: Specification) -> np.ndarray:
        """W in b = W c, where c has the prior. A user's prior is of the effects as they are written."""
        axes = block_diag(
            *(p.effect_axes for p in spec.predictors.values()), np.eye(len(spec.frailties))
        )
        if self.given.keys() & {"random_sd", "random_corr"}:
            axes = np.eye(len(axes))
        return np.array(self.choices.setdefault("axes", axes.tolist()))

    def effect_sd(self, name: str, spec: Specification, axes: np.ndarray) -> TensorVariable:
        scales = np.ones(len(axes))  # a frailty's
        for own in spec.predictors.values():
            design = own.z @ axes[np.ix_(own.effects, own.effects)]
            scales[own.effects] = coefficient_spreads(design, WIDTH * own.spread)
        if name not in self.given:
            scales = np.array(self.choices.setdefault("scales", scales.tolist()))
        return self._half_normal(name, ("effect",), scales, _WideHalfNormal)

    def random_partial(self, spec: Specification) -> TensorVariable:
        """Partial correlations, shifted to (0, 1), that make each block's correlations LKJ.

        Under LKJ, partial correlations are independent betas (Lewandowski, Kurowicka and Joe, 2009).
        """
        columns = spec.correlated_pairs[1]
        if not len(columns):
            return _fixed_size("no_pairs", np.zeros(0))
        eta = 2.0
        if "random_corr" in self.given:
            if not isinstance(self.given["random_corr"].owner.op, LKJCorrRV):
                raise FormulaError("The prior of 'random_corr' must be `pm.LKJCorr.dist(n, eta)`.")
            eta = float(self.given["random_corr"].owner.inputs[-1].eval(mode="FAST_COMPILE"))
        self.text["random_corr"] = f"LKJ({eta:g})"
        later = np.array([(spec.blocks[j + 1 :] == spec.blocks[j]).sum() for j in columns])
        a = eta + (later - 1) / 2
        return pm.Beta("random_partial", a, a, dims="effect_pair", shape=len(a))

    def alpha(self, event: EventModel, dim: str) -> TensorVariable:
        name, covariance = f"{event.name}_alpha", event.associations.covariance
        if event.options.shrinkage is None:
            root, zeros = np.linalg.inv(np.linalg.cholesky(covariance)).T, np.zeros(len(covariance))
            text = "Normal: 0, SD 2.5 per SD of each term"
            return self._normal(name, (dim,), text, _fixed_size("zeros", zeros), root, 2.5)
        if name in self.given:
            raise FormulaError(f"Give {name!r} a prior or `shrinkage`, not both.")
        variance, events = np.diagonal(covariance), event.spells.happened.sum()
        sd = self._shrinkage(event, dim) * _fixed_size(f"{name}_unit", variance**-0.5)
        self.text[name] = f"Normal: 0, SD by {event.options.shrinkage}, per SD of each term"
        self.details[name] = f", which are {_listed(np.sqrt(variance))}"
        return _partly_centred(name, sd, events * variance, (dim,))

    def _shrinkage(self, event: EventModel, dim: str) -> TensorVariable:
        """The horseshoe is Piironen and Vehtari's (2017), expecting half the terms to matter."""
        check_choice("`shrinkage`", event.options.shrinkage, ["ridge", "horseshoe"])
        name = f"{event.name}_shrinkage"
        if event.options.shrinkage == "ridge":
            return self._half_normal(name, (), 1.0)
        scale = event.spells.happened.sum() ** -0.5

        def half_t(name: str, **shape: Any) -> TensorVariable:
            return pm.HalfStudentT(name, 3, _fixed_size(f"{name}_scale", scale), **shape)

        overall = self._add(name, (), f"HalfStudentT(3, {scale:.3g})", half_t, positive=True)
        own = self._add(
            f"{event.name}_local_shrinkage", (dim,), "", pm.HalfCauchy.dist(1), positive=True
        )
        return ((overall * own) ** -2 + 2.5**-2) ** -0.5

    def gamma(self, event: EventModel, dim: str, alpha: TensorVariable | None) -> TensorVariable:
        name, w = f"{event.name}_gamma", event.w - event.w.mean(axis=0)
        root, mean = whitening(w), _fixed_size("zeros", np.zeros(w.shape[1]))
        if alpha is not None and any(
            np.ptp(event.design.matrix[:, term.column]) for term in event.terms
        ):
            # Beside value(m):x, the effect of x is at m = 0. Centre its prior at a typical m instead.
            slopes = root @ (w @ root).T @ event.associations.term_levels / len(w)
            mean = -(_fixed_size(f"{name}_shift", slopes) * alpha).sum(-1)
        return self._normal(name, (dim,), "Normal: 0, SD 2.5 per orthonormal term", mean, root, 2.5)

    def shape(self, event: EventModel, strata: Dims) -> TensorVariable:
        def default(name: str, **shape: Any) -> TensorVariable:
            return pm.LogNormal(name, 0, 1, **shape)

        return self._add(f"{event.name}_shape", strata, "LogNormal(0, 1)", default, positive=True)

    def log_baseline(self, event: EventModel, strata: Dims, coefficients: Dims) -> TensorVariable:
        name, spells = f"{event.name}_log_baseline", event.spells
        crude = np.log(spells.happened.sum() / (spells.stop - spells.start).sum())
        if not isinstance(event.baseline, Spline) or name in self.given:
            text, mean = f"Normal({crude:.3g}, 5)", _fixed_size(f"{name}_mean", crude)
            return self._add(
                name, strata + coefficients, text, lambda n, **s: pm.Normal(n, mean, 5, **s)
            )

        def gamma(name: str, **shape: Any) -> TensorVariable:
            return pm.Gamma(name, 5, 0.5, **shape)

        smoothing = self._add(f"{event.name}_smoothing", strata, "Gamma(5, 0.5)", gamma, positive=True)
        level, trend = (
            self._moments(f"{event.name}_level", crude),
            self._moments(f"{event.name}_trend", 0),
        )
        self.text[name] = "a level, a trend, and second differences N(0, 1 / smoothing)"
        return _penalised_spline(
            event, name, np.array([level, trend]).T, smoothing, strata + coefficients
        )

    def _moments(self, name: str, mean: float) -> tuple[float, float]:
        """Of a normal prior that is part of another."""
        sd = 5.0
        if (given := self.given.get(name)) is not None:
            if not isinstance(given.owner.op, NormalRV) or given.ndim:
                raise FormulaError(f"The prior of {name!r} must be one `pm.Normal.dist(mean, sd)`.")
            mean, sd = (
                float(x.eval(mode="FAST_COMPILE")) for x in given.owner.op.dist_params(given.owner)
            )
            self._record(name, given)
        self.text[name] = f"Normal({mean:.3g}, {sd:.3g})"
        return mean, sd


def _partly_centred(
    name: str, sd: TensorVariable, information: np.ndarray, dims: Dims
) -> TensorVariable:
    given = _fixed_size(f"{name}_information", information)
    return PartlyCentredNormal(name, sd, given, dims=dims, shape=information.shape)


def _penalised_spline(
    event: EventModel, name: str, line: np.ndarray, smoothing: TensorVariable, dims: Dims
) -> TensorVariable:
    """Coefficients whose second differences are N(0, 1 / smoothing).

    `line` has the means, then the SDs, of their level and of their trend from the middle to the end.

    The sampler's coordinates shrink with the posterior as smoothing grows, which removes the funnel.
    The information in the data is about the sum, over events, of the squared basis.
    """
    size = event.baseline.size
    differences = np.diff(np.eye(size), 2, axis=0)
    trend = np.linspace(-1, 1, size)
    smooth = np.array([np.full(size, 1 / size), trend / (trend @ trend)])
    contrasts, factor = unimodular(np.vstack([smooth, differences]))
    is_rough = np.arange(size) >= 2
    sd = pt.where(is_rough, smoothing[..., None] ** -0.5, np.resize(line[1], size)) / factor

    at_events = event.baseline.matrix(event.event_times)
    # A small ramp and a sign rule make the axes unique, so that no row order can change them.
    ramp = np.linspace(1, 2, size) / 1000
    penalty, axes, information = differences.T @ differences + np.diag(ramp), [], []
    for stratum in range(len(event.strata)):
        own = at_events[event.event_strata == stratum]
        unpenalised = own.T @ own + smooth.T / line[1] ** 2 @ smooth + np.eye(size) / 1000
        roughness, directions = eigh(penalty, unpenalised + penalty)
        directions, stretch = unimodular(directions * np.sign(np.sqrt(ramp) @ directions))
        axes.append(directions)
        information.append(np.array([1 - roughness, roughness]).clip(0) / stretch**2)
    squeeze = slice(None) if len(dims) == 2 else 0
    from_data, from_penalty = (
        _fixed_size(f"{name}_{source}", np.array(information)[squeeze, k])
        for k, source in enumerate(["information", "roughness"])
    )
    unit = (from_data + smoothing[..., None] * from_penalty) ** -0.5
    axes = _fixed_size(f"{name}_axes", np.array(axes)[squeeze])
    shape = (len(event.strata), size)[-len(dims) :]
    mean = _fixed_size(f"{name}_mean", line[0, 0] + line[0, 1] * trend)
    contrasts = _fixed_size(f"{name}_contrasts", contrasts)
    return WhitenedNormal(name, mean, contrasts, sd, axes, unit, dims=dims, shape=shape)
