"""Intervals at risk, cut into panels within which the hazard is smooth."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pymc_jm.data.breaks import Breaks
from pymc_jm.data.cohort import NO_KEYS, keys
from pymc_jm.data.follow_up import ROUNDING, Spells
from pymc_jm.data.nodes import cut
from pymc_jm.memory import refuse_beyond_memory
from pymc_jm.model.hazard.baselines import Baseline

NO_BREAKS = Breaks()


class HazardArrays(NamedTuple):
    """The arguments of the `Hazard` kernel, after the coefficients."""

    bases: np.ndarray
    first: np.ndarray
    weights: np.ndarray
    happened: np.ndarray
    stretch: np.ndarray
    group: np.ndarray
    groups: np.ndarray


class Panels:
    """The formulas' `breaks` cut spells into stretches, and the baseline's cut those into panels.

    A panel's end is a node with a weight. So a hazard that spikes at an event pays for it in the
    integral, and no fit can profit from the gaps between nodes.

    Attributes
    ----------
    stretch_subject
        Of each stretch.
    stretch, spell, subject, stratum
        Of each panel.
    clock, after_zero
        The times on the baseline's own clock, and whether each panel starts after its zero.
    times, held_at
        (node, panel), with the last node just before the panel's end; and each panel's middle.
        Covariates are read there, so one recorded at the event time does not enter its hazard.
    """

    def __init__(
        self,
        baseline: Baseline,
        spells: Spells,
        nodes: int,
        breaks: Breaks = NO_BREAKS,
        *,
        stratum: Callable[[np.ndarray, np.ndarray], Any] = lambda spell, held_at: 0 * spell,
        columns: int = 1,
    ) -> None:
        origin = np.zeros(len(spells.stop)) if spells.origin is None else spells.origin
        points = origin + np.outer(baseline.fractions, spells.stop - origin)
        own = np.r_[breaks.own, keys(spells.subject, points)[points > spells.start]]
        spell, start, stop = cut(spells.subject, spells.start, spells.stop, own, breaks.common)
        self.stretch_subject, strata = spells.subject[spell], stratum(spell, (start + stop) / 2)
        ends_in_event = spells.happened[spell] & (stop == spells.stop[spell])

        start, end = start - origin[spell], stop - origin[spell]
        stretch, start, stop = cut(spell, start, end, NO_KEYS, baseline.breaks(end.max(initial=0)))
        happened = ends_in_event[stretch] & (stop == end[stretch])
        refuse_beyond_memory(
            len(stretch) * nodes * (100 + 32 * columns),
            f"The hazard integral, with {len(stretch):,} panels of {nodes} nodes,",
            "Use fewer `nodes`, terms or changes of time-varying covariates.",
        )
        # Two breaks that differ by rounding error leave a panel that only costs time.
        kept = np.flatnonzero(happened | (stop - start > ROUNDING * stop))
        kept = kept[np.lexsort((baseline.segment(stop[kept] * (1 - ROUNDING)), strata[stretch[kept]]))]
        self.stretch, start, stop, self._happened = (a[kept] for a in (stretch, start, stop, happened))
        self.spell, self.stratum = spell[self.stretch], strata[self.stretch]
        self.subject, origin = spells.subject[self.spell], origin[self.spell]

        clock, self._weights = baseline.nodes(start, stop, nodes)
        self.clock, self.after_zero = clock * (1 - ROUNDING), start > 0
        self.times = (clock + origin) * (1 - ROUNDING)
        self.held_at = ((start + stop) / 2 + origin) * (1 - ROUNDING)
        self._baseline = baseline

    def arrays(self, trend_bases: Sequence[np.ndarray], group: np.ndarray, groups: int) -> HazardArrays:
        """The first of `trend_bases` is the constant 1, and `group` is each spell's."""
        first, bases = self._baseline.basis(self.clock)
        return HazardArrays(
            np.array([*trend_bases, *bases[1:]], dtype=np.float32)[1:],
            first + self.stratum * self._baseline.size,
            self._weights,
            self._happened * 1.0,
            self.stretch,
            group[self.spell],
            np.array([groups]),
        )
