"""A paper's figures: trajectories and survival by arm, baseline hazards and hazard ratios."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pymc_jm.reports.plots import SAMPLE, as_text, band, legend_below, new_panels
from pymc_jm.reports.summary import check_probability

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

SIZE, SMALL = (7.5, 4.8), (5.0, 4.4)  # of a lone panel, and of one among several


class Trajectories(NamedTuple):
    observed: pd.DataFrame  # as from `marker_by_time`
    survivors: xr.DataArray
    everyone: xr.DataArray | None  # if anybody can die


def _key(label: str, **style: Any) -> Any:
    from matplotlib.lines import Line2D

    return Line2D([], [], label=label, color="black", **style)


def plot_trajectories(
    groups: Mapping[str, Trajectories],
    statistic: str,
    labels: tuple[str, str],
    ci_prob: float,
    figure_kwargs: Mapping[str, Any],
) -> PlotCollection:
    """`labels` are those of time and of the marker."""
    collection, (axes,) = new_panels("statistic", [statistic], SIZE, figure_kwargs)
    handles = []
    for k, (title, (observed, survivors, everyone)) in enumerate(groups.items()):
        handles.append(band(axes, survivors, ci_prob, f"C{k}", title))
        if everyone is not None:
            axes.plot(everyone["time"], everyone.mean(SAMPLE), color=f"C{k}", linestyle="--")
        # Groups that share their visit times would hide each other's intervals.
        time = observed["time"] + 0.008 * (k - (len(groups) - 1) / 2) * np.ptp(survivors["time"].data)
        axes.vlines(time, observed["lower"], observed["upper"], color=f"C{k}", linewidth=1)
        axes.plot(time, observed["estimate"], "o", color=f"C{k}", markersize=4)
    keys = [_key("Observed", marker="o", markersize=4, linestyle="")]
    keys.append(_key("Model" if everyone is None else "Model, among survivors"))
    if everyone is not None:
        keys.append(_key("Model, had nobody died", linestyle="--"))
    axes.legend(handles=keys, frameon=False)
    axes.set(xlabel=as_text(labels[0]), ylabel=as_text(labels[1].replace("`", "")))
    axes.set_title(f"{statistic.capitalize()} trajectory, with {ci_prob:.0%} intervals")
    legend_below(axes.figure, handles)
    return collection


def plot_survival(
    groups: Mapping[str, tuple[xr.DataArray, xr.DataArray | None]],
    time_label: str,
    ci_prob: float,
    figure_kwargs: Mapping[str, Any],
) -> PlotCollection:
    """Each group has its modelled risks, and any observed ones, by event and time."""
    events = next(iter(groups.values()))[0]["event"].to_numpy().tolist()
    is_alone = len(events) == 1
    collection, panels = new_panels("event", events, SIZE if is_alone else SMALL, figure_kwargs)
    for axes, event in zip(panels, events, strict=True):
        handles = []
        for k, (title, both) in enumerate(groups.items()):
            modelled, observed = (r if r is None or not is_alone else 1 - r for r in both)
            assert modelled is not None
            handles.append(band(axes, modelled.sel(event=event), ci_prob, f"C{k}", title))
            if observed is not None:
                steps = observed["time"], observed.sel(event=event)
                axes.step(*steps, where="post", color=f"C{k}", linewidth=0.8)
        ylabel = "Share event-free" if is_alone else "Cumulative incidence"
        axes.set(xlabel=as_text(time_label), ylabel=ylabel, title=as_text(event))
        axes.set_ylim(0, 1.02 if is_alone else None)
    keys = [_key(f"Model, with {ci_prob:.0%} interval")]
    if observed is not None:
        keys.append(_key("Kaplan-Meier" if is_alone else "Aalen-Johansen", linewidth=0.8))
    panels[0].legend(handles=keys, frameon=False, loc="lower left" if is_alone else "upper left")
    legend_below(axes.figure, handles)
    return collection


def _log_bands(axes: Any, curves: Mapping[str, xr.DataArray], dim: str, ci_prob: float) -> None:
    """Geometric means, with plain numbers on the axis."""
    from matplotlib import ticker

    for k, (label, draws) in enumerate(curves.items()):
        lower, upper = draws.quantile([0.5 - ci_prob / 2, 0.5 + ci_prob / 2], SAMPLE)
        middle = xr.ufuncs.exp(xr.ufuncs.log(draws).mean(SAMPLE))
        x, style = draws[dim].to_numpy(), {"color": f"C{k}", "label": as_text(label)}
        if len(x) > 1 and x.dtype.kind in "iuf":
            axes.fill_between(x, lower, upper, color=f"C{k}", alpha=0.2, linewidth=0)
            axes.plot(x, middle, **style)
        else:  # a factor's levels, or a lone value
            levels = [as_text(_short(level)) for level in x.tolist()]
            axes.vlines(levels, lower, upper, color=f"C{k}")
            axes.plot(levels, middle, "o", **style)
            axes.set_xlim(-0.5, len(levels) - 0.5)
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    if high < 4 * low:
        axes.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    elif high < 1000 * low:
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(ticker.NullLocator())
    if any(curves):
        axes.legend(frameon=False)


def plot_baseline_hazard(
    hazards: Mapping[str, tuple[xr.DataArray, np.ndarray, str]],
    ci_prob: float,
    figure_kwargs: Mapping[str, Any],
) -> PlotCollection:
    """Each event has its hazard, its events' times, and the label of its clock."""
    size = SIZE if len(hazards) == 1 else SMALL
    collection, panels = new_panels("event", list(hazards), size, figure_kwargs)
    for axes, (name, (hazard, events, clock)) in zip(panels, hazards.items(), strict=True):
        strata = [dim for dim in hazard.dims if dim not in (*SAMPLE, "time")]
        curves = {
            f"{hazard.attrs['strata']} = {s}": hazard.sel({dim: s})
            for dim in strata
            for s in hazard[dim].to_numpy()
        }
        _log_bands(axes, curves or {"": hazard}, "time", ci_prob)
        rug = {"color": "black", "alpha": 0.4, "transform": axes.get_xaxis_transform()}
        axes.plot(events, np.full(len(events), 0.015), "|", **rug)
        axes.set(xlabel=as_text(clock), ylabel="Hazard, with every term at its centre")
        axes.set_title(as_text(f"{name}, with {ci_prob:.0%} interval"))
    return collection


def _short(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def plot_hazard_ratio(
    ratios: xr.DataArray, time_label: str, ci_prob: float, figure_kwargs: Mapping[str, Any]
) -> PlotCollection:
    """Along whichever of `value` and `time` is the longer, with a curve for each of the other."""
    check_probability(ci_prob)
    event, term, against, held = (ratios.attrs[key] for key in ("event", "term", "against", "at"))
    collection, (axes,) = new_panels("event", [event], SIZE, figure_kwargs)
    names = {"value": term, "time": time_label}
    along, other = sorted(names, key=lambda dim: -ratios.sizes[dim])
    curves = {
        f"{names[other]} = {_short(x)}": ratios.sel({other: x}) for x in ratios[other].data.tolist()
    }
    if against == "per unit" or (other == "time" and not ratios.attrs["changes_over_time"]):
        curves = {"": ratios.isel({other: 0})}
    _log_bands(axes, curves, along, ci_prob)
    axes.axhline(1, color="grey", linestyle=":")
    axes.set(
        xlabel=as_text(names[along]), ylabel=f"Conditional hazard ratio, with {ci_prob:.0%} interval"
    )
    axes.set_title(as_text(f"{event}: {term}, {against}" + (f", at {held}" if held else "")), wrap=True)
    return collection
