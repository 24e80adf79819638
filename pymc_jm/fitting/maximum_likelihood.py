"""A built model's integrated likelihood, and its maximum."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pymc_jm.errors import ModelError
from pymc_jm.ml.likelihood import MarginalLikelihood
from pymc_jm.ml.result import MLFit
from pymc_jm.model.built import BuiltModel
from pymc_jm.model.extension import subject_variables
from pymc_jm.model.graph import likelihood_of
from pymc_jm.prediction.predictor import refine_at
from pymc_jm.simulation.parameter_values import checked_values


def integrated(
    built: BuiltModel, likelihood: Sequence[str], priors: Sequence[str]
) -> MarginalLikelihood:
    """`likelihood` and `priors` classify the potentials that the user added."""

    def build() -> MarginalLikelihood:
        own = likelihood_of(built.spec, built.pymc)
        own["likelihood"] += likelihood
        return MarginalLikelihood(subject_variables(built.pymc), priors=priors, model=built.pymc, **own)

    return built.compiled(("likelihood", tuple(likelihood), tuple(priors)), build)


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
    return replace(fit, estimates=fit.estimates[~is_internal])
