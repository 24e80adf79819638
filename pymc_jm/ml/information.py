"""The observed information at an optimum, and what it shows to be wrong there."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from pymc_jm.ml.parameters import Objective

DIFFERENCE = 1e-2  # the length of a difference, in conditional standard errors
SINGULAR = 1e-6  # the least eigenvalue of the information, with its diagonal scaled to 1
MAX_SKEW = 6.0


class Information(NamedTuple):
    matrix: np.ndarray
    steps: np.ndarray
    at_boundary: np.ndarray  # coordinates along which the likelihood levels off instead of falling
    unidentified: np.ndarray  # coordinates that take part in a flat or rising direction

    @property
    def is_regular(self) -> np.ndarray:
        return ~self.at_boundary & ~self.unidentified

    @property
    def covariance(self) -> np.ndarray:
        """With the irregular coordinates held where they are."""
        regular, covariance = np.ix_(self.is_regular, self.is_regular), np.zeros_like(self.matrix)
        unit = np.outer(self.steps, self.steps)[regular]
        covariance[regular] = np.linalg.pinv(self.matrix[regular] * unit, hermitian=True) * unit
        return covariance


def curvature(objective: Objective, y: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Minus the Hessian, by central differences; and the mean of each pair's own gradient element."""
    up, down = (
        np.array([objective.evaluate(y + s).gradient for s in sign * np.diag(steps)]) for sign in (1, -1)
    )
    matrix = (down - up) / (2 * steps[:, None])
    return (matrix + matrix.T) / 2, np.diagonal(up + down) / 2


def observed_information(
    objective: Objective, y: np.ndarray, root: np.ndarray, penalty: np.ndarray
) -> Information:
    """`root` is a rough inverse curvature's, which sets the differences' lengths.

    `penalty` is the part of the curvature that comes from smoothing.
    """
    state = objective.evaluate(y)
    steps = DIFFERENCE / np.linalg.norm(np.linalg.inv(root), axis=0)
    matrix, middle = curvature(objective, y, steps)
    diagonal = np.diagonal(matrix)
    # The third derivative, in standard errors. It is huge on the way to a boundary at infinity.
    skew = np.abs(2 * (middle - state.gradient) / steps**2) / np.abs(diagonal) ** 1.5
    is_flat = objective.is_logarithmic & ~(diagonal > 1 / MAX_SKEW**2)
    at_boundary = is_flat | (skew > MAX_SKEW)
    unidentified = ~at_boundary & ~(diagonal > 0)
    inside = ~at_boundary & ~unidentified
    block, matrix = np.ix_(inside, inside), np.nan_to_num(matrix)
    if inside.any():
        unidentified[inside] = _in_flat_direction(matrix[block], penalty[block])
    return Information(matrix, steps, at_boundary, unidentified)


def _in_flat_direction(matrix: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """A stiff penalty swells the diagonal, so flatness is judged by the likelihood's own part of it."""
    unit = np.diagonal(matrix) ** -0.5
    matrix, penalty = (m * np.outer(unit, unit) for m in (matrix, penalty))
    values, vectors = eigh(matrix, penalty + np.diag((1 - np.diagonal(penalty)).clip(1e-9)))
    flat = vectors[:, values < SINGULAR]
    return (np.abs(flat) > 0.05 * np.linalg.norm(flat, axis=0)).any(axis=1)
