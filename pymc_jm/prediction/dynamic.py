"""Dynamic predictions of events and markers from a landmark."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from pymc_jm.errors import DataError
from pymc_jm.model.associations import association_design
from pymc_jm.model.specification import Specification
from pymc_jm.model.syntax import Association
from pymc_jm.prediction.curves import Exposure, Trajectory, Values, first_passage, incidence, steps
from pymc_jm.prediction.histories import Histories
from pymc_jm.prediction.predictor import Predictor, Quantities

STEPS = 48  # over the whole follow-up; within one, the events' hazards are taken as proportional
STEP_NODES = 3


def exposures(spec: Specification, batch: Histories, edges: np.ndarray) -> Callable[..., np.ndarray]:
    """A function that gives the (event, subject, step) exposures between each subject's edges."""
    is_fine = np.diff(edges).max() < 1.01 * spec.cohort.end.max() / STEPS * 4
    parts = [
        Exposure(
            event,
            batch.cohort,
            steps(batch.spells[name], edges[:, :-1], edges[:, 1:]),
            STEP_NODES if is_fine and not event.is_weibull else None,
        )
        for name, event in spec.events.items()
    ]
    return lambda values, b: np.array([part(values, b) for part in parts]).reshape(
        len(parts), len(b), -1
    )


def time_grid(spec: Specification, times: np.ndarray, last: float) -> np.ndarray:
    grid = np.linspace(0, spec.cohort.end.max(), STEPS + 1)
    return np.union1d(grid[grid <= last], times)


def _future(batch: Histories, scenario: Mapping[str, Any], spec: Specification) -> Histories:
    return batch.under(scenario, spec) if scenario else batch


def predict_event(
    predictor: Predictor, histories: Histories, times: np.ndarray, scenario: Mapping[str, Any]
) -> xr.Dataset:
    spec, landmark = predictor.spec, histories.cohort.end
    if times.min() < landmark.min():
        raise DataError(
            f"`times` count from the time origin, not from the landmark, so {times.min():g} is in the "
            f"past. Use times of at least {landmark.min():g}."
        )
    grid = time_grid(spec, times, np.inf)
    grid = np.r_[landmark.min(), grid[grid >= landmark.min()]]
    wanted = np.searchsorted(grid[1:], times)

    def prepare(batch: Histories, chosen: np.ndarray) -> Quantities:
        edges = np.maximum(grid, landmark[chosen, None])
        exposure = exposures(spec, _future(batch, scenario, spec), edges)

        def quantities(values: Values, b: np.ndarray) -> dict[str, np.ndarray]:
            by_event = exposure(values, b)
            (risk, survival), total = incidence(by_event), by_event.sum(axis=0)
            before = np.c_[np.ones(len(b)), survival[:, :-1]]
            alive = np.diff(edges) * before * np.where(total > 0, -np.expm1(-total) / total, 1)
            return {
                "risk": risk[..., wanted].transpose(1, 0, 2),
                "survival": survival[:, wanted],
                "restricted_mean": np.minimum(edges[:, :1], times) + alive.cumsum(axis=1)[:, wanted],
                "median": first_passage(edges, total, np.log(2)),
            }

        return quantities

    dims = {"risk": ("event", "time"), "survival": ("time",), "restricted_mean": ("time",), "median": ()}
    arrays = {n: (("subject", *dims[n]), a) for n, a in predictor.stacked(histories, prepare).items()}
    coords = {"subject": histories.ids.tolist(), "event": list(spec.events), "time": times}
    return predictor.dataset(arrays, **coords, landmark=("subject", landmark))


def trajectories(
    spec: Specification, batch: Histories, times: np.ndarray, kind: str
) -> Callable[..., np.ndarray]:
    """A function that gives the (subject, marker, time) values or slopes."""
    subject, time = np.repeat(np.arange(len(batch.ids)), len(times)), np.tile(times, len(batch.ids))
    parts = [
        Trajectory(
            m, association_design(Association(kind, name), m, batch.cohort, subject, time, time), subject
        )
        for name, m in spec.markers.items()
    ]
    return lambda values, b: np.stack([part(values, b).reshape(len(b), -1) for part in parts], axis=1)


def predict_marker(
    predictor: Predictor, histories: Histories, times: np.ndarray, scenario: Mapping[str, Any]
) -> xr.Dataset:
    spec = predictor.spec

    def prepare(batch: Histories, chosen: np.ndarray) -> Quantities:
        future = _future(batch, scenario, spec)
        value, slope = (trajectories(spec, future, times, kind) for kind in ("value", "slope"))

        def quantities(values: Values, b: np.ndarray) -> dict[str, np.ndarray]:
            level = value(values, b)
            mean, measurement = np.empty((2, *level.shape))
            for k, marker in enumerate(spec.markers.values()):
                mean[:, k] = marker.family.mean(level[:, k])
                measurement[:, k] = marker.family.draw(predictor.rng, mean[:, k], *marker.sigma(values))
            return {"value": level, "slope": slope(values, b), "mean": mean, "measurement": measurement}

        return quantities

    dims = "subject", "marker", "time"
    arrays = {name: (dims, array) for name, array in predictor.stacked(histories, prepare).items()}
    coords = {"subject": histories.ids.tolist(), "marker": list(spec.markers), "time": times}
    return predictor.dataset(arrays, **coords, landmark=("subject", histories.cohort.end))


def mean_risk(predictor: Predictor, histories: Histories, times: np.ndarray) -> np.ndarray:
    """Posterior mean (subject, event, time) risks from one landmark, which is times[0]."""
    spec = predictor.spec
    grid = time_grid(spec, times, times[-1]) if len(spec.events) > 1 else times
    grid = grid[grid >= times[0]]
    wanted = np.searchsorted(grid[1:], times[1:])

    def prepare(batch: Histories, chosen: np.ndarray) -> Quantities:
        exposure = exposures(spec, batch, np.tile(grid, (len(chosen), 1)))
        return lambda values, b: {"risk": incidence(exposure(values, b))[0].transpose(1, 0, 2)}

    return predictor.averaged(histories, prepare)["risk"][..., wanted]
