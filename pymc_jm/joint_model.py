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

from pymc_jm.export.writing import export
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
from pymc_jm.prediction.marginal import overlays
from pymc_jm.prediction.marginal.hazard_ratios import hazard_ratio, units
from pymc_jm.prediction.marginal.means import marginal_means
from pymc_jm.prediction.marginal.survival import standardised_curves
from pymc_jm.prediction.marginal.treatment import treatment_effect
from pymc_jm.prediction.predictor import Predictor, refine_at, refine_for
from pymc_jm.reports.summary import summarise
from pymc_jm.reports.trial_plots import plot_hazard_ratio
from pymc_jm.simulation.forecasts import Forecast
from pymc_jm.simulation.new_tables import Simulation, simulate
from pymc_jm.simulation.parameter_values import checked_values, posterior_draw
from pymc_jm.simulation.trial_plan import TrialPlan
from pymc_jm.validation import prior_checks
from pymc_jm.validation.assessment import Assessment
from pymc_jm.validation.checks import plot_check
from pymc_jm.validation.cross_validation import cross_validate
from pymc_jm.validation.residuals import event_residuals
from pymc_jm.validation.scoring import assess_model

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

type Seed = int | np.random.Generator | None

DRAWS, SCORED_DRAWS = 400, 200  # a score needs only each risk's mean
EFFECT_DRAWS = 1000  # a paper prints the limits, whose error is then under a tenth of an SD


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

    Raises
    ------
    FormulaError
        If a formula, option or prior is wrong.
    DataError
        If a table cannot be used. The message names the column, some subjects and a remedy.

    Warns
    -----
    DataWarning
        If a table holds something that is possible, but most likely a slip.

    Examples
    --------
    >>> import pymc_jm as jm
    >>> visits, subjects = jm.datasets.pbc()
    >>> death = jm.Event("Surv(years, status == 'dead') ~ drug + value(bili)", baseline="weibull")
    >>> model = jm.JointModel(
    ...     {"bili": "log(bili) ~ year + (year | id)"},
    ...     {"death": death},
    ...     visits=visits,
    ...     subjects=subjects,
    ...     time="year",
    ... )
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
        executor: Executor | None = None,
        compute_convergence_checks: bool = True,
        **sample_kwargs: Any,
    ) -> xr.DataTree:
        """Sample the posterior: four chains by default, on the available cores.

        An interrupt keeps the draws so far.

        Parameters
        ----------
        draws
            Per chain. By default 1,000. A new default run then goes on as its chains need, to as
            many as 8,000 draws.
        chains, tune, random_seed
            As for `pm.sample`.
        cores
            By default, all. From 10,000 subjects on, the chains share out any that they leave spare.
            With an `executor`, this many for each chain, and by default one. No draw depends on it.
        target_accept, sweeps
            As for `jm.steps`.
        resume
            An earlier result. Its chains go on after a short discarded re-tune, and the result
            holds the old draws and the new.
        checkpoint, checkpoint_seconds
            A folder, to which each chain adds its new draws every `checkpoint_seconds`. The same
            call later goes on from there, until each chain has `draws`.
        executor
            Runs the chains, as a process pool or a Dask client's `get_executor()` can. The draws are
            the same as without it.
        compute_convergence_checks
            Whether to check the chains.
        **sample_kwargs
            Other arguments of `pm.sample`, such as `var_names`, `step` or `nuts_sampler`.

        Returns
        -------
        xarray.DataTree
            As from `pm.sample`, with a description of the model. The posterior's variables are over
            chain, draw and their terms, and the random effects `b` over subject and effect too.

        Raises
        ------
        ModelError
            If the model cannot be sampled, or the run would not fit in memory.
        ResultError
            If `resume` or `checkpoint` comes from another model.

        Warns
        -----
        ConvergenceWarning
            If the chains cannot be trusted.
        InterruptWarning
            If an interrupt ended the run early.

        Examples
        --------
        >>> idata = model.fit(random_seed=1)
        """
        run = {"chains": chains, "cores": cores, "tune": tune, "executor": executor} | sample_kwargs
        options = FitOptions.of(random_seed, target_accept=target_accept, sweeps=sweeps, **run)
        folder = None if checkpoint is None else Checkpoint(checkpoint, checkpoint_seconds)
        checks = compute_convergence_checks is None or compute_convergence_checks
        return converging.fit(self._built, draws, options, resume, folder, checks)

    def marginal_likelihood(
        self, *, likelihood: Sequence[str] = (), priors: Sequence[str] = ()
    ) -> MarginalLikelihood:
        """The likelihood with the random effects integrated out, which also has EM's two steps.

        Parameters
        ----------
        likelihood, priors
            The names of any potentials that you have added to `pymc`, by which of the two they are.

        Returns
        -------
        MarginalLikelihood
            Of `pymc`, as a function of the population parameters.

        Raises
        ------
        ModelError
            If subjects share a centre's effects, or an added potential is not classified.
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
        """Maximum likelihood, with the random effects integrated out.

        A spline baseline keeps its penalty, and counts as its effective degrees of freedom. Its
        `<event>_smoothing` is estimated, unless it is in `fixed`.

        Parameters
        ----------
        method
            "direct" or "em".
        likelihood, priors
            The names of any potentials that you have added to `pymc`, by which of the two they are.
        start, fixed
            Values by parameter name, to start from or to hold.
        quadrature
            The rule for the integrals over the random effects; by default it is chosen and checked.
        accelerate
            Whether EM extrapolates its steps.
        max_iterations
            The most that the search may take.
        random_seed
            For any Monte Carlo integrals.

        Returns
        -------
        MLFit
            The estimates, their standard errors and the log-likelihood.

        Raises
        ------
        ModelError
            If subjects share a centre's effects, or an added potential is not classified.

        Examples
        --------
        >>> table = model.fit_ml().estimates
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

        The random effects are integrated out.

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        part
            "joint", or "event" for the event times given the markers, which is what differs between
            association structures.
        likelihood, priors
            The names of any potentials that you have added to `pymc`, by which of the two they are.
        quadrature
            The rule for the integrals over the random effects; by default it is chosen and checked.
        progressbar
            Whether to show progress.

        Returns
        -------
        xarray.DataTree
            `idata` itself. The new group's variable is over chain, draw and subject.

        Raises
        ------
        ModelError
            If an added potential is not classified.
        ResultError
            If `idata` comes from another model.

        Examples
        --------
        >>> import arviz as az
        >>> loo = az.loo(model.compute_log_likelihood(idata))
        """
        check_choice("part", part, ["joint", "event"])
        built = self._built.for_result(idata)
        refine_for(built, idata)
        given = marker_factors(built.spec, built.pymc) if part == "event" else []
        return maximum_likelihood.integrated(built, likelihood, priors).compute_log_likelihood(
            idata, given=given, quadrature=quadrature, progressbar=progressbar
        )

    def summary(
        self,
        idata: xr.DataTree,
        ci_prob: float = 0.95,
        *,
        per: str | Mapping[str, float | str] | None = None,
    ) -> pd.DataFrame:
        """Estimates by submodel, with equal-tailed intervals, hazard ratios, ESS and R-hat.

        Hazard ratios are conditional on the markers, so a treatment's is only its direct effect. For
        the overall one, see `treatment_effect`.

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        ci_prob
            Of the equal-tailed intervals.
        per
            The change that each hazard ratio is for: "sd", or a dict of numbers or "sd" by term, such
            as `{"age": 10, "value(bili)": "sd"}`. A covariate's SD is over the subjects at baseline,
            and an association's over their follow-up. Factors and two-valued covariates have no SD.

        Returns
        -------
        pandas.DataFrame
            Indexed by submodel and term. With `per`, a column of that name has each ratio's unit.

        Raises
        ------
        ResultError
            If the result is not of this model.
        FormulaError
            If `per` names no term of a hazard.

        Examples
        --------
        >>> model.summary(idata, per="sd").loc["death"]
        """
        spec, posterior = self._built.for_result(idata).spec, idata["posterior"].to_dataset()
        return summarise(spec, posterior, ci_prob, units(self._built, idata, per))

    def export(self, idata: xr.DataTree, path: str | PathLike) -> None:
        """Write one netCDF file from which `jm.load` predicts new subjects, without the fitted ones.

        It holds the formulas and the population parameters' draws, and no ids, rows, random effects or
        event times. Knots and ranges are rounded, since each can be one subject's value.

        Parameters
        ----------
        idata
            A result of this model, which may have been stored by an earlier release.
        path
            The file to write or replace.

        Raises
        ------
        ModelError
            If predicting needs your own code, as a custom `Family` does, or would give a subject away.

        Examples
        --------
        >>> model.export(idata, "tool.nc")
        >>> jm.load("tool.nc").predict_event(visits=visits, subjects=subjects, landmark=5, times=[6, 8])
        """
        export(self._built, idata, path)

    def compute_log_prior(
        self, idata: xr.DataTree, *, likelihood: Sequence[str] = (), priors: Sequence[str] = ()
    ) -> xr.DataTree:
        """Set the result's `log_prior` group, for `az.psense_summary` with `compute_log_likelihood`.

        It has the top-level priors alone. A distribution whose scale is itself estimated, as those of
        `b`, of centres' effects and of a spline's roughness are, is part of the model and is left out.

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        likelihood, priors
            The names of any potentials that you have added to `pymc`, by what they are.

        Returns
        -------
        xarray.DataTree
            `idata` itself. The group has a variable for each prior, over chain, draw and its elements.

        Raises
        ------
        ModelError
            If an added potential is not classified.
        ResultError
            If `idata` comes from another model.

        Examples
        --------
        >>> import arviz as az
        >>> az.psense_summary(model.compute_log_prior(model.compute_log_likelihood(idata)))
        """
        return prior_checks.compute_log_prior(self._built.for_result(idata), idata, likelihood, priors)

    def sample_prior_predictive(
        self, draws: int = DRAWS, *, random_seed: Seed = None, progressbar: bool = True
    ) -> xr.DataTree:
        """Parameters from the priors, and the data that they give, at the fitted visits and covariates.

        Parameters
        ----------
        draws
            How many sets of parameters to draw. Each gets new random effects for every subject.
        random_seed
            Makes the result repeatable.
        progressbar
            Whether to show progress.

        Returns
        -------
        xarray.DataTree
            Like that of `sample_posterior_predictive`, with the groups `prior` and `prior_predictive`
            over one chain and the draws. `plot_check` takes it.

        Raises
        ------
        ModelError
            If you have added to `pymc` a potential, or anything that involves the random effects.

        Examples
        --------
        >>> model.plot_check(model.sample_prior_predictive(random_seed=1))
        """
        return prior_checks.prior_predictive(self._built, draws, random_seed, progressbar)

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
        random_seed
            Makes the result repeatable.

        Returns
        -------
        Simulation
            It unpacks as `visits, subjects`.

        Raises
        ------
        FormulaError
            If a parameter is missing or impossible, or an option is wrong.
        ModelError
            If an addition to `pymc` involves the random effects.
        ResultError
            If a result comes from another model.

        Examples
        --------
        >>> new_visits, new_subjects = model.simulate(idata, n_subjects=500, follow_up=10)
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

    def forecast(
        self,
        idata: xr.DataTree,
        until: float,
        *,
        enrolled: Any = None,
        ongoing: Any = None,
        recruits: Any = None,
        dropout: float = 0.0,
        follow_up: float | None = None,
        visit_times: Sequence[float] | None = None,
        draws: int | None = DRAWS,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> Forecast:
        """Continue the trial: each subject still at risk from their own history, and any recruits.

        Each posterior draw gives one future. Dates are numbers in the model's unit of time. To follow
        anyone past the last fitted follow-up time, the baselines must be parametric.

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        until
            The last date to forecast.
        enrolled
            Each subject's date of entry: a column of `subjects` or an expression of its columns, or a
            Series or dict by id. By default, dates are the model's own times.
        ongoing
            Who is still in follow-up, given in the same ways, as in "status == 'alive'". The others
            stay censored. By default, all go on whose follow-up no event has ended.
        recruits
            The entry dates of subjects yet to come. Or a table of them, with the dates in the column
            that `enrolled` names (or else "enrolled") and any covariates and ids. Other covariates
            are resampled from the fitted subjects.
        dropout
            The rate at which subjects leave from now on, per unit of time, whatever their markers.
        follow_up
            The longest that anyone is followed after entry.
        visit_times
            Of the new visits, since entry. By default, visits go on at the median interval.
        draws
            How many posterior draws to use in all, or None for every one.
        random_seed
            Makes the result repeatable.
        progressbar
            Whether to show progress on a large cohort.

        Returns
        -------
        Forecast
            Its methods give the events by any date, the date of the n-th, and completed tables.

        Raises
        ------
        DataError
            If a date, `ongoing` or a recruit cannot be used, or a baseline with knots would have to
            be extrapolated.
        FormulaError
            If an option or a column's name is wrong.
        ModelError
            If there are recruits, and an addition to `pymc` involves the random effects.
        ResultError
            If `idata` comes from another model.

        Warns
        -----
        DataWarning
            If `ongoing` is not given, and some subjects were last seen long before the rest.

        Examples
        --------
        >>> forecast = model.forecast(idata, until=18, ongoing="status == 'alive'", dropout=0.02)
        >>> table = forecast.summary([16, 18])
        >>> date = forecast.date_of(200).median()
        """
        plan = TrialPlan(
            self._built.for_result(idata),
            until=until,
            enrolled=enrolled,
            ongoing=ongoing,
            recruits=recruits,
            dropout=dropout,
            follow_up=follow_up,
            visit_times=visit_times,
        )
        return Forecast(Predictor(self._built, idata, draws, random_seed, progressbar), plan)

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
        extrapolate: bool = False,
        draws: int | None = DRAWS,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> xr.Dataset:
        """Draws of each event's `risk`, and of `survival`, from the landmark to each time.

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        landmark
            A time, or a Series or dict of times by subject id. Only rows up to it are read, and
            subjects are taken to be event-free at it.
        times
            Counted from the time origin, not from the landmark.
        visits, subjects, intervals
            Tables like the fitted ones, which need no outcome columns. `intervals` is for events fitted
            with `data=`: one table, or a dict by event. With no table, the fitted subjects are used.
        scenario
            Covariate values from the landmark on, by column: one value, or one per id. Otherwise
            covariates keep their landmark values. Effects over time accrue from the landmark.
        extrapolate
            Allow times past the last follow-up, which needs parametric baselines. The result's
            coordinate `extrapolated` then marks those times.
        draws
            How many posterior draws to use in all, or None for every one.
        random_seed
            Makes the result repeatable.
        progressbar
            Whether to show progress on a large cohort.

        Returns
        -------
        xarray.Dataset
            Over chain, draw, subject and time, and for `risk` over event. It also has the
            `restricted_mean` and the `median` of the time until an event ends follow-up. The median is
            infinite if it lies past both the last follow-up time and `times`. A multi-state model adds
            each state's `occupation` probability.

        Raises
        ------
        DataError
            If a table cannot be used, or a time is out of range.
        ModelError
            If an addition to `pymc` rests on the fitted subjects' own data.
        ResultError
            If `idata` comes from another model.

        Examples
        --------
        >>> risk = model.predict_event(idata, landmark=5, times=[6, 8])["risk"].mean(("chain", "draw"))
        """
        predictor = Predictor(self._built, idata, draws, random_seed, progressbar, extrapolate)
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
        extrapolate: bool = False,
        draws: int | None = DRAWS,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> xr.Dataset:
        """Draws of each marker's linear predictor (`value`) and its `slope`, at any times.

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        landmark
            A time, or a Series or dict of times by subject id. Only rows up to it are read, and
            subjects are taken to be event-free at it.
        times
            Counted from the time origin. They may lie on either side of the landmark.
        visits, subjects, intervals
            Tables like the fitted ones, which need no outcome columns. `intervals` is for events fitted
            with `data=`: one table, or a dict by event. With no table, the fitted subjects are used.
        scenario
            Covariate values from the landmark on, by column: one value, or one per id. Otherwise
            covariates keep their landmark values. Effects over time accrue from the landmark.
        extrapolate
            Allow times past the last follow-up. The result's coordinate `extrapolated` then marks them.
        draws
            How many posterior draws to use in all, or None for every one.
        random_seed
            Makes the result repeatable.
        progressbar
            Whether to show progress on a large cohort.

        Returns
        -------
        xarray.Dataset
            Over chain, draw, subject, marker and time. It also has the `mean` and a new `measurement`,
            on the scale of the formula's left side.

        Raises
        ------
        DataError
            If a table cannot be used, or a time is out of range.
        ModelError
            If an addition to `pymc` rests on the fitted subjects' own data.
        ResultError
            If `idata` comes from another model.

        Examples
        --------
        >>> bili = model.predict_marker(idata, landmark=5, times=[6, 8])["mean"].sel(marker="bili")
        """
        predictor = Predictor(self._built, idata, draws, random_seed, progressbar, extrapolate)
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
        extrapolate: bool = False,
        draws: int | None = 1000,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> PlotCollection:
        """One subject's measurements and fitted trajectories to the landmark, and risks after it.

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        subject
            The subject's id.
        landmark
            Only rows up to this time are read, and the subject is taken to be event-free at it.
        horizon
            The last time shown, counted from the time origin; by default the last follow-up time.
        visits, subjects, intervals
            Tables like the fitted ones, which need no outcome columns. `intervals` is for events fitted
            with `data=`: one table, or a dict by event. With no table, the fitted subjects are used.
        ci_prob
            The probability of each band.
        figure_kwargs
            For Matplotlib's figure, such as `figsize`.
        extrapolate
            Allow a horizon past the last follow-up, which needs parametric baselines. Those times are
            shaded.
        draws
            How many posterior draws to use in all, or None for every one.
        random_seed
            Makes the result repeatable.
        progressbar
            Whether to show progress on a large cohort.

        Returns
        -------
        arviz_plots.PlotCollection
            On Matplotlib.

        Raises
        ------
        DataError
            If a table cannot be used, or a time is out of range.
        ModelError
            If an addition to `pymc` rests on the fitted subjects' own data.
        ResultError
            If `idata` comes from another model.

        Examples
        --------
        >>> figure = model.plot_patient(idata, 2, landmark=5, horizon=10)
        """
        predictor = Predictor(self._built, idata, draws, random_seed, progressbar, extrapolate)
        tables = predictor.tables(visits, subjects, intervals)
        return dynamic.plot_patient(
            predictor, tables, subject, landmark, horizon, ci_prob, figure_kwargs or {}
        )

    def baseline_hazard(
        self, idata: xr.DataTree, times: ArrayLike, *, extrapolate: bool = False
    ) -> xr.Dataset:
        """Draws of each event's hazard with every term at its centre.

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        times
            Counted from the time origin.
        extrapolate
            Allow times past the last follow-up, which needs parametric baselines. The result's
            coordinate `extrapolated` then marks those times.

        Returns
        -------
        xarray.Dataset
            A variable for each event, over chain, draw, any stratum, and time. Its attributes list
            the centres.

        Raises
        ------
        DataError
            If a time is out of range.
        ResultError
            If `idata` comes from another model.
        """
        spec = self._built.for_result(idata).spec
        times = self._times(times, extrapolate)
        hazards = fitted.baseline_hazard(spec, idata["posterior"].to_dataset(), times)
        return spec.marked(hazards) if extrapolate else hazards

    def _times(self, times: ArrayLike, extrapolate: bool) -> np.ndarray:
        return self._spec.within_follow_up(times, "`times`", extrapolate)

    def fitted_curves(
        self,
        idata: xr.DataTree,
        times: ArrayLike,
        ids: Any = None,
        *,
        extrapolate: bool = False,
        draws: int | None = DRAWS,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> xr.Dataset:
        """Draws of fitted subjects' marker `value` and `hazard`, given all their data and outcome.

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        times
            Counted from the time origin.
        ids
            The fitted subjects to include; by default all.
        extrapolate
            Allow times past the last follow-up, which needs parametric baselines. The result's
            coordinate `extrapolated` then marks those times.
        draws
            How many posterior draws to use in all, or None for every one.
        random_seed
            Makes the result repeatable.
        progressbar
            Whether to show progress on a large cohort.

        Returns
        -------
        xarray.Dataset
            Over chain, draw, subject, marker or event, and time.

        Raises
        ------
        DataError
            If an id is unknown, or a time is out of range.
        ResultError
            If `idata` comes from another model.
        """
        predictor = Predictor(self._built, idata, draws, random_seed, progressbar, extrapolate)
        return fitted.fitted_curves(predictor, ids, self._times(times, extrapolate))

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

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        ids
            The fitted subjects to include; by default all.
        draws
            How many posterior draws to use in all, or None for every one.
        random_seed
            Makes the result repeatable.
        progressbar
            Whether to show progress on a large cohort.

        Returns
        -------
        xarray.DataArray
            Over chain, draw, subject and effect.

        Raises
        ------
        DataError
            If an id is unknown.
        ResultError
            If `idata` comes from another model.
        """
        return fitted.random_effects(Predictor(self._built, idata, draws, random_seed, progressbar), ids)

    def standardised_survival(
        self,
        idata: xr.DataTree,
        times: ArrayLike,
        scenario: Mapping[str, Any] | None = None,
        *,
        extrapolate: bool = False,
        draws: int | None = DRAWS,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> xr.Dataset:
        """Draws of `survival` and `risk`, averaged over the fitted subjects' first covariates.

        Under delayed entry, each subject counts from its own entry, as in a Kaplan-Meier curve.

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        times
            Counted from the time origin.
        scenario
            Covariate values by column, which apply to everyone throughout, in the markers too.
        extrapolate
            Allow times past the last follow-up, which needs parametric baselines. The result's
            coordinate `extrapolated` then marks those times.
        draws
            How many posterior draws to use in all, or None for every one.
        random_seed
            Makes the result repeatable.
        progressbar
            Whether to show progress on a large cohort.

        Returns
        -------
        xarray.Dataset
            Over chain, draw and time, and for `risk` over event.

        Raises
        ------
        DataError
            If a time is out of range.
        ModelError
            If an addition to `pymc` involves the random effects.
        ResultError
            If `idata` comes from another model.

        Examples
        --------
        >>> curves = model.standardised_survival(idata, [5, 20], {"drug": "placebo"}, extrapolate=True)
        """
        predictor = Predictor(self._built, idata, draws, random_seed, progressbar, extrapolate)
        return standardised_curves(predictor, self._times(times, extrapolate), scenario or {})

    def marginal_means(
        self,
        idata: xr.DataTree,
        marker: str,
        times: ArrayLike,
        by: str | Mapping[str, Sequence[Any]] | None = None,
        *,
        among: str = "everyone",
        subgroups: Any = None,
        scenario: Mapping[str, Any] | None = None,
        extrapolate: bool = False,
        draws: int | None = DRAWS,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> xr.Dataset:
        """Draws of a marker's population mean, by default had nobody died or dropped out.

        It is averaged over the random effects, and over the fitted subjects' covariates at baseline.

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        marker
            Its name.
        times
            Counted from the time origin.
        by
            A covariate, or a dict with the values to give it. Every subject is given each value in
            turn, so the groups differ in nothing else, and their draws can be subtracted.
        among
            "everyone", or "survivors": those with no event that ends follow-up by each time.
        subgroups
            A column of the tables, or labels by subject id. Each subgroup is averaged over its own
            subjects.
        scenario
            Other covariates' values, for everyone throughout.
        extrapolate
            Whether `times` may lie past the last follow-up. A hazard then needs a parametric baseline.
        draws
            How many posterior draws to use in all, or None for every one.
        random_seed
            Of the integral over the random effects.
        progressbar
            Whether a long task shows its progress.

        Returns
        -------
        xarray.Dataset
            Over chain, draw, the columns of `by` and `subgroups`, and time: the `mean` measurement,
            the mean `value` of the linear predictor, and the `median` of subjects' expected
            measurements. A mean that a few extreme subjects would decide is NaN, with a warning.

        Raises
        ------
        FormulaError
            If the marker or a covariate is not in the model.
        DataError
            If a time or a level is out of range, or a grouping changes after baseline.

        Examples
        --------
        >>> means = model.marginal_means(idata, "bili", times=[0, 4, 8], by="drug")["mean"]
        >>> means.diff("drug").quantile([0.025, 0.5, 0.975], ("chain", "draw"))
        """
        predictor = Predictor(self._built, idata, draws, random_seed, progressbar, extrapolate)
        return marginal_means(predictor, marker, times, by, among, subgroups, scenario or {})

    def treatment_effect(
        self,
        idata: xr.DataTree,
        treatment: str | Mapping[str, Sequence[Any]],
        times: ArrayLike,
        *,
        subgroups: Any = None,
        scenario: Mapping[str, Any] | None = None,
        ci_prob: float = 0.95,
        extrapolate: bool = False,
        draws: int | None = EFFECT_DRAWS,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> pd.DataFrame:
        """A treatment's overall effect on markers and events, and its direct and indirect parts.

        At each draw, every arm is given to the same subjects with the same random effects. The effects
        are causal if the treatment was randomised, or the formulas hold all its confounders.

        The direct part gives the hazards the treatment, while the markers follow the reference. The
        indirect part is the rest: what then runs through the markers' trajectories. The parts add up,
        or multiply for a ratio. They assume that the formulas hold every common cause of markers and
        events, and that the treatment affects none of those.

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        treatment
            A column and its arms, as in `{"arm": ["placebo", "active"]}`; the first is the
            reference. A bare column stands for all its levels.
        times
            Counted from the time origin.
        subgroups
            A column of the tables, or labels by subject id. Each subgroup is averaged over its own
            subjects.
        scenario
            Other covariates' values, for everyone throughout.
        ci_prob
            Of the equal-tailed intervals.
        extrapolate
            Whether `times` may lie past the last follow-up. A hazard then needs a parametric baseline.
        draws
            How many posterior draws to use in all, or None for every one.
        random_seed
            Of the integral over the random effects.
        progressbar
            Whether a long task shows its progress.

        Returns
        -------
        pandas.DataFrame
            The `mean` (geometric for a ratio), `sd`, `lower` and `upper`. It is indexed by quantity,
            outcome (a marker, an event, or "(any)" of competing events), level, time and any subgroup.
            Markers have `marker_difference` and `marker_median_difference`, had nobody died or dropped
            out. Events have `risk_difference`, `risk_ratio`, `hazard_ratio`, `cumulative_hazard_ratio`
            and `restricted_mean_difference`, each also with the prefixes `direct_` and `indirect_`.

        Raises
        ------
        FormulaError
            If the treatment is not a covariate with two arms or more.
        DataError
            If the treatment, or a covariate that `scenario` does not fix, changes after baseline; or
            if a time or an arm is out of range.

        Examples
        --------
        >>> table = model.treatment_effect(idata, {"drug": ["placebo", "D-penicillamine"]}, [4, 8])
        >>> table.loc["risk_difference"]
        """
        predictor = Predictor(self._built, idata, draws, random_seed, progressbar, extrapolate)
        return treatment_effect(predictor, treatment, times, subgroups, scenario or {}, ci_prob)

    def hazard_ratio(
        self,
        idata: xr.DataTree,
        term: str,
        *,
        event: str | None = None,
        values: ArrayLike | None = None,
        reference: Any = None,
        times: ArrayLike | None = None,
        scenario: Mapping[str, Any] | None = None,
        extrapolate: bool = False,
    ) -> xr.DataArray:
        """Draws of a term's hazard ratio over its values and over time, given the other terms.

        It is the curve of a nonlinear or time-varying effect, which no one coefficient shows.

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        term
            An association such as "value(bili)", or a covariate's column.
        event
            Its name; needed only if there are several.
        values, reference
            Each of the `values` is compared with the `reference`, which by default is the median, or a
            factor's first level. By default they span the central 95%, or are a factor's other levels;
            for a linear term whose effect changes over time, they are one unit above the reference.
        times
            By default the whole follow-up, or the quartiles of the event times if there are many
            `values`. If the ratio does not change over time, one time.
        scenario
            Values of other covariates or associations that it interacts with. By default their medians
            or first levels.
        extrapolate
            Allow times past the last follow-up. The result's coordinate `extrapolated` then marks them.

        Returns
        -------
        xarray.DataArray
            Over chain, draw, value and time.

        Raises
        ------
        FormulaError
            If the event's formula does not hold the term.

        Examples
        --------
        >>> model.hazard_ratio(idata, "value(bili)", values=[1, 2], reference=0, times=[1, 5])
        """
        return hazard_ratio(
            self._built, idata, term, event, values, reference, times, scenario or {}, extrapolate
        )

    def plot_hazard_ratio(
        self,
        idata: xr.DataTree,
        term: str,
        *,
        event: str | None = None,
        values: ArrayLike | None = None,
        reference: Any = None,
        times: ArrayLike | None = None,
        scenario: Mapping[str, Any] | None = None,
        ci_prob: float = 0.95,
        figure_kwargs: Mapping[str, Any] | None = None,
        extrapolate: bool = False,
    ) -> PlotCollection:
        """Plot `hazard_ratio` with its band, along the term's values or along time.

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        term
            An association such as "value(bili)", or a covariate's column.
        event
            Its name; needed only if there are several.
        values, reference
            Each of the `values` is compared with the `reference`, which by default is the median, or a
            factor's first level. By default they span the central 95%, or are a factor's other levels;
            for a linear term whose effect changes over time, they are one unit above the reference.
        times
            By default the whole follow-up, or the quartiles of the event times if there are many
            `values`. If the ratio does not change over time, one time.
        scenario
            Values of other covariates or associations that it interacts with. By default their medians
            or first levels.
        ci_prob
            Of the equal-tailed intervals.
        figure_kwargs
            Passed to Matplotlib, as in `{"figsize": (6, 4)}`.
        extrapolate
            Allow times past the last follow-up.

        Returns
        -------
        arviz_plots.PlotCollection
            On Matplotlib.

        Raises
        ------
        FormulaError
            If the event's formula does not hold the term.
        """
        ratios = hazard_ratio(
            self._built, idata, term, event, values, reference, times, scenario or {}, extrapolate
        )
        return plot_hazard_ratio(ratios, self._spec.cohort.time, ci_prob, figure_kwargs or {})

    def plot_trajectories(
        self,
        idata: xr.DataTree,
        marker: str,
        by: Any = None,
        *,
        statistic: str = "mean",
        ci_prob: float = 0.95,
        figure_kwargs: Mapping[str, Any] | None = None,
        draws: int | None = DRAWS,
        random_seed: Seed = None,
    ) -> PlotCollection:
        """Each group's mean trajectory among survivors and had nobody died, over its observed means.

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        marker
            Its name.
        by
            A column of the tables, in the formulas or not, or labels by subject id. Each group is its
            own subjects, so that the model and the data can be compared.
        statistic
            "mean" or "median".
        ci_prob
            Of the equal-tailed intervals.
        figure_kwargs
            Passed to Matplotlib, as in `{"figsize": (6, 4)}`.
        draws
            How many posterior draws to use in all, or None for every one.
        random_seed
            Of the integral over the random effects.

        Returns
        -------
        arviz_plots.PlotCollection
            On Matplotlib.

        Raises
        ------
        DataError
            If `by` changes after baseline, or has over 20 values.
        """
        predictor = Predictor(self._built, idata, draws, random_seed, progressbar=False)
        return overlays.plot_trajectories(predictor, marker, by, statistic, ci_prob, figure_kwargs or {})

    def plot_survival(
        self,
        idata: xr.DataTree,
        by: Any = None,
        *,
        ci_prob: float = 0.95,
        figure_kwargs: Mapping[str, Any] | None = None,
        draws: int | None = DRAWS,
        random_seed: Seed = None,
    ) -> PlotCollection:
        """Each group's survival over Kaplan-Meier's curve, or competing risks over Aalen-Johansen's.

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        by
            A column of the tables, in the formulas or not, or labels by subject id. Each group is its
            own subjects, so that the model and the data can be compared.
        ci_prob
            Of the equal-tailed intervals.
        figure_kwargs
            Passed to Matplotlib, as in `{"figsize": (6, 4)}`.
        draws
            How many posterior draws to use in all, or None for every one.
        random_seed
            Of the integral over the random effects.

        Returns
        -------
        arviz_plots.PlotCollection
            On Matplotlib.

        Raises
        ------
        DataError
            If `by` changes after baseline, or has over 20 values.
        ModelError
            If no event ends follow-up.
        """
        predictor = Predictor(self._built, idata, draws, random_seed, progressbar=False)
        return overlays.plot_survival(predictor, by, ci_prob, figure_kwargs or {})

    def plot_baseline_hazard(
        self,
        idata: xr.DataTree,
        *,
        ci_prob: float = 0.95,
        figure_kwargs: Mapping[str, Any] | None = None,
    ) -> PlotCollection:
        """Each event's `baseline_hazard` with its band, by stratum, over a rug of the event times.

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        ci_prob
            Of the equal-tailed intervals.
        figure_kwargs
            Passed to Matplotlib, as in `{"figsize": (6, 4)}`.

        Returns
        -------
        arviz_plots.PlotCollection
            On Matplotlib.

        Raises
        ------
        ModelError
            If the model has no events.
        """
        spec, posterior = self._built.for_result(idata).spec, idata["posterior"].to_dataset()
        return overlays.plot_baseline_hazard(spec, posterior, ci_prob, figure_kwargs or {})

    def residuals(
        self,
        idata: xr.DataTree,
        kind: str = "marker",
        *,
        draws: int | None = DRAWS,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> pd.DataFrame:
        """Residuals of the measurements or of the event times, averaged over the posterior.

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        kind
            "marker" for raw and Pearson residuals, or "event" for martingale and Cox-Snell ones.
        draws
            How many posterior draws to use in all, or None for every one.
        random_seed
            Makes the result repeatable.
        progressbar
            Whether to show progress on a large cohort.

        Returns
        -------
        pandas.DataFrame
            A row for each measurement, or for each subject's time at risk until each event.

        Raises
        ------
        FormulaError
            If `kind` is unknown.
        ResultError
            If `idata` comes from another model.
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

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        draws
            How many posterior draws to use in all, or None for every one.
        random_seed
            Makes the result repeatable.
        progressbar
            Whether to show progress on a large cohort.

        Returns
        -------
        xarray.DataTree
            A new tree. It has each marker by name, over chain, draw and visit. If the times of the
            events that end follow-up are known, it has "event_time", from entry, over chain, draw
            and subject.

        Raises
        ------
        ModelError
            If an addition to `pymc` involves the random effects.
        ResultError
            If `idata` comes from another model.

        Examples
        --------
        >>> checks = model.sample_posterior_predictive(idata)
        >>> figure = model.plot_check(checks, "bili")
        """
        return fitted.posterior_predictive(
            Predictor(self._built, idata, draws, random_seed, progressbar)
        )

    def plot_check(
        self,
        checks: xr.DataTree,
        name: str = "event_time",
        by: Any = None,
        *,
        ci_prob: float = 0.95,
        **plot_kwargs: Any,
    ) -> PlotCollection:
        """The data against their replicates: all together, and then by time, group and cause.

        A marker's centiles, or a discrete one's mean, are shown over time. Competing events each get
        their cumulative incidence.

        Parameters
        ----------
        checks
            From `sample_posterior_predictive` or `sample_prior_predictive`.
        name
            A marker's, or "event_time".
        by
            A column of the tables, in the formulas or not, or labels by subject id.
        ci_prob
            The share of the replicates that each band holds.
        **plot_kwargs
            For the first panel, which is ArviZ's `plot_ppc_dist` or `plot_ppc_censored`.

        Returns
        -------
        arviz_plots.PlotCollection
            On Matplotlib.

        Raises
        ------
        FormulaError
            If the checks have no such variable.
        ResultError
            If they are of other data.
        """
        return plot_check(self._built, checks, name, by, ci_prob, plot_kwargs)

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

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        landmark, horizon
            One time each, counted from the time origin and within the fitted follow-up.
        visits, subjects, intervals
            Tables like the fitted ones, with outcomes. `intervals` is for events fitted with `data=`:
            one table, or a dict by event. With no table, the fitted subjects are used.
        draws
            How many posterior draws to use in all, or None for every one.
        random_seed
            Makes the result repeatable.
        progressbar
            Whether to show progress on a large cohort.

        Returns
        -------
        Assessment
            Each subject's mean risk and outcome, with methods for scores, ROC curves and calibration.

        Raises
        ------
        DataError
            If a table cannot be used, or a time is out of range.
        ModelError
            If an addition to `pymc` rests on the fitted subjects' own data.
        ResultError
            If `idata` comes from another model.

        Examples
        --------
        >>> groups = model.assess(idata, landmark=5, horizon=8).calibration()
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

        Parameters
        ----------
        idata
            A result of this model, from `fit` or from `pm.sample` on `pymc`.
        landmark, horizon
            One time each, counted from the time origin and within the fitted follow-up.
        visits, subjects, intervals
            Tables like the fitted ones, with outcomes. `intervals` is for events fitted with `data=`:
            one table, or a dict by event. With no table, the fitted subjects are used.
        against
            Another assessment of the same subjects, or their risks by id, for paired differences.
        ci_prob
            The probability of each interval.
        draws
            How many posterior draws to use in all, or None for every one.
        random_seed
            Makes the result repeatable.
        progressbar
            Whether to show progress on a large cohort.

        Returns
        -------
        pandas.DataFrame
            Indexed by metric and event.

        Raises
        ------
        DataError
            If a table cannot be used, or a time is out of range.
        ModelError
            If an addition to `pymc` rests on the fitted subjects' own data.
        ResultError
            If `idata` comes from another model.

        Examples
        --------
        >>> table = model.score(idata, landmark=5, horizon=8)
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

        Parameters
        ----------
        landmark, horizon
            One time each, counted from the time origin and within the fitted follow-up.
        folds
            How many groups the subjects are split into.
        executor
            Any `concurrent.futures.Executor`, such as Dask's `client.get_executor()`, to run the folds.
        random_seed
            Equal seeds give two models the same folds, for a paired comparison.
        **fit_kwargs
            For `fit`.

        Returns
        -------
        Assessment
            Of every subject at risk at the landmark, each predicted by a fit that left it out.

        Raises
        ------
        DataError
            If a time or the number of folds is out of range, or a fold's tables cannot be fitted.
        """
        return cross_validate(
            JointModel, self._built, landmark, horizon, folds, executor, random_seed, fit_kwargs
        )
