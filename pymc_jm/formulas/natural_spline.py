"""`ns()`, with the knots and columns that R's gives."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from formulaic import FactorValues
from numpy.typing import ArrayLike
from scipy.interpolate import BSpline, CubicSpline


def natural_spline(
    x: ArrayLike,
    df: int | None = None,
    knots: ArrayLike | None = None,
    *,
    boundary: Sequence[float] | None = None,
    include_intercept: bool = False,
    _state: dict[str, Any],
) -> FactorValues:
    """A natural spline is fixed by its values at its knots, so the state holds those."""
    if include_intercept:
        raise ValueError("`ns` takes no intercept of its own. Leave the formula's in.")
    x = np.asarray(x, float)
    if not _state:
        left, right = (x.min(), x.max()) if boundary is None else sorted(boundary)
        inner = _default_knots(x, df, left, right) if knots is None else np.sort(np.atleast_1d(knots))
        every = np.r_[left, inner, right].astype(float)
        if not (np.diff(every) > 0).all():
            raise ValueError(f"the knots must differ, and lie inside the boundary knots: {every}.")
        _state.update(knots=every.tolist(), values=_basis_at(every).tolist())
    spline = CubicSpline(_state["knots"], _state["values"], bc_type="natural")
    inside = x.clip(_state["knots"][0], _state["knots"][-1])
    matrix = spline(inside) + spline(inside, 1) * (x - inside)[:, None]
    columns = dict(enumerate(matrix.T, start=1))
    return FactorValues(columns, kind="numerical", format="{name}[{field}]", encoded=False)


def _default_knots(x: np.ndarray, df: int | None, left: float, right: float) -> np.ndarray:
    df = 1 if df is None else df
    if df % 1 or not 1 <= df <= len(x):
        raise ValueError("`df` must be a whole number, from 1 to the number of rows.")
    x = x[(x >= left) & (x <= right)]
    shares = np.arange(1, df) / df
    knots = np.quantile(x, shares)
    if len(inside := knots[(knots > left) & (knots < right)]):
        # R moves a knot on the boundary an eighth of the way to the next.
        knots[knots == left] += (inside[0] - left) / 8
        knots[knots == right] -= (right - inside[-1]) / 8
    if (np.diff(np.r_[left, knots, right]) > 0).all():
        return knots
    return np.quantile(np.unique(x), shares)


def _basis_at(knots: np.ndarray) -> np.ndarray:
    """Cubic B-splines less the first, rotated onto those with no curvature at either end."""
    splines = BSpline(np.pad(knots, 3, mode="edge"), np.eye(len(knots) + 2)[:, 1:], 3)
    rotation = np.linalg.qr(splines(knots[[0, -1]], 2).T, mode="complete").Q
    return splines(knots) @ rotation[:, 2:]
