"""What the model says about its own subjects: curves, residuals and replicated data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_jm.model.cohort import Cohort
from pymc_jm.model.specification import Specification
from pymc_jm.prediction.curves import Exposure, Trajectory, Values, first_passage, incidence, steps
from pymc_jm.prediction.dynamic import STEPS, exposures, time_grid, trajectories
from pymc_jm.prediction.effects import prior_root
from pymc_jm.prediction.histories import Histories
from pymc_jm.prediction.predictor import Predictor, Quantities, in_batches


def baseline_hazard(spec: Specification, posterior: xr.Dataset, times: np.ndarray) -> xr.Dataset:
    hazards = {}
    for name, event in spec.events.items():
        log_hazard = posterior[f"{name}_log_baseline"]
        basis = xr.DataArray(event.baseline.matrix(times), dims=("time", f"{name}_basis"))
        log_hazard = (log_hazard * basis).sum(f"{name}_basis")
        if event.is_weibull:
            shape, relative = (
                posterior[f"{name}_shape"],
                xr.DataArray(times / event.centre["time"], dims="time"),
            )
            log_hazard = log_hazard + np.log(shape * relative ** (shape - 1))
        hazards[name] = xr.ufuncs.exp(log_hazard).assign_attrs(centre=str(event.centre))
    return xr.Dataset(hazards, {"time": times})


def fitted_curves(predictor: Predictor, histories: Histories, times: np.ndarray) -> xr.Dataset:
    spec = predictor.spec
    # A hazard is the exposure over the instant that ends at each time, so it is left-continuous.
    instant = 1e-7 * spec.cohort.end.max()
    stop = np.maximum(times, instant)

    def prepare(batch: Histories, chosen: np.ndarray) -> Quantities:
        value, stops = trajectories(spec, batch, times, "value"), np.tile(stop, (len(chosen), 1))
        parts = [
            Exposure(event, batch.cohort, steps(batch.spells[name], stops - instant, stops), 2)
            for name, event in spec.events.items()
        ]
        return lambda values, b: {
            "value": value(values, b),
            "hazard": np.stack(
                [part(values, b).reshape(stops.shape) / instant for part in parts], axis=1
            ),
        }

    dims = {"value": ("subject", "marker", "time"), "hazard": ("subject", "event", "time")}
    arrays = {name: (dims[name], array) for name, array in predictor.stacked(histories, prepare).items()}
    coords = {"marker": list(spec.markers), "event": list(spec.events), "time": times}
    return predictor.dataset(arrays, subject=histories.ids.tolist(), **coords)


def _new_effects(predictor: Predictor, values: Values, count: int) -> np.ndarray:
    root = prior_root(values)
    return predictor.rng.standard_normal((count, len(root))) @ root.T


def _at_the_origin(batch: Histories) -> Histories:
    """With every time-varying covariate held at its first value, and a landmark before time 0."""
    cohort, count = batch.cohort, len(batch.ids)
    firsts = cohort.visits.frame.groupby(cohort.visits.subject).first().reindex(range(count))
    visits = cohort.subjects.with_frame(firsts.assign(**{cohort.time: -2.0}))
    spells = {name: own[np.diff(own.subject, prepend=-1) != 0] for name, own in batch.spells.items()}
    return Histories(Cohort(cohort.subjects, visits, cohort.time, np.full(count, -1.0)), spells)


def standardised_curves(
    predictor: Predictor, times: np.ndarray, scenario: Mapping[str, Any]
) -> xr.Dataset:
    spec = predictor.spec
    first = min(event.baseline.first for event in spec.events.values())
    grid = time_grid(spec, times, times.max())
    grid, wanted = np.r_[first, np.maximum(grid, first)], np.searchsorted(grid, times)
    risk: np.ndarray = np.zeros((len(predictor.draws), len(spec.events), len(times)))
    for batch, _ in in_batches(Histories.fitted(spec)):
        start = _at_the_origin(batch)
        exposure = exposures(spec, start.under(scenario, spec), np.tile(grid, (len(batch.ids), 1)))
        for total, values in zip(risk, predictor.draws, strict=True):
            b = _new_effects(predictor, values, len(batch.ids))
            both = incidence(exposure(values, b))[0] + incidence(exposure(values, -b))[0]
            total += both[..., wanted].sum(axis=1) / (2 * len(spec.ids))
    risk = risk.reshape(predictor.posterior.sizes["chain"], -1, *risk.shape[1:])
    arrays = {"risk": (("event", "time"), risk), "survival": (("time",), 1 - risk.sum(axis=2))}
    return predictor.dataset(arrays, event=list(spec.events), time=times)


def _at_visits(spec: Specification, batch: Histories) -> dict[str, Trajectory]:
    measured = {name: marker.measurements(batch.cohort) for name, marker in spec.markers.items()}
    return {name: Trajectory(spec.markers[name], m.design, m.subject) for name, m in measured.items()}


def marker_residuals(predictor: Predictor) -> pd.DataFrame:
    spec = predictor.spec

    def prepare(batch: Histories, chosen: np.ndarray) -> Quantities:
        curves = _at_visits(spec, batch)
        return lambda values, b: {
            n: spec.markers[n].family.mean(c(values, b)) for n, c in curves.items()
        }

    tables, posterior_mean = {}, {str(name): float(v.mean()) for name, v in predictor.posterior.items()}
    for name, fitted in predictor.averaged(Histories.fitted(spec), prepare).items():
        marker = spec.markers[name]
        sd = marker.family.sd(fitted, *marker.sigma(posterior_mean))
        columns = {spec.subject: spec.ids[marker.rows.subject], spec.cohort.time: marker.time}
        columns |= {"observed": marker.y, "fitted": fitted, "residual": marker.y - fitted}
        tables[name] = pd.DataFrame(columns | {"pearson": (marker.y - fitted) / sd})
    return pd.concat(tables, names=["marker", None]).droplevel(1).reset_index()


def event_residuals(predictor: Predictor) -> pd.DataFrame:
    spec = predictor.spec

    def prepare(batch: Histories, chosen: np.ndarray) -> Quantities:
        parts = {name: Exposure(e, batch.cohort, batch.spells[name]) for name, e in spec.events.items()}
        return lambda values, b: {
            name: np.bincount(batch.spells[name].subject, part(values, b), len(b))
            for name, part in parts.items()
        }

    tables = {}
    for name, exposure in predictor.averaged(Histories.fitted(spec), prepare).items():
        spells = spec.events[name].spells
        happened = np.bincount(spells.subject, spells.happened, len(spec.ids))
        columns = {"happened": happened > 0, "cox_snell": exposure, "martingale": happened - exposure}
        tables[name] = pd.DataFrame({spec.subject: spec.ids} | columns)
    return pd.concat(tables, names=["event", None]).droplevel(1).reset_index()


def replicate_markers(predictor: Predictor) -> tuple[xr.Dataset, xr.Dataset]:
    """Replicated and observed measurements. Effects are drawn given the outcome alone.

    Subjects who drop out early differ from the rest. This keeps that difference, without letting a
    subject's own measurements predict themselves.
    """
    spec, fitted = predictor.spec, Histories.fitted(predictor.spec)
    replicated, observed = {}, {}
    for name, marker in spec.markers.items():

        def prepare(batch: Histories, chosen: np.ndarray, marker: Any = marker) -> Quantities:
            curve = _at_visits(spec, batch)[marker.name]
            family, rng = marker.family, predictor.rng
            return lambda v, b: {"y": family.draw(rng, family.mean(curve(v, b)), *marker.sigma(v))}

        draws = predictor.stacked(fitted, prepare, rows=len(marker.y), with_markers=False)["y"]
        dtype = marker.family.distribution.rv_op.dtype.replace("floatX", "float64")
        replicated[name] = (f"{name}_visit",), draws.astype(dtype)
        observed[name] = f"{name}_visit", marker.y.astype(dtype)
    return predictor.dataset(replicated), xr.Dataset(observed)


def replicate_event_times(predictor: Predictor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Replicated times from entry to the first event; and the observed times and statuses."""
    spec, fitted = predictor.spec, Histories.fitted(predictor.spec)
    length = spec.cohort.end - fitted.entry
    grid, batches = np.linspace(0, length.max(), STEPS + 1), []
    for batch, _ in in_batches(fitted):
        count, edges = len(batch.ids), batch.entry[:, None] + grid
        exposure, drawn = exposures(spec, batch, edges), []
        for values in predictor.draws:
            total = exposure(values, _new_effects(predictor, values, count)).sum(axis=0)
            drawn.append(
                first_passage(edges, total, predictor.rng.exponential(size=count)) - edges[:, 0]
            )
        batches.append(drawn)
    times = np.concatenate(batches, axis=1)
    # ArviZ drops infinite times and merges ties, so survivors get distinct times just past the end.
    beyond = length.max() * (1.001 + 0.001 * predictor.rng.random(times.shape))
    times = np.where(np.isinf(times), beyond, times).reshape(
        predictor.posterior.sizes["chain"], -1, len(length)
    )
    return times, length, spec.cause >= 0
