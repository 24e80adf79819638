"""Time-dependent accuracy under censoring, for many resamples of the subjects at once.

`counts` is (resamples, subjects): how often each subject is in each resample.
"""

from typing import NamedTuple

import numpy as np

type Array = np.ndarray


class Outcomes(NamedTuple):
    """Of the subjects at risk at the landmark."""

    end: Array
    cause: Array  # the event's position, or -1 if censored

    def weights(self, counts: Array, horizons: Array) -> list[Array]:
        """Counts weighted by the inverse probability of not being censored before the outcome is known.

        An event comes before a censoring at the same time, so whoever is censored at a horizon is
        known to be event-free there.
        """
        times, group = np.unique(self.end, return_inverse=True)
        ended, censored = (_by_group(c, group) for c in (counts, counts * (self.cause < 0)))
        still_followed = ended[:, ::-1].cumsum(axis=1)[:, ::-1] - ended + censored
        staying = 1 - censored / np.maximum(still_followed, 1)
        before = np.c_[np.ones(len(counts)), staying.cumprod(axis=1)]  # just before each time
        inverse = 1 / np.where(before > 0, before, np.inf)
        own = inverse[:, group] * (self.cause >= 0)
        return [
            counts * np.where(self.end >= h, inverse[:, [np.searchsorted(times, h)]], own)
            for h in horizons
        ]

    def is_case(self, event: int, horizon: float) -> Array:
        return (self.cause == event) & (self.end <= horizon)


def _by_group(values: Array, group: Array) -> Array:
    """Sums of columns, for groups numbered from 0 with none empty."""
    order = np.argsort(group, kind="stable")
    return np.add.reduceat(
        values[:, order], np.searchsorted(group[order], np.arange(group.max() + 1)), axis=1
    )


def roc(weights: Array, is_case: Array, risk: Array) -> tuple[Array, Array, Array]:
    """Thresholds from high to low, and the false and true positive rates of risk >= each."""
    thresholds, group = np.unique(-risk, return_inverse=True)
    false, true = (_by_group(weights * chosen, group).cumsum(axis=1) for chosen in (~is_case, is_case))
    start = np.zeros((len(weights), 1))
    return (
        np.r_[np.inf, -thresholds],
        np.c_[start, false / false[:, -1:]],
        np.c_[start, true / true[:, -1:]],
    )


def auc(weights: Array, is_case: Array, risk: Array) -> Array:
    _, false, true = roc(weights, is_case, risk)
    return np.trapezoid(true, false)


def brier(weights: Array, is_case: Array, risk: Array) -> Array:
    return weights @ (is_case - risk) ** 2 / weights.sum(axis=1)


def observed_risk(weights: Array, is_case: Array) -> Array:
    return weights @ is_case / weights.sum(axis=1)
