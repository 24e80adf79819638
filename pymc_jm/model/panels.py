"""Intervals at risk, cut into panels within which the hazard is smooth."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pymc_jm.memory import refuse_beyond_memory
from pymc_jm.model.baselines import Baseline
from pymc_jm.model.cohort import NO_KEYS
from pymc_jm.model.follow_up import Spells
from pymc_jm.model.quadrature import cut


class HazardArrays(NamedTuple):
    """The arguments of the `Hazard` kernel, after the coefficients."""

    bases: np.ndarray
    first: np.ndarray
    weights: np.ndarray
    happened: np.ndarray
    group: np.ndarray
    groups: np.ndarray


class Panels:
    """Panels end at `breaks` (keys) for single subjects, and at `times` for all.

    Attributes
    ----------
    spell, subject, stratum
        Of each panel.
    times, held_at
        (node, panel), with the panel's end as the last node; and each panel's middle. Covariates
        are read there, so one recorded at the event time does not enter its hazard.
    """

    def __init__(
        self,
        baseline: Baseline,
        spells: Spells,
        nodes: int,
        breaks: np.ndarray = NO_KEYS,
        times: ArrayLike = (),
        *,
        stratum: Callable[[np.ndarray, np.ndarray], Any] = lambda spell, held_at: 0 * spell,
        columns: int = 1,
    ) -> None:
        own, common = baseline.breaks(spells)
        pieces = cut(spells.subject, spells.start, spells.stop, np.r_[breaks, own], np.r_[times, common])
        refuse_beyond_memory(
            len(pieces[0]) * (nodes + 1) * (100 + 32 * columns),
            f"The hazard integral, with {len(pieces[0]):,} panels of {nodes} nodes,",
            "Use fewer `nodes`, terms or changes of time-varying covariates.",
        )
        strata = stratum(pieces[0], (pieces[1] + pieces[2]) / 2)
        order = np.lexsort((baseline.segment(pieces[1]), strata))
        self.spell, self.start, stop, self.stratum = (a[order] for a in (*pieces, strata))
        self.subject, self.held_at = spells.subject[self.spell], (self.start + stop) / 2
        inner, self._weights = baseline.nodes(self.start, stop, nodes)
        self.times = np.vstack([inner, stop])
        self._happened = spells.happened[self.spell] & (stop == spells.stop[self.spell])
        self._baseline = baseline

    def arrays(self, trend_bases: Sequence[np.ndarray], group: np.ndarray, groups: int) -> HazardArrays:
        first, bases = self._baseline.basis(self.times)
        return HazardArrays(
            np.array([*trend_bases, *bases], dtype=np.float32),
            first + self.stratum * self._baseline.size,
            self._weights,
            self._happened * 1.0,
            group,
            np.array([groups]),
        )
