"""The survival of the fitted population, each subject with new random effects."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from pymc_jm.data.cohort import Cohort
from pymc_jm.data.process import EventProcess
from pymc_jm.prediction.curves import Outlook
from pymc_jm.prediction.dynamic import forecast, time_grid
from pymc_jm.prediction.event_times import draw_prior_effects
from pymc_jm.prediction.histories import Histories
from pymc_jm.prediction.predictor import Predictor, in_batches

type Array = np.ndarray

DIMS = {"risk": ("event", "time"), "survival": ("time",), "occupation": ("state", "time")}


def standardised_curves(predictor: Predictor, times: Array, scenario: Mapping[str, Any]) -> xr.Dataset:
    """Subjects count from their own entry, as in the Kaplan-Meier and Aalen-Johansen estimators.

    That is where their effects' distribution holds. If all enter at once, the curves are plain means.
    """
    spec = predictor.spec
    grid = time_grid(spec, times, times.max())
    wanted = np.searchsorted(grid, times)
    grid = np.r_[spec.time_zero, np.maximum(grid, spec.time_zero)]
    totals: list[dict[str, Any]] = [{} for _ in predictor.draws]
    for batch, _ in in_batches(Histories.fitted(spec)):
        entry = np.zeros(len(batch.ids)) if spec.from_origin else batch.entry
        edges = np.maximum(grid, entry[:, None])
        state = batch.state(batch.entry)
        # The share of each step for which a subject has entered.
        presence = ((grid[1:] - entry[:, None]) / np.maximum(np.diff(grid), 1e-300)).clip(0, 1)
        presence[entry[:, None] <= grid[:-1]] = 1
        ahead = forecast(spec, _as_at_first(batch).under(scenario, spec, 0 * entry, 0), edges, state)
        for total, values in zip(totals, predictor.draws, strict=True):
            b = draw_prior_effects(values, len(entry), predictor.rng)
            for sign in 1, -1:
                for name, sums in _sums(ahead(values, sign * b), presence).items():
                    total[name] = total.get(name, 0) + sums
    curves = [_product_limit(total, spec.process) for total in totals]
    shape = predictor.posterior.sizes["chain"], predictor.posterior.sizes["draw"]
    arrays = {}
    for name in curves[0]:
        stacked = np.array([own[name][..., wanted] for own in curves])
        arrays[name] = DIMS[name], stacked.reshape(*shape, *stacked.shape[1:])
    return predictor.dataset(arrays, time=times, **spec.process.coords)


def _as_at_first(batch: Histories) -> Histories:
    """With every time-varying covariate held at its first value."""
    cohort = batch.cohort
    count = len(batch.ids)
    firsts = cohort.visits.frame.groupby(cohort.visits.subject).first().reindex(range(count))
    visits = cohort.subjects.with_frame(firsts.assign(**{cohort.time: 0.0}))
    spells = {name: own[own.is_first] for name, own in batch.spells.items()}
    return replace(batch, cohort=Cohort(cohort.subjects, visits, cohort.time, cohort.end), spells=spells)


def _sums(outlook: Outlook, presence: Array) -> dict[str, Array]:
    """Over subjects, in each step: who is at risk at its start, who leaves, and who has each event."""
    remaining = np.array([outlook.survival, *outlook.waiting])
    falls = -np.diff(remaining, prepend=1.0)
    sums = {
        "at risk": ((remaining + falls) * presence).sum(axis=1),
        "leaving": falls.sum(axis=1),
        "events": np.diff(outlook.risk.sum(axis=1), prepend=0.0),
    }
    if outlook.occupation is not None:
        sums["occupying"] = np.where(presence > 0, outlook.occupation, 0).sum(axis=1)
    return sums


def _product_limit(sums: Mapping[str, Array], process: EventProcess) -> dict[str, Array]:
    at_risk = np.maximum(sums["at risk"], np.maximum(sums["leaving"], 1e-300))
    remaining = (1 - sums["leaving"] / at_risk).cumprod(axis=1)
    weights = np.c_[np.ones(len(remaining)), remaining[:, :-1]] / at_risk
    curves = {"risk": (weights[1:] * sums["events"]).cumsum(axis=1), "survival": remaining[0]}
    if "occupying" in sums:
        is_ending = np.isin(process.states, process.endings)
        alive = np.where(is_ending[:, None], 0, sums["occupying"])
        curves["occupation"] = alive * remaining[0] / np.maximum(alive.sum(axis=0), 1e-300)
        for risk, name in zip(curves["risk"], process.moves, strict=True):
            if name in process.terminal:
                curves["occupation"][process.moves[name][1]] += risk
    return curves
