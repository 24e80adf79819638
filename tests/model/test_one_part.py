"""Models of the markers alone and of the events alone."""

import arviz as az
import numpy as np
import pytest
import statsmodels.formula.api as smf
from lifelines import WeibullAFTFitter
from support import EVENT, MARKER, as_result, joint, log_density, prior_point, trial

import pymc_jm as jm

V, S = trial(60)
WEIBULL = jm.Event("Surv(end, status == 'dead') ~ age + arm", baseline="weibull")


@pytest.fixture(scope="module")
def markers():
    return jm.JointModel({"y": MARKER}, visits=V, subjects=S, time="t")


@pytest.fixture(scope="module")
def events():
    return jm.JointModel(events={"death": WEIBULL}, subjects=S, subject="id")


def test_their_densities_add_up_to_that_of_a_joint_model_with_no_association(markers, events):
    both = joint(V, S, event=WEIBULL)
    point, _ = prior_point(both)
    assert log_density(markers, point) + log_density(events, point) == pytest.approx(
        log_density(both, point)
    )
    assert "b" not in events.pymc.named_vars
    assert repr(markers).startswith("Mixed model")
    assert repr(events).startswith("Survival model")


def test_events_alone_predict_their_closed_form(events):
    _, values = prior_point(events)
    new = S[["id", "age", "arm"]][:3]
    risk = events.predict_event(as_result(events, [values]), subjects=new, landmark=1, times=[5])["risk"]
    ratio = np.exp(np.c_[new["age"], new["arm"] == "b"] @ values["death_gamma"])
    start, stop = (np.array([1, 5]) / values["death_scale"]) ** values["death_shape"]
    np.testing.assert_allclose(risk.squeeze(), -np.expm1((start - stop) * ratio), rtol=1e-6)


def test_events_alone_are_sampled(events):
    idata = events.fit(
        100, tune=100, chains=1, quiet=True, random_seed=1, compute_convergence_checks=False
    )
    assert (idata.posterior["death_gamma"].std("draw") > 0).all()


def test_a_marker_can_be_carried_forward_as_a_covariate():
    event = jm.Event("Surv(end, status == 'dead') ~ y", baseline="exponential", centre={"y": 0})
    model = jm.JointModel({}, {"death": event}, visits=V, subjects=S, time="t", subject="id")
    idata = as_result(model, [{"death_gamma": [0.5], "death_log_baseline": -2}])
    risk = model.predict_event(idata, visits=V[:4], subjects=S[:1], landmark=V["t"][2], times=[7])[
        "risk"
    ]
    assert risk.item() == pytest.approx(-np.expm1(-(7 - V["t"][2]) * np.exp(-2 + 0.5 * V["y"][2])))


def test_each_simulates_and_refuses_what_needs_the_other(markers, events):
    of_markers, of_events = (as_result(model, [prior_point(model)[1]]) for model in (markers, events))
    assert list(markers.simulate(of_markers).visits) == ["id", "t", "y"]
    assert {"end", "status"} <= set(events.simulate(of_events).subjects)
    with pytest.raises(jm.ModelError, match="needs events"):
        markers.predict_event(of_markers, landmark=1, times=[2])
    with pytest.raises(jm.ModelError, match="needs events"):
        markers.standardised_survival(of_markers, [2])
    with pytest.raises(jm.ModelError, match="needs markers"):
        events.predict_marker(of_events, landmark=1, times=[2])
    with pytest.raises(jm.FormulaError, match="Unknown marker in value"):
        jm.JointModel(events={"death": EVENT}, subjects=S, subject="id")
    with pytest.raises(jm.FormulaError, match="`markers` or `events`"):
        jm.JointModel(visits=V, time="t")


@pytest.mark.slow
def test_they_match_the_usual_packages(markers, events):
    mixed = smf.mixedlm("y ~ t + arm", V.merge(S), groups="id", re_formula="t")
    mixed = mixed.fit(reml=False, method="nm", maxiter=5000)  # its default optimisers fail here
    assert mixed.converged
    ours = markers.fit_ml().values["y_beta"]
    np.testing.assert_allclose(ours, mixed.params[["Intercept", "t", "arm[T.b]"]], atol=1e-3)

    table = S[["end", "age"]].assign(b=S["arm"] == "b", dead=S["status"] == "dead")
    aft = WeibullAFTFitter().fit(table, "end", "dead")
    shape = np.exp(aft.params_["rho_"].item())
    gamma = -shape * aft.params_["lambda_"][["age", "b"]]
    np.testing.assert_allclose(events.fit_ml().values["death_gamma"], gamma, atol=1e-3)

    idata = events.compute_log_likelihood(events.fit(cores=1, quiet=True, random_seed=1))
    found = events.summary(idata).loc["death"][:2]
    assert (np.abs(found["mean"].to_numpy() - gamma) < 0.25 * found["sd"].to_numpy()).all()
    assert az.loo(idata).elpd == pytest.approx(-aft.AIC_ / 2, abs=1.5)
