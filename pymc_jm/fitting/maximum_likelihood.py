"""A built model's integrated likelihood, and its maximum."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pymc as pm

from pymc_jm.errors import ModelError
from pymc_jm.ml.likelihood import MarginalLikelihood
from pymc_jm.ml.result import MLFit
from pymc_jm.model.built import BuiltModel
from pymc_jm.model.extension import copy_additions, subject_variables
from pymc_jm.model.graph import likelihood_of
from pymc_jm.model.priors import PART
from pymc_jm.prediction.predictor import refine_at
from pymc_jm.simulation.parameter_values import checked_values


def integrated(
    built: BuiltModel, likelihood: Sequence[str], priors: Sequence[str]
) -> MarginalLikelihood:
    """`likelihood` and `priors` classify the potentials that the user added."""

    def build() -> MarginalLikelihood:
        model = built.pymc if subject_variables(built.pymc) else _with_idle_effect(built.pymc)
        own = likelihood_of(built.spec, model)
        own["likelihood"] += likelihood
        return MarginalLikelihood(subject_variables(model), priors=priors, model=model, **own)

    return built.compiled(("likelihood", tuple(likelihood), tuple(priors)), build)


def _with_idle_effect(model: pm.Model) -> pm.Model:
    """A model of events alone, with an effect that nothing reads and that integrates to 1."""
    with pm.Model(coords={"subject": model.coords["subject"]}, model=None) as twin:
        copy_additions(model, model.named_vars, twin)
        pm.Normal("b", dims="subject")
    return twin


def refuse_clusters(built: BuiltModel) -> None:
    if columns := built.spec.clusters.columns:
        raise ModelError(
            f"Subjects share the effects of {columns[0]!r}, so maximum likelihood cannot integrate "
            "them out. Use `fit()`, or make it a covariate or a stratum."
        )


def maximise(
    built: BuiltModel, fit_from: Callable[..., MLFit], start: Mapping[str, Any] | None
) -> MLFit:
    """Fit, and fit again for as long as the hazard integral is too coarse at the estimates."""
    built.rule.use(1)
    fit = fit_from(start=start)
    while refine_at(built, [checked_values(built.spec, built.pymc, fit.values | fit.derived)]):
        fit = fit_from(start=fit.values)
    is_internal = fit.estimates.index.str.startswith(("random_partial[", "anchored_sd["))
    is_internal |= fit.estimates.index.str.match(rf"[^\[]+{PART}(\d+$|others\[)")
    return replace(fit, estimates=fit.estimates[~is_internal])
