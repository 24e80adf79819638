"""The `pm.Model` of a specification."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_jm.model.correlations import CholeskyFactor
from pymc_jm.model.entry import entry_terms
from pymc_jm.model.events import EventModel
from pymc_jm.model.markers import MarkerModel
from pymc_jm.model.priors import Priors, data, shared
from pymc_jm.model.specification import Specification
from pymc_jm.model.terms import event_data, event_terms, marker_data, marker_terms

ENTRY = "survival_to_entry"


def build_model(spec: Specification, priors: Priors) -> pm.Model:
    labels, (rows, columns) = spec.effect_labels, spec.correlated_pairs
    coords = {"subject": spec.ids.tolist(), "effect": labels, "other_effect": labels}
    if len(rows):
        coords["effect_pair"] = [
            f"{labels[j]} ~ {labels[i]}" for i, j in zip(rows, columns, strict=True)
        ]
    if spec.clusters.columns:
        coords["cluster"] = spec.clusters.labels.tolist()
    with pm.Model(coords=coords) as model:
        sd, partial = priors.random_sd(spec), priors.random_partial(spec)
        pairs = data("pairs", np.c_[rows, columns])
        factor, unit = (
            CholeskyFactor().apply(scale, partial, pairs) for scale in (sd, pt.ones_like(sd))
        )
        pm.Deterministic("random_corr", unit @ unit.T, dims=("effect", "other_effect"))
        shape = model.dim_lengths["subject"], len(labels)
        b = pm.MvNormal("b", np.zeros(len(labels)), chol=factor, dims=("subject", "effect"), shape=shape)
        for marker in spec.markers.values():
            _add_marker(model, marker, spec, priors, b)
        for event in spec.events.values():
            _add_event(model, event, spec, priors, b)
        if spec.from_origin:
            pm.Potential(ENTRY, entry_terms(spec, model.named_vars, factor), dims="subject")
    priors.refuse_unused()
    return model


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


def _add_event(
    model: pm.Model, event: EventModel, spec: Specification, priors: Priors, b: TensorVariable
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

    arrays = shared(name, event_data(event, spec.cohort, event.spells))
    pm.Potential(f"{name}_likelihood", event_terms(event, model.named_vars, b, arrays), dims="subject")


def likelihood_of(spec: Specification, model: pm.Model) -> dict[str, Any]:
    """What `MarginalLikelihood` must be told about a built model."""
    penalties = []
    for name in spec.events:
        if f"{name}_smoothing" in model.named_vars:
            roughness = (pt.diff(model[f"{name}_log_baseline"], 2) ** 2).sum(-1)
            penalties.append(-model[f"{name}_smoothing"] * roughness / 2)
    names = [f"{name}_likelihood" for name in [*spec.markers, *spec.events]]
    return {"likelihood": names + [ENTRY] * spec.from_origin, "penalties": penalties}
