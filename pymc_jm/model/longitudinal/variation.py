"""How much subjects' trajectories differ, roughly, so that a prior can be weak on that scale."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_jm.data.design import whitening

type Array = np.ndarray

# EM shrinks a variance that the data cannot see like 1 / k in k steps. Stopping at this change keeps
# it near a tenth of one subject's sampling variance, where a scale of 0 would give no prior at all.
SETTLED = 0.1
MAX_STEPS = 100


class Variation(NamedTuple):
    beta: Array
    covariance: Array  # of the random effects
    sigma: float
    residuals: Array


def rough_variation(x: Array, z: Array, subject: Array, y: Array) -> Variation:
    """A few steps of EM for the linear mixed model (Laird and Ware, 1982). Rows are by subject."""
    x_axes, z_axes = whitening(x), whitening(z)
    x, z = x @ x_axes, z @ z_axes
    least_squares = x.T @ y / len(y)
    columns = np.c_[x, y - x @ least_squares]
    subject = np.cumsum(np.diff(subject, prepend=subject[0]) != 0)
    by_subject = [sparse.csr_array((own, (subject, np.arange(len(y))))) for own in z.T]
    z_z, z_columns = (np.stack([sums @ rows for sums in by_subject], axis=1) for rows in (z, columns))
    products = columns.T @ columns

    floor = 1e-12 * (y.var() or 1)
    noise = max(columns[:, -1].var() / 2, floor)
    covariance, identity = noise * np.eye(z.shape[1]), np.eye(z.shape[1])
    for _ in range(MAX_STEPS):
        before = np.r_[noise, np.diagonal(covariance)]
        inverse = np.linalg.inv(z_z + noise * np.linalg.inv(covariance))
        shrunk = inverse @ z_columns
        weighted = products - np.tensordot(z_columns, shrunk, ([0, 1], [0, 1]))
        beta = np.linalg.lstsq(weighted[:-1, :-1], weighted[:-1, -1])[0]
        b = shrunk @ np.r_[-beta, 1]
        residuals = columns @ np.r_[-beta, 1] - np.einsum("ij,ij->i", z, b[subject])
        covariance = b.T @ b / len(b) + noise * inverse.mean(axis=0) + floor * identity
        noise = (residuals @ residuals + noise * np.vdot(inverse, z_z)) / len(y) + floor
        if np.abs(np.log(np.r_[noise, np.diagonal(covariance)] / before)).max() < SETTLED:
            break
    covariance = z_axes @ covariance @ z_axes.T
    return Variation(x_axes @ (least_squares + beta), covariance, np.sqrt(noise), residuals)


def about_lines(time: Array, subject: Array, y: Array) -> Variation:
    """The same, if each subject follows a straight line."""
    if not len(y):  # an outline has no priors to scale
        return Variation(np.zeros(2), np.eye(2), 1.0, y)
    lines = np.vander(time, 2 if np.ptp(time) else 1, increasing=True)
    return rough_variation(lines, lines, subject, y)
