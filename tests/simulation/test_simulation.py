"""Simulated tables against closed forms, and as input to the model that made them."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import LIMIT, joint, log_density, prior_point, trial

import pymc_jm as jm

V, S = trial()
SURV = "Surv(end, status == 'dead')"
VALUES = {
    "y_beta": {"t": 0.2, "Intercept": 1.0},
    "y_sigma": 0.3,
    "random_sd": [0.8, 0.1],
    "random_corr": [[1, 0.5], [0.5, 1]],
    "death_alpha": 0.7,
}


def assert_distributed(values, distribution):
    assert stats.kstest(values, distribution.cdf).pvalue > 1e-5


def test_measurements_and_competing_events_follow_their_closed_forms():
    events = {
        "death": jm.Event("Surv(entry, end, status == 'dead') ~ value(y)", baseline="exponential"),
        "move": jm.Event("Surv(entry, end, status == 'moved') ~ 1", baseline="weibull"),
    }
    model = joint(V.assign(y=np.exp(V["y"])), S, "log(y) ~ t + (t | id)", events)
    values = VALUES | {"death_rate": 0.05, "move_shape": 0.6, "move_scale": 9.0}
    simulated = model.simulate(
        values, n_subjects=4000, visit_times=[0, 1, 3], follow_up=500, random_seed=1
    )
    visits, subjects = simulated
    b = simulated.random_effects.to_numpy()
    assert_distributed(b[:, 1] - 0.5 * 0.1 / 0.8 * b[:, 0], stats.norm(0, 0.1 * 0.75**0.5))
    line = np.array([1, 0.2]) + b
    own = line[visits["id"] - 1]
    assert_distributed(np.log(visits["y"]) - own[:, 0] - own[:, 1] * visits["t"], stats.norm(0, 0.3))
    assert (visits["t"].to_numpy() <= subjects["end"].to_numpy()[visits["id"] - 1]).all()

    level, growth = 0.7 * line.T
    entry, end = subjects["entry"], subjects["end"]
    death = 0.05 * np.exp(level) * (np.exp(growth * end) - np.exp(growth * entry)) / growth
    move = (end / 9) ** 0.6 - (entry / 9) ** 0.6
    assert_distributed(death + move, stats.expon())
    assert abs((subjects["status"] == "moved").sum() - move.sum()) < LIMIT * np.sqrt(move.sum())


def test_discrete_markers():
    markers = {
        "sick": jm.Marker("sick ~ 1 + (1 | id)", "bernoulli"),
        "count": jm.Marker("count ~ 1 + (1 | id)", "poisson"),
    }
    visits = V.assign(sick=V["sick"].map({0: "No", 1: "Yes"}))
    model = joint(
        visits, S, markers, jm.Event(f"{SURV} ~ 1", baseline="exponential"), correlate_markers=False
    )
    values = {"sick_beta": np.log(1 / 3), "count_beta": np.log(4), "random_sd": 0, "death_rate": 0.1}
    visits, _ = model.simulate(values, n_subjects=4000, visit_times=[0], random_seed=1)
    assert abs((visits["sick"] == "Yes").mean() - 0.25) < LIMIT * np.sqrt(0.25 * 0.75 / 4000)
    assert abs(visits["count"].mean() - 4) < LIMIT * np.sqrt(4 / 4000)


INTERVALS = pd.concat(
    [
        S.assign(start=S["entry"] / 2, stop=1.0, died=0, on_drug=0),
        S.assign(start=1.2, stop=S["end"], died=(S["status"] == "dead") * 1, on_drug=S["id"] % 2),
    ]
)[["id", "start", "stop", "died", "on_drug"]]
MODELS = {
    "splines": {
        "marker": "y ~ bs(t, df=4) * arm + (ns(t, df=2) | id)",
        "event": f"{SURV} ~ slope(y) + area(y)",
    },
    "time-varying": {
        "marker": "y ~ t + dose + (t || id)",
        "event": f"{SURV} ~ dose + average(y, lag=1)",
    },
    "strata": {"event": jm.Event(f"{SURV} ~ shared(y) + strata(arm)", baseline="piecewise", knots=3)},
    "expressions": {
        "marker": "scale(y) ~ t + (1 | id)",
        "event": "Surv(end * 2, status != 'alive') ~ age",
    },
    "condition": {"marker": jm.Marker("dose > 0.7 ~ t + (1 | id)", "bernoulli")},
    "intervals": {"event": jm.Event("Surv(start, stop, died) ~ on_drug + value(y)", data=INTERVALS)},
}


@pytest.mark.parametrize(
    "design", [{}, {"n_subjects": 300, "visit_times": [0, 1, 2, 3, 5, 7], "follow_up": 10}]
)
@pytest.mark.parametrize("case", MODELS)
def test_simulated_tables_can_be_fitted_again(case, design):
    options = MODELS[case]
    model = joint(V, S, **options)
    values = prior_point(model)[1] | {"random_sd": 0.2}
    simulated = model.simulate(values, random_seed=1, **design)
    assert simulated.visits.equals(model.simulate(values, random_seed=1, **design).visits)
    if simulated.intervals:
        options = {"event": jm.Event(options["event"].formula, data=simulated.intervals["death"])}
    again = joint(*simulated, **options)
    assert f"{design.get('n_subjects', 30)} subjects (id)" in repr(again)
    assert np.isfinite(log_density(again, prior_point(again)[0]))


def test_response_without_an_inverse_keeps_its_values():
    model = joint(
        V, S, "sqrt(count) ~ t + (t | id)", jm.Event(f"{SURV} ~ value(y)", baseline="exponential")
    )
    with pytest.warns(UserWarning, match="correspond to no value"):
        visits, _ = model.simulate(VALUES | {"death_rate": 0.1}, n_subjects=200, random_seed=1)
    negative = visits["sqrt(count)"] < 0
    assert visits["count"].isna().equals(negative)
    np.testing.assert_allclose(visits["count"][~negative], visits["sqrt(count)"][~negative] ** 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "needs 'death_log_baseline'"),
        ({"y_betas": 1}, "Unknown parameter"),
        ({"y_beta": [1, 2, 3]}, "'y_beta' must be"),
        ({"y_sigma": -1}, "negative"),
        ({"random_corr": [[1, 2], [2, 1]]}, "correlation matrix"),
    ],
)
def test_bad_values(change, message):
    with pytest.raises(jm.FormulaError, match=message):
        joint(V, S, "y ~ t + (t | id)", f"{SURV} ~ value(y)").simulate(VALUES | change)
