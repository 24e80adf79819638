"""Each family's density against SciPy, and its moments and draws against that density."""

import numpy as np
import pandas as pd
import pytest
from catalogue import LOGISTIC
from scipy import stats
from scipy.special import expit
from support import LIMIT, joint, log_density, prior_point, trial

import pymc_jm as jm
from pymc_jm.prediction.curves import Observations

V, S = trial(12)
V = V.assign(
    size=V["count"] + 3,
    share=expit(V["y"]),
    amount=np.exp(V["y"]) * (V["dose"] > 0),
    grade=pd.cut(V["y"], [-9, 0.5, 1, 1.8, 9], labels=["none", "mild", "bad", "worst"]),
    limit=np.where(V["id"] % 2, 0.8, 1.0),
)
WHO = V["id"].to_numpy() - 1


def zero_inflated(y, log_other, zero):
    return np.log(zero * (y == 0) + (1 - zero) * np.exp(log_other))


def negative_binomial(m, v):
    return stats.nbinom.logpmf(V["count"], v["y_shape"], v["y_shape"] / (v["y_shape"] + np.exp(m)))


def shapes(m, v):
    return v["y_precision"] * expit(m), v["y_precision"] * expit(-m)


def ordinal(m, v):
    cuts, level = np.r_[-np.inf, 0, np.cumsum(v["y_gaps"]), np.inf], V["grade"].cat.codes
    return np.log(expit(cuts[level + 1] - m) - expit(cuts[level] - m))


def censored(m, v):
    normal = stats.norm(m, v["y_sigma"])
    inside = np.where(V["y"] >= 2, normal.logsf(2), normal.logpdf(V["y"]))
    return np.where(V["y"] <= V["limit"], normal.logcdf(V["limit"]), inside)


def varying_sd(m, v):
    sd = np.exp(v["y_log_sigma_beta"][0] + v["y_log_sigma_beta"][1] * V["dose"] + v["b"][WHO, 1])
    return stats.norm.logpdf(V["y"], m, sd)


# name: (response, the marker's options, each row's log-density given m and the parameters)
CASES = {
    "student_t": ("y", {}, lambda m, v: stats.t.logpdf(V["y"], v["y_nu"], m, v["y_sigma"])),
    "binomial": (
        "count",
        {"trials": "size"},
        lambda m, v: stats.binom.logpmf(V["count"], V["size"], expit(m)),
    ),
    "negative_binomial": ("count", {}, negative_binomial),
    "gamma": (
        "share",
        {},
        lambda m, v: stats.gamma.logpdf(V["share"], v["y_shape"], 0, np.exp(m) / v["y_shape"]),
    ),
    "beta": ("share", {}, lambda m, v: stats.beta.logpdf(V["share"], *shapes(m, v))),
    "beta_binomial": (
        "count",
        {"trials": 40},
        lambda m, v: stats.betabinom.logpmf(V["count"], 40, *shapes(m, v)),
    ),
    "ordinal": ("grade", {}, ordinal),
    "zero_inflated_poisson": (
        "count",
        {},
        lambda m, v: zero_inflated(V["count"], stats.poisson.logpmf(V["count"], np.exp(m)), v["y_zero"]),
    ),
    "zero_inflated_negative_binomial": (
        "count",
        {},
        lambda m, v: zero_inflated(V["count"], negative_binomial(m, v), v["y_zero"]),
    ),
    "hurdle_lognormal": (
        "amount",
        {},
        lambda m, v: zero_inflated(
            V["amount"], stats.lognorm.logpdf(V["amount"], v["y_sigma"], 0, np.exp(m)), v["y_zero"]
        ),
    ),
    "limits": ("y", {"family": "gaussian", "lower": "limit", "upper": 2}, censored),
    "sigma": ("y", {"family": "gaussian", "sigma": "~ dose + (1 | id)"}, varying_sd),
    "offset": (
        "count",
        {"family": "poisson"},
        lambda m, v: stats.poisson.logpmf(V["count"], V["size"] * np.exp(m)),
    ),
    "own": ("y", {"family": LOGISTIC}, lambda m, v: stats.logistic.logpdf(V["y"], m, v["y_s"])),
}


@pytest.mark.parametrize("case", CASES)
def test_density_moments_and_draws(case):
    response, options, by_row = CASES[case]
    formula = f"{response} ~ t + (1 | id)" + " + offset(log(size))" * (case == "offset")
    model = joint(V, S, jm.Marker(formula, **{"family": case} | options))
    point, v = prior_point(model, **{"y_sigma_log__": np.array(-0.7)} if "y_sigma" in model.pymc else {})
    m = v["y_beta"][0] + v["y_beta"][1] * V["t"] + v["b"][WHO, 0]
    np.testing.assert_allclose(
        log_density(model, point, "y_likelihood"), np.bincount(WHO, by_row(m, v)), rtol=1e-7
    )

    marker = model._spec.markers["y"]
    rows = Observations(marker, model._spec.cohort, marker.rows[np.tile(np.arange(len(V)), 200)])
    drawn, (mean, variance) = rows.draw(v, v["b"], np.random.default_rng(0)), rows.moments(v, v["b"])
    if case == "limits":
        assert (drawn.min(), drawn.max()) == (0.8, 2)
        return
    assert abs(stats.ttest_1samp(drawn - mean, 0).statistic) < LIMIT
    assert case == "own" or abs(stats.ttest_1samp((drawn - mean) ** 2 / variance, 1).statistic) < LIMIT


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        (jm.Marker("count ~ t + (1 | id)", "binomial", trials=2), "exceeds `trials`"),
        (jm.Marker("count ~ t + (1 | id)", "binomial", trials="share"), "not a count"),
        (jm.Marker("amount ~ t + (1 | id)", "gamma"), "is not positive"),
        (jm.Marker("sick ~ t + (1 | id)", "beta"), "strictly between"),
        (jm.Marker("sick ~ t + (1 | id)", "ordinal"), "has 2 levels"),
        (jm.Marker("text ~ t + (1 | id)", "ordinal"), "order of the labels"),
        (jm.Marker("y ~ t + (1 | id)", lower=2, upper=1), "not below"),
    ],
)
def test_measurements_outside_the_family(marker, message):
    with pytest.raises(jm.DataError, match=message):
        joint(V.assign(text=V["grade"].astype(str)), S, marker)
