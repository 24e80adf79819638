"""Estimated smoothing, against a Gaussian model in which Laplace's approximation is exact."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import linalg, optimize, stats
from support import joint

import pymc_jm as jm
from pymc_jm.model.graph import likelihood_of

pytestmark = pytest.mark.filterwarnings("error::pymc_jm.ConvergenceWarning")
N, SIZE, RNG = 240, 30, np.random.default_rng(0)
STRATUM, PIECE, X = np.arange(N) // (N // 2), np.arange(N) % SIZE, RNG.normal(size=N)
NOISE = RNG.normal(size=N) * 2**0.5
# The first stratum has a curve. The second is a line, about which the pieces' means do not scatter.
NOISE[N // 2 :] -= np.resize(NOISE[N // 2 :].reshape(-1, SIZE).mean(axis=0), N // 2)
Y = np.where(STRATUM, PIECE / 10, 3 * np.sin(PIECE / 4)) + 0.2 * X + NOISE


def likelihood_with(penalty, **options):
    with pm.Model():
        curve, precision = pm.Flat("curve", shape=(2, SIZE)), pm.Gamma("precision", 5, 0.5, shape=2)
        b = pm.Normal("b", shape=N)
        pm.Normal("y", curve[STRATUM, PIECE] + pm.Flat("slope") * X + b, observed=Y)
        pm.Potential("penalty", penalty(precision, (pt.diff(curve, 2) ** 2).sum(-1)))
        return jm.MarginalLikelihood(b, penalties="penalty", **options)


@pytest.fixture(scope="module")
def likelihood():
    return likelihood_with(lambda precision, rough: -precision * rough / 2, smoothing=["precision"])


def mixed_model(precision, columns):
    """The first stratum's curvature as random effects, at the best lines and other coefficients."""
    rough = (STRATUM == 0)[:, None] * linalg.pinv(np.diff(np.eye(SIZE), 2, axis=0))[PIECE]
    covariance = 2 * np.eye(N) + rough @ rough.T / precision
    design = np.column_stack([STRATUM**0, STRATUM, PIECE, STRATUM * PIECE, *columns])
    weighted = linalg.solve(covariance, design).T
    fitted = design @ linalg.solve(weighted @ design, weighted @ Y)
    return stats.multivariate_normal(fitted, covariance).logpdf(Y)


def best(*columns):
    found = optimize.minimize_scalar(lambda t: -mixed_model(np.exp(t), columns), bounds=(-3, 8))
    return np.exp(found.x), -found.fun


@pytest.mark.parametrize("method", ["direct", "em", "mcem"])
def test_each_stratum_gets_its_own(likelihood, method):
    fit, (precision, log_likelihood) = likelihood.fit(method, random_seed=1), best(X)
    assert fit.values["precision"][0] == pytest.approx(precision, rel=0.01)
    assert 1e4 < fit.values["precision"][1] < np.inf
    assert fit.laplace.log_likelihood == pytest.approx(log_likelihood, abs=0.02)
    design = np.c_[np.eye(2 * SIZE)[STRATUM * SIZE + PIECE], X]
    differences = np.diff(np.eye(SIZE), 2, axis=0)
    penalty = linalg.block_diag(*(p * differences.T @ differences for p in fit.values["precision"]), 0)
    information = design.T @ design / 2
    assert fit.df == pytest.approx(np.trace(linalg.solve(information + penalty, information)), abs=0.01)


def test_the_likelihood_ratio_allows_for_different_smoothing(likelihood):
    test = likelihood.fit().likelihood_ratio_test(likelihood.fit(fixed={"slope": 0}))
    assert (test.statistic, test.df) == pytest.approx((2 * (best(X)[1] - best()[1]), 1), abs=0.02)


def test_a_fixed_element_is_held(likelihood):
    assert likelihood.fit(fixed={"precision[0]": 3}).values["precision"][0] == 3


def test_precisions_are_held_unless_named():
    fit = likelihood_with(lambda precision, rough: -precision * rough / 2).fit()
    np.testing.assert_allclose(fit.values["precision"], 10)


def test_only_a_precision_can_be_estimated():
    with pytest.raises(jm.ModelError, match="must be a precision"):
        likelihood_with(lambda variance, rough: -rough / variance / 2, smoothing="precision").fit()


@pytest.mark.slow
def test_an_early_peak_in_a_built_model():
    rng, n, times = np.random.default_rng(0), 1000, np.linspace(0, 10, 200_001)
    b, cumulative = rng.normal(size=n), 0.05 * times + 2.7 * 0.03 * (1 - np.exp(-times / 0.03))
    end = np.interp(rng.exponential(size=n) * np.exp(-0.5 * b), cumulative, times)
    subjects = pd.DataFrame({"id": range(n), "end": end, "died": end < 10})
    visits = pd.DataFrame({"id": range(n), "t": 0.0, "y": b + 0.5 * rng.normal(size=n)})
    visits = pd.concat([visits, visits.assign(t=end / 2, y=b + 0.5 * rng.normal(size=n))])
    model = joint(visits, subjects, "y ~ 1 + (1 | id)", "Surv(end, died) ~ value(y)")
    options = likelihood_of(model._spec, model.pymc) | {"smoothing": ["death_smoothing"]}
    likelihood = jm.MarginalLikelihood("b", model=model.pymc, **options)
    fit = likelihood.fit()
    for factor in 0.5, 2:
        held = likelihood.fit(fixed={"death_smoothing": factor * fit.values["death_smoothing"]})
        assert held.laplace.log_likelihood < fit.laplace.log_likelihood
    assert fit.likelihood_ratio_test(likelihood.fit(fixed={"death_alpha": 0})).df == 1
