"""Predictive checks: ArviZ's plot of all the data, and beside it panels by time, group and cause."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xarray as xr

from pymc_jm.reports.plots import COLUMNS, as_text, legend_below

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

SIZE = 4.4, 4.0  # of a panel


class Panel(NamedTuple):
    title: str
    times: np.ndarray
    curves: dict[str, np.ndarray]  # by name, as (row, time): the data's, and then each replicate's


def _pooled(
    plot: str, checks: xr.DataTree, name: str, others: int, options: Mapping[str, Any]
) -> tuple[PlotCollection, list[Any]]:
    """The ArviZ plot of that name, with its one panel and some empty ones."""
    import arviz_plots

    sizes = checks[options["group"]].sizes
    columns = min(1 + others, COLUMNS)
    rows = math.ceil((1 + others) / columns)
    figure = {"figsize": (max(SIZE[0] * columns, 6.5), SIZE[1] * rows), "layout": "constrained"}
    options = {"num_samples": min(50, sizes["chain"] * sizes["draw"]), **options}
    options["figure_kwargs"] = figure | options.get("figure_kwargs", {})
    with warnings.catch_warnings():  # the other panels are what suits a binary marker
        warnings.filterwarnings("ignore", ".*look binary")
        collection = getattr(arviz_plots, plot)(checks, var_names=name, backend="matplotlib", **options)
    first = collection.get_target(name, {})
    grid = first.figure.add_gridspec(rows, columns)
    first.set_subplotspec(grid[0])
    return collection, [first, *(first.figure.add_subplot(grid[1 + k]) for k in range(others))]


def _draw_band(axes: Any, times: np.ndarray, curve: np.ndarray, ci_prob: float) -> Any:
    limits = np.quantile(curve[1:], [0.5 - ci_prob / 2, 0.5 + ci_prob / 2], axis=0)
    label = f"{ci_prob:.0%} of replicates"
    return axes.fill_between(times, *limits, color="C0", alpha=0.25, linewidth=0, label=label)


def _add_legend(figure: Any, band: Any) -> None:
    from matplotlib.lines import Line2D

    lines = [
        Line2D([], [], color="black", label="Observed"),
        Line2D([], [], color="C0", label="Replicated"),
    ]
    legend_below(figure, [*lines, band])


def plot_marker_check(
    checks: xr.DataTree,
    name: str,
    panels: Sequence[Panel],
    labels: tuple[str, str],
    ci_prob: float,
    options: Mapping[str, Any],
) -> PlotCollection:
    """`labels` are those of time and of the marker."""
    time_label, label = (as_text(own.replace("`", "")) for own in labels)
    visuals = {"observed_dist": {}, **options.get("visuals", {})}  # ArviZ leaves it out beside a prior
    collection, (pooled, *others) = _pooled(
        "plot_ppc_dist", checks, name, len(panels), {"kind": "ecdf", **options, "visuals": visuals}
    )
    pooled.set(title="All subjects and times", xlabel=label)
    if "kind" not in options:
        pooled.set(ylabel="Cumulative share of measurements", yticks=np.linspace(0, 1, 6))
        pooled.tick_params(left=True, labelleft=True)
        pooled.spines[:].set_visible(True)
    for axes, panel in zip(others, panels, strict=True):
        for curve in panel.curves.values():
            band = _draw_band(axes, panel.times, curve, ci_prob)
            axes.plot(panel.times, curve[0], "o-", color="black", markersize=3, linewidth=1)
        axes.set(title=as_text(panel.title), xlabel=time_label)
        axes.set_ylabel(
            f"{label}: {'mean' if len(panel.curves) == 1 else '10th, 50th and 90th centiles'}"
        )
    for axes in others[1:]:
        axes.sharey(others[0])
    others[0].autoscale(axis="y")
    _add_legend(pooled.figure, band)
    return collection


def plot_event_check(
    checks: xr.DataTree,
    panels: Sequence[Panel],
    time_label: str,
    ci_prob: float,
    options: Mapping[str, Any],
) -> PlotCollection:
    """The first panel is everybody's survival."""
    collection, every = _pooled("plot_ppc_censored", checks, "event_time", len(panels) - 1, options)
    for line in every[0].lines:  # ArviZ steps down one time too early, so its curves plunge at the end
        is_replicate = line.get_alpha() is not None
        line.set(drawstyle="steps-post", linewidth=0.4, visible=is_replicate)
    for axes, panel in zip(every, panels, strict=True):
        ((label, curve),) = panel.curves.items()
        band = _draw_band(axes, panel.times, curve, ci_prob)
        axes.step(panel.times, curve[0], where="post", color="black", linewidth=1.2)
        axes.set(
            title=as_text(panel.title),
            xlabel=as_text(f"{time_label}, since entry"),
            ylabel=as_text(label),
        )
        axes.set(xlim=(0, panels[0].times[-1]), ylim=(0, 1.02 if curve[0, 0] > 0.5 else None))
    _add_legend(every[0].figure, band)
    return collection
