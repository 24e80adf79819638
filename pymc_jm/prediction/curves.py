"""Trajectories and cumulative hazards at fixed times, as functions of the parameters and effects."""

from collections.abc import Mapping

import numpy as np

from pymc_jm.model.cohort import Cohort, keys
from pymc_jm.model.columns import marker_arrays
from pymc_jm.model.events import EventModel
from pymc_jm.model.follow_up import Spells
from pymc_jm.model.kernels import hazard, linear
from pymc_jm.model.markers import MarkerModel
from pymc_jm.model.terms import event_theta

type Values = Mapping[str, np.ndarray]


class Trajectory:
    """A marker's linear predictor at rows of its design."""

    def __init__(self, marker: MarkerModel, design: np.ndarray, subject: np.ndarray) -> None:
        self._beta, self._arrays = f"{marker.name}_beta", marker_arrays(marker, design, subject)

    def __call__(self, values: Values, b: np.ndarray) -> np.ndarray:
        return linear(np.append(1.0, values[self._beta]), b.T.copy(), *self._arrays)[0]


class Exposure:
    """An event's cumulative hazard over each of some spells."""

    def __init__(
        self, event: EventModel, cohort: Cohort, spells: Spells, order: int | None = None
    ) -> None:
        self._event, self._shape = event, spells.start.shape
        spells = Spells(spells.rows, spells.start, spells.stop, np.zeros(self._shape, dtype=bool))
        self._hazard = None
        if (spells.stop > spells.start).any():
            panels, self._linear, bases = event.panels(cohort, spells, order)
            self._hazard = panels.arrays(bases, panels.spell, len(spells.stop))

    def __call__(self, values: Values, b: np.ndarray) -> np.ndarray:
        if self._hazard is None:
            return np.zeros(self._shape)
        trend = linear(
            np.concatenate(event_theta(self._event, values), axis=None), b.T.copy(), *self._linear
        )
        baseline = np.array(values[f"{self._event.name}_log_baseline"]).ravel()
        return -hazard(trend, baseline, np.zeros((0, 0)), *self._hazard)[0]


def steps(spells: Spells, start: np.ndarray, stop: np.ndarray) -> Spells:
    """(subjects, steps) intervals, each with the covariates of the spell in force as it starts."""
    subject = np.repeat(np.arange(len(start)), start.shape[1])
    latest = (
        np.searchsorted(keys(spells.subject, spells.start), keys(subject, start.ravel()), "right") - 1
    )
    rows = spells.rows[np.maximum(latest, np.searchsorted(spells.subject, subject))]
    return Spells(rows, start.ravel(), stop.ravel(), np.zeros(len(subject), dtype=bool))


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
    total, everyone = exposure.cumsum(axis=1), np.arange(len(exposure))
    step = (total >= np.reshape(level, (-1, 1))).argmax(axis=1)
    beyond = (total[everyone, step] - level) / np.maximum(exposure[everyone, step], 1e-300)
    time = edges[everyone, step + 1] - beyond.clip(0, 1) * np.diff(edges)[everyone, step]
    return np.where(total[:, -1] >= level, time, np.inf)
