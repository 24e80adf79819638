"""Figures, as ArviZ `PlotCollection`s on Matplotlib. Both are imported late, as that is slow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

SAMPLE = "chain", "draw"
COLUMNS = 3


def as_text(label: object) -> str:
    """Matplotlib would read a user's dollar signs as mathematics."""
    return str(label).replace("$", r"\$")


def new_panels(
    dim: str,
    names: Sequence[Any],
    size: tuple[float, float],
    figure_kwargs: Mapping[str, Any],
    columns: int = COLUMNS,
) -> tuple[PlotCollection, list[Any]]:
    from arviz_plots import PlotCollection

    columns = min(len(names), columns)
    figsize = size[0] * columns, size[1] * np.ceil(len(names) / columns)
    data = xr.Dataset({"panel": (dim, np.zeros(len(names)))}, {dim: list(names)})
    options = {"figsize": figsize, "layout": "constrained", **figure_kwargs}
    collection = PlotCollection.wrap(data, [dim], columns, backend="matplotlib", figure_kwargs=options)
    return collection, [collection.get_target("panel", {dim: name}) for name in names]


def band(axes: Any, draws: xr.DataArray, ci_prob: float, color: str, label: str) -> Any:
    lower, upper = draws.quantile([0.5 - ci_prob / 2, 0.5 + ci_prob / 2], SAMPLE)
    axes.fill_between(draws["time"], lower, upper, color=color, alpha=0.2, linewidth=0)
    if "extrapolated" in draws.coords and (later := draws["time"][draws["extrapolated"]]).size:
        axes.axvspan(later.min(), later.max(), color="grey", alpha=0.08, linewidth=0)
        place = {"xycoords": axes.get_xaxis_transform(), "ha": "right", "va": "bottom"}
        axes.annotate("Extrapolated ", (float(later.max()), 0.01), color="grey", **place)
    return axes.plot(draws["time"], draws.mean(SAMPLE), color=color, label=as_text(label))[0]


def plot_patient(
    measured: Mapping[str, tuple[str, np.ndarray, np.ndarray]],
    past: xr.DataArray,
    risk: xr.DataArray,
    time_label: str,
    ci_prob: float,
    figure_kwargs: Mapping[str, Any],
) -> PlotCollection:
    """`measured` holds each marker's axis label, times and values."""
    landmark = float(risk["landmark"])
    if len(measured) == 1:
        collection, panels = new_panels("marker", list(measured), (7.0, 4.0), figure_kwargs)
        right = panels[0].twinx()
        right.grid(visible=False)
    elif measured:  # the markers' past on the left, and beside them the one future
        size = 10.0, max(2.0, 4.5 / len(measured))
        collection, panels = new_panels("marker", list(measured), size, figure_kwargs, columns=1)
        grid = panels[0].figure.add_gridspec(len(panels), 2)
        for k, axes in enumerate(panels):
            axes.set_subplotspec(grid[k, 0])
        right = panels[0].figure.add_subplot(grid[:, 1], xlabel=as_text(time_label))
    else:
        collection, (right,) = new_panels("subject", [risk["subject"].item()], (7.0, 4.0), figure_kwargs)
        right.set_xlabel(as_text(time_label))
        panels = []
    handles = []
    for axes, (name, (label, times, values)) in zip(panels, measured.items(), strict=True):
        points = axes.scatter(times, values, color="black", s=18, zorder=3, label="Measured")
        handles = [points, band(axes, past.sel(marker=name), ci_prob, "C0", "Fitted")]
        axes.axvline(landmark, color="grey", linestyle=":")
        axes.set(xlabel=as_text(time_label) if axes is panels[-1] else "", ylabel=as_text(label))
    for k, event in enumerate(risk["event"].to_numpy()):
        handles.append(band(right, risk.sel(event=event), ci_prob, f"C{k + 1}", f"Risk of {event}"))
    right.set(ylim=(0, 1), ylabel=f"Risk, given event-free at {landmark:g}")
    legend_below(right.figure, handles)
    right.figure.suptitle(as_text(f"Subject {risk['subject'].item()}, with {ci_prob:.0%} intervals"))
    return collection


def legend_below(figure: Any, handles: Sequence[Any]) -> None:
    columns = min(len(handles), int(figure.get_figwidth() / 1.7))
    figure.legend(handles=handles, loc="outside lower center", ncols=columns, frameon=False)


def _auc_label(auc: pd.Series) -> str:
    if np.isnan(auc["estimate"]):
        return "No AUC: it needs cases and controls"
    if np.isnan(auc["lower"]):
        return f"AUC {auc['estimate']:.2f} (too few for an interval)"
    return f"AUC {auc['estimate']:.2f} (95% CI {auc['lower']:.2f} to {auc['upper']:.2f})"


def plot_roc(
    curves: pd.DataFrame, aucs: pd.DataFrame, title: str, figure_kwargs: Mapping[str, Any]
) -> PlotCollection:
    events = curves.index.unique("event")
    collection, panels = new_panels("event", events, (4.4, 4.4), figure_kwargs)
    for axes, event in zip(panels, events, strict=True):
        curve, auc = curves.loc[event], aucs.loc[event]
        axes.plot(curve["false_positive_rate"], curve["true_positive_rate"], label=_auc_label(auc))
        axes.axline((0, 0), slope=1, color="grey", linestyle=":")
        axes.set(xlabel="1 - specificity", ylabel="Sensitivity", title=as_text(f"{event}, {title}"))
        axes.legend(loc="lower right", frameon=False)
    return collection


def _draw_groups(axes: Any, groups: pd.DataFrame) -> None:
    """A group without an observed risk is marked on the axis, so that its absence shows."""
    predicted, observed = groups["predicted"], groups["observed"]
    has_interval = groups["lower"].notna()
    style = {"color": "C0", "clip_on": False}
    axes.vlines(predicted, groups["lower"], groups["upper"])
    axes.plot(predicted[has_interval], observed[has_interval], "o", **style)
    if (bare := observed.notna() & ~has_interval).any():
        axes.plot(predicted[bare], observed[bare], "o", mfc="none", label="No interval", **style)
    if (lost := observed.isna()).any():
        axes.plot(predicted[lost], np.zeros(lost.sum()), "x", label="Nobody left to observe", **style)
    if not has_interval.all():
        axes.legend(loc="upper left", frameon=False)


def plot_calibration(
    table: pd.DataFrame, title: str, figure_kwargs: Mapping[str, Any]
) -> PlotCollection:
    events = table.index.unique("event")
    collection, panels = new_panels("event", events, (4.4, 4.4), figure_kwargs)
    for axes, event in zip(panels, events, strict=True):
        groups = table.loc[event]
        limit = 1.05 * groups[["predicted", "observed", "upper"]].max(axis=None)
        _draw_groups(axes, groups)
        axes.axline((0, 0), slope=1, color="grey", linestyle=":")
        axes.set(xlim=(0, limit), ylim=(0, limit), title=as_text(f"{event}, {title}"))
        axes.set(xlabel="Predicted risk", ylabel="Observed risk, with 95% CI")
    return collection
