"""Design matrices in the compact forms that the likelihood's Ops read."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt

from pymc_jm.ops.likelihood_kernels import NO_EFFECT, Linear

ONE = 0  # every parameter vector starts with the number 1


class Column(NamedTuple):
    """Adds theta[left] * theta[right] * values * b[subject, effect] to a linear predictor."""

    values: np.ndarray
    left: int
    right: int = ONE
    effect: int = NO_EFFECT


def stacked(groups: Iterable[Iterable[Column]], members: np.ndarray) -> dict[str, np.ndarray]:
    """The data of `linear_sums`, for one sum of each group of columns."""
    placed = [(column, place) for place, group in enumerate(groups) for column in group]
    table = np.array([(*column[1:], place) for column, place in placed], dtype=np.int64)
    multipliers = np.array([column.values for column, _ in placed])
    return {"table": table, "multipliers": multipliers, "members": members}


def linear_sums(parameters: Iterable[Any], b: Any, data: Mapping[str, Any], prefix: str = "") -> Any:
    """Of `stacked` columns, where theta is 1 and then the parameters. Graphs give a graph."""
    pieces = [np.ones(1), *parameters]
    if any(isinstance(piece, pt.TensorVariable) for piece in pieces):
        theta = pt.concatenate([pt.as_tensor(piece).ravel() for piece in pieces])
    else:
        theta = np.concatenate(pieces, axis=None)
    return Linear().apply(theta, b.T, *(data[prefix + f] for f in ("table", "multipliers", "members")))


def prefixed(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {prefix + field: array for field, array in arrays.items()}


def factorise(
    columns: Iterable[Column], members: np.ndarray, stretch: np.ndarray, nodes: int
) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """Write (nodes, panels) columns as multiples, one per stretch, of a few shared functions of time.

    Any number of straight-line markers and covariates then cost the hazard only two bases, 1 and t.
    `members` are the stretches', and `stretch` is each panel's.
    """

    def products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.bincount(stretch, np.einsum("kp,kp->p", left, right), members.shape[1])

    bases = [np.ones((nodes, len(stretch)))]
    by_basis: dict[int, list[Column]] = {}
    for column in columns:
        if not column.values.any() and by_basis:
            continue
        tolerance = 1e-8 * np.abs(column.values).max(axis=0)
        for place, basis in enumerate([*bases, column.values]):  # noqa: B007
            multiplier = products(column.values, basis) / np.maximum(products(basis, basis), 1e-300)
            if (np.abs(column.values - multiplier[stretch] * basis) <= tolerance).all():
                break
        if place == len(bases):
            bases.append(column.values)
        by_basis.setdefault(place, []).append(column._replace(values=multiplier))
    return stacked([by_basis.get(place, []) for place in range(len(bases))], members), bases


class Compressed(NamedTuple):
    """A subject's sum of squares is `residual` plus that of its column of (y - predictor)."""

    design: np.ndarray  # (rank * subjects, columns)
    subject: np.ndarray
    sums: dict[str, np.ndarray]  # y, as (rank, subjects); and each subject's residual and visits


def compress(design: np.ndarray, y: np.ndarray, subject: np.ndarray, subjects: int) -> Compressed:
    """Rotate each subject's rows into as few as its design's rank, so that visits cost nothing."""
    count = np.bincount(subject, minlength=subjects)
    first = np.cumsum(count) - count
    unit = np.sqrt(np.einsum("ij,ij->j", design, design))
    unit[unit == 0] = 1
    most = np.clip(count.max(), 1, design.shape[1])
    short, short_y = np.zeros((most, subjects, design.shape[1])), np.zeros((most, subjects))
    residual = np.zeros(subjects)
    rank = 1
    for visits in np.unique(count[count > 0]):
        who = np.flatnonzero(count == visits)
        rows = first[who, None] + np.arange(visits)
        own = design[rows]
        left, singular, _ = np.linalg.svd(own / unit, full_matrices=False)
        kept = singular > 1e-13 * singular[:, :1]
        left *= kept[:, None, :]
        rotated = left.mT @ y[rows, None]
        short[: left.shape[2], who] = (left.mT @ own).transpose(1, 0, 2)
        short_y[: left.shape[2], who] = rotated[..., 0].T
        residual[who] = ((y[rows, None] - left @ rotated) ** 2).sum(axis=(1, 2))
        rank = max(rank, kept.sum(axis=1).max())
    subject = np.tile(np.arange(subjects), rank)
    sums = {"y": short_y[:rank], "residual": residual, "visits": count.astype(float)}
    return Compressed(np.vstack(list(short[:rank])), subject, sums)
