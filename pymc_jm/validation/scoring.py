"""Setting risks beside outcomes: risks from any source, or a built model's own."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pymc_jm.data.process import entry_times
from pymc_jm.errors import DataError
from pymc_jm.model.specification import Specification
from pymc_jm.prediction.dynamic import check_window, checked_window, mean_risk
from pymc_jm.prediction.histories import NewTables, per_subject
from pymc_jm.prediction.predictor import Predictor
from pymc_jm.validation.accuracy import Outcomes
from pymc_jm.validation.assessment import Assessment
from pymc_jm.validation.overlap import was_fitted

HORIZONS = 10  # for the integrated Brier score


def assess(
    risk: pd.Series | pd.DataFrame,
    *,
    end: pd.Series,
    happened: pd.Series | pd.DataFrame,
    landmark: float,
    horizon: float,
) -> Assessment:
    """Set risks from any source beside what happened, for the AUC, Brier score and calibration.

    Parameters
    ----------
    risk
        By subject id, the probability of the event by the horizon, given no event by the landmark.
        For competing events, a DataFrame with a column for each event that is to be scored.
    end
        By subject id, when follow-up ended. Those followed past the landmark are scored, so leave out
        any who entered after it.
    happened
        By subject id, whether follow-up ended in the event. For competing events, a DataFrame with a
        column for every one.
    landmark, horizon
        Both count from the time origin.

    Returns
    -------
    Assessment
        The risks and outcomes, with methods for scores, ROC curves and calibration.

    Raises
    ------
    DataError
        If a subject at risk lacks a value, a risk is no probability, or nobody is at risk.
    """
    check_window(landmark, horizon)
    if not (isinstance(end, pd.Series) and end.index.is_unique):
        raise DataError("`end` must be a Series with one time for each subject id.")
    times = _numbers(end, end.index, "`end`")
    ids = end.index[times > landmark].sort_values()
    if not len(ids):
        raise DataError(f"Nobody is at risk at the landmark, {landmark:g}.")
    risk_of, happened_of = (
        dict(given.items()) if isinstance(given, pd.DataFrame) else {"event": given}
        for given in (risk, happened)
    )
    if not risk_of or not risk_of.keys() <= happened_of.keys():
        raise DataError(
            "Give `risk` and `happened` as two Series, or as DataFrames that name the events."
        )
    risks = np.column_stack([_numbers(own, ids, "`risk`") for own in risk_of.values()])
    _refuse(((risks < 0) | (risks > 1)).any(axis=1), ids, "`risk` must be a probability")
    events = dict.fromkeys([*risk_of, *happened_of])
    flags = np.column_stack([_numbers(happened_of[event], ids, "`happened`") for event in events])
    is_wrong = ~np.isin(flags, (0, 1)).all(axis=1) | (flags.sum(axis=1) > 1)
    _refuse(is_wrong, ids, "`happened` must be true or false, and true of one event at most")
    outcomes = Outcomes(
        _numbers(end, ids, "`end`"), np.where(flags.any(axis=1), flags.argmax(axis=1), -1)
    )
    window = np.array([landmark, horizon], float)
    return Assessment(ids, outcomes, list(risk_of), window, risks[..., None], "not stated", None)


def _numbers(given: Any, ids: pd.Index, what: str) -> np.ndarray:
    values = pd.to_numeric(per_subject(given, ids, what), errors="coerce").astype(float)
    _refuse(~np.isfinite(values), ids, f"{what} must hold finite numbers")
    return values


def _refuse(is_wrong: np.ndarray, ids: pd.Index, rule: str) -> None:
    if is_wrong.any():
        raise DataError(
            f"{rule}. Correct {is_wrong.sum()} subjects, such as {ids[is_wrong].tolist()[:5]}."
        )


def scored_times(spec: Specification, landmark: float, horizon: float) -> np.ndarray:
    """The landmark, then equal steps to the horizon.

    Grouped times say who has had an event only at their dates, so scores move back to those.
    """
    if spec.process.interval_censored:
        raise DataError(
            "A score needs event times, and interval censoring leaves them unknown. Compare such "
            "models by `compute_log_likelihood(idata, part='event')`."
        )
    if not spec.process.endings:
        raise DataError(
            "Scores are of the risk of an event that ends follow-up, and this model has none."
        )
    times = np.linspace(*checked_window(spec, landmark, horizon), HORIZONS + 1)
    times = np.minimum(spec.grouping.known_until(times), spec.cohort.last)
    if times[-1] <= times[0]:
        raise DataError(
            f"Event times are grouped on dates, and none lies between {landmark:g} and {horizon:g}. "
            "Choose a later `horizon`."
        )
    return times


def assess_model(
    predictor: Predictor, tables: NewTables | None, landmark: float, horizon: float
) -> Assessment:
    spec = predictor.spec
    times = scored_times(spec, landmark, horizon)
    ids = tables.ids if tables else spec.ids
    spells, end = tables.outcomes() if tables else (spec.spells, spec.cohort.end)
    at_risk = np.flatnonzero((entry_times(spells, len(ids)) <= times[0]) & (end > times[0]))
    if not len(at_risk):
        raise DataError(f"Nobody is at risk at the landmark, {times[0]:g}.")
    known = predictor.known(tables, times[0], at_risk)
    risks = mean_risk(predictor, known, times)
    outcomes = Outcomes(end[at_risk], spec.process.causes(spells, len(ids))[at_risk])
    assessment = partial(Assessment, ids[at_risk], outcomes, spec.process.endings, times, risks)
    if spec.cohort.is_outline:  # an export cannot tell who was fitted
        return assessment("not stated", None)
    overlap = len(at_risk)
    if tables:
        overlap = int(
            was_fitted(spec, known.cohort.subjects, tables.raw.get("visits"), end[at_risk]).sum()
        )
    return assessment("apparent" if overlap > len(at_risk) / 4 else "external", overlap)
