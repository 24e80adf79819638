"""The prior predictive check, and the log prior for power-scaling."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from catalogue import CATALOGUE
from scipy import stats
from support import LIMIT, joint, prior_point, trial

import pymc_jm as jm

V, S = trial()


def test_replicates_follow_the_priors_and_not_the_data():
    priors = {
        "y_beta": pm.Normal.dist(10, 1),
        "random_sd": pm.Uniform.dist(1.99, 2.01),
        "y_sigma": pm.Uniform.dist(0.99, 1.01),
        "death_alpha": pm.Normal.dist(0.5, 1e-6),
        "death_log_baseline": pm.Normal.dist(-1, 1e-6),
    }
    event = jm.Event("Surv(end, status == 'dead') ~ shared(y)", baseline="exponential")
    model = joint(V, S, "y ~ 1 + (1 | id)", event, priors=priors)
    checks = model.sample_prior_predictive(200, random_seed=1)
    noise = checks["prior_predictive"]["y"] - checks["prior"]["y_beta"].squeeze("y_term")
    by_subject = noise.to_numpy().reshape(-1, 4).mean(axis=1)
    assert stats.kstest(by_subject, stats.norm(0, np.sqrt(4 + 1 / 4)).cdf).pvalue > 1e-4
    assert stats.kstest(checks["prior"]["y_beta"].squeeze(), stats.norm(10, 1).cdf).pvalue > 1e-4

    alive = checks["prior_predictive"]["event_time"] > 3
    exact = stats.norm.expect(lambda z: np.exp(-3 * np.exp(-1 + z)), lb=-9, ub=9)
    assert abs(alive.mean() - exact) < LIMIT * np.sqrt(exact * (1 - exact) / alive.size)
    assert checks.equals(model.sample_prior_predictive(200, random_seed=1))
    np.testing.assert_array_equal(checks["observed_data"]["y"], V["y"])

    with model.pymc as pymc:
        pm.Potential("belief", -(pymc["y_beta"] ** 2))
    with pytest.raises(jm.ModelError, match="would ignore the potentials"):
        model.sample_prior_predictive()


@pytest.mark.slow
@pytest.mark.parametrize("name", CATALOGUE)
def test_every_default_prior_can_be_checked(name):
    model = jm.JointModel(**CATALOGUE[name](60).arguments)
    checks = model.sample_prior_predictive(100, random_seed=1)
    assert not any(values.isnull().any() for values in checks["prior_predictive"].values())
    plt.close(model.plot_check(checks, "y").viz["figure"].item())


def test_the_log_prior_has_the_top_level_alone():
    event = jm.Event("Surv(end, status == 'dead') ~ age + value(y) + (1 | site)", shrinkage="ridge")
    model = joint(V, S.assign(site=S["id"] % 3), event=event, subject="id")
    with model.pymc as pymc:
        pm.Potential("belief", -(pymc["y_sigma"] ** 2))
    _, values = prior_point(model)
    draws = {name: np.array([[x, 1.1 * x]]) for name, x in values.items()}
    idata = az.from_dict({"posterior": draws})
    idata.posterior.attrs["pymc_jm_model"] = model._built.description
    with pytest.raises(jm.ModelError, match="not classified"):
        model.compute_log_prior(idata)
    found = model.compute_log_prior(idata, priors=["belief"])["log_prior"].isel(chain=0, draw=0)

    baseline = values["death_log_baseline"]
    trend, level = np.polyfit(np.linspace(-1, 1, len(baseline)), baseline, 1)
    crude = np.log((S["status"] == "dead").sum() / S["end"].sum())
    x = np.c_[np.ones(len(V)), V["t"], V.merge(S)["arm"] == "b"]
    covariance = 25 * V["y"].var(ddof=0) * np.linalg.inv(x.T @ x / len(x))
    expected = {
        "random_sd": stats.halfnorm.logpdf(
            values["random_sd"], 0, model._built.priors.choices["scales"]
        ),
        "random_partial": stats.beta.logpdf(values["random_partial"], 2, 2),
        "y_beta": stats.multivariate_normal.logpdf(values["y_beta"], [V["y"].mean(), 0, 0], covariance),
        "y_sigma": stats.gamma.logpdf(values["y_sigma"], 2, scale=V["y"].std(ddof=0)),
        "death_shrinkage": stats.halfnorm.logpdf(values["death_shrinkage"]),
        "death_gamma": stats.norm.logpdf(values["death_gamma"][0], 0, 2.5 / S["age"].std(ddof=0)),
        "death_cluster_sd": stats.halfnorm.logpdf(values["death_cluster_sd"]),
        "death_smoothing": stats.gamma.logpdf(values["death_smoothing"], 5, scale=2),
        "belief": -(values["y_sigma"] ** 2),
    }
    assert set(found) == {*expected, "death_log_baseline"}
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, err_msg=name)
    # The spline's level and trend, up to a constant.
    line = [stats.norm.logpdf([k * level, k * trend], [crude, 0], 5).sum() for k in (1, 1.1)]
    assert np.diff(idata["log_prior"]["death_log_baseline"]).item() == pytest.approx(line[1] - line[0])


@pytest.mark.slow
def test_power_scaling_flags_a_planted_conflict_alone():
    visits, subjects = jm.datasets.pbc()
    call = (
        {"bili": "log(bili) ~ year + (year | id)"},
        {"death": "Surv(years, status == 'dead') ~ age + value(bili)"},
    )
    flagged = []
    for priors in {}, {"death_gamma": {"age": pm.Normal.dist(0, 0.01)}}:
        model = jm.JointModel(*call, visits=visits, subjects=subjects, time="year", priors=priors)
        idata = model.compute_log_likelihood(model.fit(cores=1, quiet=True, random_seed=1))
        names = ["bili_beta", "bili_sigma", "random_sd", "death_gamma", "death_alpha"]
        table = az.psense_summary(model.compute_log_prior(idata), var_names=names)
        flagged.append(table.index[table["prior"] > 0.05].tolist())
    assert flagged[0] == []
    assert "death_gamma[age]" in flagged[1]
    assert "bili_beta[Intercept]" not in flagged[1]
