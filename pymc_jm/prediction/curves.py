"""Trajectories and cumulative hazards at fixed times, as functions of the parameters and effects."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pymc_jm.data.cohort import Cohort
from pymc_jm.data.follow_up import Spells
from pymc_jm.data.process import EventProcess
from pymc_jm.data.tables import Table
from pymc_jm.model.hazard.events import EventModel
from pymc_jm.model.longitudinal.markers import MarkerModel, without_limits
from pymc_jm.model.terms import row_arguments, row_data
from pymc_jm.prediction.transitions import occupy

type Values = Mapping[str, np.ndarray]


class Observations:
    """A marker's distribution at rows that hold its covariates."""

    def __init__(self, marker: MarkerModel, cohort: Cohort, rows: Table) -> None:
        self._marker = marker
        self._data = row_data(marker, cohort, rows)

    def moments(self, values: Values, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance, as if there were no detection limits."""
        m, arguments = row_arguments(self._marker, values, b, self._data)
        arguments = without_limits(arguments)
        family = self._marker.family
        return family.mean(m, **arguments), np.broadcast_to(family.variance(m, **arguments), m.shape)

    def draw(self, values: Values, b: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self._marker.draw(*row_arguments(self._marker, values, b, self._data), rng)


class Exposure:
    """An event's cumulative hazard over each of some spells."""

    def __init__(self, event: EventModel, cohort: Cohort, spells: Spells, refinement: int) -> None:
        count = len(spells.stop)
        event_free = spells.between(spells.start, spells.stop)
        self._event = event
        self._data = event.arrays(cohort, event_free, np.arange(count), count, refinement)

    def __call__(self, values: Values, b: np.ndarray) -> np.ndarray:
        # Far past follow-up a hazard can overflow, and shares of an infinite total are undefined.
        return np.minimum(-self._event.sums(values, b, self._data), 1e200)


class Outlook(NamedTuple):
    """What has happened by the end of each step."""

    risk: np.ndarray  # (event, subject, step)
    survival: np.ndarray  # (subject, step), of not having reached an ending
    exits: np.ndarray  # (subject, step), the fall in its log
    waiting: list[np.ndarray]  # by event, (subject, step): of being able to add to its risk
    occupation: np.ndarray | None = None  # (state, subject, step), in a multi-state model


def outlook(process: EventProcess, exposures: np.ndarray, state: np.ndarray) -> Outlook:
    """From (event, subject, step) exposures, and the state that each subject starts in."""
    if process.transitions:
        moves = np.array(list(process.moves.values()))
        flows, occupation = occupy(exposures, moves, state, len(process.states))
        survival = occupation[~np.isin(process.states, process.endings)].sum(axis=0)
        exits = -np.diff(np.log(np.maximum(survival, 1e-300)), axis=1, prepend=0.0)
        return Outlook(flows.cumsum(axis=2), survival, exits, [survival] * len(flows), occupation)
    is_terminal = np.isin(list(process.moves), list(process.terminal))
    risk = np.empty_like(exposures)
    risk[is_terminal], survival = incidence(exposures[is_terminal])
    exits = exposures[is_terminal].sum(axis=0)
    waiting = [survival] * len(risk)
    for k in np.flatnonzero(~is_terminal):  # the next recurrence competes with the endings alone
        (risk[k], _), waiting[k] = incidence(np.array([exposures[k], exits]))
    return Outlook(risk, survival, exits, waiting)


def leads_to(process: EventProcess) -> np.ndarray:
    """(ending, event): whether the event leads to that ending."""
    ending = np.array([process.terminal.get(name, -1) for name in process.moves])
    return ending == np.arange(len(process.endings))[:, None]


def incidence(exposures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cumulative incidences and survival after each step, from (event, subject, step) exposures.

    Within a step, events share the fall in survival as they share the exposure, so all sum to 1.
    """
    total = exposures.sum(axis=0)
    survival = np.exp(-total.cumsum(axis=1))
    if len(exposures) == 1:
        return 1 - survival[None], survival
    falls = -np.diff(survival, axis=1, prepend=1.0)
    return (exposures * (falls / np.maximum(total, 1e-300))).cumsum(axis=2), survival


def first_passage(edges: np.ndarray, exposure: np.ndarray, level: np.ndarray | float) -> np.ndarray:
    """When each subject's cumulative hazard reaches the level; infinity if not by the last edge."""
    total = exposure.cumsum(axis=1)
    everyone = np.arange(len(exposure))
    step = (total >= np.reshape(level, (-1, 1))).argmax(axis=1)
    beyond = (total[everyone, step] - level) / np.maximum(exposure[everyone, step], 1e-300)
    time = edges[everyone, step + 1] - beyond.clip(0, 1) * np.diff(edges)[everyone, step]
    return np.where(total[:, -1] >= level, time, np.inf)
