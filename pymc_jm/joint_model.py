"""The front of the package: a joint model from data frames and formulas."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from copy import deepcopy
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_jm.converging import DRAWS, checked
from pymc_jm.cross_validation import cross_validate
from pymc_jm.density.quadrature import Quadrature
from pymc_jm.errors import ModelError, ResultError
from pymc_jm.extension import Compiled, refuse_extended, subject_variables
from pymc_jm.fitting import Fitter
from pymc_jm.ml.likelihood import AUTOMATIC, MarginalLikelihood
from pymc_jm.ml.result import MLFit
from pymc_jm.model.description import KEY, check_result, describe, in_words, stamp
from pymc_jm.model.graph import ENTRY, build_model, likelihood_of
from pymc_jm.model.options import Event, Marker, check_choice
from pymc_jm.model.priors import Priors
from pymc_jm.model.specification import Specification
from pymc_jm.model.ties import warn_if_coarse
from pymc_jm.prediction.assessment import Assessment
from pymc_jm.prediction.parameters import checked_values, posterior_draw
from pymc_jm.prediction.simulation import Simulation, simulate
from pymc_jm.predictions import Predictions
from pymc_jm.reports.summary import summarise
from pymc_jm.traces import Checkpoint


class JointModel(Predictions):
    """Markers and event times, linked by shared random effects.

    Formulas are evaluated as Python code, so use only ones that you trust.

    Parameters
    ----------
    markers
        By name, each a formula such as "log(bili) ~ year + (year | id)", or a `Marker`.
    events
        By name, each a formula such as "Surv(years, status == 'dead') ~ sex + value(bili)", or an
        `Event`. Several are competing risks, unless they are recurrent or transitions.
    visits, subjects
        pandas or Polars frames, with a row per visit and a row per subject. Leave `subjects` out if
        `visits` is one long table in which the subjects' columns repeat.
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
        self._spec = Specification(
            markers,
            events,
            visits=visits,
            subjects=subjects,
            time=time,
            subject=subject,
            correlate_markers=correlate_markers,
            after_follow_up=after_follow_up,
            effects_at=effects_at,
        )
        for name, event in self._spec.events.items():
            warn_if_coarse(name, event.spells)
        self._priors = Priors({} if priors is None else priors)
        self.pymc = build_model(self._spec, self._priors)
        self._description = describe(self._spec, self._priors)
        stamp(self.pymc, self._description)
        self._compiled = Compiled(self.pymc)
        self._own_variables = self.pymc.basic_RVs + self.pymc.potentials
        self._arguments = deepcopy(  # for refitting, whatever later happens to the user's tables
            {"markers": dict(markers), "events": dict(events), "visits": visits, "subjects": subjects}
        ) | {
            "time": time,
            "priors": priors,
            "correlate_markers": correlate_markers,
            "after_follow_up": after_follow_up,
            "effects_at": effects_at,
            "subject": subject,
        }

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
            Per chain. By default 1,000. A new default run then goes on as its chains need: with
            `long_paths` if they crawl, and to as many as 8,000 draws.
        resume
            An earlier result. Its chains go on after a short discarded re-tune, and the result
            holds the old draws and the new.
        checkpoint
            A folder, to which each chain adds its new draws every `checkpoint_seconds`. The same
            call later goes on from there, until each chain has `draws`.
        options
            Arguments of `pm.sample`, or `target_accept`, `sweeps` and `long_paths` of `jm.steps`.
        """
        fitter, check = Fitter(self.pymc, self._compiled), partial(check_result, self._description)
        if resume is not None:
            check(resume)
        may_go_on = draws is None and resume is None and checkpoint is None
        draws = DRAWS if draws is None else draws
        if checkpoint is None:
            idata = fitter.fit(draws, resume, options)
        elif resume is None:
            folder = Checkpoint(checkpoint, checkpoint_seconds)
            idata = fitter.fit_with_checkpoints(draws, folder, check, options)
        else:
            raise ResultError("Give `resume` or `checkpoint`. To extend a checkpoint, raise `draws`.")
        if compute_convergence_checks:
            idata = checked(fitter, idata, options, may_go_on)
        idata["posterior"].attrs[KEY] = self._description
        return idata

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

        A spline baseline keeps its penalty, with `<event>_smoothing` held at its prior mean or at
        a value in `fixed`, and counts as its effective degrees of freedom.
        """
        fit = self.marginal_likelihood(likelihood=likelihood, priors=priors).fit(method, **options)
        return replace(
            fit, estimates=fit.estimates[~fit.estimates.index.str.startswith("random_partial[")]
        )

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
        check_result(self._description, idata)
        given = [f"{name}_likelihood" for name in self._spec.markers if part == "event"]
        given += [ENTRY] * (part == "event" and self._spec.from_origin)
        return self._likelihood(likelihood, priors).compute_log_likelihood(
            idata, given=given, quadrature=quadrature, progressbar=progressbar
        )

    def summary(self, idata: xr.DataTree, ci_prob: float = 0.95) -> pd.DataFrame:
        """Estimates by submodel, with equal-tailed intervals, hazard ratios, ESS and R-hat."""
        return summarise(self._spec, self._posterior(idata), ci_prob)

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
        if isinstance(parameters, xr.DataTree):
            parameters = posterior_draw(self._posterior(parameters), draw, rng)
        elif isinstance(parameters, MLFit):
            parameters = parameters.values | parameters.derived
        values = checked_values(self._spec, self.pymc, parameters)
        design = {"n_subjects": n_subjects, "visit_times": visit_times, "follow_up": follow_up}
        return simulate(self._spec, values, rng, **design)  # type: ignore[arg-type]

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
        self._horizons(landmark, horizon)
        self._refuse_unscorable()
        task: dict[str, Any] = {
            "landmark": landmark,
            "horizon": horizon,
            "folds": folds,
            "fit": fit_options,
        }
        return cross_validate(
            JointModel, self._arguments, self._spec, executor=executor, random_seed=random_seed, **task
        )
