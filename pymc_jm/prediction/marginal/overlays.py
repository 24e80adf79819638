"""Setting the model's curves for each group's own subjects over what was observed of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from pymc_jm.errors import ModelError
from pymc_jm.formulas.options import check_choice
from pymc_jm.model.specification import Specification
from pymc_jm.prediction.curves import leads_to
from pymc_jm.prediction.marginal.groups import Grouping, groups_of
from pymc_jm.prediction.marginal.means import marginal_means
from pymc_jm.prediction.marginal.survival import standardised_curves
from pymc_jm.prediction.predictor import Predictor
from pymc_jm.reports import trial_plots
from pymc_jm.reports.observed import aalen_johansen, marker_by_time
from pymc_jm.reports.summary import check_probability

POINTS = 40  # of a curve that takes an integral over the population at each


def plot_trajectories(
    predictor: Predictor,
    name: str,
    by: Grouping,
    statistic: str,
    ci_prob: float,
    figure_kwargs: Mapping[str, Any],
) -> Any:
    spec, groups = predictor.spec, groups_of(predictor.built, by)
    spec.require("markers", "A trajectory")
    check_choice("marker", name, spec.markers)
    check_choice("`statistic`", statistic, ["mean", "median"])
    check_probability(ci_prob)
    marker, observed = spec.markers[name], {}
    for label, members in groups.members.items():
        own = np.isin(marker.rows.subject, members)
        rows = marker.time[own], marker.rows.subject[own], marker.y[own]
        observed[label] = marker_by_time(*rows, statistic, ci_prob)
    # Past the last bin there is nothing to compare with, and the curves would set the scale.
    last = max(table["time"].max() for table in observed.values() if len(table))
    times = np.linspace(spec.time_zero, max(last, np.quantile(spec.cohort.end, 0.5)), POINTS)
    means = [
        marginal_means(predictor, name, times, None, among, by, {})[statistic]
        for among in ("survivors", "everyone")[: 2 if spec.process.endings else 1]
    ]
    curves = {}
    for label, table in observed.items():
        survivors, *everyone = (own.sel({groups.name: label}) if groups.name else own for own in means)
        curves[groups.title(label)] = trial_plots.Trajectories(
            table, survivors, next(iter(everyone), None)
        )
    labels = spec.cohort.time, marker.formula.response
    return trial_plots.plot_trajectories(curves, statistic, labels, ci_prob, figure_kwargs)


def plot_survival(
    predictor: Predictor, by: Grouping, ci_prob: float, figure_kwargs: Mapping[str, Any]
) -> Any:
    spec, groups = predictor.spec, groups_of(predictor.built, by)
    check_probability(ci_prob)
    if not (endings := spec.process.endings):
        raise ModelError("Survival is until an event that ends follow-up, and this model has none.")
    curves = {}
    for label, members in groups.members.items():
        entry, end, cause = spec.entry[members], spec.cohort.end[members], spec.cause[members]
        times = np.linspace(spec.time_zero, end.max(), POINTS)
        risk = standardised_curves(predictor, times, {}, members)["risk"].to_numpy()
        dims = "chain", "draw", "event", "time"
        modelled = xr.DataArray(leads_to(spec.process) @ risk, {"event": endings, "time": times}, dims)
        observed = None
        if not spec.process.interval_censored:
            steps = np.union1d(end, spec.time_zero)
            risks = aalen_johansen(entry, end, cause, len(endings), steps)
            observed = xr.DataArray(risks, {"event": endings, "time": steps}, dims[2:])
        curves[groups.title(label)] = modelled, observed
    return trial_plots.plot_survival(curves, spec.cohort.time, ci_prob, figure_kwargs)


def plot_baseline_hazard(
    spec: Specification, posterior: xr.Dataset, ci_prob: float, figure_kwargs: Mapping[str, Any]
) -> Any:
    spec.require("events", "A baseline hazard")
    check_probability(ci_prob)
    hazards = {}
    for name, event in spec.events.items():
        baseline, spells = event.baseline, event.spells
        times = np.linspace(baseline.first, baseline.last, 201)[1:]  # a Weibull's is 0 or infinite at 0
        hazard = baseline.hazard(posterior, times).assign_coords(time=times)
        hazard.attrs["strata"] = ", ".join(event.formula.strata)
        clock = spec.cohort.time + ("" if spells.origin is None else ", since the last event")
        hazards[name] = hazard, spells.on_clock.event_times, clock
    return trial_plots.plot_baseline_hazard(hazards, ci_prob, figure_kwargs)
