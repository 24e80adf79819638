"""The weighted mean of several models' risks that predicts best (Yao and others, 2018)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from pymc_jm.errors import DataError
from pymc_jm.formulas.options import check_choice
from pymc_jm.validation.accuracy import log_loss
from pymc_jm.validation.assessment import Assessment, check_paired

type Array = np.ndarray

FOLDS = 10
LOSSES = {"brier": lambda is_case, risk: (is_case - risk) ** 2, "log_score": log_loss}


@dataclass(frozen=True, eq=False)
class Stack:
    """Weights for several models' risks.

    Attributes
    ----------
    weights
        By model. They are at least 0, and sum to 1.
    assessment
        Of the stacked risks. Each tenth of the subjects gets weights chosen on the rest, so its scores
        are not flattered by that choice.
    """

    weights: pd.Series
    assessment: Assessment

    def combine(self, risks: Mapping[str, Any]) -> Any:
        """The stacked risk of new subjects.

        Parameters
        ----------
        risks
            By model: `predict_event(...)["risk"]`, or mean risks as numbers or in pandas.

        Returns
        -------
        xarray.DataArray or as given
            The weighted mean of the posterior mean risks, so without chain and draw.

        Raises
        ------
        DataError
            If the models are not those that were stacked, or their subjects or times differ.
        """
        if not isinstance(risks, Mapping) or set(risks) != set(self.weights.index):
            raise DataError(
                f"`risks` must be a dict with one for each of {self.weights.index.tolist()}."
            )
        means = {
            name: risk.mean(("chain", "draw")) if "draw" in getattr(risk, "dims", ()) else risk
            for name, risk in risks.items()
        }
        total = sum(weight * means[str(name)] for name, weight in self.weights.items())
        if any(np.shape(own) != np.shape(total) for own in means.values()):
            raise DataError("The models' risks must be of the same subjects, events and times.")
        return total


def stack(assessments: Mapping[str, Assessment], metric: str = "brier") -> Stack:
    """Weigh several models by how well the weighted mean of their held-out risks predicts.

    Parameters
    ----------
    assessments
        By model name, from `cross_validate`, or from `assess` on other subjects than the fitted ones.
        They need the same subjects, events, landmark and horizon.
    metric
        "brier" or "log_score": the score at the horizon to minimise, summed over competing events.

    Returns
    -------
    Stack
        The models' weights, and an assessment of the stacked risks.

    Raises
    ------
    DataError
        If the assessments are not of the same task, or one is of its own fitted subjects.

    Examples
    --------
    >>> by_age = {"death": "Surv(years, status == 'dead') ~ age"}
    >>> rival = jm.JointModel(events=by_age, subjects=subjects, subject="id")
    >>> task = {"landmark": 5, "horizon": 8, "folds": 2}
    >>> stacked = jm.stack({"joint": model.cross_validate(**task), "age": rival.cross_validate(**task)})
    """
    check_choice("`metric`", metric, LOSSES)
    given = list(assessments.values()) if isinstance(assessments, Mapping) else []
    if len(given) < 2 or not all(isinstance(own, Assessment) for own in given):
        raise DataError("`assessments` must be a dict from two or more models' names to assessments.")
    if apparent := [name for name, own in assessments.items() if own.validation == "apparent"]:
        raise DataError(
            f"The risks of {apparent} are of their own fitted subjects, so the model that overfits most "
            "would win. Use `cross_validate`."
        )
    first = given[0]
    for other in given[1:]:
        check_paired(first, other)
    # Risks from another source are known at the horizon alone.
    steps = slice(None) if len({own.risks.shape for own in given}) == 1 else slice(-1, None)
    risks = np.stack([own.risks[..., steps] for own in given], axis=-1)
    outcomes, horizon, count = first.outcomes, first.times[-1], len(first.ids)
    outcomes.require_follow_up(horizon)
    known = outcomes.weights(np.ones((1, count)), first.times[-1:])[0][0]
    is_case = np.column_stack([outcomes.is_case(k, horizon) for k in range(len(first.events))])

    # Dealing out subjects in order of outcome balances the folds.
    fold = np.argsort(np.lexsort((outcomes.end, outcomes.cause))) % FOLDS
    stacked = np.empty(risks.shape[:-1])
    for k in range(FOLDS):
        shares = _best_shares(metric, known * (fold != k), is_case, risks[:, :, -1])
        stacked[fold == k] = (risks[fold == k] @ shares).clip(0, 1)
    shares = _best_shares(metric, known, is_case, risks[:, :, -1])
    kinds = {own.validation for own in given}
    assessment = replace(
        first,
        times=first.times if steps == slice(None) else first.times[[0, -1]],
        risks=stacked,
        validation="not stated" if "not stated" in kinds else "cross-validated",
        overlap=None if "not stated" in kinds else max(own.overlap or 0 for own in given),
    )
    return Stack(pd.Series(shares, list(assessments), name="weight"), assessment)


def _best_shares(metric: str, weights: Array, is_case: Array, risks: Array) -> Array:
    """`risks` is (subject, event, model), and `weights` allow for censoring."""

    def loss(shares: Array) -> float:
        return weights @ LOSSES[metric](is_case, risks @ shares).sum(axis=1)

    even = np.full(risks.shape[-1], 1 / risks.shape[-1])
    unit = loss(even) or 1.0
    found = minimize(
        lambda shares: loss(shares) / unit,
        even,
        method="SLSQP",
        bounds=[(0, 1)] * len(even),
        constraints={"type": "eq", "fun": lambda shares: shares.sum() - 1},
        options={"ftol": 1e-12},
    )
    shares = found.x.clip(0)
    return shares / shares.sum()
