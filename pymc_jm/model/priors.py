"""Default priors, which scale with the data, and users' replacements for them."""

from collections.abc import Callable, Mapping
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
from scipy.linalg import eigh

from pymc_jm.density.whitened import WhitenedNormal, unimodular
from pymc_jm.errors import FormulaError
from pymc_jm.model.baselines import Spline
from pymc_jm.model.events import EventModel
from pymc_jm.model.markers import MarkerModel, whitening
from pymc_jm.model.options import check_choice
from pymc_jm.model.specification import Specification

type Dims = tuple[str, ...]


def data(name: str, value: Any) -> TensorVariable:
    """Numbers that compiled code reads at run time, so that new data need no compiling.

    Unlike `pm.Data`, they are not copied into every result.
    """
    return pytensor.shared(np.array(value, order="C"), name=name)


def _fixed_size(name: str, value: Any) -> TensorVariable:
    return pytensor.shared(np.array(value, float, order="C"), name=name, shape=np.shape(value))


class Priors:
    """Adds each population parameter to the model in context, and keeps a record of its prior."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = dict(given)
        self.text: dict[str, str] = {}
        self.numbers: dict[str, Any] = {}  # what the text leaves out, to tell two models apart
        for name, prior in self.given.items():
            if (
                not (isinstance(getattr(getattr(prior, "owner", None), "op", None), MeasurableOp))
                or prior.name
            ):
                raise FormulaError(f"The prior of {name!r} must be like `pm.Normal.dist(0, 1)`.")

    def refuse_unused(self) -> None:
        for name in self.given:
            check_choice("prior name", name, self.text)

    def _add(
        self,
        name: str,
        dims: Dims,
        text: str,
        default: Callable[..., TensorVariable],
        positive: bool = False,
    ) -> TensorVariable:
        model = pm.modelcontext(None)
        shape = tuple(len(model.coords[dim]) for dim in dims)
        if name not in self.given:
            self.text[name] = text
            return default(name, dims=dims, shape=shape)
        prior = self._record(name)
        own_shape = tuple(prior.shape.eval(mode="FAST_COMPILE").tolist())
        if prior.dtype != "float64" or own_shape != shape[len(shape) - len(own_shape) :]:
            labels = [list(model.coords[dim]) for dim in dims]
            raise FormulaError(
                f"The prior of {name!r} must be continuous: scalar, or shape {shape} for {labels}."
            )
        if positive and np.isfinite(pm.logp(prior, -1e-9).eval(mode="FAST_COMPILE")).any():
            raise FormulaError(
                f"{name!r} is positive, so its prior must be: use one like pm.HalfNormal."
            )
        size = shape[: len(shape) - prior.owner.op.ndim_supp]
        return model.register_rv(change_dist_size(prior, size), name, dims=dims)

    def _record(self, name: str) -> TensorVariable:
        prior = self.given[name]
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
            axes = _fixed_size(f"{name}_axes", axes)
            return WhitenedNormal(name, mean, contrasts, spread, axes, unit, **shape)

        return self._add(name, dims, text, default)

    def _half_normal(self, name: str, dims: Dims, scale: Any) -> TensorVariable:
        scales = ", ".join(f"{value:.3g}" for value in np.atleast_1d(scale))
        text = f"HalfNormal({f'[{scales}]' if np.ndim(scale) else scales})"
        sigma = _fixed_size(f"{name}_scale", scale)
        return self._add(
            name, dims, text, lambda n, **shape: pm.HalfNormal(n, sigma, **shape), positive=True
        )

    def beta(self, marker: MarkerModel, dim: str) -> TensorVariable:
        name, root = f"{marker.name}_beta", whitening(marker.x)
        flat = root @ (marker.x @ root).mean(axis=0) * marker.level
        text = f"Normal: flat at {marker.level:.3g}, SD {5 * marker.spread:.3g} per orthonormal term"
        return self._normal(
            name, (dim,), text, _fixed_size(f"{name}_mean", flat), marker.spread * root, 5
        )

    def sigma(self, marker: MarkerModel) -> TensorVariable:
        return self._half_normal(f"{marker.name}_sigma", (), 2.5 * marker.spread)

    def random_sd(self, spec: Specification) -> TensorVariable:
        spreads = np.concatenate([marker.effect_spreads for marker in spec.markers.values()])
        return self._half_normal("random_sd", ("effect",), 2.5 * spreads)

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
        root = np.zeros((len(event.terms),) * 2)
        kinds = [(term.association, term.effect) for term in event.terms]
        for kind in dict.fromkeys(kinds):
            same = np.flatnonzero([other == kind for other in kinds])
            root[np.ix_(same, same)] = whitening(event.term_spreads[:, same])
        text = "Normal: 0, SD 2.5 per SD of the marker"
        return self._normal(
            f"{event.name}_alpha", (dim,), text, _fixed_size("zeros", np.zeros(len(root))), root, 2.5
        )

    def gamma(self, event: EventModel, dim: str, alpha: TensorVariable | None) -> TensorVariable:
        name, w = f"{event.name}_gamma", event.w - event.w.mean(axis=0)
        root, mean = whitening(w), _fixed_size("zeros", np.zeros(w.shape[1]))
        if alpha is not None and any(
            np.ptp(event.design.matrix[:, term.column]) for term in event.terms
        ):
            # Beside value(m):x, the effect of x is at m = 0. Centre its prior at a typical m instead.
            slopes = root @ (w @ root).T @ event.term_levels / len(w)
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
        self.text[name] = f"Normal: level {crude:.3g} and trend 0, SD 5; second differences by smoothing"
        return _penalised_spline(event, name, crude, smoothing, strata + coefficients)


def _penalised_spline(
    event: EventModel, name: str, level: float, smoothing: TensorVariable, dims: Dims
) -> TensorVariable:
    """Coefficients whose second differences are N(0, 1 / smoothing).

    The sampler's coordinates shrink with the posterior as smoothing grows, which removes the funnel.
    The information in the data is about the sum, over events, of the squared basis.
    """
    size = event.baseline.size
    differences = np.diff(np.eye(size), 2, axis=0)
    trend = np.linspace(-1, 1, size)
    smooth = np.array([np.full(size, 1 / size), trend / (trend @ trend)])
    contrasts, factor = unimodular(np.vstack([smooth, differences]))
    is_rough = np.arange(size) >= 2
    sd = pt.where(is_rough, smoothing[..., None] ** -0.5, 5.0) / factor

    at_events = event.baseline.matrix(event.spells.stop[event.spells.happened])
    # A small ramp and a sign rule make the axes unique, so that no row order can change them.
    ramp = np.linspace(1, 2, size) / 1000
    penalty, axes, information = differences.T @ differences + np.diag(ramp), [], []
    for stratum in range(len(event.strata)):
        own = at_events[event.event_strata == stratum]
        unpenalised = own.T @ own + smooth.T @ smooth / 5**2 + np.eye(size) / 1000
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
    mean = _fixed_size(f"{name}_mean", np.full(size, level))
    contrasts = _fixed_size(f"{name}_contrasts", contrasts)
    return WhitenedNormal(name, mean, contrasts, sd, axes, unit, dims=dims, shape=shape)
