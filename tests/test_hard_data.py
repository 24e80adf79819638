"""Hard kinds of data from the robustness study, which default fits must handle."""

import warnings

import numpy as np
import pytest
from robustness import attempt
from scipy.optimize import linprog
from support import EVENT, joint, trial

import pymc_jm as jm
from pymc_jm.model.panels import Panels

pytestmark = pytest.mark.filterwarnings("ignore:The .* fall on only")

V, S = trial(200)
SPREAD = np.linspace(0.01, 1, 200)
TIMES = {
    "four visits": np.resize([2.0, 4, 6, 8], 200),
    "two visits": np.resize([4.0, 8], 200),
    "uneven visits": np.resize([0.2, 0.4, 0.6, 1.2, 2.4, 8], 200),
    "heaped on the closing date": np.where(SPREAD > 0.8, 8, 10 * SPREAD**2 + 1.5 * SPREAD),
}


def event_model(times, event=EVENT):
    model = joint(V.assign(t=V["t"] / 1000), S.assign(end=times, status="dead"), event=event)
    return model._spec.events["death"]


def runaway_gain(times):
    """The most that the log hazard can gain at the events, while it rises at no node of the integral."""
    event = event_model(times)
    nodes = np.unique(Panels(event.baseline, event.spells, event.options.nodes).clock[:-1])
    at_events, at_nodes = event.baseline.matrix(times).mean(axis=0), event.baseline.matrix(nodes)
    return -linprog(-at_events, at_nodes, np.zeros(len(nodes)), bounds=(-1, 1)).fun


@pytest.mark.parametrize("name", TIMES)
def test_ties_leave_the_likelihood_bounded(name, monkeypatch):
    assert runaway_gain(TIMES[name]) < 1e-5
    monkeypatch.setattr("pymc_jm.model.baselines.HEAVY_TIE", np.inf)
    assert runaway_gain(TIMES[name]) > 1e-4


def knots(times, event=EVENT):
    return event_model(times, event).baseline.knots


def test_ties_count_within_a_stratum_and_up_to_rounding():
    tied = TIMES["four visits"]
    one_arm_tied = np.where(S["arm"] == "a", tied, 8 * SPREAD)
    assert len(knots(one_arm_tied)) == 10
    np.testing.assert_allclose(knots(one_arm_tied, f"{EVENT} + strata(arm)"), knots(tied))
    np.testing.assert_allclose(knots(tied + 1e-13 * SPREAD), knots(tied))
    with pytest.raises(jm.FormulaError, match="no shape to find"):
        knots(5.0)


def test_few_event_times_are_pointed_out_unless_they_are_intervals():
    tied = TIMES["four visits"]
    with pytest.warns(UserWarning, match="200 events of 'death' fall on only 4 .*interval2"):
        event_model(tied)
    with warnings.catch_warnings(action="error"):
        event_model(tied, "Surv(end - 2, end, type='interval2') ~ value(y)")
        event_model(np.ceil(24 * SPREAD) / 3)


SEEDS = {
    "four event times": 168,
    "events heaped on the closing date": 91,
    "one visit, and a residual SD near zero": 97,
    "one visit, and a binary marker": 7,
    "one visit, and a binary marker whose SD is zero": 130,
    "one visit, and a residual SD with a long tail": 147,
    "one visit, and counts with outliers": 170,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", SEEDS)
def test_default_fit_converges(kind):
    found = attempt(SEEDS[kind])
    assert not found["warned"]
    assert found["r_hat"] <= 1.01
    assert found["ess"] >= 400
