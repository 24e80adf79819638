"""Events that are known only to lie in a window of time, perhaps with others competing there.

For event k, the window's probability is the integral over it of h_k(t) exp(-H(t)), where H sums every
rival's hazard from the window's start. Within each of its equal parts, the rivals' hazards are taken
as proportional. That is exact for one event, which needs only one part.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numba import njit

from pymc_jm.data.cohort import keys
from pymc_jm.data.follow_up import Spells
from pymc_jm.data.nodes import cut
from pymc_jm.ops.kernel import JIT, Kernel, Shapes, Variables

type Array = np.ndarray

PARTS = 4
FIELDS = "window_cause", "window_subject", "subjects"


class Windows:
    """Of rival events' spells. A part of a window is a group of its own, after each subject's."""

    def __init__(self, rivals: Sequence[Spells], subjects: int, refinement: int) -> None:
        vague = [own[own.is_vague] for own in rivals]
        opens = np.concatenate([keys(own.subject, own.opens) for own in vague])
        order = np.argsort(opens)
        self.subject = opens.real[order].astype(np.int64)
        start = opens.imag[order]
        stop = np.concatenate([own.stop for own in vague])[order]
        parts = 1 if len(rivals) == 1 else PARTS * refinement
        self._edges = keys(self.subject[:, None], np.linspace(start, stop, parts + 1, axis=1))
        self.cause = np.repeat(np.arange(len(rivals)), [len(own.stop) for own in vague])[order]
        self._subjects = subjects
        self.groups = subjects + len(start) * parts

    @property
    def arrays(self) -> dict[str, Array]:
        """The arguments of `WindowTerms`, after the sums."""
        return dict(zip(FIELDS, (self.cause, self.subject, np.array([self._subjects])), strict=True))

    def split(self, spells: Spells) -> tuple[Spells, Array]:
        """One rival's spells, cut at the parts' edges, and the group of each."""
        subject = spells.subject
        starts = self._edges[:, :-1].ravel()
        stops = self._edges[:, 1:].ravel()
        source, start, stop = cut(subject, spells.start, spells.stop, self._edges.ravel(), [])
        middle = keys(subject[source], (start + stop) / 2)
        part = np.searchsorted(stops, middle)
        is_inside = np.append(starts, np.inf)[part] < middle
        happened = spells.is_exact[source] & (stop == spells.stop[source])
        pieces = replace(spells[source], start=start, stop=stop, happened=happened, earliest=None)
        return pieces, np.where(is_inside, self._subjects + part, subject[source])


@njit(**JIT)
def window_terms(
    sums: Array, cause: Array, subject: Array, subjects: Array
) -> tuple[Array, Array, Array]:
    """Each subject's log-probability of its windows; its slopes; and each part's share of its window's.

    `sums` is (rival, group), as `hazard_sums` gives them, and `subjects` holds their number.
    """
    by_subject, slopes = np.zeros(subjects[0]), np.zeros(sums.shape)
    parts = (sums.shape[1] - subjects[0]) // max(len(cause), 1)
    chances, own_slopes = np.empty((len(cause), parts)), np.empty(parts)
    for w in range(len(cause)):
        first, surviving, probability = subjects[0] + w * parts, 1.0, 0.0
        for j in range(parts):
            total = 1e-100
            for r in range(len(sums)):
                total -= sums[r, first + j]
            fall = -np.expm1(-total)
            own_slopes[j] = surviving * fall / total
            chances[w, j] = -sums[cause[w], first + j] * own_slopes[j]
            log_slope = (1 - fall) / fall - 1 / total if total > 1e-6 else -0.5  # of fall / total
            slopes[0, first + j] = chances[w, j] * log_slope
            surviving, probability = surviving * (1 - fall), probability + chances[w, j]
        by_subject[subject[w]] += np.log(probability)
        later = 0.0
        for j in range(parts - 1, -1, -1):
            common = (later - slopes[0, first + j]) / probability
            for r in range(len(sums)):
                slopes[r, first + j] = common
            slopes[cause[w], first + j] -= own_slopes[j] / probability
            later += chances[w, j]
            chances[w, j] /= probability
    return by_subject, slopes, chances


@njit(**JIT)
def window_gradient(bar: Array, sums: Array, subject: Array, slopes: Array) -> Array:
    sums_bar = np.zeros(sums.shape)
    parts = (sums.shape[1] - len(bar)) // max(len(subject), 1)
    for r in range(len(sums)):
        for w in range(len(subject)):
            for group in range(len(bar) + w * parts, len(bar) + (w + 1) * parts):
                sums_bar[r, group] = bar[subject[w]] * slopes[r, group]
    return sums_bar


class WindowTerms(Kernel):
    function, gradient = staticmethod(window_terms), staticmethod(window_gradient)
    differentiable = 1, 1

    def shapes(self, *_: Any) -> Shapes:
        return [(None,), (None, None), (None, None)]

    def context(self, inputs: Variables, outputs: Variables) -> Variables:
        return [inputs[2], outputs[1]]
