"""Summaries of the data that need no model, to set beside one."""

import numpy as np
import pandas as pd
from scipy import stats

type Array = np.ndarray

MAX_BINS, MIN_IN_BIN = 12, 30


def aalen_johansen(entry: Array, end: Array, cause: Array, causes: int, times: Array) -> Array:
    """(cause, time) cumulative incidences, with -1 for censoring. One is 1 less Kaplan-Meier's curve."""
    when, position = np.unique(end[cause >= 0], return_inverse=True)
    events = np.zeros((causes, len(when)))
    np.add.at(events, (cause[cause >= 0], position), 1)
    at_risk = np.searchsorted(np.sort(entry), when) - np.searchsorted(np.sort(end), when)
    hazards = events / at_risk
    before = np.r_[1, (1 - hazards.sum(axis=0)).cumprod()][:-1]
    risks = np.c_[np.zeros(causes), (before * hazards).cumsum(axis=1)]
    return risks[:, np.searchsorted(when, times, side="right")]


def time_bins(time: Array) -> Array:
    """A number for each visit: of its time if there are few, and else of bins of about equal size."""
    if len(distinct := np.unique(time)) <= 2 * MAX_BINS:
        return np.searchsorted(distinct, time)
    size, later, edges = max(MIN_IN_BIN, len(time) // MAX_BINS), np.sort(time), []
    while len(later) >= 1.5 * size:  # quantiles would leave a tiny bin after many tied times
        edges.append(later[size - 1])
        later = later[later > edges[-1]]
    return np.searchsorted(edges, time)


def marker_by_time(
    time: Array, subject: Array, y: Array, statistic: str, ci_prob: float
) -> pd.DataFrame:
    """Each bin's mean `time`, and the `estimate` of a mean or median, with `lower` and `upper`.

    A subject counts once in a bin, however often it was measured.
    """
    visits = pd.DataFrame({"time": time, "y": y})
    rows = []
    for _, own in visits.groupby([time_bins(time), subject]).mean().groupby(level=0):
        values, tail = np.sort(own["y"]), 0.5 - ci_prob / 2
        if statistic == "mean":
            margin = own["y"].sem() * stats.t.isf(tail, len(values) - 1)
            limits = values.mean() - margin, values.mean() + margin
        else:  # the order statistics of the sign test
            rank = int(stats.binom.ppf(tail, len(values), 0.5))
            limits = (values[rank - 1], values[-rank]) if rank else (np.nan, np.nan)
        rows.append([own["time"].mean(), own["y"].agg(statistic), *limits])
    return pd.DataFrame(rows, columns=["time", "estimate", "lower", "upper"])
