"""The `pm.Model` of a specification."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_jm.model.correlations import CholeskyFactor
from pymc_jm.model.events import EventModel
from pymc_jm.model.families import GAUSSIAN
from pymc_jm.model.markers import MarkerModel, Measurements
from pymc_jm.model.priors import Priors, data
from pymc_jm.model.specification import Specification
from pymc_jm.model.terms import event_data, event_terms, family_arguments, marker_data, marker_terms


def build_model(spec: Specification, priors: Priors) -> pm.Model:
    labels, (rows, columns) = spec.effect_labels, spec.correlated_pairs
    coords = {"subject": spec.ids.tolist(), "effect": labels, "other_effect": labels}
    if len(rows):
        coords["effect_pair"] = [
            f"{labels[j]} ~ {labels[i]}" for i, j in zip(rows, columns, strict=True)
        ]
    with pm.Model(coords=coords) as model:
        sd, partial = priors.random_sd(spec), priors.random_partial(spec)
        pairs = data("pairs", np.c_[rows, columns])
        factor = CholeskyFactor()(pt.ones_like(sd), partial, pairs)[0]
        pm.Deterministic("random_corr", factor @ factor.T, dims=("effect", "other_effect"))
        shape = model.dim_lengths["subject"], len(labels)
        b = pm.MvNormal(
            "b",
            np.zeros(len(labels)),
            chol=CholeskyFactor()(sd, partial, pairs)[0],
            dims=("subject", "effect"),
            shape=shape,
        )
        for marker in spec.markers.values():
            _add_marker(model, marker, priors, b, len(spec.ids))
        for event in spec.events.values():
            _add_event(model, event, spec, priors, b)
    priors.refuse_unused()
    return model


def _shared(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, TensorVariable]:
    return {field: data(f"{prefix}_{field}", array) for field, array in arrays.items()}


def _dim(model: pm.Model, name: str, labels: Any) -> str:
    model.add_coord(name, list(labels))
    return name


def _add_marker(
    model: pm.Model, marker: MarkerModel, priors: Priors, b: TensorVariable, subjects: int
) -> None:
    name = marker.name
    priors.beta(marker, _dim(model, f"{name}_term", marker.fixed.labels))
    measured = Measurements(marker.rows.subject, marker.time, marker.y, marker.matrix)
    arrays = _shared(name, marker_data(marker, measured, subjects))
    if marker.family is GAUSSIAN:
        priors.sigma(marker)
        pm.Potential(
            f"{name}_likelihood", marker_terms(marker, model.named_vars, b, arrays), dims="subject"
        )
    else:
        arguments = family_arguments(marker, model.named_vars, b, arrays)
        marker.family.distribution(f"{name}_likelihood", **arguments, observed=arrays["y"])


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

    arrays = _shared(name, event_data(event, spec.cohort, event.spells))
    pm.Potential(f"{name}_likelihood", event_terms(event, model.named_vars, b, arrays), dims="subject")


def likelihood_of(spec: Specification, model: pm.Model) -> dict[str, Any]:
    """What `MarginalLikelihood` must be told about a built model."""
    penalties = []
    for name in spec.events:
        if f"{name}_smoothing" in model.named_vars:
            roughness = (pt.diff(model[f"{name}_log_baseline"], 2) ** 2).sum(-1)
            penalties.append(-model[f"{name}_smoothing"] * roughness / 2)
    return {
        "likelihood": [f"{name}_likelihood" for name in [*spec.markers, *spec.events]],
        "penalties": penalties,
        "subject_index": {
            f"{name}_likelihood": m.rows.subject
            for name, m in spec.markers.items()
            if m.family is not GAUSSIAN
        },
    }
