"""Dynamic predictions of events and markers from a landmark."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from pymc_jm.data.cohort import SubjectTimes
from pymc_jm.errors import DataError
from pymc_jm.formulas.syntax import Association
from pymc_jm.model.hazard.associations import ASSOCIATIONS
from pymc_jm.model.specification import Specification
from pymc_jm.prediction.curves import Exposure, Observations, Outlook, Values, first_passage, outlook
from pymc_jm.prediction.histories import Histories, NewTables
from pymc_jm.prediction.predictor import Predictor, Quantities, positions
from pymc_jm.reports import plots

STEPS = 48  # over the whole follow-up; within one, the events' hazards are taken as proportional


def forecast(
    spec: Specification, batch: Histories, edges: np.ndarray, state: np.ndarray
) -> Callable[[Values, np.ndarray], Outlook]:
    """A function that gives what happens between each subject's edges, from a state at the first."""
    spec.require("events", "A risk")
    parts = [
        Exposure(event, batch.cohort, batch.steps(event, edges[:, :-1], edges[:, 1:]), spec.refinement)
        for event in spec.events.values()
    ]
    shape = len(parts), len(edges), -1
    return lambda values, b: outlook(
        spec.process, np.reshape([part(values, b) for part in parts], shape), state
    )


def time_grid(spec: Specification, times: np.ndarray, last: float) -> np.ndarray:
    """Equal steps up to `last`, the times, and the knots that mark where a baseline changes fast.

    If the times go past follow-up, so do the steps, each a fixed share of the time since its start.
    """
    grid = np.linspace(spec.time_zero, spec.cohort.last, STEPS + 1)
    step = (grid[-1] - grid[0]) / STEPS
    reach = times.max(initial=grid[-1]) - grid[0]
    growth = np.arange(1 / STEPS, np.log(reach / (grid[-1] - grid[0])), 1 / STEPS)
    grid = np.r_[grid, grid[0] + (grid[-1] - grid[0]) * np.exp(growth)]
    grid = np.concatenate([grid, *(event.baseline.finer_than(step) for event in spec.events.values())])
    grid = grid[grid >= spec.time_zero]
    return np.union1d(grid[grid <= last], times)


def predict_event(
    predictor: Predictor, histories: Histories, times: Any, scenario: Mapping[str, Any]
) -> xr.Dataset:
    spec, landmark = predictor.spec, histories.cohort.end
    spec.require("events", "A risk")
    times = spec.within_follow_up(times, "`times`", predictor.extrapolate)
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
        future = batch.under(scenario, spec, batch.cohort.end, spec.time_zero)
        ahead = forecast(spec, future, edges, batch.state(landmark[chosen]))

        def quantities(values: Values, b: np.ndarray) -> dict[str, np.ndarray]:
            risk, survival, total, _, occupation = ahead(values, b)
            before = np.c_[np.ones(len(b)), survival[:, :-1]]
            alive = np.diff(edges) * before * np.where(total > 0, -np.expm1(-total) / total, 1)
            found = {
                "risk": risk[..., wanted].transpose(1, 0, 2),
                "survival": survival[:, wanted],
                "restricted_mean": np.minimum(edges[:, :1], times) + alive.cumsum(axis=1)[:, wanted],
                "median": first_passage(edges, total, np.log(2)),
            }
            if occupation is not None:
                found["occupation"] = occupation[..., wanted].transpose(1, 0, 2)
            return found

        return quantities

    def rough_risks(batch: Histories) -> Callable[[Values, np.ndarray], np.ndarray]:
        """At up to four of the times, with no steps between them."""
        start = batch.cohort.end
        few = np.unique(np.quantile(times, [0.1, 0.4, 0.7, 1], method="nearest"))
        edges = np.maximum(np.r_[0, few], start[:, None])
        future = batch.under(scenario, spec, start, spec.time_zero)
        ahead = forecast(spec, future, edges, batch.state(start))
        return lambda values, b: ahead(values, b).risk.transpose(1, 0, 2)

    dims = {"risk": ("event", "time"), "survival": ("time",), "restricted_mean": ("time",), "median": ()}
    dims["occupation"] = "state", "time"
    stacked = predictor.stacked(histories, prepare, steady=rough_risks)
    arrays = {name: (("subject", *dims[name]), array) for name, array in stacked.items()}
    coords = {"subject": histories.ids.tolist(), "time": times, **spec.process.coords}
    return predictor.dataset(arrays, **coords, landmark=("subject", landmark))


def trajectories(
    spec: Specification, batch: Histories, times: np.ndarray, kind: str
) -> Callable[..., np.ndarray]:
    """A function that gives the (subject, marker, time) values or slopes."""
    if not spec.markers:
        return lambda values, b: np.zeros((len(b), 0, len(times)))
    cohort, (subject, time) = batch.cohort, _everyone_at(batch, times)
    at = SubjectTimes(cohort, subject, time, time)
    features = [ASSOCIATIONS[kind](Association(kind, n), m.mean) for n, m in spec.markers.items()]
    parts = {feature: feature.arrays(at) for feature in features}
    return lambda values, b: _by_marker([f(values, b, data) for f, data in parts.items()], len(b))


def _everyone_at(batch: Histories, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.repeat(np.arange(len(batch.ids)), len(times)), np.tile(times, len(batch.ids))


def _by_marker(rows: list[np.ndarray], subjects: int) -> np.ndarray:
    return np.stack([own.reshape(subjects, -1) for own in rows], axis=1)


def predict_marker(
    predictor: Predictor, histories: Histories, times: Any, scenario: Mapping[str, Any]
) -> xr.Dataset:
    spec = predictor.spec
    spec.require("markers", "A trajectory")
    times = spec.within_follow_up(times, "`times`", predictor.extrapolate, reads_hazards=False)

    def prepare(batch: Histories, chosen: np.ndarray) -> Quantities:
        future = batch.under(scenario, spec, batch.cohort.end, spec.time_zero)
        value, slope = (trajectories(spec, future, times, kind) for kind in ("value", "slope"))
        cohort, (subject, time) = future.cohort, _everyone_at(batch, times)
        frames = {
            m: cohort.covariates(m.formula.predictors, subject, time, time)
            for m in spec.markers.values()
        }
        parts = [
            Observations(m, cohort, cohort.subjects[subject].with_frame(frame))
            for m, frame in frames.items()
        ]

        def quantities(values: Values, b: np.ndarray) -> dict[str, np.ndarray]:
            return {
                "value": value(values, b),
                "slope": slope(values, b),
                "mean": _by_marker([part.moments(values, b)[0] for part in parts], len(b)),
                "measurement": _by_marker(
                    [part.draw(values, b, predictor.rng) for part in parts], len(b)
                ),
            }

        return quantities

    dims = "subject", "marker", "time"
    arrays = {name: (dims, array) for name, array in predictor.stacked(histories, prepare).items()}
    coords = {"subject": histories.ids.tolist(), "marker": list(spec.markers), "time": times}
    return predictor.dataset(arrays, **coords, landmark=("subject", histories.cohort.end))


def mean_risk(predictor: Predictor, histories: Histories, times: np.ndarray) -> np.ndarray:
    """Posterior mean (subject, ending, time) risks from one landmark, which is times[0]."""
    spec = predictor.spec
    grid = time_grid(spec, times, times[-1]) if len(spec.events) > 1 else times
    grid = np.r_[times[0], grid[grid >= times[0]]]
    wanted = np.searchsorted(grid[1:], times[1:])

    def prepare(batch: Histories, chosen: np.ndarray) -> Quantities:
        ahead = forecast(spec, batch, np.tile(grid, (len(chosen), 1)), batch.state(batch.cohort.end))
        return lambda values, b: {"risk": ahead(values, b).risk.transpose(1, 0, 2)}

    ending = np.array([spec.process.terminal.get(name, -1) for name in spec.events])
    leads_to = ending == np.arange(len(spec.process.endings))[:, None]
    return leads_to @ predictor.averaged(histories, prepare)["risk"][..., wanted]


def checked_window(
    spec: Specification, landmark: Any, horizon: Any, extrapolate: bool = False
) -> tuple[float, float]:
    check_window(landmark, horizon)
    start, stop = spec.within_follow_up([landmark, horizon], "`landmark` or `horizon`", extrapolate)
    return start, stop


def check_window(landmark: Any, horizon: Any) -> None:
    if not all(np.ndim(t) == 0 and np.asarray(t).dtype.kind in "iuf" for t in (landmark, horizon)):
        raise DataError("Give one `landmark` and one `horizon`: numbers, the same for all subjects.")
    if not landmark < horizon:
        raise DataError("`horizon` counts from the time origin, so it must be later than `landmark`.")


def plot_patient(
    predictor: Predictor,
    tables: NewTables | None,
    subject: Any,
    landmark: float,
    horizon: float | None,
    ci_prob: float,
    figure_kwargs: Mapping[str, Any],
) -> Any:
    spec = predictor.spec
    known = predictor.known(tables, landmark, positions(tables.ids if tables else spec.ids, [subject]))
    horizon = spec.cohort.last if horizon is None else horizon
    _, horizon = checked_window(spec, landmark, horizon, predictor.extrapolate)
    first = max(0, min(known.entry[0], known.cohort.visit_times.min(initial=landmark)))
    past = xr.DataArray()
    if spec.markers:
        past = predict_marker(predictor, known, np.linspace(first, landmark, 60), {})["mean"].isel(
            subject=0
        )
    risk = predict_event(predictor, known, np.linspace(landmark, horizon, 60), {})["risk"]
    measured = {
        name: (marker.formula.response.replace("`", ""), *marker.measurements(known.cohort)[1:3])
        for name, marker in spec.markers.items()
    }
    curves = past, risk.isel(subject=0)
    return plots.plot_patient(measured, *curves, spec.cohort.time, ci_prob, figure_kwargs)
