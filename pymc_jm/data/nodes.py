"""Cutting intervals of time into panels, and Gaussian quadrature's nodes within them."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import roots_jacobi, roots_legendre

from pymc_jm.data.cohort import keys, ranges

type Array = np.ndarray


def cut(
    subject: Array, start: Array, stop: Array, breaks: Array, times: ArrayLike
) -> tuple[Array, Array, Array]:
    """Split intervals at the `breaks` (keys) of their subject, and at `times` for everyone.

    Returns each piece's interval, start and stop, in order. Empty intervals have no pieces.
    """
    index = np.arange(len(start))
    edges = [keys(index, start), keys(index, stop)]
    for points, lower, upper in [
        (np.unique(breaks), keys(subject, start), keys(subject, stop)),
        (1j * np.unique(np.asarray(times, float)), 1j * start, 1j * stop),
    ]:
        first = np.searchsorted(points, lower, side="right")
        inside, source = ranges(first, np.maximum(np.searchsorted(points, upper) - first, 0))
        edges.append(keys(source, points[inside].imag))
    ordered = np.unique(np.concatenate(edges))
    same = np.flatnonzero(np.diff(ordered.real) == 0)
    return ordered.real[same].astype(np.int64), ordered.imag[same], ordered.imag[same + 1]


def gauss_legendre(start: Array, stop: Array, count: int) -> tuple[Array, Array]:
    """Nodes and weights, each of shape (count, intervals)."""
    nodes, weights = roots_legendre(count)
    return _scaled(nodes, weights, start, stop)


def gauss_radau(start: Array, stop: Array, count: int) -> tuple[Array, Array]:
    """Likewise, but the last node is the interval's end."""
    inner, weights = roots_jacobi(count - 1, 1, 0)
    return _scaled(np.r_[inner, 1], np.r_[weights / (1 - inner), 2 / count**2], start, stop)


def _scaled(nodes: Array, weights: Array, start: Array, stop: Array) -> tuple[Array, Array]:
    half = (stop - start) / 2
    return start + half * (nodes[:, None] + 1), half * weights[:, None]
