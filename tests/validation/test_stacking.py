"""The log score, calibration error and stacking, where the true risks are known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.special import entr
from support import LIMIT

import pymc_jm as jm


def cohort(count, seed):
    """Each of two parts is a risk, and the true risk by time 1 is 0.7 of one and 0.3 of the other."""
    rng = np.random.default_rng(seed)
    parts = pd.DataFrame(rng.uniform(0.02, 0.8, (count, 2)))
    true = parts @ [0.7, 0.3]
    event, censoring = rng.exponential(-1 / np.log1p(-true)), rng.uniform(0, 3, count)
    outcomes = {"end": pd.Series(np.minimum(event, censoring)), "happened": pd.Series(event < censoring)}
    return true, parts, lambda risk: jm.assess(risk, **outcomes, landmark=0, horizon=1)


@pytest.fixture(scope="module")
def large():
    return cohort(4000, 0)


def test_log_score_of_true_risks_is_their_entropy(large):
    true, parts, assess = large
    scores = assess(true).score(against=parts[1]).xs("event", level="event")
    estimate, lower, upper = scores.loc["log_score", ["estimate", "lower", "upper"]]
    assert abs(estimate - (entr(true) + entr(1 - true)).mean()) < LIMIT * (upper - lower) / 3.92
    assert scores.loc["log_score_difference", "upper"] < 0


def test_calibration_error_is_the_gap_to_the_true_risk(large):
    true, _, assess = large
    assert (assess(true).calibration_error()["lower"] == 0).all()
    found = assess(true**2).calibration_error(0.9999).xs("event", level="event")
    gap = true - true**2
    expected = pd.Series({"mean": gap.mean(), "median": gap.median(), "90th_centile": gap.quantile(0.9)})
    assert expected[found.index].between(found["lower"], found["upper"]).all()
    assert (found["lower"] > 0.15).all()
    constant = assess(0 * true + 0.1)
    observed = constant.calibration(1)["observed"].item()
    np.testing.assert_allclose(constant.calibration_error()["estimate"], observed - 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("power", [1, 1.3])
def test_calibration_intervals_cover(power):
    covered = []
    for seed in range(200):
        true, _, assess = cohort(400, seed)
        found = assess(true**power).calibration_error().xs("event", level="event")
        gap = true - true**power
        expected = pd.Series([gap.quantile(0.9), gap.mean(), gap.median()], found.index)
        covered.append(expected.between(found["lower"], found["upper"]))
    print(np.mean(covered, axis=0))
    assert (np.mean(covered, axis=0) > 0.95 - LIMIT * np.sqrt(0.95 * 0.05 / 200)).all()


@pytest.mark.parametrize("metric", ["brier", "log_score"])
def test_stacking_finds_the_true_mixture(metric):
    weights = []
    for seed in range(12):
        _, parts, assess = cohort(2000, seed)
        weights.append(jm.stack({"a": assess(parts[0]), "b": assess(parts[1])}, metric).weights)
    weights = pd.DataFrame(weights)
    assert (abs(weights.mean() - [0.7, 0.3]) < LIMIT * weights.sem()).all()
    assert (weights.sem() < 0.02).all()


def test_a_stack_is_scored_without_its_own_outcomes_and_combines_risks():
    true, parts, assess = cohort(300, 0)
    first, second = assess(parts[0]), assess(parts[1])
    stacked = jm.stack({"a": first, "b": second})
    shares = (stacked.assessment.risk["event"] - parts[1]) / (parts[0] - parts[1])
    assert shares.round(6).nunique() == 10
    assert abs(shares.mean() - stacked.weights["a"]) < 0.02
    draws = xr.DataArray([[[0.1, 0.2], [0.3, 0.4]]], dims=("chain", "draw", "subject"))
    combined = stacked.combine({"a": draws, "b": 0 * draws})
    np.testing.assert_allclose(combined, stacked.weights["a"] * np.array([0.2, 0.3]))
    for risks, message in [({"a": true}, "one for each"), ({"a": true, "b": true[1:]}, "same subjects")]:
        with pytest.raises(jm.DataError, match=message):
            stacked.combine(risks)
    refused = {
        "two or more": {"a": first},
        "overfits": {"a": first, "b": replace(second, validation="apparent")},
        "same subjects": {"a": first, "b": cohort(300, 1)[2](true)},
    }
    for message, given in refused.items():
        with pytest.raises(jm.DataError, match=message):
            jm.stack(given)
