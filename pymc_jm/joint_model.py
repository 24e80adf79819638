"""The front of the package: a joint model from data frames and formulas."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from pymc_jm.fitting import converging, maximum_likelihood
from pymc_jm.fitting.checkpoints import Checkpoint
from pymc_jm.fitting.fit_options import FitOptions
from pymc_jm.formulas.options import Event, Marker, check_choice
from pymc_jm.ml.integration.quadrature import Quadrature
from pymc_jm.ml.likelihood import AUTOMATIC, MAX_ITERATIONS, MarginalLikelihood
from pymc_jm.ml.result import MLFit
from pymc_jm.model.built import BuiltModel
from pymc_jm.model.graph import marker_factors
from pymc_jm.model.slips import warn_of_slips
from pymc_jm.model.words import in_words
from pymc_jm.prediction import dynamic, fitted
from pymc_jm.prediction.predictor import Predictor, refine_at, refine_for
from pymc_jm.prediction.standardised import standardised_curves
from pymc_jm.reports import plots
from pymc_jm.reports.summary import summarise
from pymc_jm.simulation.new_tables import Simulation, simulate
from pymc_jm.simulation.parameter_values import checked_values, posterior_draw
from pymc_jm.validation.assessment import Assessment
from pymc_jm.validation.cross_validation import cross_validate
from pymc_jm.validation.residuals import event_residuals
from pymc_jm.validation.scoring import assess_model

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

type Seed = int | np.random.Generator | None

DRAWS, SCORED_DRAWS = 400, 200  # a score needs only each risk's mean


class JointModel:
    """Markers and event times, linked by shared random effects.

    Expressions in formulas mean what they do in R, and no text is run as code.

    Parameters
    ----------
    markers
        By name, each a formula such as "log(bili) ~ year + (year | id)", or a `Marker`.
    events
        By name, each a formula such as "Surv(years, status == 'dead') ~ sex + value(bili)", or an
        `Event`. Several are competing risks, unless they are recurrent or transitions. Leave out
        `events` for a mixed model of the markers alone, or `markers` for a survival model alone.
    visits, subjects
        pandas or Polars frames, with a row per visit and a row per subject. Leave `subjects` out if
        `visits` is one long table in which the subjects' columns repeat. `visits` may also be a dict
        with a table for each marker.
    time
        The column of visit times. A model without markers needs it only if it is given `visits`.
    subject
        The column of ids. It is needed unless the formulas group by that column and no other.
    priors
        Distributions such as `pm.Normal.dist(0, 1)`, by the names that `print(model)` lists. For
        single coefficients, give a dict by label: `{"death_gamma": {"age": pm.Normal.dist(0, 1)}}`.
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

    Notes
    -----
    The methods that predict, score and check share these arguments.

    idata
        A result of this model, from `fit` or from `pm.sample` on `pymc`.
    visits, subjects, intervals
        Tables like the fitted ones; outcome columns are needed only for scoring. `intervals` is
        for events fitted with `data=`: one table, or a dict by event. With no table at all, the
        fitted subjects are used.
    landmark
        A time, or a Series or dict of times by subject id. Only rows up to it are read, and
        subjects are taken to be event-free at it.
    times, horizon
        Counted from the time origin, not from the landmark, up to the last follow-up time.
    scenario
        Covariate values from the landmark on, by column: one value, or one per id. Otherwise
        covariates keep their landmark values. Effects over time accrue from the landmark.
    draws
        How many posterior draws to use in all, or None for every one. Each gets one draw of every
        subject's random effects, so those need not be stored.
    """

    def __init__(
        self,
        markers: Mapping[str, str | Marker] | None = None,
        events: Mapping[str, str | Event] | None = None,
        *,
        visits: Any = None,
        subjects: Any = None,
        time: str | None = None,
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
            "priors": priors,
            "correlate_markers": correlate_markers,
            "after_follow_up": after_follow_up,
            "effects_at": effects_at,
        }
        self._built = BuiltModel(arguments, chosen={})
        self._spec, self.pymc = self._built.spec, self._built.pymc
        warn_of_slips(self._spec)

    def __repr__(self) -> str:
        return in_words(self._spec, self._built.priors)

    def fit(
        self,
        draws: int | None = None,
        *,
        chains: int | None = None,
        cores: int | None = None,
        tune: int | None = None,
        random_seed: Seed = None,
        target_accept: float | None = None,
        sweeps: int | None = None,
        resume: xr.DataTree | None = None,
        checkpoint: str | PathLike | None = None,
        checkpoint_seconds: float = 60,
        compute_convergence_checks: bool = True,
        **sample_kwargs: Any,
    ) -> xr.DataTree:
        """Sample the posterior: four chains by default, on the available cores.

        Warns with `ConvergenceWarning` if the chains cannot be trusted. An interrupt keeps the
        draws so far.

        Parameters
        ----------
        draws
            Per chain. By default 1,000. A new default run then goes on as its chains need, to as
            many as 8,000 draws.
        chains, cores, tune, random_seed
            As for `pm.sample`.
        target_accept, sweeps
            As for `jm.steps`.
        resume
            An earlier result. Its chains go on after a short discarded re-tune, and the result
            holds the old draws and the new.
        checkpoint
            A folder, to which each chain adds its new draws every `checkpoint_seconds`. The same
            call later goes on from there, until each chain has `draws`.
        sample_kwargs
            Other arguments of `pm.sample`, such as `var_names`, `step` or `nuts_sampler`.

        Returns
        -------
        xarray.DataTree
            As from `pm.sample`, with a description of the model.
        """
        run = {"chains": chains, "cores": cores, "tune": tune} | sample_kwargs
        options = FitOptions.of(random_seed, target_accept=target_accept, sweeps=sweeps, **run)
        folder = None if checkpoint is None else Checkpoint(checkpoint, checkpoint_seconds)
        checks = compute_convergence_checks is None or compute_convergence_checks
        return converging.fit(self._built, draws, options, resume, folder, checks)

    def marginal_likelihood(
        self, *, likelihood: Sequence[str] = (), priors: Sequence[str] = ()
    ) -> MarginalLikelihood:
        """The likelihood with the random effects integrated out, which also has EM's two steps.

        `likelihood` and `priors` name any potentials that you have added to `pymc`.

        Returns
        -------
        MarginalLikelihood
        """
        maximum_likelihood.refuse_clusters(self._built)
        return maximum_likelihood.integrated(self._built, likelihood, priors)

    def fit_ml(
        self,
        method: str = "direct",
        *,
        likelihood: Sequence[str] = (),
        priors: Sequence[str] = (),
        start: Mapping[str, ArrayLike] | None = None,
        fixed: Mapping[str, ArrayLike] | None = None,
        quadrature: Quadrature = AUTOMATIC,
        accelerate: bool = True,
        max_iterations: int = MAX_ITERATIONS,
        random_seed: Seed = None,
    ) -> MLFit:
        """Maximum likelihood, with the arguments of `marginal_likelihood` and of its `fit`.

        A spline baseline keeps its penalty, and counts as its effective degrees of freedom. Its
        `<event>_smoothing` is estimated, unless it is in `fixed`.

        Returns
        -------
        MLFit
        """
        fit_from = partial(
            self.marginal_likelihood(likelihood=likelihood, priors=priors).fit,
            method,
            fixed=fixed,
            quadrature=quadrature,
            accelerate=accelerate,
            max_iterations=max_iterations,
            random_seed=random_seed,
        )
        return maximum_likelihood.maximise(self._built, fit_from, start)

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

        Returns
        -------
        xarray.DataTree
            `idata` itself.
        """
        check_choice("part", part, ["joint", "event"])
        built = self._built.for_result(idata)
        refine_for(built, idata)
        given = marker_factors(built.spec, built.pymc) if part == "event" else []
        return maximum_likelihood.integrated(built, likelihood, priors).compute_log_likelihood(
            idata, given=given, quadrature=quadrature, progressbar=progressbar
        )

    def summary(self, idata: xr.DataTree, ci_prob: float = 0.95) -> pd.DataFrame:
        """Estimates by submodel, with equal-tailed intervals, hazard ratios, ESS and R-hat.

        Returns
        -------
        pandas.DataFrame
            Indexed by submodel and term.
        """
        return summarise(self._built.for_result(idata).spec, idata["posterior"].to_dataset(), ci_prob)

    def simulate(
        self,
        parameters: xr.DataTree | MLFit | Mapping[str, Any],
        *,
        draw: tuple[int, int] | None = None,
        n_subjects: int | None = None,
        visit_times: Sequence[float] | None = None,
        follow_up: float | None = None,
        random_seed: Seed = None,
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

        Returns
        -------
        Simulation
        """
        built, rng = self._built, np.random.default_rng(random_seed)
        built.refuse_added_effects("Simulation")
        if isinstance(parameters, xr.DataTree):
            built = built.for_result(parameters)
            parameters = posterior_draw(parameters["posterior"].to_dataset(), draw, rng)
        elif isinstance(parameters, MLFit):
            parameters = parameters.values | parameters.derived
        values = checked_values(built.spec, built.pymc, parameters)
        refine_at(built, [values])
        return simulate(
            built.spec, values, rng, n_subjects=n_subjects, visit_times=visit_times, follow_up=follow_up
        )

    def predict_event(
        self,
        idata: xr.DataTree,
        *,
        landmark: Any,
        times: ArrayLike,
        visits: Any = None,
        subjects: Any = None,
        intervals: Any = None,
        scenario: Mapping[str, Any] | None = None,
        draws: int | None = DRAWS,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> xr.Dataset:
        """Draws of each event's `risk`, and of `survival`, from the landmark to each time.

        Returns
        -------
        xarray.Dataset
            Over chain, draw, subject and time. It also has the `restricted_mean` and the `median` of the
            time until an event ends follow-up; the median is infinite if it lies past the last
            follow-up time. A multi-state model adds each state's `occupation` probability.
        """
        predictor = Predictor(self._built, idata, draws, random_seed, progressbar)
        known = predictor.known(predictor.tables(visits, subjects, intervals), landmark)
        return dynamic.predict_event(predictor, known, times, scenario or {})

    def predict_marker(
        self,
        idata: xr.DataTree,
        *,
        landmark: Any,
        times: ArrayLike,
        visits: Any = None,
        subjects: Any = None,
        intervals: Any = None,
        scenario: Mapping[str, Any] | None = None,
        draws: int | None = DRAWS,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> xr.Dataset:
        """Draws of each marker's linear predictor (`value`) and its `slope`, at any times.

        Returns
        -------
        xarray.Dataset
            Over chain, draw, subject, marker and time. It also has the `mean` and a new `measurement`,
            on the scale of the formula's left side.
        """
        predictor = Predictor(self._built, idata, draws, random_seed, progressbar)
        known = predictor.known(predictor.tables(visits, subjects, intervals), landmark)
        return dynamic.predict_marker(predictor, known, times, scenario or {})

    def plot_patient(
        self,
        idata: xr.DataTree,
        subject: Any,
        *,
        landmark: float,
        horizon: float | None = None,
        visits: Any = None,
        subjects: Any = None,
        intervals: Any = None,
        ci_prob: float = 0.95,
        figure_kwargs: Mapping[str, Any] | None = None,
        draws: int | None = 1000,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> PlotCollection:
        """One subject's measurements and fitted trajectories to the landmark, and risks after it.

        Returns
        -------
        arviz_plots.PlotCollection
        """
        predictor = Predictor(self._built, idata, draws, random_seed, progressbar)
        tables = predictor.tables(visits, subjects, intervals)
        return dynamic.plot_patient(
            predictor, tables, subject, landmark, horizon, ci_prob, figure_kwargs or {}
        )

    def baseline_hazard(self, idata: xr.DataTree, times: ArrayLike) -> xr.Dataset:
        """Draws of each event's hazard with every term at its centre.

        Returns
        -------
        xarray.Dataset
            A variable for each event, whose attributes list the centres.
        """
        spec = self._built.for_result(idata).spec
        return fitted.baseline_hazard(spec, idata["posterior"].to_dataset(), self._times(times))

    def _times(self, times: ArrayLike) -> np.ndarray:
        return self._spec.within_follow_up(times, "`times`")

    def fitted_curves(
        self,
        idata: xr.DataTree,
        times: ArrayLike,
        ids: Any = None,
        *,
        draws: int | None = DRAWS,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> xr.Dataset:
        """Draws of fitted subjects' marker `value` and `hazard`, given all their data and outcome.

        Returns
        -------
        xarray.Dataset
            Over chain, draw, subject, marker or event, and time.
        """
        predictor = Predictor(self._built, idata, draws, random_seed, progressbar)
        return fitted.fitted_curves(predictor, ids, self._times(times))

    def random_effects(
        self,
        idata: xr.DataTree,
        ids: Any = None,
        *,
        draws: int | None = DRAWS,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> xr.DataArray:
        """Draws of fitted subjects' `b` given all their data, for a fit too large to store it.

        Returns
        -------
        xarray.DataArray
            Over chain, draw, subject and effect.
        """
        return fitted.random_effects(Predictor(self._built, idata, draws, random_seed, progressbar), ids)

    def standardised_survival(
        self,
        idata: xr.DataTree,
        times: ArrayLike,
        scenario: Mapping[str, Any] | None = None,
        *,
        draws: int | None = DRAWS,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> xr.Dataset:
        """Draws of `survival` and `risk`, averaged over the fitted subjects' first covariates.

        Under delayed entry, each subject counts from its own entry, as in a Kaplan-Meier curve. A
        `scenario` such as `{"drug": "placebo"}` applies to everyone throughout, in the markers too.

        Returns
        -------
        xarray.Dataset
            Over chain, draw and time, and for `risk` over event.
        """
        self._built.refuse_added_effects("Standardised survival")
        predictor = Predictor(self._built, idata, draws, random_seed, progressbar)
        return standardised_curves(predictor, self._times(times), scenario or {})

    def residuals(
        self,
        idata: xr.DataTree,
        kind: str = "marker",
        *,
        draws: int | None = DRAWS,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> pd.DataFrame:
        """Raw and Pearson residuals for "marker"; martingale and Cox-Snell ones for "event".

        Returns
        -------
        pandas.DataFrame
            A row for each measurement, or for each subject's time at risk until each event.
        """
        check_choice("kind of residual", kind, ["marker", "event"])
        compute = fitted.marker_residuals if kind == "marker" else event_residuals
        return compute(Predictor(self._built, idata, draws, random_seed, progressbar))

    def sample_posterior_predictive(
        self,
        idata: xr.DataTree,
        *,
        draws: int | None = DRAWS,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> xr.DataTree:
        """Replicated and observed data, for `plot_check` and ArviZ's predictive plots.

        Returns
        -------
        xarray.DataTree
            A new tree. It has each marker by name, and "event_time", from entry to the event that ends
            follow-up, if those times are known.
        """
        return fitted.posterior_predictive(
            Predictor(self._built, idata, draws, random_seed, progressbar)
        )

    def plot_check(
        self, checks: xr.DataTree, name: str = "event_time", **plot_kwargs: Any
    ) -> PlotCollection:
        """ArviZ's plot of one variable of `sample_posterior_predictive`, in the model's terms.

        Returns
        -------
        arviz_plots.PlotCollection
        """
        check_choice("variable", name, list(map(str, checks["posterior_predictive"].data_vars)))
        if marker := self._spec.markers.get(name):
            return plots.plot_marker_check(checks, name, marker.formula.response, plot_kwargs)
        return plots.plot_event_check(checks, self._spec.cohort.time, plot_kwargs)

    def assess(
        self,
        idata: xr.DataTree,
        *,
        landmark: float,
        horizon: float,
        visits: Any = None,
        subjects: Any = None,
        intervals: Any = None,
        draws: int | None = SCORED_DRAWS,
        random_seed: Seed = 0,
        progressbar: bool = True,
    ) -> Assessment:
        """Predict for the subjects at risk at the landmark, to compare with their outcomes.

        Returns
        -------
        Assessment
        """
        predictor = Predictor(self._built, idata, draws, random_seed, progressbar)
        return assess_model(predictor, predictor.tables(visits, subjects, intervals), landmark, horizon)

    def score(
        self,
        idata: xr.DataTree,
        *,
        landmark: float,
        horizon: float,
        visits: Any = None,
        subjects: Any = None,
        intervals: Any = None,
        against: Any = None,
        ci_prob: float = 0.95,
        draws: int | None = SCORED_DRAWS,
        random_seed: Seed = 0,
        progressbar: bool = True,
    ) -> pd.DataFrame:
        """AUC and Brier scores with intervals: short for `assess(...).score(against, ci_prob)`.

        Returns
        -------
        pandas.DataFrame
            Indexed by metric and event.
        """
        predictor = Predictor(self._built, idata, draws, random_seed, progressbar)
        tables = predictor.tables(visits, subjects, intervals)
        return assess_model(predictor, tables, landmark, horizon).score(against, ci_prob)

    def cross_validate(
        self,
        *,
        landmark: float,
        horizon: float,
        folds: int = 5,
        executor: Executor | None = None,
        random_seed: int | None = 0,
        **fit_kwargs: Any,
    ) -> Assessment:
        """Refit without each fold of subjects, and pool the risks predicted for the folds.

        `executor` is any `concurrent.futures.Executor`, such as Dask's `client.get_executor()`.
        Equal seeds give two models the same folds, for a paired comparison. `fit_kwargs` go to `fit`.

        Returns
        -------
        Assessment
        """
        return cross_validate(
            JointModel, self._built, landmark, horizon, folds, executor, random_seed, fit_kwargs
        )
