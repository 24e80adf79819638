"""A prior for one coefficient, by its label."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from support import LIMIT, joint, trial

import pymc_jm as jm
from pymc_jm.density.graphs import point_function

V, S = trial()
EVENT = "Surv(end, status == 'dead') ~ age + arm + I(entry / 2) + value(y)"


def test_the_others_keep_the_default_given_that_one():
    priors = {"y_beta": {"t": pm.StudentT.dist(3, mu=0.1, sigma=0.2)}}
    model, default = joint(V, S, priors=priors).pymc, joint(V, S)._built
    covariance = 25 * default.priors.numbers["y_beta"]
    mean = np.array([V["y"].mean(), 0, 0])
    point = {name: x + 0.3 for name, x in model.initial_point().items()}
    parts = [rv for rv in model.free_RVs if rv.name.startswith("y_beta")]
    graphs = [*model.replace_rvs_by_values([model["y_beta"]]), model.logp(parts, jacobian=False)]
    beta, density = point_function(model, graphs)(point)

    expected = stats.t.logpdf(beta[1], 3, 0.1, 0.2) + stats.multivariate_normal.logpdf(
        beta, mean, covariance
    )
    assert density == pytest.approx(expected - stats.norm.logpdf(beta[1], 0, covariance[1, 1] ** 0.5))


def test_each_element_has_its_own_prior_and_place():
    priors = {
        "death_gamma": {"I(entry / 2)": pm.Uniform.dist(3, 4), "age": pm.Normal.dist(-1, 0.1)},
        "death_alpha": {"value(y)": pm.HalfNormal.dist(0.5)},
        "random_sd": {"y: t": pm.Gamma.dist(9, 3)},
    }
    model = joint(V, S, event=EVENT, priors=priors)
    variables = [model.pymc[name] for name in priors]
    gamma, alpha, sd = pm.draw(variables, 400, random_seed=1, mode="FAST_COMPILE")
    assert model.pymc.coords["death_term"] == ("age", "arm[T.b]", "I(entry / 2)")
    scale = joint(V, S)._built.priors.choices["scales"][0]
    expected = [stats.norm(-1, 0.1), stats.uniform(3, 1), stats.halfnorm(0, 0.5)]
    expected += [stats.halfnorm(0, scale), stats.gamma(9, scale=1 / 3)]
    for draws, exact in zip([gamma[:, 0], gamma[:, 2], alpha[:, 0], *sd.T], expected, strict=True):
        assert abs(draws.mean() - exact.mean()) < LIMIT * exact.std() / 20
    assert "Uniform(3, 4), which is death_gamma[I(entry / 2)]" in repr(model)
    assert not any("/" in name for name in model.pymc.named_vars)


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"death_gamma": {"aeg": pm.Normal.dist()}}, r"Unknown label.*'aeg'; choose from \['age'\]"),
        ({"death_gamma[age]": pm.Normal.dist()}, "write {'death_gamma': {'age': ...}}"),
        ({"death_gama": {"age": pm.Normal.dist()}}, "Unknown prior name 'death_gama'"),
        ({"death_gamma": {"age": 1}}, r"'death_gamma\[age\]' must be like"),
        ({"y_sigma": {"y": pm.HalfNormal.dist()}}, "cannot be given by label"),
        ({"death_log_baseline": {"0": pm.Normal.dist()}}, "cannot be given by label"),
        ({"random_sd": {"y: t": pm.Normal.dist()}}, "is positive"),
    ],
)
def test_refusals(priors, message):
    with pytest.raises(jm.FormulaError, match=message):
        joint(V, S, priors=priors)


@pytest.mark.slow
def test_a_fit_follows_the_prior_and_is_tied_to_it():
    visits, subjects = trial(100)
    wide, narrow = (
        joint(visits, subjects, event=EVENT, priors={"death_gamma": {"age": pm.Normal.dist(0.05, sd)}})
        for sd in (0.01, 1e-4)
    )
    idata = narrow.fit(cores=1, quiet=True, random_seed=1)
    row = narrow.summary(idata).loc["death", "age"]
    assert row["mean"] == pytest.approx(0.05, abs=5e-5)
    assert row["sd"] == pytest.approx(1e-4, rel=0.1)
    assert narrow.predict_event(idata, landmark=1, times=[4], draws=8)["risk"].notnull().all()
    with pytest.raises(jm.ResultError, match="priors"):
        wide.summary(idata)
