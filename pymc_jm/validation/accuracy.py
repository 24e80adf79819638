"""Time-dependent accuracy under censoring, for many resamples of the subjects at once.

`counts` is (resamples, subjects): how often each subject is in each resample.
"""

from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicSpline

from pymc_jm.errors import DataError

type Array = np.ndarray

# A Kaplan-Meier curve drops to 0 whenever the last subject happens to have an event. It takes a run
# of events after the last censoring to show that the censored would have had theirs too.
CLOSING_EVENTS = 5


class Outcomes(NamedTuple):
    """Of the subjects at risk at the landmark."""

    end: Array
    cause: Array  # the event's position, or -1 if censored

    def weights(self, counts: Array, horizons: Array) -> list[Array]:
        """Counts weighted by the inverse probability of not being censored before the outcome is known.

        An event comes before a censoring at the same time, so whoever is censored at a horizon is
        known to be event-free there. A resample that says nothing about a horizon has NaN weights.
        """
        times, group = np.unique(self.end, return_inverse=True)
        ended, censored = (_by_group(c, group) for c in (counts, counts * (self.cause < 0)))
        later = ended[:, ::-1].cumsum(axis=1)[:, ::-1] - ended
        staying = 1 - censored / np.maximum(later + censored, 1)
        before = np.c_[np.ones(len(counts)), staying.cumprod(axis=1)]  # just before each time
        inverse = 1 / np.where(before > 0, before, np.inf)
        own = inverse[:, group] * (self.cause >= 0)
        is_complete = ((censored == 0) | (later >= CLOSING_EVENTS)).all(axis=1)

        def at(horizon: float) -> Array:
            is_left = (self.end > horizon) | (self.end == horizon) & (self.cause < 0)
            is_known = is_complete | (counts @ is_left > 0)
            weights = np.where(self.end >= horizon, inverse[:, [np.searchsorted(times, horizon)]], own)
            return np.where(is_known[:, None], counts * weights, np.nan)

        return [at(horizon) for horizon in horizons]

    def require_follow_up(self, horizon: float) -> None:
        """Refuse a horizon at which the risk cannot be estimated."""
        if np.isfinite(self.weights(np.ones((1, len(self.end))), np.array([horizon]))).all():
            return
        last = float(self.end.max())
        latest = f"{last}" if (self.cause[self.end == last] < 0).any() else f"just before {last}"
        raise DataError(
            f"Nobody is still followed at the horizon, {horizon:g}, so the risk by then cannot be "
            f"estimated. The latest usable horizon is {latest}."
        )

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
    false, true = (np.c_[np.zeros(len(weights)), total] for total in (false, true))
    with np.errstate(invalid="ignore"):  # a rate among no cases, or no controls, is NaN
        return np.r_[np.inf, -thresholds], false / false[:, -1:], true / true[:, -1:]


def auc(weights: Array, is_case: Array, risk: Array) -> Array:
    _, false, true = roc(weights, is_case, risk)
    return np.trapezoid(true, false)


def brier(weights: Array, is_case: Array, risk: Array) -> Array:
    return weights @ (is_case - risk) ** 2 / weights.sum(axis=1)


def log_loss(is_case: Array, risk: Array) -> Array:
    """Minus the log of the chance given to what happened. Ruling that out costs 36, not infinity."""
    return -np.log(np.where(is_case, risk, 1 - risk).clip(np.finfo(float).eps))


def log_score(weights: Array, is_case: Array, risk: Array) -> Array:
    return weights @ log_loss(is_case, risk) / weights.sum(axis=1)


def calibration_curves(weights: Array, is_case: Array, risk: Array, at: Array) -> Array:
    """(resample, point): the observed risk at some predicted risks, by weighted least squares.

    The curve is a natural cubic spline, with Harrell's four knots. It holds the identity, so a
    calibrated model is not smoothed into error.
    """
    knots = np.unique(np.quantile(risk, [0.05, 0.35, 0.65, 0.95], method="nearest"))

    def basis(x: Array) -> Array:
        if len(knots) == 1:
            return np.ones((len(x), 1))
        spline = CubicSpline(knots, np.eye(len(knots)), bc_type="natural")
        inside = x.clip(knots[0], knots[-1])
        return spline(inside) + spline(inside, 1) * (x - inside)[:, None]

    x, known = basis(risk), np.nan_to_num(weights)
    products = known @ (x[:, :, None] * x[:, None, :]).reshape(len(x), -1)
    inverse = np.linalg.pinv(products.reshape(len(weights), len(knots), -1), hermitian=True)
    heights = (inverse @ ((weights * is_case) @ x)[..., None])[..., 0]
    return (heights @ basis(at).T).clip(0, 1)


def observed_risk(weights: Array, is_case: Array) -> Array:
    return weights @ is_case / weights.sum(axis=1)
