"""A marker's mean and median over a population."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from pymc_jm.errors import FormulaError, warn
from pymc_jm.formulas.options import check_choice
from pymc_jm.model.specification import Specification
from pymc_jm.prediction.curves import Observations, Values
from pymc_jm.prediction.dynamic import trajectories
from pymc_jm.prediction.histories import Histories
from pymc_jm.prediction.marginal.groups import Grouping, Levels, groups_of, levels_of
from pymc_jm.prediction.marginal.population import Population, Sums, assigned
from pymc_jm.prediction.marginal.survival import Following, step_ends
from pymc_jm.prediction.predictor import Predictor

type Array = np.ndarray

AMONG = {
    "everyone": "had nobody died or dropped out",
    "survivors": "among those with no event that ends follow-up, had nobody dropped out",
}
SCALES = "value", "mean", "median"
MAX_SHARE = 0.2  # of the spread, from one subject of hundreds; a log-normal reaches it at an SD of 3


def marker_sums(
    spec: Specification, name: str, times: Array, among: str, batch: Histories, weights: Array
) -> Sums:
    """Weighted sums over the subjects at each time, which `averages` reads."""
    marker, cohort, count = spec.markers[name], batch.cohort, len(weights)
    subject, time = np.arange(count).repeat(len(times)), np.tile(times, count)
    frame = cohort.covariates(marker.formula.predictors, subject, time, time)
    observations = Observations(marker, cohort, cohort.subjects[subject].with_frame(frame))
    value, position = trajectories(spec, batch, times, "value"), list(spec.markers).index(name)
    everyone = np.tile(weights, (len(times), 1))
    following = None
    if among == "survivors" and spec.process.endings:
        ends, wanted = step_ends(spec, times)
        following = Following(spec, batch, ends)
        everyone *= times[:, None] >= following.entry.T

    def sums(values: Values, b: Array) -> dict[str, Array]:
        own = everyone * following.outlook(values, b).survival.T[wanted] if following else everyone
        rows = value(values, b)[:, position], observations.moments(values, b)[0].reshape(count, -1)
        # A curve may overflow long after its subject has died.
        linear, expected = (np.where(own > 1e-100, x.T, 0) for x in rows)
        total, median = own.sum(axis=1), _medians(expected, own)
        found = {"weight": total, "median": total * median}
        for scale, x in ("value", linear), ("mean", expected):
            spread = own * np.abs(x - (median if scale == "mean" else np.median(x, axis=1))[:, None])
            found[scale] = np.vecdot(own, x)
            found[f"{scale} spread"] = np.array([spread.max(axis=1), spread.sum(axis=1)])
        return found

    return sums


def _medians(rows: Array, weights: Array) -> Array:
    order = np.argsort(rows, axis=1)
    below = np.take_along_axis(weights, order, axis=1).cumsum(axis=1)
    middle = (below >= below[:, -1:] * (0.5 - 1e-9)).argmax(axis=1)
    every = np.arange(len(rows))
    return rows[every, order[every, middle]]


def averages(sums: Mapping[str, Array]) -> dict[str, Array]:
    """(chain, draw, time) draws. A mean is NaN where it rests on the most extreme subject.

    That happens if the population has none, as when a growth rate is log-normal.
    """
    with np.errstate(all="ignore"):
        found = {name: sums[name] / sums["weight"] for name in SCALES}
        for scale in "value", "mean":
            largest, total = sums[f"{scale} spread"].sum(axis=(0, 1))
            found[scale][..., ~(np.isfinite(total) & (largest <= MAX_SHARE * total))] = np.nan
    return found


def warn_of_lost_means(name: str, mean: Array, median: Array, times: Array) -> None:
    """Time is the last axis."""
    if (is_lost := (np.isnan(mean) & ~np.isnan(median)).reshape(-1, len(times)).any(axis=0)).any():
        warn(
            f"The population mean of {name!r} is NaN at {is_lost.sum()} of the times, from "
            f"{times[is_lost].min():g}: a few extreme subjects would decide it. Use the median."
        )


def marginal_means(
    predictor: Predictor,
    marker: str,
    times: ArrayLike,
    by: Levels | None,
    among: str,
    subgroups: Grouping,
    scenario: Mapping[str, Any],
) -> xr.Dataset:
    spec = predictor.spec
    spec.require("markers", "A marginal mean")
    check_choice("marker", marker, spec.markers)
    check_choice("`among`", among, AMONG)
    reads_hazards = among == "survivors"
    times = spec.within_follow_up(times, "`times`", predictor.extrapolate, reads_hazards=reads_hazards)
    groups = groups_of(predictor.built, subgroups)
    column, levels = (None, [None]) if by is None else levels_of(predictor.built, by, "`by`")
    coords = {column: levels, groups.name: list(groups.members)}
    dims = [dim for dim in (column, groups.name) if dim is not None]
    if column in scenario:
        raise FormulaError(f"Give {column!r} its values in `by` or in `scenario`, not in both.")
    if len(set(dims) - {"chain", "draw", "time", *SCALES}) < len(dims):
        raise FormulaError(f"{dims} cannot name the result's dimensions. Rename one of them.")
    settings = [{} if column is None else {column: level} for level in levels]

    def summand(setting: Mapping[str, Any], batch: Histories, weights: Array) -> Sums:
        return marker_sums(spec, marker, times, among, assigned(batch, setting), weights)

    found = []
    for members in groups.members.values():
        population = Population(predictor, members, {**scenario, **settings[0]})
        sums = population.sums({k: partial(summand, own) for k, own in enumerate(settings)})
        found.append([averages(own) for own in sums.values()])
    arrays = {}
    for name in SCALES:
        draws = np.array([[own[name] for own in row] for row in found]).transpose(2, 3, 1, 0, 4)
        shape = *draws.shape[:2], *(len(coords[dim]) for dim in dims), len(times)
        arrays[name] = (*dims, "time"), draws.reshape(shape)
    warn_of_lost_means(marker, arrays["mean"][1], arrays["median"][1], times)
    labels: dict[str, Any] = {dim: pd.Index(coords[dim]).to_numpy() for dim in dims}
    means = predictor.dataset(arrays, time=times).assign_coords(labels)
    for variable in means, *means.data_vars.values():
        variable.attrs["meaning"] = f"Of {marker}, {AMONG[among]}, with covariates as at baseline."
    return means
