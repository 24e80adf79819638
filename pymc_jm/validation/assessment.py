"""Predicted risks beside what happened: scores, ROC curves and calibration, with intervals."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from pymc_jm.errors import DataError
from pymc_jm.prediction.histories import per_subject
from pymc_jm.reports import plots
from pymc_jm.reports.summary import check_probability
from pymc_jm.validation import accuracy
from pymc_jm.validation.accuracy import Outcomes

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

RESAMPLES = 1000
CALIBRATION_ERRORS = "mean", "median", "90th_centile"
CURVE_POINTS = 1000  # at most, of the subjects' risks, at which a calibration curve is read


def _percentile_limits(resampled: np.ndarray, ci_prob: float) -> np.ndarray:
    """A resample without a value could lie in either tail, so it counts against both limits."""
    tail, is_missing = 0.5 - ci_prob / 2, np.isnan(resampled)
    lower = np.quantile(np.where(is_missing, -np.inf, resampled), tail, axis=1)
    upper = np.quantile(np.where(is_missing, np.inf, resampled), 1 - tail, axis=1)
    return np.where(np.isfinite(lower + upper), [lower, upper], np.nan).T


def _error_sizes(errors: np.ndarray) -> np.ndarray:
    """(metric, resample), from (resample, point) errors."""
    sizes = np.abs(errors)
    return np.array([sizes.mean(axis=1), *np.quantile(sizes, [0.5, 0.9], axis=1)])


def check_paired(first: Assessment, second: Assessment) -> None:
    ours, theirs = ((a.ids, a.events, a.times[[0, -1]], *a.outcomes) for a in (first, second))
    if not all(map(np.array_equal, ours, theirs)):
        raise DataError("A paired comparison needs the same subjects, events, landmark and horizon.")


@dataclass(frozen=True, eq=False)
class Assessment:
    """Risks from one landmark for the subjects then at risk, and their outcomes.

    Intervals come from a bootstrap of those subjects, censoring weights included. They
    hold the fitted model fixed. An estimate or a limit that the data do not give is NaN.

    Attributes
    ----------
    validation
        "apparent", "external" or "cross-validated"; or "not stated", for risks given to `jm.assess`.
    overlap
        How many of the subjects were among those fitted by the model that predicted for them, if
        that is known.
    """

    ids: pd.Index
    outcomes: Outcomes
    events: list[str]
    times: np.ndarray  # the landmark, then equal steps to the horizon
    risks: np.ndarray  # (subject, event, time after the landmark)
    validation: str
    overlap: int | None = 0

    @classmethod
    def pooled(cls, folds: Sequence[Self]) -> Self:
        """One assessment from those of separate sets of subjects.

        Parameters
        ----------
        folds
            With the same events, landmark and horizon.

        Returns
        -------
        Assessment
            Labelled "cross-validated".
        """
        ids = folds[0].ids.append([fold.ids for fold in folds[1:]])
        order = ids.argsort()
        outcomes = Outcomes(
            *(np.concatenate(part)[order] for part in zip(*(f.outcomes for f in folds), strict=True))
        )
        risks = np.concatenate([fold.risks for fold in folds])[order]
        return cls(ids[order], outcomes, folds[0].events, folds[0].times, risks, "cross-validated")

    @property
    def risk(self) -> pd.DataFrame:
        """Each subject's posterior mean risk of each event by the horizon."""
        return pd.DataFrame(self.risks[..., -1], self.ids, self.events)

    def _resampled(
        self, statistics: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """A column of estimates, and one for each resample. `statistics` gives a row for each."""
        self.outcomes.require_follow_up(self.times[-1])
        count, rng = len(self.ids), np.random.default_rng(0)
        size = int(np.clip(1_000_000 // count, 1, RESAMPLES))

        def resamples() -> np.ndarray:
            drawn = rng.integers(count, size=(size, count)) + count * np.arange(size)[:, None]
            return np.bincount(drawn.ravel(), minlength=size * count).reshape(size, count).astype(float)

        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # no cases give NaN
            estimates = statistics(np.ones((1, count)))
            return estimates, np.hstack([statistics(resamples()) for _ in range(0, RESAMPLES, size)])

    def _bootstrap(self, statistics: Callable[[np.ndarray], np.ndarray], ci_prob: float) -> np.ndarray:
        """Columns of estimates, lower and upper limits."""
        check_probability(ci_prob)
        estimates, resampled = self._resampled(statistics)
        with np.errstate(invalid="ignore"):
            limits = _percentile_limits(resampled, ci_prob)
        return np.c_[estimates, np.where(np.isnan(estimates), np.nan, limits)]

    def _metrics(
        self, counts: np.ndarray, weights: list[np.ndarray], risks: np.ndarray
    ) -> Iterator[tuple]:
        """(metric, event, values) for risks at every time, or for a score at the horizon alone."""
        for k, event in enumerate(self.events):
            risk, is_case = risks[:, k], [self.outcomes.is_case(k, t) for t in self.times[1:]]
            yield "auc", event, accuracy.auc(weights[-1], is_case[-1], risk[:, -1])
            if risk.min() >= 0 and risk.max() <= 1:
                yield "brier", event, accuracy.brier(weights[-1], is_case[-1], risk[:, -1])
                yield "log_score", event, accuracy.log_score(weights[-1], is_case[-1], risk[:, -1])
                observed = accuracy.observed_risk(weights[-1], is_case[-1])
                yield "observed_over_expected", event, observed / (counts @ risk[:, -1] / len(risk))
            if risk.shape[1] == len(weights) > 1:
                curve = [np.zeros(len(counts)), *map(accuracy.brier, weights, is_case, risk.T)]
                yield "integrated_brier", event, np.trapezoid(curve, dx=1 / len(weights), axis=0)

    def _rival(self, against: Any) -> np.ndarray:
        if isinstance(against, Assessment):
            check_paired(self, against)
            return against.risks
        columns = [
            against.get(event) if isinstance(against, pd.DataFrame) else against for event in self.events
        ]
        scores = np.stack([per_subject(column, self.ids, "`against`") for column in columns], axis=1)
        if scores.dtype.kind not in "biuf" or not np.isfinite(scores).all():
            raise DataError("`against` must hold finite numbers, higher for higher risk.")
        return scores[..., None].astype(float)

    def score(self, against: Any = None, ci_prob: float = 0.95) -> pd.DataFrame:
        """AUC, Brier, integrated Brier and log scores, and observed over expected risk, by event.

        Parameters
        ----------
        against
            Another model's `Assessment`, or any risk score: a Series by subject id, or a DataFrame
            with a column per event. Adds rows of paired differences, this model less the other.
        ci_prob
            The probability of each interval.

        Returns
        -------
        pandas.DataFrame
            Indexed by metric and event: the `estimate`, its `lower` and `upper` limits, the numbers
            `at_risk` and of `events`, and the `validation` and `overlap`.

        Raises
        ------
        DataError
            If nobody is still followed at the horizon, or `against` is not of the same subjects.
        """
        rival = None if against is None else self._rival(against)
        labels: list[tuple[str, str]] = []

        def statistics(counts: np.ndarray) -> np.ndarray:
            weights = self.outcomes.weights(counts, self.times[1:])
            rows = {(m, e): v for m, e, v in self._metrics(counts, weights, self.risks)}
            if rival is not None:
                rows |= {
                    (f"{m}_difference", e): rows[m, e] - v
                    for m, e, v in self._metrics(counts, weights, rival)
                }
            labels[:] = rows
            return np.array(list(rows.values()))

        table = pd.DataFrame(
            self._bootstrap(statistics, ci_prob), columns=["estimate", "lower", "upper"]
        )
        table.index = pd.MultiIndex.from_tuples(labels, names=["metric", "event"])
        # An AUC's percentiles lean towards 1 and cover too rarely. Centre them on the logit scale.
        inside = (
            table.index.isin(["auc"], level="metric") & table.gt(0).all(axis=1) & table.lt(1).all(axis=1)
        )
        middle, lower, upper = logit(table[inside].to_numpy().T)
        table.loc[inside, ["lower", "upper"]] = expit(middle + np.outer([-0.5, 0.5], upper - lower)).T
        cases = [
            self.outcomes.is_case(self.events.index(event), self.times[-1]).sum() for _, event in labels
        ]
        table = table.assign(at_risk=len(self.ids), events=cases)
        return table.assign(validation=self.validation, overlap=self.overlap).sort_index()

    def roc(self) -> pd.DataFrame:
        """False and true positive rates of calling a risk at or above each threshold a case.

        Returns
        -------
        pandas.DataFrame
            Indexed by event and point: `threshold`, `false_positive_rate` and `true_positive_rate`.

        Raises
        ------
        DataError
            If nobody is still followed at the horizon.
        """
        self.outcomes.require_follow_up(self.times[-1])
        (weights,), curves = self.outcomes.weights(np.ones((1, len(self.ids))), self.times[-1:]), {}
        for k, event in enumerate(self.events):
            is_case = self.outcomes.is_case(k, self.times[-1])
            threshold, false, true = accuracy.roc(weights, is_case, self.risks[:, k, -1])
            columns = {
                "threshold": threshold,
                "false_positive_rate": false[0],
                "true_positive_rate": true[0],
            }
            curves[event] = pd.DataFrame(columns)
        return pd.concat(curves, names=["event", "point"])

    def calibration(self, groups: int = 5, ci_prob: float = 0.95) -> pd.DataFrame:
        """Mean predicted and observed risk in groups of equal size, from low risk to high.

        Parameters
        ----------
        groups
            How many groups of equal size, from low risk to high.
        ci_prob
            The probability of each interval.

        Returns
        -------
        pandas.DataFrame
            Indexed by event and group: `predicted`, `observed` with its `lower` and `upper` limits, and
            `subjects`. The observed risk is NaN in a group whose follow-up stops short of the horizon.

        Raises
        ------
        DataError
            If nobody is still followed at the horizon, or there are more groups than subjects.
        """
        if not 1 <= groups <= len(self.ids):
            raise DataError(f"`groups` must be from 1 to the {len(self.ids)} subjects at risk.")
        tables = {}
        for k, event in enumerate(self.events):
            risk = self.risks[:, k, -1]
            members = np.array_split(np.argsort(risk), groups)
            observed = self._bootstrap(partial(self._observed_risks, k, members), ci_prob)
            table = pd.DataFrame(observed, columns=["observed", "lower", "upper"])
            table.insert(0, "predicted", [risk[m].mean() for m in members])
            tables[event] = table.assign(subjects=[len(m) for m in members])
        return pd.concat(tables, names=["event", "group"])

    def _observed_risks(self, event: int, groups: list[np.ndarray], counts: np.ndarray) -> np.ndarray:
        """Each group has its own censoring curve, as censoring may differ with risk."""
        risks = []
        for members in groups:
            own = Outcomes(self.outcomes.end[members], self.outcomes.cause[members])
            (weights,) = own.weights(counts[:, members], self.times[-1:])
            risks.append(accuracy.observed_risk(weights, own.is_case(event, self.times[-1])))
        return np.array(risks)

    def _calibration_curve(self, event: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Evenly spaced quantiles of the risks; the curve there; and (point, resample) curves."""
        risk, is_case = self.risks[:, event, -1], self.outcomes.is_case(event, self.times[-1])
        count = min(len(risk), CURVE_POINTS)
        at = np.sort(risk)[((np.arange(count) + 0.5) * len(risk) / count).astype(int)]

        def curves(counts: np.ndarray) -> np.ndarray:
            (weights,) = self.outcomes.weights(counts, self.times[-1:])
            return accuracy.calibration_curves(weights, is_case, risk, at).T

        curve, resampled = self._resampled(curves)
        return at, curve[:, 0], resampled

    def calibration_error(self, ci_prob: float = 0.95) -> pd.DataFrame:
        """The mean, median and 90th centile, over subjects, of the gap from predicted to observed risk.

        These are also known as ICI, E50 and E90. The observed risk is a smooth curve of the predicted
        one. Noise alone opens a gap, so the data show miscalibration only if `lower` is above 0.

        Parameters
        ----------
        ci_prob
            Of the interval: the estimate, less and plus that quantile of the same metric of the gap
            between the curve and its resamples.

        Returns
        -------
        pandas.DataFrame
            Indexed by metric ("mean", "median", "90th_centile") and event: the `estimate`, and its
            `lower` and `upper` limits.

        Raises
        ------
        DataError
            If nobody is still followed at the horizon.
        """
        check_probability(ci_prob)
        rows: dict[tuple[str, str], np.ndarray] = {}
        for k, event in enumerate(self.events):
            at, curve, resampled = self._calibration_curve(k)
            estimates = _error_sizes((curve - at)[None])[:, 0]
            # A resample without a value could be any distance away.
            noise = np.nan_to_num(_error_sizes(resampled.T - curve), nan=np.inf)
            margins = np.quantile(noise, ci_prob, axis=1, method="higher")
            margins[np.isinf(margins)] = np.nan
            found = np.c_[estimates, estimates - margins, estimates + margins].clip(0, 1)
            rows |= {(m, event): own for m, own in zip(CALIBRATION_ERRORS, found, strict=True)}
        table = pd.DataFrame(rows, ["estimate", "lower", "upper"]).T
        return table.rename_axis(["metric", "event"]).sort_index()

    def _title(self) -> str:
        return f"from {self.times[0]:g} to {self.times[-1]:g}, {self.validation}"

    def plot_roc(self, **figure_kwargs: Any) -> PlotCollection:
        """Plot `roc`.

        Parameters
        ----------
        **figure_kwargs
            For Matplotlib's figure, such as `figsize`.

        Returns
        -------
        arviz_plots.PlotCollection
            On Matplotlib, with a panel for each event.
        """
        return plots.plot_roc(self.roc(), self.score().loc["auc"], self._title(), figure_kwargs)

    def plot_calibration(self, groups: int = 5, **figure_kwargs: Any) -> PlotCollection:
        """Plot `calibration`.

        Parameters
        ----------
        groups
            How many groups of equal size, from low risk to high.
        **figure_kwargs
            For Matplotlib's figure, such as `figsize`.

        Returns
        -------
        arviz_plots.PlotCollection
            On Matplotlib, with a panel for each event.
        """
        return plots.plot_calibration(self.calibration(groups), self._title(), figure_kwargs)
