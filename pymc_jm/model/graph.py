"""The `pm.Model` of a specification."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_jm.model.entry import entry_terms
from pymc_jm.model.hazard.events import EventModel
from pymc_jm.model.hazard_rule import HazardRule
from pymc_jm.model.longitudinal.jacobian import is_transformed, log_jacobians
from pymc_jm.model.longitudinal.markers import MarkerModel
from pymc_jm.model.priors import Priors, data, shared
from pymc_jm.model.specification import Specification
from pymc_jm.model.terms import event_data, event_terms, marker_data, marker_terms
from pymc_jm.ops.backends import refuse_single_precision
from pymc_jm.ops.correlations import CholeskyFactor, TriangularFactor

ENTRY = "survival_to_entry"


def build_model(spec: Specification, priors: Priors, rule: HazardRule) -> pm.Model:
    refuse_single_precision()
    labels, (rows, columns) = spec.effect_labels, spec.correlated_pairs
    coords = {"subject": spec.ids.tolist(), "effect": labels, "other_effect": labels}
    if len(rows):
        coords["effect_pair"] = [
            f"{labels[j]} ~ {labels[i]}" for i, j in zip(rows, columns, strict=True)
        ]
    if spec.clusters.columns:
        coords["cluster"] = spec.clusters.labels.tolist()
    with pm.Model(coords=coords) as model:
        factor = _covariance_factor(spec, priors)
        shape = model.dim_lengths["subject"], len(labels)
        b = pm.MvNormal("b", np.zeros(len(labels)), chol=factor, dims=("subject", "effect"), shape=shape)
        for marker in spec.markers.values():
            _add_marker(model, marker, spec, priors, b)
        for event in spec.events.values():
            _add_event_parameters(model, event, spec, priors)
        spells = {name: event.spells for name, event in spec.events.items()}
        arrays = rule.shared(partial(event_data, spec, spec.cohort, spells))
        for name, terms in event_terms(spec, model.named_vars, b, arrays).items():
            pm.Potential(f"{name}_likelihood", terms, dims="subject")
        if spec.from_origin:
            pm.Potential(ENTRY, entry_terms(spec, model.named_vars, factor, rule), dims="subject")
    priors.refuse_unused()
    return model


def _covariance_factor(spec: Specification, priors: Priors) -> TensorVariable:
    """The Cholesky factor of the effects' covariance. It also adds their SDs and correlations."""
    axes = priors.effect_axes(spec)
    is_anchored = not np.array_equal(axes, np.eye(len(axes)))
    sd = priors.effect_sd("anchored_sd" if is_anchored else "random_sd", spec, axes)
    partials, pairs = priors.random_partial(spec), data("pairs", np.column_stack(spec.correlated_pairs))
    factor = CholeskyFactor().apply(sd, partials, pairs)
    if is_anchored:
        root = pt.specify_shape(data("effect_axes", axes), axes.shape) @ factor
        factor = TriangularFactor().apply(root)
        unit = factor / pm.Deterministic("random_sd", pt.sqrt((root**2).sum(1)), dims="effect")[:, None]
    else:
        unit = CholeskyFactor().apply(pt.ones_like(sd), partials, pairs)
    pm.Deterministic("random_corr", unit @ unit.T, dims=("effect", "other_effect"))
    return factor


def _dim(model: pm.Model, name: str, labels: Any) -> str:
    model.add_coord(name, list(labels))
    return name


def _add_marker(
    model: pm.Model, marker: MarkerModel, spec: Specification, priors: Priors, b: TensorVariable
) -> None:
    name, subject = marker.name, marker.rows.subject
    for predictor in marker.predictors:
        priors.beta(predictor, _dim(model, f"{predictor.name}_term", predictor.fixed.labels))
        if (effects := predictor.clustered).labels:
            # Each subject says about as much as one measurement of typical spread.
            weights = 1 / np.bincount(subject)[subject] / predictor.spread**2
            information = effects.information(spec.clusters.owners(spec.cohort, subject)[1], weights)
            dim = _dim(model, f"{predictor.name}_cluster_term", effects.labels)
            priors.cluster(predictor.name, effects, dim, predictor.spread, information)
    for parameter in marker.parameters:
        is_gaps = marker.family.name == "ordinal"
        dims = (_dim(model, f"{name}_level", marker.response_levels[1:-1]),) if is_gaps else ()
        priors.of_family(marker, parameter, dims)
    arrays = shared(name, marker_data(marker, spec.cohort))
    pm.Potential(f"{name}_likelihood", marker_terms(marker, model.named_vars, b, arrays), dims="subject")
    if is_transformed(marker):
        jacobians = np.bincount(subject, log_jacobians(marker), len(spec.ids))
        pm.Potential(f"{name}_jacobian", data(f"{name}_jacobians", jacobians), dims="subject")


def log_hazard_offset(event: EventModel, values: Mapping[str, Any]) -> Any:
    """What centring takes from the log hazard: log_baseline less this is the usual intercept."""
    offset = 0.0
    for suffix, labels in ("gamma", event.gamma_labels), ("alpha", event.alpha_labels):
        if labels:
            centre = np.array([event.centre[label] for label in labels])
            offset = offset + (values[f"{event.name}_{suffix}"] * centre).sum()
    if event.is_weibull:
        offset = offset + (values[f"{event.name}_shape"] - 1) * np.log(event.centre["time"])
    return offset


def _add_event_parameters(
    model: pm.Model, event: EventModel, spec: Specification, priors: Priors
) -> None:
    name, baseline = event.name, event.baseline
    alpha = (
        priors.alpha(event, _dim(model, f"{name}_association", event.alpha_labels))
        if event.terms
        else None
    )
    if event.covariates:
        priors.gamma(event, _dim(model, f"{name}_term", event.gamma_labels), alpha)
    if event.clustered.labels:
        cluster = spec.clusters.owners(spec.cohort, event.rows.subject)[1]
        information = event.clustered.information(cluster, event.ends_in_event)
        dim = _dim(model, f"{name}_cluster_term", event.clustered.labels)
        priors.cluster(name, event.clustered, dim, 1.0, information)
    strata = (_dim(model, f"{name}_stratum", event.strata),) if event.formula.strata else ()
    pieces = (_dim(model, f"{name}_basis", range(baseline.size)),) if baseline.takes_knots else ()
    shape = priors.shape(event, strata) if event.is_weibull else None
    log_baseline = priors.log_baseline(event, strata, pieces)
    if not baseline.takes_knots:
        intercept = log_baseline - log_hazard_offset(event, model.named_vars)
        pm.Deterministic(f"{name}_intercept", intercept, dims=strata)
        if shape is None:
            pm.Deterministic(f"{name}_rate", pt.exp(intercept), dims=strata)
        else:
            pm.Deterministic(f"{name}_scale", pt.exp(-intercept / shape), dims=strata)


def marker_factors(spec: Specification, model: pm.Model) -> list[str]:
    """The potentials that make up the likelihood of the measurements, given entry."""
    names = [f"{name}_{part}" for name in spec.markers for part in ("likelihood", "jacobian")]
    return [name for name in [*names, ENTRY] if name in model.named_vars]


def likelihood_of(spec: Specification, model: pm.Model) -> dict[str, Any]:
    """What `MarginalLikelihood` must be told about a built model."""
    smoothed = [name for name in spec.events if f"{name}_smoothing" in model.named_vars]
    penalties = [
        -model[f"{name}_smoothing"] * (pt.diff(model[f"{name}_log_baseline"], 2) ** 2).sum(-1) / 2
        for name in smoothed
    ]
    names = marker_factors(spec, model) + [f"{name}_likelihood" for name in spec.events]
    return {
        "likelihood": names,
        "penalties": penalties,
        "smoothing": [f"{n}_smoothing" for n in smoothed],
    }
