"""Intervals at risk, cut into panels within which the hazard is smooth."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pymc_jm.memory import refuse_beyond_memory
from pymc_jm.model.baselines import Baseline
from pymc_jm.model.cohort import NO_KEYS, keys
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
    clock, after_zero
        The times on the baseline's own clock, and whether each panel starts after its zero.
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
        origin = np.zeros(len(spells.stop)) if spells.origin is None else spells.origin
        on_clock, common = np.outer(baseline.fractions, spells.stop - origin), baseline.breaks()
        if spells.origin is not None:
            on_clock, common = np.r_[on_clock, np.outer(common, np.ones(len(origin)))], np.zeros(0)
        points = origin + on_clock
        own = keys(spells.subject, points)[(points > spells.start) & (points < spells.stop)]
        pieces = cut(spells.subject, spells.start, spells.stop, np.r_[breaks, own], np.r_[times, common])
        refuse_beyond_memory(
            len(pieces[0]) * (nodes + 1) * (100 + 32 * columns),
            f"The hazard integral, with {len(pieces[0]):,} panels of {nodes} nodes,",
            "Use fewer `nodes`, terms or changes of time-varying covariates.",
        )
        strata = stratum(pieces[0], (pieces[1] + pieces[2]) / 2)
        order = np.lexsort((baseline.segment(pieces[1] - origin[pieces[0]]), strata))
        self.spell, start, stop, self.stratum = (a[order] for a in (*pieces, strata))
        self.subject, self.held_at, origin = (
            spells.subject[self.spell],
            (start + stop) / 2,
            origin[self.spell],
        )
        inner, self._weights = baseline.nodes(start - origin, stop - origin, nodes)
        self.clock, self.after_zero = np.vstack([inner, stop - origin]), start > origin
        self.times = self.clock if spells.origin is None else self.clock + origin
        self._happened = spells.happened[self.spell] & (stop == spells.stop[self.spell])
        self._baseline = baseline

    def arrays(self, trend_bases: Sequence[np.ndarray], group: np.ndarray, groups: int) -> HazardArrays:
        first, bases = self._baseline.basis(self.clock)
        return HazardArrays(
            np.array([*trend_bases, *bases], dtype=np.float32),
            first + self.stratum * self._baseline.size,
            self._weights,
            self._happened * 1.0,
            group,
            np.array([groups]),
        )
