"""Predictions past the last follow-up time, against closed forms."""

import numpy as np
import pytest
from scipy import stats
from support import as_result, joint, prior_point, trial

import pymc_jm as jm

V, S = trial(12)
TIMES = np.array([5, 9, 60])
LEVEL = "y ~ t + (1 | id)"


@pytest.fixture(scope="module")
def fitted():
    model = joint(V, S, LEVEL, jm.Event("Surv(end, status == 'dead') ~ 1", baseline="loglogistic"))
    values = prior_point(model)[1] | {"death_shape": 2.0, "death_log_baseline": -np.log(20)}
    return model, as_result(model, [values]), values, stats.fisk(2, scale=20)


def test_curves_follow_the_distribution(fitted):
    model, result, values, times = fitted
    predicted = model.predict_event(result, landmark=2, times=TIMES, extrapolate=True)
    first = predicted.isel(chain=0, draw=0, subject=0)
    np.testing.assert_allclose(first["survival"], times.sf(TIMES) / times.sf(2), rtol=1e-6)
    area = 20 * (np.arctan(TIMES / 20) - np.arctan(2 / 20))
    np.testing.assert_allclose(first["restricted_mean"], 2 + area / times.sf(2), rtol=1e-4)
    np.testing.assert_allclose(first["median"], times.isf(times.sf(2) / 2), rtol=1e-4)
    late = model.predict_event(result, landmark=9, times=[60], extrapolate=True)
    np.testing.assert_allclose(late["survival"], times.sf(60) / times.sf(9), rtol=1e-6)

    population = model.standardised_survival(result, TIMES, extrapolate=True)
    np.testing.assert_allclose(population["survival"][0, 0], times.sf(TIMES), rtol=1e-6)
    baseline = model.baseline_hazard(result, TIMES, extrapolate=True)
    curves = model.fitted_curves(result, TIMES, 1, extrapolate=True)
    for hazard in baseline["death"], curves["hazard"]:
        np.testing.assert_allclose(hazard.squeeze(), times.pdf(TIMES) / times.sf(TIMES), rtol=1e-5)
    marker = model.predict_marker(result, landmark=2, times=TIMES, extrapolate=True)
    np.testing.assert_allclose(marker["value"].diff("time") / np.diff(TIMES), values["y_beta"][1])
    for found in predicted, population, baseline, curves, marker:
        assert found["extrapolated"].to_numpy().tolist() == [False, True, True]


def test_it_must_be_asked_for(fitted):
    model, result, *_ = fitted
    with pytest.raises(jm.DataError, match="extrapolate=True"):
        model.predict_event(result, landmark=2, times=TIMES)
    with pytest.raises(jm.DataError, match="must be numbers"):
        model.predict_event(result, landmark=2, times=[np.inf], extrapolate=True)


def test_knots_do_not_extrapolate_but_markers_do():
    model = joint(V, S, LEVEL)
    result = as_result(model, [prior_point(model)[1]])
    with pytest.raises(jm.DataError, match=r"\['death'\] have a parametric baseline"):
        model.standardised_survival(result, TIMES, extrapolate=True)
    assert model.predict_marker(result, landmark=2, times=TIMES, extrapolate=True)["extrapolated"].any()


def test_a_trials_estimands():
    event = jm.Event("Surv(end, status == 'dead') ~ arm", baseline="exponential", centre={"arm[T.b]": 0})
    model = joint(V, S, LEVEL, event)
    values = prior_point(model)[1] | {"death_log_baseline": np.log(0.05), "death_gamma": [np.log(0.5)]}
    result = as_result(model, [values] * 2)
    table = model.treatment_effect(result, "arm", TIMES, extrapolate=True).loc["risk_difference"]
    np.testing.assert_allclose(table["mean"], np.exp(-0.05 * TIMES) - np.exp(-0.025 * TIMES), rtol=1e-6)
    means = model.marginal_means(result, "y", TIMES, extrapolate=True)
    ratios = model.hazard_ratio(result, "arm", times=TIMES, extrapolate=True)
    for found in table, means, ratios:
        assert found["extrapolated"].to_numpy().tolist() == [False, True, True]


def test_hazards_that_overflow_still_share_the_risk():
    events = {
        name: jm.Event(f"Surv(end, status == '{name}') ~ 1", baseline="gompertz")
        for name in ("dead", "moved")
    }
    model = joint(V, S, LEVEL, events)
    result = as_result(model, [prior_point(model)[1] | {"dead_shape": 0.5, "moved_shape": 0.4}])
    found = model.predict_event(result, landmark=0, times=[30, 5000], extrapolate=True)
    np.testing.assert_allclose(found["risk"].sum("event", skipna=False), 1)
    np.testing.assert_allclose(found["restricted_mean"].diff("time"), 0, atol=1e-9)
    population = model.standardised_survival(result, [30, 5000], extrapolate=True)
    np.testing.assert_allclose(population["risk"].sum("event", skipna=False), 1)
