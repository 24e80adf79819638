"""The times at which a formula's terms jump or bend, so that integrals can be split there.

They are found from the terms' values, as the ends of the longest stretches that a polynomial fits.
That serves any function, and also cuts short the stretches where a smooth one is steep.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.polynomial import chebyshev

from pymc_jm.data.cohort import NO_KEYS, Cohort, keys, rows_of
from pymc_jm.data.design import Design
from pymc_jm.data.nodes import cut
from pymc_jm.errors import FormulaError
from pymc_jm.formulas.expressions import columns_of
from pymc_jm.formulas.functions import AS_FACTOR
from pymc_jm.formulas.grammar import Call, Name, Tree, is_call, label, walk

type Array = np.ndarray
type Rows = Callable[[], tuple[Array, pd.DataFrame]]

# A polynomial of degree 20 must fit 41 probes to 1e-10, which places a kink to about 1e-8 of the span.
PROBES = (chebyshev.chebpts2(41) + 1) / 2
MISFIT = np.linalg.qr(chebyshev.chebvander(2 * PROBES - 1, 20), mode="complete").Q[:, 21:].T
TOLERANCE = 1e-10
MARGIN, SHORTEST = 1e-9, 1e-6  # of the span: kept clear of a known break, and between two breaks
MAX_BREAKS = 400


class Breaks(NamedTuple):
    own: Array = NO_KEYS  # keys, for single subjects
    common: Array = np.zeros(0)  # times, for all

    def __or__(self, other: "Breaks") -> "Breaks":
        return Breaks(np.r_[self.own, other.own], np.r_[self.common, other.common])

    def later(self, delay: float) -> "Breaks":
        return Breaks(self.own + 1j * delay, np.r_[0, self.common] + delay)

    def restarted(self, start: Array) -> "Breaks":
        """On a clock whose zero is at each subject's `start`."""
        everyone = keys(np.arange(len(start))[:, None], start[:, None] + self.common)
        return Breaks(np.r_[self.own + 1j * start[self.own.real.astype(int)], everyone.ravel()])

    def around(self, subject: Array, time: Array) -> tuple[Array, Array]:
        """The ends of the smooth stretch that holds each time. A stretch includes its right end."""
        common = np.r_[0, np.unique(self.common[self.common > 0]), np.inf]
        after = np.searchsorted(common, time).clip(1)
        own = np.r_[-1, np.unique(self.own[self.own.imag > 0]), np.inf]
        following = np.searchsorted(own, keys(subject, time))
        earlier, later = own[following - 1], own[following]
        start = np.maximum(common[after - 1], np.where(earlier.real == subject, earlier.imag, 0))
        stop = np.minimum(common[after], np.where(later.real == subject, later.imag, np.inf))
        return start, stop


class TimeTerms:
    """The factors of some designs that are functions of time, such as `ns(t, 3)` or `I(t > onset)`."""

    def __init__(self, designs: Sequence[Design], time: str, span: float) -> None:
        self._time, self._span = time, span
        factors = {
            factor: design
            for design in designs
            for factor in design.factors.values()
            if isinstance(factor, Call) and time in columns_of(factor)
        }
        self._shared = {f: design for f, design in factors.items() if columns_of(f) == [time]}
        self._personal = {f: design for f, design in factors.items() if f not in self._shared}
        self._common: dict[float, Array] = {}

    def breaks(self, cohort: Cohort, rows: Rows, last: float) -> Breaks:
        """Up to `last` at least. `rows` gives subjects, and each set of covariates that they have."""
        breaks = self._breaks(rows, last)
        scenario = cohort.scenario
        if scenario is None:
            return breaks

        def changed_rows() -> tuple[Array, pd.DataFrame]:
            subject, frame = rows()
            return subject, scenario.changed(frame, subject)

        accruing = breaks | self._breaks(changed_rows, last) | Breaks(common=np.array([scenario.since]))
        return breaks | accruing.restarted(scenario.start - scenario.since)

    def _breaks(self, rows: Rows, last: float) -> Breaks:
        reach = self._span * 2 ** np.ceil(np.log2(max(last / self._span, 1)))
        if reach not in self._common:
            nobody = pd.DataFrame(index=[0])
            found = [self._find(*factor, nobody, reach)[1] for factor in self._shared.items()]
            self._common[reach] = np.concatenate([[], *found])
        breaks = Breaks(common=self._common[reach])
        if not self._personal:
            return breaks
        subject, frame = rows()
        for factor, design in self._personal.items():
            others = [column for column in columns_of(factor) if column != self._time]
            pattern = frame.groupby(others, observed=True, dropna=False).ngroup().to_numpy()
            examples = frame[others].iloc[np.unique(pattern, return_index=True)[1]]
            example, times = self._find(factor, design, examples, reach)
            own, row = rows_of(example, pattern)
            breaks |= Breaks(keys(subject[row], times[own]))
        return breaks

    def _find(
        self, factor: Tree, design: Design, rows: pd.DataFrame, reach: float
    ) -> tuple[Array, Array]:
        """The rows and times of a factor's breaks, in order."""

        def values(expression: Tree, row: Array, times: Array) -> Array:
            frame = rows.iloc[np.repeat(row, times[0].size)].reset_index(drop=True)
            columns = design.part(expression, frame.assign(**{self._time: times.ravel()}))
            return np.nan_to_num(columns, posinf=0, neginf=0).reshape(*times.shape, -1)

        row, start, stop = np.arange(len(rows)), np.zeros(len(rows)), np.full(len(rows), reach)
        # Probes can miss a brief window, but not the comparisons from which it is made.
        for expression in _parts(factor, self._time):
            found = _ends_of_smooth(partial(values, expression), row, start, stop, reach, label(factor))
            source, start, stop = cut(row, start, stop, found, [])
            row = row[source]
        return row[start > 0], start[start > 0]


def _parts(factor: Tree, time: str) -> list[Tree]:
    """The calls of time within an expression, innermost first. Plain arithmetic makes no break."""
    calls = [node for node in walk(factor) if isinstance(node, Call) and time in columns_of(node)]
    for call in calls:
        if is_call(call, *AS_FACTOR) and call.arguments[:1] == (Name(time),):
            raise FormulaError(
                f"`{label(call)}` has a value only at the visits, but the hazard always needs one. "
                f"Use a curve, as in `ns({time}, df=3)`, or steps, as in `cut({time}, c(-Inf, 4, Inf))`."
            )
    # These hold two comparisons, and can be constant but for a brief window between them.
    windows = [c for c in calls if is_call(c, "between", ".between", "clip", ".clip", "np.clip")]
    limits = [Call("<", (call.children[0], limit)) for call in windows for limit in call.children[1:]]
    return [*limits, *(c for c in calls[::-1] if c is factor or not is_call(c, "+", "-", "*"))]


def _ends_of_smooth(
    values: Callable, row: Array, start: Array, stop: Array, span: float, factor: str
) -> Array:
    """As keys. `values` takes rows and (row, ...) times, and adds an axis of columns."""

    def probed(row: Array, start: Array, stops: Array) -> Array:
        return values(row, start[:, None, None] + (stops - start[:, None])[..., None] * PROBES)

    def fits(probes: Array, size: Array) -> Array:
        return (np.abs(MISFIT @ probes) <= TOLERANCE * size).all(axis=(2, 3))

    found = [NO_KEYS]
    start, stop = start + MARGIN * span, stop - MARGIN * span
    whole = probed(row, start, stop[:, None])
    size = np.abs(whole).max(axis=2, keepdims=True)
    for _ in range(MAX_BREAKS):
        is_rough = ~fits(whole, size)[:, 0] & (stop - start > 2 * SHORTEST * span)
        if not is_rough.any():
            return np.concatenate(found)
        row, start, stop, size = (array[is_rough] for array in (row, start, stop, size))
        # An evaluation has a fixed cost, so few rows try many ends at once.
        sections = max(2, 32 // len(row))
        end = start
        width = stop - start
        while width.max() > 1e-14 * span:
            width = width / sections
            candidates = end[:, None] + width[:, None] * np.arange(1, sections)
            end = end + width * fits(probed(row, start, candidates), size).cumprod(axis=1).sum(axis=1)
        end = np.maximum(end, start + SHORTEST * span)
        found.append(keys(row, end)[stop - end > SHORTEST * span])
        start = np.minimum(end + MARGIN * span, stop)
        whole = probed(row, start, stop[:, None])
    raise FormulaError(
        f"`{factor}` jumps or bends over {MAX_BREAKS} times, so the hazard cannot be integrated across "
        "it. Use a smooth function of time."
    )
