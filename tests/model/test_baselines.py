"""The log-logistic and log-normal baselines, against SciPy's distributions."""

import numpy as np
import pymc as pm
import pytensor
import pytest
from lifelines import LogLogisticFitter, LogNormalFitter
from scipy import stats
from scipy.integrate import quad
from support import as_result, joint, log_density, prior_point, trial

import pymc_jm as jm
from pymc_jm.density.graphs import point_function

V, S = trial(12)
DIED = (S["status"] == "dead").to_numpy()
STRATUM = 1 * (S["arm"] == "b").to_numpy()
DISTRIBUTIONS = {"loglogistic": stats.fisk, "lognormal": stats.lognorm}
LINE = "y ~ t + (t | id)"

both = pytest.mark.parametrize("baseline", DISTRIBUTIONS)


def log_hazard_of(times, t):
    return times.logpdf(t) - times.logsf(t)


@both
@pytest.mark.parametrize("term", ["value(y)", "I(value(y) ** 2)"])
def test_density_with_strata_and_an_association(baseline, term):
    """One stratum's hazard is steep near 0, and the other's has a sharp peak."""
    formula = f"Surv(end, status == 'dead') ~ {term} + strata(arm)"
    model = joint(V, S, LINE, jm.Event(formula, baseline=baseline, nodes=16))
    point, v = prior_point(model, death_shape_log__=np.log([0.3, 3.0]))
    centre = next(iter(model._spec.events["death"].centre.values()))
    times = DISTRIBUTIONS[baseline](v["death_shape"][STRATUM], scale=v["death_scale"][STRATUM])
    level, slope = (v["y_beta"] + v["b"]).T

    def log_hazard(t):
        feature = (level + slope * t) ** (1 if term == "value(y)" else 2)
        return log_hazard_of(times, t) + v["death_alpha"] * (feature - centre)

    def exposure(i):
        return quad(lambda u: np.exp(log_hazard(np.exp(u))[i] + u), -80, np.log(S["end"][i]))[0]

    expected = DIED * log_hazard(S["end"].to_numpy()) - [exposure(i) for i in range(12)]
    np.testing.assert_allclose(log_density(model, point, "death_likelihood"), expected, atol=2e-5)


@both
def test_at_the_centres_times_have_the_named_distribution(baseline):
    event = jm.Event("Surv(end, status == 'dead') ~ age", baseline=baseline, centre={"age": 50})
    model = joint(V, S.assign(age=[40, 60] + [50] * 10), LINE, event)
    values = prior_point(model)[1]
    times = DISTRIBUTIONS[baseline](values["death_shape"], scale=values["death_scale"])
    at = np.array([0.01, 1, 7])
    hazard = model.baseline_hazard(as_result(model, [values]), at)["death"]
    np.testing.assert_allclose(hazard[0, 0], np.exp(log_hazard_of(times, at)))

    del values["death_log_baseline"]  # so the scale is read
    subjects = model.simulate(values, n_subjects=2000, follow_up=30, random_seed=1).subjects
    ends = subjects.query("age == 50 and status == 'dead'")["end"]
    assert stats.kstest(times.cdf(ends) / times.cdf(30), "uniform").pvalue > 1e-5


@both
@pytest.mark.parametrize(("shape", "scale"), [(0.02, 3.0), (60.0, 3.0), (0.4, 1e6), (2.0, 1e-6)])
def test_far_from_the_data_the_gradient_is_right(baseline, shape, scale):
    risk = jm.kernels.RelativeRisk(S["end"], DIED, baseline=baseline)
    with pm.Model() as model:
        x = pm.Flat("x", shape=2)
        total = risk.log_likelihood(x[0], shape=x[1]).sum()
    total = model.replace_rvs_by_values([total])[0]
    evaluate = point_function(model, [total, pytensor.grad(total, model.value_vars[0])])
    start = np.array([-np.log(scale), shape])
    steps = 1e-6 * np.diag([1, shape])
    slopes = [
        (evaluate({"x": start + s})[0] - evaluate({"x": start - s})[0]) / 2 / s.sum() for s in steps
    ]
    np.testing.assert_allclose(evaluate({"x": start})[1], slopes, rtol=1e-4, equal_nan=False)


@pytest.mark.slow
@both
def test_maximum_likelihood_agrees_with_lifelines(baseline):
    subjects = jm.datasets.pbc()[1]
    event = jm.Event("Surv(years, status == 'dead') ~ 1", baseline=baseline)
    fit = jm.JointModel(events={"death": event}, subjects=subjects, subject="id").fit_ml()
    kind = {"loglogistic": LogLogisticFitter, "lognormal": LogNormalFitter}[baseline]
    theirs = kind().fit(subjects["years"], subjects["status"] == "dead")
    assert fit.log_likelihood == pytest.approx(theirs.log_likelihood_, abs=1e-3)
    assert fit.derived["death_scale"] == pytest.approx(theirs.median_survival_time_, rel=1e-3)
    assert fit.values["death_shape"] == pytest.approx(theirs.params_.iloc[1], rel=1e-3)
