"""Predictive checks by time, group and cause: one summary of the data, and of each replicate."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

from pymc_jm.errors import ResultError
from pymc_jm.formulas.options import check_choice
from pymc_jm.model.built import BuiltModel
from pymc_jm.model.longitudinal.markers import MarkerModel
from pymc_jm.model.specification import Specification
from pymc_jm.prediction.event_times import draw_censoring
from pymc_jm.prediction.marginal.groups import Grouping, Groups, groups_of
from pymc_jm.reports import check_plots
from pymc_jm.reports.check_plots import Panel
from pymc_jm.reports.observed import aalen_johansen, time_bins
from pymc_jm.reports.summary import check_probability

type Array = np.ndarray

CENTILES = 10, 50, 90
POINTS = 300  # of an event's curve


def plot_check(
    built: BuiltModel,
    checks: xr.DataTree,
    name: str,
    by: Grouping,
    ci_prob: float,
    options: Mapping[str, Any],
) -> Any:
    spec, groups = built.spec, groups_of(built, by)
    check_probability(ci_prob)
    kinds = [kind for kind in ("posterior_predictive", "prior_predictive") if kind in checks]
    if not kinds:
        raise ResultError("Expected the result of `sample_posterior_predictive` or of its prior's.")
    group = options.get("group", kinds[0])
    replicated = (
        checks[group].to_dataset().stack(replicate=("chain", "draw")).transpose("replicate", ...)
    )
    check_choice("variable", name, [n for n in (*spec.markers, "event_time") if n in replicated])
    marker = spec.markers.get(name)
    observed = marker.y if marker else spec.cohort.end - spec.entry
    if not np.array_equal(checks["observed_data"][name], observed):
        raise ResultError("These checks are of other data. Plot them with the model that drew them.")
    options = {"group": group, **options}
    if marker:
        panels = list(_marker_panels(marker, replicated[name].to_numpy(), groups))
        labels = spec.cohort.time, marker.formula.response
        return check_plots.plot_marker_check(checks, name, panels, labels, ci_prob, options)
    panels = list(_event_panels(spec, replicated, groups))
    return check_plots.plot_event_check(checks, panels, spec.cohort.time, ci_prob, options)


def _marker_panels(marker: MarkerModel, replicated: Array, groups: Groups) -> Iterator[Panel]:
    """Centiles say little of a marker with few values, so a discrete one has its mean."""
    both = np.vstack([marker.y, replicated])
    for label, members in groups.members.items():
        rows = np.flatnonzero(np.isin(marker.rows.subject, members))
        bins = time_bins(marker.time[rows])
        if not (by_bin := [rows[bins == k] for k in np.unique(bins)]):
            continue
        if marker.is_discrete:
            curves = {"Mean": np.column_stack([both[:, own].mean(axis=1) for own in by_bin])}
        else:
            found = np.stack([np.percentile(both[:, own], CENTILES, axis=1) for own in by_bin], axis=-1)
            curves = {f"{centile}th centile": own for centile, own in zip(CENTILES, found, strict=True)}
        yield Panel(groups.title(label), np.array([marker.time[own].mean() for own in by_bin]), curves)


def _event_panels(spec: Specification, replicated: xr.Dataset, groups: Groups) -> Iterator[Panel]:
    """First everybody's survival, and then any panels by cause and group.

    Replicates are censored as the data were, so that their curves are as uncertain.
    """
    endings, times = spec.process.endings, replicated["event_time"].to_numpy()
    causes = replicated["event_cause"].to_numpy() if "event_cause" in replicated else 0
    everyone = np.arange(len(spec.ids))
    censoring = draw_censoring(spec, np.tile(everyone, len(times)), np.random.default_rng(0))
    censoring = censoring.reshape(times.shape) - spec.entry
    ends = np.vstack([spec.cohort.end - spec.entry, np.minimum(times, censoring)])
    causes = np.vstack([spec.cause, np.where(times <= censoring, causes, -1)])

    def risks(members: Array) -> tuple[Array, Array]:
        """Times, and (cause, the data and each replicate, time) risks."""
        grid, entry = np.linspace(0, ends[0, members].max(), POINTS), np.full(len(members), -1.0)
        data = zip(ends[:, members], causes[:, members], strict=True)
        return grid, np.stack([aalen_johansen(entry, *own, len(endings), grid) for own in data], axis=1)

    grid, found = risks(everyone)
    yield Panel("All subjects", grid, {"Share event-free": 1 - found.sum(axis=0)})
    if groups.name is None and len(endings) == 1:
        return
    by_group = {label: risks(members) for label, members in groups.members.items()}
    for k, ending in enumerate(endings):
        for label, (grid, found) in by_group.items():
            curve = (
                {f"Risk of {ending}": found[k]}
                if len(endings) > 1
                else {"Share event-free": 1 - found[k]}
            )
            yield Panel(groups.title(label), grid, curve)
