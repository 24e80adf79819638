"""The front of the package: a joint model from data frames and formulas."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from pymc_jm.errors import ModelError, ResultError
from pymc_jm.fitting.checkpoints import Checkpoint
from pymc_jm.fitting.converging import DRAWS, accurate, checked
from pymc_jm.fitting.fitter import CHAINS, Fitter
from pymc_jm.formulas.options import Event, Marker, check_choice
from pymc_jm.ml.integration.quadrature import Quadrature
from pymc_jm.ml.likelihood import AUTOMATIC, MarginalLikelihood
from pymc_jm.ml.result import MLFit
from pymc_jm.model.extension import Compiled, copy_additions, refuse_extended, subject_variables
from pymc_jm.model.graph import build_model, likelihood_of, marker_factors
from pymc_jm.model.hazard_rule import HazardRule
from pymc_jm.model.priors import Priors
from pymc_jm.model.slips import warn_of_slips
from pymc_jm.model.specification import Specification
from pymc_jm.model.stored import description
from pymc_jm.model.stored.description import KEY, check_result
from pymc_jm.model.words import in_words
from pymc_jm.prediction.predictor import as_values, thinned
from pymc_jm.prediction.refinement import CHECKED_DRAWS, needed_refinement
from pymc_jm.predictions import Predictions
from pymc_jm.reports.summary import summarise
from pymc_jm.simulation.new_tables import Simulation, simulate
from pymc_jm.simulation.parameter_values import checked_values, posterior_draw
from pymc_jm.validation.assessment import Assessment
from pymc_jm.validation.cross_validation import cross_validate


class JointModel(Predictions):
    """Markers and event times, linked by shared random effects.

    Expressions in formulas mean what they do in R, and no text is run as code.

    Parameters
    ----------
    markers
        By name, each a formula such as "log(bili) ~ year + (year | id)", or a `Marker`.
    events
        By name, each a formula such as "Surv(years, status == 'dead') ~ sex + value(bili)", or an
        `Event`. Several are competing risks, unless they are recurrent or transitions.
    visits, subjects
        pandas or Polars frames, with a row per visit and a row per subject. Leave `subjects` out if
        `visits` is one long table in which the subjects' columns repeat. `visits` may also be a dict
        with a table for each marker.
    time
        The column of visit times.
    subject
        The column of ids. It is needed only if the formulas also group subjects, as by centre.
    priors
        Distributions such as `pm.Normal.dist(0, 1)`, by the names that `print(model)` lists.
    correlate_markers
        Whether different markers' random effects are correlated.
    after_follow_up
        "error" or "drop", for measurements after a subject's follow-up has ended.
    effects_at
        Under delayed entry, whether the random effects' distribution describes subjects at their
        "entry", or at the time "origin", before any have been lost.

    Attributes
    ----------
    pymc
        An ordinary `pm.Model`, which you can extend or sample yourself.
    """

    def __init__(
        self,
        markers: Mapping[str, str | Marker],
        events: Mapping[str, str | Event],
        *,
        visits: Any,
        subjects: Any = None,
        time: str,
        subject: str | None = None,
        priors: Mapping[str, Any] | None = None,
        correlate_markers: bool = True,
        after_follow_up: str = "error",
        effects_at: str = "entry",
    ) -> None:
        arguments = {
            "markers": markers,
            "events": events,
            "visits": visits,
            "subjects": subjects,
            "time": time,
            "subject": subject,
            "correlate_markers": correlate_markers,
            "after_follow_up": after_follow_up,
            "effects_at": effects_at,
        }
        self._build(arguments | {"priors": priors}, chosen={})
        warn_of_slips(self._spec)
        # Copied for rebuilding, whatever later happens to the user's tables.
        inputs = {
            "markers": dict(markers),
            "events": dict(events),
            "visits": visits,
            "subjects": subjects,
        }
        self._arguments = arguments | deepcopy(inputs) | {"priors": copy(priors)}

    def _build(self, arguments: Mapping[str, Any], chosen: Mapping[str, Any]) -> None:
        options = dict(arguments)
        priors = options.pop("priors")
        self._spec = Specification(**options, chosen=chosen)
        self._priors = Priors({} if priors is None else priors, chosen.get("effects", {}))
        self._rule = HazardRule(self._spec)
        self.pymc = build_model(self._spec, self._priors, self._rule)
        self._as_built = description.describe(self._spec, self._priors)
        description.stamp(self.pymc, self._as_built)
        self._compiled = Compiled(self.pymc)
        self._own_variables = self.pymc.basic_RVs + self.pymc.potentials
        self._own_names = set(self.pymc.named_vars)

    @property
    def _description(self) -> str:
        return description.with_additions(self._as_built, self.pymc, self._own_names)

    def _model_of(self, idata: xr.DataTree) -> Self:
        """This model or, if the result's defaults chose otherwise, its twin with those choices."""
        stored = description.stored_description(idata)
        if not (found := description.differences(self._description, stored)):
            return self
        description.refuse_another_model(
            [d for d in found if not d.startswith(description.FOLLOWS_CHOICES)]
        )

        def build() -> Any:
            twin = copy(self)
            twin._build(self._arguments, stored["choices"])
            copy_additions(self.pymc, self._own_names, twin.pymc)
            return twin

        twin = self._compiled(json.dumps(stored["choices"]), build)
        check_result(twin._description, idata)
        return twin

    def _refine_for(self, idata: xr.DataTree) -> bool:
        """Make the hazard integral accurate at the result's draws. Says whether it had to be finer."""
        posterior = idata["posterior"].to_dataset()
        if not set(self._spec.parameter_names) <= set(posterior):  # `var_names` left some out
            return False
        return self._refine_at(as_values(thinned(self._spec, posterior, CHECKED_DRAWS)))

    def _refine_at(self, draws: Sequence[Mapping[str, np.ndarray]]) -> bool:
        key = b"".join(np.asarray(draw[name]).tobytes() for draw in draws for name in sorted(draw))
        needed = self._compiled(hash(key), partial(needed_refinement, self._spec, draws))
        is_finer = needed > self._spec.refinement
        self._rule.use(needed)
        return is_finer

    def __repr__(self) -> str:
        return in_words(self._spec, self._priors)

    def fit(
        self,
        draws: int | None = None,
        *,
        resume: xr.DataTree | None = None,
        checkpoint: str | PathLike | None = None,
        checkpoint_seconds: float = 60,
        compute_convergence_checks: bool = True,
        **options: Any,
    ) -> xr.DataTree:
        """Sample the posterior: four chains by default, on the available cores.

        Warns with `ConvergenceWarning` if the chains cannot be trusted. An interrupt keeps the
        draws so far.

        Parameters
        ----------
        draws
            Per chain. By default 1,000. A new default run then goes on as its chains need, to as
            many as 8,000 draws.
        resume
            An earlier result. Its chains go on after a short discarded re-tune, and the result
            holds the old draws and the new.
        checkpoint
            A folder, to which each chain adds its new draws every `checkpoint_seconds`. The same
            call later goes on from there, until each chain has `draws`.
        options
            Arguments of `pm.sample`, or `target_accept` and `sweeps` of `jm.steps`.
        """
        if resume is not None and checkpoint is not None:
            raise ResultError("Give `resume` or `checkpoint`. To extend a checkpoint, raise `draws`.")
        count = DRAWS if draws is None else draws
        folder = None if checkpoint is None else Checkpoint(checkpoint, checkpoint_seconds)
        earlier = folder.example() if folder else resume
        model = self if earlier is None else self._model_of(earlier)
        if model is not self and options.get("step"):
            raise ResultError("The earlier draws are from other defaults than your `step` was built on.")
        if earlier is not None and not (folder and folder.has(options.get("chains") or CHAINS, count)):
            description.refuse_to_continue(description.stored_description(earlier))

        fitter, stamp = Fitter(model.pymc, model._compiled), model._description
        with description.stamped(model.pymc, stamp):
            if resume is None:
                model._rule.use(1)
                sample = partial(model._sample, fitter, count, folder, options)
                idata = accurate(fitter, sample, model._refine_for)
            else:
                model._refine_for(resume)
                idata = fitter.fit(count, resume, options)
            if compute_convergence_checks or compute_convergence_checks is None:
                idata = checked(fitter, idata, options, draws is None and earlier is None and not folder)
        idata["posterior"].attrs[KEY] = stamp
        return idata

    def _sample(
        self, fitter: Fitter, draws: int, folder: Checkpoint | None, options: dict[str, Any]
    ) -> xr.DataTree:
        if folder is None:
            return fitter.fit(draws, None, options)
        if (refinement := self._spec.refinement) > 1:  # these draws must not join the coarser ones
            folder = folder.within(f"refined-{refinement}")
        return fitter.fit_with_checkpoints(
            draws, folder, partial(check_result, self._description), options
        )

    def marginal_likelihood(
        self, *, likelihood: Sequence[str] = (), priors: Sequence[str] = ()
    ) -> MarginalLikelihood:
        """The likelihood with the random effects integrated out, which also has EM's two steps.

        `likelihood` and `priors` name any potentials that you have added to `pymc`.
        """
        if self._spec.clusters.columns:
            raise ModelError(
                f"Subjects share the effects of {self._spec.clusters.columns[0]!r}, so maximum "
                "likelihood cannot integrate them out. Use `fit()`, or make it a covariate or a stratum."
            )
        return self._likelihood(likelihood, priors)

    def _likelihood(self, likelihood: Sequence[str], priors: Sequence[str]) -> MarginalLikelihood:
        def build() -> MarginalLikelihood:
            own = likelihood_of(self._spec, self.pymc)
            own["likelihood"] += likelihood
            return MarginalLikelihood(
                subject_variables(self.pymc), priors=priors, model=self.pymc, **own
            )

        return self._compiled(("likelihood", *likelihood, None, *priors), build)

    def fit_ml(
        self,
        method: str = "direct",
        *,
        likelihood: Sequence[str] = (),
        priors: Sequence[str] = (),
        **options: Any,
    ) -> MLFit:
        """Maximum likelihood, with the arguments of `MarginalLikelihood.fit`.

        A spline baseline keeps its penalty, and counts as its effective degrees of freedom. Its
        `<event>_smoothing` is estimated, unless it is in `fixed`.
        """
        marginal = self.marginal_likelihood(likelihood=likelihood, priors=priors)
        self._rule.use(1)
        fit = marginal.fit(method, **options)
        while self._refine_at([checked_values(self._spec, self.pymc, fit.values | fit.derived)]):
            options["start"] = fit.values
            fit = marginal.fit(method, **options)
        is_internal = fit.estimates.index.str.startswith(("random_partial[", "anchored_sd["))
        return replace(fit, estimates=fit.estimates[~is_internal])

    def compute_log_likelihood(
        self,
        idata: xr.DataTree,
        part: str = "joint",
        *,
        likelihood: Sequence[str] = (),
        priors: Sequence[str] = (),
        quadrature: Quadrature = AUTOMATIC,
        progressbar: bool = True,
    ) -> xr.DataTree:
        """Set the result's `log_likelihood` group to each subject's, for `az.loo` and `az.compare`.

        The random effects are integrated out. `part` is "joint", or "event" for the event times
        given the markers, which is what differs between association structures.
        """
        check_choice("part", part, ["joint", "event"])
        model = self._model_of(idata)
        model._refine_for(idata)
        given = marker_factors(model._spec, model.pymc) if part == "event" else []
        return model._likelihood(likelihood, priors).compute_log_likelihood(
            idata, given=given, quadrature=quadrature, progressbar=progressbar
        )

    def summary(self, idata: xr.DataTree, ci_prob: float = 0.95) -> pd.DataFrame:
        """Estimates by submodel, with equal-tailed intervals, hazard ratios, ESS and R-hat."""
        return summarise(self._model_of(idata)._spec, idata["posterior"].to_dataset(), ci_prob)

    def simulate(
        self,
        parameters: xr.DataTree | MLFit | Mapping[str, Any],
        *,
        draw: tuple[int, int] | None = None,
        n_subjects: int | None = None,
        visit_times: Sequence[float] | None = None,
        follow_up: float | None = None,
        random_seed: int | np.random.Generator | None = None,
    ) -> Simulation:
        """New `visits, subjects` tables, with new random effects, measurements and events.

        Parameters
        ----------
        parameters
            Values by their names in the posterior, an `MLFit`, or a result to take one draw from.
        draw
            The (chain, draw) position to take; by default a random one.
        n_subjects
            Resample this many subjects' covariates and entry times; by default each is used once.
        visit_times
            Times since entry; by default subjects' own visits, continued at the median interval.
        follow_up
            Censor this long after entry; by default censoring follows the data's.
        """
        refuse_extended(self.pymc, self._own_variables, "Simulation")
        rng = np.random.default_rng(random_seed)
        model = self
        if isinstance(parameters, xr.DataTree):
            model = self._model_of(parameters)
            parameters = posterior_draw(parameters["posterior"].to_dataset(), draw, rng)
        elif isinstance(parameters, MLFit):
            parameters = parameters.values | parameters.derived
        values = checked_values(model._spec, model.pymc, parameters)
        model._refine_at([values])
        design = {"n_subjects": n_subjects, "visit_times": visit_times, "follow_up": follow_up}
        return simulate(model._spec, values, rng, **design)  # type: ignore[arg-type]

    def cross_validate(
        self,
        *,
        landmark: float,
        horizon: float,
        folds: int = 5,
        executor: Executor | None = None,
        random_seed: int | None = 0,
        **fit_options: Any,
    ) -> Assessment:
        """Refit without each fold of subjects, and pool the risks predicted for the folds.

        `executor` is any `concurrent.futures.Executor`, such as Dask's `client.get_executor()`.
        Equal seeds give two models the same folds, for a paired comparison.
        """
        if self.pymc.basic_RVs + self.pymc.potentials != self._own_variables:
            raise ModelError(
                "Cross-validation rebuilds the model, so it would lose what you added to it."
            )
        landmark, *_, horizon = self._scored_times(landmark, horizon)
        task: dict[str, Any] = {
            "landmark": landmark,
            "horizon": horizon,
            "folds": folds,
            "fit": fit_options,
        }
        return cross_validate(
            JointModel, self._arguments, self._spec, executor=executor, random_seed=random_seed, **task
        )
