"""Design matrices in the compact forms that the kernels read."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pymc_jm.ops.likelihood_kernels import NO_EFFECT

ONE = 0  # every parameter vector starts with the number 1


class Column(NamedTuple):
    """Adds theta[left] * theta[right] * values * b[subject, effect] to a linear predictor."""

    values: np.ndarray
    left: int
    right: int = ONE
    effect: int = NO_EFFECT


class LinearArrays(NamedTuple):
    """The arguments of the `Linear` kernel, after theta and b."""

    table: np.ndarray
    multipliers: np.ndarray
    owners: np.ndarray


def stacked(groups: Iterable[Iterable[Column]], owners: np.ndarray) -> LinearArrays:
    """For one sum of each group of columns."""
    placed = [(column, place) for place, group in enumerate(groups) for column in group]
    table = np.array([(*column[1:], place) for column, place in placed], dtype=np.int64)
    return LinearArrays(table, np.array([column.values.ravel() for column, _ in placed]), owners)


def factorise(
    columns: Iterable[Column], owners: np.ndarray, stretch: np.ndarray, nodes: int
) -> tuple[LinearArrays, list[np.ndarray]]:
    """Write (nodes, panels) columns as multiples, one per stretch, of a few shared functions of time.

    Any number of straight-line markers and covariates then cost the hazard only two bases, 1 and t.
    `owners` are the stretches', and `stretch` is each panel's.
    """

    def products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.bincount(stretch, np.einsum("kp,kp->p", left, right), owners.shape[1])

    bases, multipliers = [np.ones((nodes, len(stretch)))], []
    table: list[tuple] = []
    for values, *indices in columns:
        if not values.any() and table:
            continue
        tolerance = 1e-8 * np.abs(values).max(axis=0)
        for place, basis in enumerate([*bases, values]):  # noqa: B007
            multiplier = products(values, basis) / np.maximum(products(basis, basis), 1e-300)
            if (np.abs(values - multiplier[stretch] * basis) <= tolerance).all():
                break
        if place == len(bases):
            bases.append(values)
        table.append((*indices, place))
        multipliers.append(multiplier)
    order = np.argsort([row[-1] for row in table], kind="stable")
    arrays = np.array(table, dtype=np.int64)[order], np.array([multipliers[j] for j in order])
    return LinearArrays(*arrays, owners), bases


class Compressed(NamedTuple):
    """A subject's sum of squares is `residual` plus that of its column of (y - predictor)."""

    design: np.ndarray  # (rank * subjects, columns)
    subject: np.ndarray
    y: np.ndarray  # (rank, subjects)
    residual: np.ndarray
    visits: np.ndarray


def compress(design: np.ndarray, y: np.ndarray, subject: np.ndarray, subjects: int) -> Compressed:
    """Rotate each subject's rows into as few as its design's rank, so that visits cost nothing."""
    count = np.bincount(subject, minlength=subjects)
    first = np.cumsum(count) - count
    unit = np.where(design.any(axis=0), np.linalg.norm(design, axis=0), 1.0)
    most = np.clip(count.max(), 1, design.shape[1])
    short, short_y = np.zeros((most, subjects, design.shape[1])), np.zeros((most, subjects))
    residual, rank = np.zeros(subjects), 1
    for visits in np.unique(count[count > 0]):
        who = np.flatnonzero(count == visits)
        rows = first[who, None] + np.arange(visits)
        left, singular, _ = np.linalg.svd(design[rows] / unit, full_matrices=False)
        kept = singular > 1e-13 * singular[:, :1]
        left *= kept[:, None, :]
        rotated = left.mT @ y[rows, None]
        short[: left.shape[2], who] = (left.mT @ design[rows]).transpose(1, 0, 2)
        short_y[: left.shape[2], who] = rotated[..., 0].T
        residual[who] = ((y[rows, None] - left @ rotated) ** 2).sum(axis=(1, 2))
        rank = max(rank, kept.sum(axis=1).max())
    owner = np.tile(np.arange(subjects), rank)
    return Compressed(
        np.vstack(list(short[:rank])), owner, short_y[:rank], residual, count.astype(float)
    )
