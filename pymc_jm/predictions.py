"""The methods of `JointModel` that predict, validate and check."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_jm.data.process import entry_times
from pymc_jm.errors import DataError
from pymc_jm.formulas.options import check_choice
from pymc_jm.model.extension import Compiled, refuse_extended
from pymc_jm.model.specification import Specification
from pymc_jm.prediction import dynamic, fitted
from pymc_jm.prediction.histories import Histories, NewTables, landmarks
from pymc_jm.prediction.new_effects import HistoryLikelihood
from pymc_jm.prediction.predictor import Predictor, as_values, thinned
from pymc_jm.prediction.standardised import standardised_curves
from pymc_jm.reports import plots
from pymc_jm.validation.accuracy import Outcomes
from pymc_jm.validation.assessment import HORIZONS, Assessment
from pymc_jm.validation.overlap import was_fitted
from pymc_jm.validation.residuals import event_residuals

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

type Times = Sequence[float] | np.ndarray


def with_stored_choices[F: Callable](method: F) -> F:
    """Run a method on the model that has its result's knots, bases and centres."""

    @wraps(method)
    def call(self: Predictions, idata: xr.DataTree, *args: Any, **kwargs: Any) -> Any:
        return method(self._model_of(idata), idata, *args, **kwargs)

    return cast(F, call)


class Predictions:
    """Methods here share these arguments.

    visits, subjects, intervals
        Tables like the fitted ones; outcome columns are needed only for scoring. `intervals` is
        for events fitted with `data=`: one table, or a dict by event. With no table at all, the
        fitted subjects are used.
    landmark
        A time, or a Series or dict of times by subject id. Only rows up to it are read, and
        subjects are taken to be event-free at it.
    times
        Counted from the time origin, not from the landmark, up to the last follow-up time.
    scenario
        Covariate values from the landmark on, by column: one value, or one per id. Otherwise
        covariates keep their landmark values. Effects over time accrue from the landmark.
    draws, random_seed, progressbar
        How many posterior draws to use in all (400; None for all). Each gets one draw of every
        subject's random effects, so those need not be stored.
    """

    pymc: pm.Model
    _spec: Specification
    _compiled: Compiled
    _own_variables: list[Any]

    def _model_of(self, idata: xr.DataTree) -> Self:
        raise NotImplementedError

    def _refine_for(self, idata: xr.DataTree) -> bool:
        raise NotImplementedError

    def _predictor(
        self,
        idata: xr.DataTree,
        draws: int | None = 400,
        random_seed: Any = None,
        progressbar: bool = True,
    ) -> Predictor:
        refuse_extended(self.pymc, self._own_variables, "Prediction")
        posterior = thinned(self._spec, idata["posterior"].to_dataset(), draws)
        self._refine_for(idata)
        likelihood = self._compiled(
            "histories", lambda: HistoryLikelihood(self._spec, as_values(posterior.isel(draw=[0]))[0])
        )
        return Predictor(likelihood, posterior, random_seed, progressbar)

    def _tables(self, visits: Any, subjects: Any, intervals: Any) -> NewTables | None:
        if visits is None and subjects is None and intervals is None:
            return None
        return NewTables(self._spec, visits, subjects, intervals)

    def _known(self, tables: NewTables | None, landmark: Any, only: Any = None) -> Histories:
        """Histories up to the landmark, of all subjects or only of those at some positions."""
        ids = tables.ids if tables else self._spec.ids
        chosen = np.arange(len(ids)) if only is None else only
        times = np.full(len(ids), -np.inf)
        times[chosen] = landmarks(landmark, ids[chosen], self._spec)
        known = tables.until(times) if tables else Histories.fitted(self._spec)
        return known.take(chosen).at(times[chosen])

    def _fitted(self, ids: Any) -> Histories:
        histories = Histories.fitted(self._spec)
        return histories if ids is None else histories.take(_positions(histories.ids, ids))

    def _times(self, times: Times) -> np.ndarray:
        return self._spec.within_follow_up(times, "`times`")

    @with_stored_choices
    def predict_event(
        self,
        idata: xr.DataTree,
        *,
        landmark: Any,
        times: Times,
        visits: Any = None,
        subjects: Any = None,
        intervals: Any = None,
        scenario: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> xr.Dataset:
        """Draws of each event's `risk`, and of `survival`, from the landmark to each time.

        Also of the time until an event ends follow-up: its `restricted_mean` up to each time, and its
        `median`, which is infinite if it lies past the last follow-up time. A multi-state model
        also gives each state's `occupation` probability.
        """
        histories = self._known(self._tables(visits, subjects, intervals), landmark)
        predictor = self._predictor(idata, **sampling)
        return dynamic.predict_event(predictor, histories, self._times(times), scenario or {})

    @with_stored_choices
    def predict_marker(
        self,
        idata: xr.DataTree,
        *,
        landmark: Any,
        times: Times,
        visits: Any = None,
        subjects: Any = None,
        intervals: Any = None,
        scenario: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> xr.Dataset:
        """Draws of each marker's linear predictor (`value`) and its `slope`, at any times.

        Also of its `mean` and a new `measurement`, on the scale of the formula's left side.
        """
        histories = self._known(self._tables(visits, subjects, intervals), landmark)
        predictor = self._predictor(idata, **sampling)
        return dynamic.predict_marker(predictor, histories, self._times(times), scenario or {})

    @with_stored_choices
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
        **sampling: Any,
    ) -> PlotCollection:
        """One subject's measurements and fitted trajectories to the landmark, and risks after it."""
        spec, tables = self._spec, self._tables(visits, subjects, intervals)
        known = self._known(tables, landmark, _positions(tables.ids if tables else spec.ids, [subject]))
        sampling.setdefault("draws", 1000)
        predictor = self._predictor(idata, **sampling)
        horizon = self._horizons(landmark, spec.cohort.end.max() if horizon is None else horizon)[-1]
        first = max(0, min(known.entry[0], known.cohort.visit_times.min(initial=landmark)))
        past = dynamic.predict_marker(predictor, known, np.linspace(first, landmark, 60), {})["mean"]
        risk = dynamic.predict_event(predictor, known, np.linspace(landmark, horizon, 60), {})["risk"]
        measured = {
            name: (marker.formula.response.replace("`", ""), *marker.measurements(known.cohort)[1:3])
            for name, marker in spec.markers.items()
        }
        curves = past.isel(subject=0), risk.isel(subject=0)
        return plots.plot_patient(measured, *curves, spec.cohort.time, ci_prob, figure_kwargs or {})

    @with_stored_choices
    def baseline_hazard(self, idata: xr.DataTree, times: Times) -> xr.Dataset:
        """Draws of each event's hazard with every term at its centre, which the attributes list."""
        return fitted.baseline_hazard(self._spec, idata["posterior"].to_dataset(), self._times(times))

    @with_stored_choices
    def fitted_curves(
        self, idata: xr.DataTree, times: Times, ids: Any = None, **sampling: Any
    ) -> xr.Dataset:
        """Draws of fitted subjects' marker `value` and `hazard`, given all their data and outcome."""
        return fitted.fitted_curves(
            self._predictor(idata, **sampling), self._fitted(ids), self._times(times)
        )

    @with_stored_choices
    def random_effects(self, idata: xr.DataTree, ids: Any = None, **sampling: Any) -> xr.DataArray:
        """Draws of fitted subjects' `b` given all their data, for a fit too large to store it."""
        histories = self._fitted(ids)
        predictor = self._predictor(idata, **sampling)
        draws = predictor.stacked(histories, lambda batch, chosen: lambda values, b: {"b": b})["b"]
        coords = {"subject": histories.ids.tolist(), "effect": self._spec.effect_labels}
        return predictor.dataset({"b": (("subject", "effect"), draws)}, **coords)["b"]

    @with_stored_choices
    def standardised_survival(
        self,
        idata: xr.DataTree,
        times: Times,
        scenario: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> xr.Dataset:
        """Draws of `survival` and `risk`, averaged over the fitted subjects' first covariates.

        Under delayed entry, each subject counts from its own entry, as in a Kaplan-Meier curve. A
        `scenario` such as `{"drug": "placebo"}` applies to everyone throughout, in the markers too.
        """
        return standardised_curves(
            self._predictor(idata, **sampling), self._times(times), scenario or {}
        )

    @with_stored_choices
    def residuals(self, idata: xr.DataTree, kind: str = "marker", **sampling: Any) -> pd.DataFrame:
        """Raw and Pearson residuals for "marker"; martingale and Cox-Snell ones for "event"."""
        check_choice("kind of residual", kind, ["marker", "event"])
        compute = fitted.marker_residuals if kind == "marker" else event_residuals
        return compute(self._predictor(idata, **sampling))

    @with_stored_choices
    def sample_posterior_predictive(self, idata: xr.DataTree, **sampling: Any) -> xr.DataTree:
        """A new tree of replicated and observed data, for ArviZ's predictive plots.

        It has each marker by name, and "event_time", from entry to the event that ends follow-up,
        if those times are known.
        """
        predictor = self._predictor(idata, **sampling)
        replicated, observed = fitted.replicate_markers(predictor)
        groups = {"posterior_predictive": replicated, "observed_data": observed}
        if self._spec.process.endings and not self._spec.process.interval_censored:
            times, lengths, happened = fitted.replicate_event_times(predictor)
            replicated["event_time"] = ("chain", "draw", "subject"), times
            observed["event_time"] = "subject", lengths
            groups["constant_data"] = xr.Dataset({"event_time": ("subject", happened.astype(int))})
        ids = self._spec.ids.tolist()
        return xr.DataTree.from_dict(
            {name: group.assign_coords(subject=ids) for name, group in groups.items()}
        )

    def plot_check(
        self, checks: xr.DataTree, name: str = "event_time", **options: Any
    ) -> PlotCollection:
        """ArviZ's plot of one variable of `sample_posterior_predictive`, in the model's terms."""
        spec = self._spec
        check_choice("variable", name, list(map(str, checks["posterior_predictive"].data_vars)))
        if name in spec.markers:
            return plots.plot_marker_check(checks, name, spec.markers[name].formula.response, options)
        return plots.plot_event_check(checks, spec.cohort.time, options)

    def _refuse_unscorable(self) -> None:
        if self._spec.process.interval_censored:
            raise DataError(
                "A score needs event times, and interval censoring leaves them unknown. Compare such "
                "models by `compute_log_likelihood(idata, part='event')`."
            )
        if not self._spec.process.endings:
            raise DataError(
                "Scores are of the risk of an event that ends follow-up, and this model has none."
            )

    def _horizons(self, landmark: float, horizon: float) -> np.ndarray:
        if np.ndim(landmark) or np.ndim(horizon):
            raise DataError("Give one `landmark` and one `horizon`, the same for all subjects.")
        start, stop = self._spec.within_follow_up([landmark, horizon], "`landmark` or `horizon`")
        if stop <= start:
            raise DataError(
                "`horizon` counts from the time origin, so it must be later than `landmark`."
            )
        return np.linspace(start, stop, HORIZONS + 1)

    def _scored_times(self, landmark: float, horizon: float) -> np.ndarray:
        """Grouped times say who has had an event only at their dates, so scores move back to those."""
        self._refuse_unscorable()
        times = self._spec.grouping.known_until(self._horizons(landmark, horizon))
        times = np.minimum(times, self._spec.cohort.end.max())
        if times[-1] <= times[0]:
            raise DataError(
                f"Event times are grouped on dates, and none lies between {landmark:g} and {horizon:g}. "
                "Choose a later `horizon`."
            )
        return times

    @with_stored_choices
    def assess(
        self,
        idata: xr.DataTree,
        *,
        landmark: float,
        horizon: float,
        visits: Any = None,
        subjects: Any = None,
        intervals: Any = None,
        **sampling: Any,
    ) -> Assessment:
        """Predict for the subjects at risk at the landmark, to compare with their outcomes."""
        spec, times = self._spec, self._scored_times(landmark, horizon)
        landmark, tables = times[0], self._tables(visits, subjects, intervals)
        ids = tables.ids if tables else spec.ids
        spells, end = tables.outcomes() if tables else (Histories.fitted(spec).spells, spec.cohort.end)
        at_risk = np.flatnonzero((entry_times(spells, len(ids)) <= landmark) & (end > landmark))
        if not len(at_risk):
            raise DataError(f"Nobody is at risk at the landmark, {landmark:g}.")
        sampling = {"draws": 200, "random_seed": 0} | sampling
        predictor = self._predictor(idata, **sampling)
        known = self._known(tables, landmark, at_risk)
        risks = dynamic.mean_risk(predictor, known, times)
        overlap = len(at_risk)
        if tables:
            fitted_ones = was_fitted(spec, known.cohort.subjects, tables.raw.get("visits"), end[at_risk])
            overlap = int(fitted_ones.sum())
        validation = "apparent" if overlap > len(at_risk) / 4 else "external"
        outcomes = Outcomes(end[at_risk], spec.process.causes(spells, len(ids))[at_risk])
        return Assessment(
            ids[at_risk], outcomes, spec.process.endings, times, risks, validation, overlap
        )

    def score(
        self, idata: xr.DataTree, *, against: Any = None, ci_prob: float = 0.95, **options: Any
    ) -> pd.DataFrame:
        """AUC and Brier scores with intervals: `assess(idata, **options).score(against)`."""
        return self.assess(idata, **options).score(against, ci_prob)


def _positions(ids: pd.Index, wanted: Any) -> np.ndarray:
    wanted = pd.Index(np.atleast_1d(wanted)).unique()
    if (found := ids.get_indexer(wanted)).min() < 0:
        raise DataError(f"There are no subjects {wanted[found < 0].tolist()[:5]}.")
    return found
