"""A population's survival, risks and hazards.

Subjects count from their own entry, as in the Kaplan-Meier and Aalen-Johansen estimators. That is
where their effects' distribution holds. If all enter at once, the curves are plain means.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from pymc_jm.data.process import EventProcess
from pymc_jm.model.specification import Specification
from pymc_jm.prediction.curves import Values
from pymc_jm.prediction.dynamic import forecast, time_grid
from pymc_jm.prediction.histories import Histories
from pymc_jm.prediction.marginal.population import Population, Sums
from pymc_jm.prediction.predictor import Predictor

type Array = np.ndarray

DIMS = {"risk": ("event", "time"), "survival": ("time",), "occupation": ("state", "time")}


def step_ends(spec: Specification, times: Array) -> tuple[Array, Array]:
    """The ends of the steps, the first of which has no length; and the step that ends at each time."""
    times = np.maximum(times, spec.time_zero)
    ends = time_grid(spec, times, times.max())
    return ends, np.searchsorted(ends, times)


class Following:
    """A batch from each subject's entry.

    Attributes
    ----------
    outlook
        A function of the parameters and effects.
    presence
        (subject, step): the share of the step for which the subject has entered.
    """

    def __init__(self, spec: Specification, batch: Histories, ends: Array) -> None:
        self.entry = np.zeros((len(batch.ids), 1)) if spec.from_origin else batch.entry[:, None]
        edges = np.r_[ends[0], ends]
        self.outlook = forecast(spec, batch, np.maximum(edges, self.entry), batch.state(batch.entry))
        self.presence = ((ends - self.entry) / np.maximum(np.diff(edges), 1e-300)).clip(0, 1)
        self.presence[self.entry <= edges[:-1]] = 1


def event_sums(spec: Specification, ends: Array, batch: Histories, weights: Array) -> Sums:
    """Over subjects, in each step. Rows are for any ending, and then for each event."""
    following = Following(spec, batch, ends)
    present = weights[:, None] * following.presence
    entered = weights[:, None] * (following.presence > 0)
    sources = [source for source, _ in spec.process.moves.values()]

    def at_start(chance: Array) -> Array:
        return np.r_[present[:, 0] @ chance[:, 0], np.einsum("ij,ij->j", present[:, 1:], chance[:, :-1])]

    def sums(values: Values, b: Array) -> dict[str, Array]:
        risk, survival, _, waiting, occupation = following.outlook(values, b)
        remaining = [survival, *waiting]
        found = {
            "at risk": np.array([at_start(own) for own in remaining]),
            "leaving": -np.diff([weights @ own for own in remaining], prepend=weights.sum()),
            "events": np.diff(weights @ risk, prepend=0.0),
        }
        if occupation is not None:
            found["occupying"] = np.einsum("ij,kij->kj", entered, occupation)
            exposed = [survival, *occupation[sources]]
            found["exposed"] = np.array([at_start(own) + (present * own).sum(0) for own in exposed]) / 2
        return found

    return sums


def product_limit(sums: Mapping[str, Array], process: EventProcess) -> dict[str, Array]:
    """The curves after each step, from `event_sums` as (chain, draw, row, step)."""
    at_risk = np.maximum(sums["at risk"], np.maximum(sums["leaving"], 1e-300))
    remaining = (1 - sums["leaving"] / at_risk).cumprod(axis=-1)
    weights = np.insert(remaining[..., :-1], 0, 1.0, axis=-1) / at_risk
    risk, survival = (weights[..., 1:, :] * sums["events"]).cumsum(axis=-1), remaining[..., :1, :]
    curves = {"risk": risk, "survival": survival[..., 0, :]}
    if "occupying" in sums:
        is_ending = np.isin(process.states, process.endings)
        alive = np.where(is_ending[:, None], 0, sums["occupying"])
        curves["occupation"] = alive * survival / np.maximum(alive.sum(axis=-2, keepdims=True), 1e-300)
        for k, name in enumerate(process.moves):
            if name in process.terminal:
                curves["occupation"][..., process.moves[name][1], :] += risk[..., k, :]
    return curves


def hazard_increments(sums: Mapping[str, Array]) -> Array:
    """Of any ending and of each event: its number in each step, over the mean number exposed to it."""
    leaving = sums["leaving"]
    events = np.concatenate([leaving[..., :1, :], sums["events"]], axis=-2)
    if "exposed" in sums:
        return events / np.maximum(sums["exposed"], 1e-300)
    # The number at risk falls exponentially within a step.
    share = (leaving / np.maximum(sums["at risk"], 1e-300)).clip(0, 1 - 1e-16)
    return -np.log1p(-share) * events / np.maximum(leaving, 1e-300)


def standardised_curves(
    predictor: Predictor, times: Array, scenario: Mapping[str, Any], members: Array | None = None
) -> xr.Dataset:
    """Of all the fitted subjects, or of those at some positions."""
    spec = predictor.spec
    spec.require("events", "Standardised survival")
    ends, wanted = step_ends(spec, times)
    population = Population(
        predictor, np.arange(len(spec.ids)) if members is None else members, scenario
    )
    (sums,) = population.sums({None: partial(event_sums, spec, ends)}).values()
    curves = product_limit(sums, spec.process)
    arrays = {name: (DIMS[name], curve[..., wanted]) for name, curve in curves.items()}
    return predictor.dataset(arrays, time=times, **spec.process.coords)
