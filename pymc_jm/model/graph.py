"""The `pm.Model` of a specification."""

from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.multivariate import LKJCorrRV
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.basic import HalfNormalRV
from scipy.linalg import block_diag

from pymc_jm.data.design import coefficient_spreads
from pymc_jm.errors import FormulaError
from pymc_jm.model.entry import entry_terms
from pymc_jm.model.hazard_rule import HazardRule
from pymc_jm.model.longitudinal.centring import centred
from pymc_jm.model.longitudinal.jacobian import is_transformed, log_jacobians
from pymc_jm.model.priors import Parameter, Priors, data, hyperparameter, shared
from pymc_jm.model.specification import Specification
from pymc_jm.model.terms import event_data, event_terms, marker_data, marker_terms
from pymc_jm.ops.backends import refuse_single_precision
from pymc_jm.ops.correlations import CholeskyFactor, TriangularFactor

ENTRY = "survival_to_entry"
WIDTH = 2.5  # of the prior of an effect's SD, over that SD's rough size


def build_model(spec: Specification, priors: Priors, rule: HazardRule) -> pm.Model:
    refuse_single_precision()
    with pm.Model(coords={"subject": spec.ids.tolist()}) as model:
        width = len(spec.effect_labels)
        shape = model.dim_lengths["subject"], width
        if width:
            factor = _covariance_factor(spec, priors)
            b = pm.MvNormal("b", np.zeros(width), chol=factor, dims=("subject", "effect"), shape=shape)
        else:
            b = data("no_effects", np.zeros((len(spec.ids), 0)))
        for marker in spec.markers.values():
            marker.add_parameters(priors)
        for event in spec.events.values():
            event.add_parameters(priors)
        read = [k for event in spec.events.values() for k in event.associations.effects]
        values, b = centred(spec.predictors.values(), spec.cohort, model.named_vars, b, width, read)
        for name, marker in spec.markers.items():
            measured = shared(name, marker_data(marker, spec.cohort))
            terms = marker_terms(marker, values, b, measured)
            pm.Potential(marker.likelihood_name, terms, dims="subject")
            if is_transformed(marker):
                jacobians = np.bincount(marker.rows.subject, log_jacobians(marker), len(spec.ids))
                pm.Potential(marker.jacobian_name, data(f"{name}_jacobians", jacobians), dims="subject")
        arrays = rule.shared(partial(event_data, spec, spec.cohort, spec.spells))
        for name, terms in event_terms(spec, values, b, arrays).items():
            pm.Potential(spec.events[name].likelihood_name, terms, dims="subject")
        if spec.from_origin:
            pm.Potential(ENTRY, entry_terms(spec, model.named_vars, factor, rule), dims="subject")
    priors.refuse_unused()
    return model


def _covariance_factor(spec: Specification, priors: Priors) -> TensorVariable:
    """The Cholesky factor of the effects' covariance. It also adds their SDs and correlations."""
    axes = _effect_axes(spec, priors)
    is_anchored = not np.array_equal(axes, np.eye(len(axes)))
    sampled = spec.random_sd._replace(name="anchored_sd") if is_anchored else spec.random_sd
    sd = _effect_sd(sampled, spec, priors, axes)
    partials = _partial_correlations(spec, priors)
    pairs = data("pairs", np.column_stack(spec.correlated_pairs))
    factor = CholeskyFactor().apply(sd, partials, pairs)
    if is_anchored:
        root = pt.specify_shape(data("effect_axes", axes), axes.shape) @ factor
        factor = TriangularFactor().apply(root)
        unit = factor / spec.random_sd.deterministic(pt.sqrt((root**2).sum(1)))[:, None]
    else:
        unit = CholeskyFactor().apply(pt.ones_like(sd), partials, pairs)
    spec.random_corr.deterministic(unit @ unit.T)
    return factor


def _effect_axes(spec: Specification, priors: Priors) -> np.ndarray:
    """W in b = W c, where c has the prior. A user's prior is of the effects as they are written."""
    axes = block_diag(*(p.effect_axes for p in spec.predictors.values()), np.eye(len(spec.frailties)))
    if priors.is_given(spec.random_sd.name) or priors.is_given(spec.random_corr.name):
        axes = np.eye(len(axes))
    return np.array(priors.choices.setdefault("axes", axes.tolist()))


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


def _effect_sd(sd: Parameter, spec: Specification, priors: Priors, axes: np.ndarray) -> TensorVariable:
    scales = np.ones(len(axes))  # a frailty's
    for own in spec.predictors.values():
        design = own.z @ axes[np.ix_(own.effects, own.effects)]
        scales[own.effects] = coefficient_spreads(design, WIDTH * own.spread)
    if sd.name not in priors.given:
        scales = np.array(priors.choices.setdefault("scales", scales.tolist()))
    return priors.half_normal(sd, scales, _WideHalfNormal)


def _partial_correlations(spec: Specification, priors: Priors) -> TensorVariable:
    """Shifted to (0, 1), and such that each block's correlations are LKJ.

    Under LKJ, partial correlations are independent betas (Lewandowski, Kurowicka and Joe, 2009).
    """
    rows, columns = spec.correlated_pairs
    if not len(rows):
        return hyperparameter("no_pairs", np.zeros(0))
    eta = 2.0
    labels = spec.effect_labels
    if (given := priors.given.get(spec.random_corr.name)) is not None:
        if not isinstance(given.owner.op, LKJCorrRV):
            raise FormulaError("The prior of 'random_corr' must be `pm.LKJCorr.dist(n, eta)`.")
        eta = float(given.owner.inputs[-1].eval(mode="FAST_COMPILE"))
    priors.text[spec.random_corr.name] = f"LKJ({eta:g})"
    later = np.array([(spec.blocks[j + 1 :] == spec.blocks[j]).sum() for j in columns])
    a = eta + (later - 1) / 2
    pairs = [f"{labels[j]} ~ {labels[i]}" for i, j in zip(rows, columns, strict=True)]
    return Parameter("random_partial", {"effect_pair": pairs}).random(pm.Beta, a, a)


def marker_factors(spec: Specification, model: pm.Model) -> list[str]:
    """The potentials that make up the likelihood of the measurements, given entry."""
    names = [name for m in spec.markers.values() for name in (m.likelihood_name, m.jacobian_name)]
    return [name for name in [*names, ENTRY] if name in model.named_vars]


def likelihood_of(spec: Specification, model: pm.Model) -> dict[str, Any]:
    """What `MarginalLikelihood` must be told about a built model."""
    events = spec.events.values()
    names = marker_factors(spec, model) + [event.likelihood_name for event in events]
    penalties = {n: p for event in events for n, p in event.baseline.penalties(model.named_vars).items()}
    return {"likelihood": names, "penalties": list(penalties.values()), "smoothing": list(penalties)}
