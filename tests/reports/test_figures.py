"""The figures draw the right numbers: the data's by other libraries, and a true model's around them."""

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import trials
from lifelines import AalenJohansenFitter
from scipy import stats
from support import as_result, joint, prior_point, trial

import pymc_jm as jm
from pymc_jm.reports.observed import aalen_johansen, time_bins

matplotlib.use("agg")
VISITS, SUBJECTS = trials.simulate(800, np.random.default_rng(0))


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def true():
    model = trials.build(VISITS, SUBJECTS, "exponential")
    return model, as_result(model, [trials.true_values(model)] * 100)


def test_aalen_johansen_with_delayed_entry():
    rng = np.random.default_rng(0)
    entry = rng.uniform(0, 1, 200)
    end, cause = entry + rng.exponential(2, 200), rng.integers(-1, 2, 200)
    found = aalen_johansen(entry, end, cause, 2, np.sort(end))
    for k in range(2):
        other = AalenJohansenFitter(calculate_variance=False).fit(end, cause + 1, k + 1, entry=entry)
        np.testing.assert_allclose(found[k], other.predict(np.sort(end)), atol=1e-12)


def test_tied_times_leave_no_tiny_bin():
    time = np.r_[np.zeros(200), np.random.default_rng(0).uniform(0, 5, 1000)]
    assert np.bincount(time_bins(time)).min() >= 50


def test_trajectories_among_survivors_pass_through_the_observed_means(true):
    model, idata = true
    (axes,) = model.plot_trajectories(idata, "y", "old", draws=4, random_seed=1).get_viz("figure").axes
    survivors, everyone, observed = axes.lines[:3]
    young = VISITS[SUBJECTS["old"][VISITS["id"]].to_numpy() == 0].groupby("t")["y"]
    np.testing.assert_allclose(observed.get_ydata(), young.mean())
    near, far = (
        abs(np.interp(young.mean().index, *line.get_data()) - young.mean()) / young.sem()
        for line in (survivors, everyone)
    )
    assert near.max() < 4.5 < far.max()


def test_risks_follow_aalen_johansen(true):
    model, idata = true
    panels = model.plot_survival(idata, "arm", draws=4, random_seed=1).get_viz("figure").axes
    assert [axes.get_title() for axes in panels] == ["death", "drop_out"]
    for axes in panels:
        for k, arm in enumerate(trials.ARMS):
            modelled, observed = (
                np.interp(3.5, *line.get_data()) for line in axes.lines[2 * k : 2 * k + 2]
            )
            own = SUBJECTS[SUBJECTS["arm"] == arm]  # of whom nobody is censored before 3.5
            count = ((own["status"] == axes.get_title()) & (own["end"] <= 3.5)).sum()
            assert observed == pytest.approx(count / len(own), abs=1 / len(own))
            assert stats.binomtest(count, len(own), modelled).pvalue > 1e-4


def test_baseline_hazard(true):
    model, idata = true
    axes = model.plot_baseline_hazard(idata).get_viz("figure").axes[0]
    np.testing.assert_allclose(
        axes.lines[0].get_ydata(), np.exp(idata.posterior["death_log_baseline"][0, 0])
    )


def outside(axes):
    """For each observed curve: the share of its points that lie outside their band."""
    shares = []
    observed = [line for line in axes.lines if line.get_color() == "black" and line.get_visible()]
    for band, line in zip(axes.collections, observed, strict=True):
        limits = pd.DataFrame(band.get_paths()[0].vertices).groupby(0)[1]
        shares.append(np.mean((line.get_ydata() < limits.min()) | (line.get_ydata() > limits.max())))
    return shares


def test_checks_by_time_group_and_cause_show_a_wrong_model(true):
    model, _ = true
    right = trials.true_values(model)
    # One arm's slope is wrong, and so is another's hazard of death.
    wrong = right | {"y_beta": right["y_beta"] + np.array([0, 0, 0, 0, 0, 0.4])}
    wrong["death_gamma"] = right["death_gamma"] + np.array([1.2, 0, 0, 0])
    for values, is_wrong in (right, False), (wrong, True):
        checks = model.sample_posterior_predictive(as_result(model, [values] * 100), random_seed=1)
        marker = model.plot_check(checks, "y", "arm", num_samples=2).get_viz("figure").axes
        assert [axes.get_title() for axes in marker[1:]] == [f"arm = {arm}" for arm in trials.ARMS]
        assert (np.mean(outside(marker[4])) > 0.4) == is_wrong
        assert np.mean(outside(marker[1])) < 0.4
        pooled, *events = model.plot_check(checks, by="arm", num_samples=2).get_viz("figure").axes
        labels = [f"Risk of {name}" for name in trials.HAZARDS for _ in trials.ARMS]
        assert [axes.get_ylabel() for axes in events] == labels
        assert (outside(events[1])[0] > 0.5) == is_wrong
    # Survivors' times lie just past the axis. A step drawn before its time would plunge on it.
    assert {line.get_drawstyle() for line in pooled.lines} == {"steps-post"}
    with pytest.raises(jm.ResultError, match="other data"):
        trials.build(VISITS.assign(y=VISITS["y"] + 1), SUBJECTS, "exponential").plot_check(checks, "y")


def test_a_patient_with_several_markers_has_one_panel_of_risk():
    markers = {"y": "y ~ t + (1 | id)", "dose": "dose ~ 1 + (1 | id)"}
    model = joint(
        *trial(), markers, jm.Event("Surv(end, status == 'dead') ~ value(y)", baseline="exponential")
    )
    figure = model.plot_patient(as_result(model, [prior_point(model)[1]] * 4), 1, landmark=1).get_viz(
        "figure"
    )
    assert [axes.get_ylabel() for axes in figure.axes] == ["y", "dose", "Risk, given event-free at 1"]
