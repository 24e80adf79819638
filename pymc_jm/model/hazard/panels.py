"""Intervals at risk, cut into panels within which the hazard is smooth."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import pandas as pd

from pymc_jm.data.breaks import Breaks
from pymc_jm.data.cohort import NO_KEYS, keys
from pymc_jm.data.follow_up import ROUNDING, Spells
from pymc_jm.data.nodes import cut
from pymc_jm.memory import refuse_beyond_memory
from pymc_jm.model.hazard.baselines import Baseline
from pymc_jm.model.priors import Named
from pymc_jm.ops.columns import Column, factorise, linear_sums
from pymc_jm.ops.likelihood_kernels import Hazard

NO_BREAKS = Breaks()
FIELDS = "bases", "first", "weights", "happened", "stretch", "group", "groups"  # as `Hazard` takes them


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
    times, held_at
        (node, panel), with the last node just before the panel's end; and each panel's middle.
        Covariates are read there, so one recorded at the event time does not enter its hazard.
    clock
        The times on the baseline's own clock.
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
        points = origin + baseline.early_breaks(spells.stop - origin)
        own = np.r_[breaks.own, keys(spells.subject, points)[points > spells.start]]
        spell, start, stop = cut(spells.subject, spells.start, spells.stop, own, breaks.common)
        self.stretch_subject = spells.subject[spell]
        strata = stratum(spell, (start + stop) / 2)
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
        self.subject = spells.subject[self.spell]
        origin = origin[self.spell]

        clock, self._weights = baseline.nodes(start, stop, nodes)
        self.clock = clock * (1 - ROUNDING)
        self._after_zero = start > 0
        self.times = (clock + origin) * (1 - ROUNDING)
        self.held_at = ((start + stop) / 2 + origin) * (1 - ROUNDING)
        self._baseline = baseline

    def _baseline_columns(self, first: int) -> Iterator[Column]:
        terms = self._baseline.time_terms(self.clock, self._after_zero)
        pairs = itertools.product(terms, range(self._baseline.count))
        for k, (term, stratum) in enumerate(pairs, start=first):
            yield Column(term * (self.stratum == stratum), k)

    def _curve_arrays(self) -> dict[str, np.ndarray]:
        """The distinct points of the baseline's curve, since subjects share most nodes."""
        if not self._baseline.curve:
            return {}
        points = keys(2 * self.stratum + self._after_zero, self.clock)
        point, distinct = pd.factorize(points.ravel())
        stratum, after_zero = np.divmod(distinct.real.astype(np.int64), 2)
        return {
            "point": point.reshape(points.shape),
            "stratum_of_curve": stratum,
            "clock_of_curve": distinct.imag.copy(),
            "after_zero_of_curve": 1.0 * after_zero,
        }

    def arrays(
        self, columns: Iterable[Column], size: int, members: np.ndarray, group: np.ndarray, groups: int
    ) -> dict[str, np.ndarray]:
        """The data of `hazard_sums`, if the log hazard ratio is the columns' sum.

        They read a theta of this `size`. `members` are the stretches', and `group` is each spell's.
        """
        columns = itertools.chain(columns, self._baseline_columns(size))
        linear, trends = factorise(columns, members, self.stretch, len(self.times))
        first, splines = self._baseline.basis(self.clock)
        return linear | {
            "bases": np.array([*trends, *splines[1:]], dtype=np.float32)[1:],
            "first": first + self.stratum * self._baseline.size,
            "weights": self._weights,
            "happened": self._happened * 1.0,
            "stretch": self.stretch,
            "group": group[self.spell],
            "groups": np.array([groups]),
            "curve": np.zeros((0, 0)),  # stands for none
            **self._curve_arrays(),
        }


def _baseline_curve(baseline: Baseline, values: Named, data: Named) -> Any:
    """As (node, panel), or None if it has none."""
    if not baseline.curve:
        return None
    own = {p.name: values[p.name].ravel() for p in (*baseline.shapes, baseline.log_baseline)}
    if baseline.strata:
        own = {name: value[data["stratum_of_curve"]] for name, value in own.items()}
    return baseline.curve(own, data["clock_of_curve"], data["after_zero_of_curve"])[data["point"]]


def hazard_sums(baseline: Baseline, values: Named, theta: list, b: Any, curve: Any, data: Named) -> Any:
    """For each group of panels: the log hazards at its events, less its cumulative hazard.

    `theta` holds the parameters that the columns read. Any `curve` (node, panel) adds to their sum.
    """
    curves = [part for part in (curve, _baseline_curve(baseline, values, data)) if part is not None]
    curve = reduce(add, curves) if curves else data["curve"]
    trend = linear_sums([*theta, *baseline.time_coefficients(values)], b, data)
    coefficients = values[baseline.log_baseline.name].ravel()
    return Hazard().apply(trend, coefficients, curve, *(data[field] for field in FIELDS))
