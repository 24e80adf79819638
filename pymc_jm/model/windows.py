"""Events that are known only to lie in a window of time, perhaps with others competing there.

For event k, the window's probability is the integral over it of h_k(t) exp(-H(t)), where H sums every
rival's hazard from the window's start. Within each of its equal parts, the rivals' hazards are taken
as proportional. That is exact for one event, which needs only one part.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_jm.model.cohort import keys
from pymc_jm.model.follow_up import Spells
from pymc_jm.model.quadrature import cut

type Array = np.ndarray

PARTS = 4


class Windows:
    """Of rival events' spells. A part of a window is a group of its own, after each subject's."""

    def __init__(self, rivals: Sequence[Spells], subjects: int, refinement: int) -> None:
        vague = [own[own.happened & ~own.is_exact] for own in rivals]
        opens = np.concatenate(
            [keys(own.subject, own.stop if own.earliest is None else own.earliest) for own in vague]
        )
        order = np.argsort(opens)
        self.subject, start = opens.real[order].astype(np.int64), opens.imag[order]
        stop = np.concatenate([own.stop for own in vague])[order]
        parts = 1 if len(rivals) == 1 else PARTS * refinement
        self._edges = keys(self.subject[:, None], np.linspace(start, stop, parts + 1, axis=1))
        cause = np.repeat(np.arange(len(rivals)), [len(own.stop) for own in vague])[order]
        # (rival, window, part): 1 where that rival's event is in the window.
        self.is_cause = (
            np.repeat(cause[:, None] == np.arange(len(rivals))[:, None, None], parts, 2) * 1.0
        )
        self._subjects, self.groups = subjects, subjects + len(start) * parts

    def split(self, spells: Spells) -> tuple[Spells, Array]:
        """One rival's spells, cut at the parts' edges, and the group of each."""
        subject, starts, stops = spells.subject, self._edges[:, :-1].ravel(), self._edges[:, 1:].ravel()
        source, start, stop = cut(subject, spells.start, spells.stop, self._edges.ravel(), [])
        middle = keys(subject[source], (start + stop) / 2)
        part = np.searchsorted(stops, middle)
        is_inside = np.append(starts, np.inf)[part] < middle
        happened = spells.is_exact[source] & (stop == spells.stop[source])
        pieces = replace(spells[source], start=start, stop=stop, happened=happened, earliest=None)
        return pieces, np.where(is_inside, self._subjects + part, subject[source])


def part_probabilities(exposures: Sequence[Any], is_cause: Any) -> Any:
    """(window, part): that its event happens there. Each rival's exposures are a vector by part."""
    shaped = [own.reshape((is_cause.shape[1], is_cause.shape[2])) for own in exposures]
    total: Any = sum(shaped)
    if len(shaped) == 1:
        return -np.expm1(-total)
    share = sum(own * is_cause[k] for k, own in enumerate(shaped)) / (total + 1e-100)
    return np.exp(total - total.cumsum(axis=1)) * -np.expm1(-total) * share


def by_subject(terms: Any, subject: Any, subjects: Any) -> Any:
    if isinstance(terms, TensorVariable):
        return pt.zeros(subjects)[subject].inc(terms)
    return np.bincount(subject, terms, subjects)
