"""What the model says about its own subjects: curves, residuals and replicated data."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_jm.data.process import EventProcess
from pymc_jm.model.longitudinal.markers import MarkerModel
from pymc_jm.model.specification import Specification
from pymc_jm.prediction.curves import Exposure, Observations, Outlook, first_passage, leads_to
from pymc_jm.prediction.dynamic import forecast, time_grid, trajectories
from pymc_jm.prediction.event_times import NewEffects
from pymc_jm.prediction.histories import Histories
from pymc_jm.prediction.predictor import Predictor, Quantities, in_batches, positions


def baseline_hazard(spec: Specification, posterior: xr.Dataset, times: np.ndarray) -> xr.Dataset:
    hazards = {
        name: event.baseline.hazard(posterior, times).assign_attrs(centre=str(event.centre))
        for name, event in spec.events.items()
    }
    return xr.Dataset(hazards, {"time": times})


def _fitted(spec: Specification, ids: Any) -> Histories:
    histories = Histories.fitted(spec)
    return histories if ids is None else histories.take(positions(spec.ids, ids))


def random_effects(predictor: Predictor, ids: Any) -> xr.DataArray:
    histories = _fitted(predictor.spec, ids)
    draws = predictor.stacked(histories, lambda batch, chosen: lambda values, b: {"b": b})["b"]
    coords = {"subject": histories.ids.tolist(), "effect": predictor.spec.effect_labels}
    return predictor.dataset({"b": (("subject", "effect"), draws)}, **coords)["b"]


def fitted_curves(predictor: Predictor, ids: Any, times: np.ndarray) -> xr.Dataset:
    spec = predictor.spec
    histories = _fitted(spec, ids)
    # A hazard is the exposure over the instant that ends at each time, so it is left-continuous.
    instant = 1e-7 * spec.cohort.end.max()
    stop = np.maximum(times, instant)

    def prepare(batch: Histories, chosen: np.ndarray) -> Quantities:
        value = trajectories(spec, batch, times, "value")
        stops = np.tile(stop, (len(chosen), 1))
        parts = [
            Exposure(event, batch.cohort, batch.steps(event, stops - instant, stops), 1)
            for event in spec.events.values()
        ]
        return lambda values, b: {
            "value": value(values, b),
            "hazard": np.reshape(
                [part(values, b) / instant for part in parts], (-1, *stops.shape)
            ).swapaxes(0, 1),
        }

    dims = {"value": ("subject", "marker", "time"), "hazard": ("subject", "event", "time")}
    arrays = {name: (dims[name], array) for name, array in predictor.stacked(histories, prepare).items()}
    coords = {"marker": list(spec.markers), "event": list(spec.events), "time": times}
    return predictor.dataset(arrays, subject=histories.ids.tolist(), **coords)


def _at_visits(marker: MarkerModel, batch: Histories) -> Observations:
    return Observations(marker, batch.cohort, marker.measurements(batch.cohort).rows)


def marker_residuals(predictor: Predictor) -> pd.DataFrame:
    spec = predictor.spec
    spec.require("markers", "A marker's residual")

    def prepare(batch: Histories, chosen: np.ndarray) -> Quantities:
        parts = {name: _at_visits(marker, batch) for name, marker in spec.markers.items()}
        return lambda values, b: {
            name: np.transpose(part.moments(values, b)) for name, part in parts.items()
        }

    tables = {}
    for name, moments in predictor.averaged(Histories.fitted(spec), prepare).items():
        marker = spec.markers[name]
        fitted, variance = moments.T
        columns = {spec.subject: spec.ids[marker.rows.subject], spec.cohort.time: marker.time}
        columns |= {"observed": marker.y, "fitted": fitted, "residual": marker.y - fitted}
        tables[name] = pd.DataFrame(columns | {"pearson": (marker.y - fitted) / np.sqrt(variance)})
    return pd.concat(tables, names=["marker", None]).droplevel(1).reset_index()


def posterior_predictive(predictor: Predictor) -> xr.DataTree:
    spec = predictor.spec
    predictor.built.refuse_added_effects("A posterior predictive check")
    replicated, observed = replicate_markers(predictor)
    groups = {"posterior_predictive": replicated, "observed_data": observed}
    if spec.process.endings and not spec.process.interval_censored:
        times, causes = replicate_event_times(predictor)
        replicated["event_time"] = ("chain", "draw", "subject"), times
        observed["event_time"] = "subject", spec.cohort.end - spec.entry
        if len(spec.process.endings) > 1:
            replicated["event_cause"] = ("chain", "draw", "subject"), causes
            observed["event_cause"] = "subject", spec.cause
        groups["constant_data"] = xr.Dataset({"event_time": ("subject", (spec.cause >= 0).astype(int))})
    ids = spec.ids.tolist()
    return xr.DataTree.from_dict({name: own.assign_coords(subject=ids) for name, own in groups.items()})


def replicate_markers(predictor: Predictor) -> tuple[xr.Dataset, xr.Dataset]:
    """Replicated and observed measurements. Effects are drawn given the outcome alone.

    Subjects who drop out early differ from the rest. This keeps that difference, without letting a
    subject's own measurements predict themselves.
    """
    spec, fitted = predictor.spec, Histories.fitted(predictor.spec)
    replicated, observed = {}, {}
    for name, marker in spec.markers.items():

        def prepare(batch: Histories, chosen: np.ndarray, marker: Any = marker) -> Quantities:
            part = _at_visits(marker, batch)
            return lambda values, b: {"y": part.draw(values, b, predictor.rng)}

        draws = predictor.stacked(fitted, prepare, rows=len(marker.y), with_markers=False)["y"]
        dtype = int if marker.is_discrete else float
        replicated[name] = (f"{name}_visit",), draws.astype(dtype)
        observed[name] = f"{name}_visit", marker.y.astype(dtype)
    return predictor.dataset(replicated), xr.Dataset(observed)


def replicate_event_times(predictor: Predictor) -> tuple[np.ndarray, np.ndarray]:
    """Replicated times from entry to an ending; and that ending's position, or -1 if there is none."""
    spec, fitted = predictor.spec, Histories.fitted(predictor.spec)
    length = spec.cohort.end - fitted.entry
    grid = time_grid(spec, np.zeros(0), np.inf) - spec.time_zero
    grid = np.r_[grid[grid < length.max()], length.max()]
    batches = []
    for batch, _ in in_batches(fitted):
        edges = batch.entry[:, None] + grid
        ahead = forecast(spec, batch, edges, batch.state(batch.entry))
        effects = NewEffects(spec, batch)
        drawn = []
        for values in predictor.draws:
            outlook = ahead(values, effects.at_entry(values, predictor.rng))
            level = predictor.rng.exponential(size=len(batch.ids))
            time = first_passage(edges, outlook.exits, level) - batch.entry
            step = (np.searchsorted(grid, time) - 1).clip(0, len(grid) - 2)
            drawn.append([time, _draw_endings(spec.process, outlook, step, predictor.rng)])
        batches.append(drawn)
    shape = predictor.posterior.sizes["chain"], -1, len(length)
    times, causes = (own.reshape(shape) for own in np.concatenate(batches, axis=-1).swapaxes(0, 1))
    # ArviZ drops infinite times and merges ties, so survivors get distinct times just past the end.
    beyond = length.max() * (1.001 + 0.001 * predictor.rng.random(times.shape))
    return np.where(np.isinf(times), beyond, times), np.where(np.isinf(times), -1, causes).astype(int)


def _draw_endings(
    process: EventProcess, outlook: Outlook, step: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Which ending each subject reaches, given that it reaches one in that step."""
    everyone = np.arange(len(step))
    rises = outlook.risk[:, everyone, step] - outlook.risk[:, everyone, step - 1] * (step > 0)
    chances = (leads_to(process) @ rises).cumsum(axis=0)
    return (chances[:-1] < rng.random(len(step)) * chances[-1]).sum(axis=0)
