"""Scores, their intervals, residuals and predictive checks, on data from known parameters."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sksurv.metrics import brier_score, cumulative_dynamic_auc
from sksurv.nonparametric import kaplan_meier_estimator
from sksurv.util import Surv
from support import LIMIT, as_result, joint, trial

import pymc_jm as jm
from pymc_jm.validation.accuracy import Outcomes
from pymc_jm.validation.assessment import Assessment

matplotlib.use("agg")
EVENT = jm.Event(
    "Surv(end, status == 'dead') ~ value(y)", baseline="exponential", centre={"value(y)": 0}
)
TRUTH = {"y_beta": [1.0, 0.1], "y_sigma": 0.5, "random_sd": [0.8, 0.2], "random_corr": np.eye(2)}
TRUTH |= {"death_alpha": [1.0], "death_log_baseline": -3.5}
WINDOW = {"landmark": 2, "horizon": 5}


def build(tables):
    return joint(*tables, "y ~ t + (t | id)", EVENT)


@pytest.fixture(scope="module")
def tables():
    visits, subjects = build(trial()).simulate(
        TRUTH, n_subjects=3000, visit_times=range(7), follow_up=7, random_seed=1
    )
    censoring = np.random.default_rng(2).uniform(0, 14, len(subjects))
    subjects["status"] = subjects["status"].where(subjects["end"] < censoring, "alive")
    subjects["end"] = np.minimum(subjects["end"], censoring)
    return visits[visits["t"] <= subjects["end"].to_numpy()[visits["id"] - 1]], subjects


@pytest.fixture(scope="module")
def model(tables):
    return build(tables)


@pytest.fixture(scope="module")
def idata(model):
    return as_result(model, [TRUTH] * 100)


@pytest.fixture(scope="module")
def assessment(model, idata):
    return model.assess(idata, **WINDOW, progressbar=False)


def test_scores_equal_scikit_survivals(assessment):
    outcomes = Surv.from_arrays(assessment.outcomes.cause == 0, assessment.outcomes.end)
    risks, score = assessment.risks[:, 0], assessment.score()["estimate"]
    assert score["auc", "death"] == pytest.approx(
        cumulative_dynamic_auc(outcomes, outcomes, risks[:, -1], 5)[1], abs=1e-6
    )
    briers = brier_score(outcomes, outcomes, 1 - risks, assessment.times[1:])[1]
    assert score["brier", "death"] == pytest.approx(briers[-1])
    assert score["integrated_brier", "death"] == pytest.approx(
        np.trapezoid([0, *briers], assessment.times) / 3
    )
    curve = assessment.roc().loc["death"]
    assert np.trapezoid(curve["true_positive_rate"], curve["false_positive_rate"]) == pytest.approx(
        score["auc", "death"]
    )


def test_predictions_are_calibrated(assessment):
    groups = assessment.calibration()
    errors = (groups["upper"] - groups["lower"]) / (2 * 1.96)
    assert ((groups["observed"] - groups["predicted"]).abs() < LIMIT * errors).all()
    assert groups["observed"].is_monotonic_increasing


def by_hand(end, cause, risk, events=("a",)):
    risks = np.tile(np.reshape(risk, (-1, 1, 1)), (1, len(events), 10))
    outcomes = Outcomes(np.array(end, float), np.array(cause))
    return Assessment(
        pd.RangeIndex(len(end)), outcomes, list(events), np.linspace(0, 4, 11), risks, "external"
    )


def test_ties_and_competing_events():
    # The event at 2 precedes that censoring, which leaves 4 of 5, so later subjects weigh 5 / 4.
    # The event at the horizon is a case. The competing event and the censoring there are controls.
    risk = [0.9, 0.5, 0.7, 0.4, 0.3, 0.1]
    score = by_hand([2, 2, 3, 4, 4, 6], [0, -1, 1, 0, -1, -1], risk, "ab").score()["estimate"]
    assert score["auc", "a"] == pytest.approx((3 + 1.25 * 2) / (2.25 * 3))
    assert score["brier", "a"] == pytest.approx(
        (0.1**2 + 1.25 * (0.7**2 + 0.6**2 + 0.3**2 + 0.1**2)) / 6
    )


@pytest.mark.slow
def test_intervals_for_auc_cover():
    def cohort(n, rng):
        risk = rng.normal(size=n)
        return risk, rng.exponential(8 * np.exp(-risk)), rng.exponential(8, n)

    risk, death, _ = cohort(2_000_000, np.random.default_rng(0))
    truth = stats.mannwhitneyu(risk[death <= 4], risk[death > 4]).statistic / (
        (death <= 4).sum() * (death > 4).sum()
    )
    covered = 0
    for seed in range(1, 1001):
        risk, death, censoring = cohort(200, np.random.default_rng(seed))
        auc = (
            by_hand(np.minimum(death, censoring), (death < censoring) - 1, stats.norm.cdf(risk))
            .score()
            .iloc[0]
        )
        covered += auc["lower"] < truth < auc["upper"]
    print("covered", covered)
    assert stats.binomtest(int(covered), 1000, 0.95).pvalue > 0.01


def test_paired_differences(assessment, tables):
    assert (assessment.score(assessment).loc["auc_difference", ["estimate", "lower", "upper"]] == 0).all(
        axis=None
    )
    first = tables[0].groupby("id")["y"].first().sample(frac=1, random_state=1)
    score = assessment.score(against=first)
    assert "brier_difference" not in score.index  # a marker is not a probability
    width = score["upper"] - score["lower"]
    assert score.loc[("auc_difference", "death"), "lower"] > 0
    assert width["auc_difference", "death"] < width["auc", "death"] * 2**0.5
    with pytest.raises(jm.DataError, match="no value for subjects"):
        assessment.score(first[:10])


def test_risks_from_any_source(assessment, tables):
    subjects = tables[1].set_index("id").sample(frac=1, random_state=1)
    outcome = {"end": subjects["end"], "happened": subjects["status"] == "dead"}
    risk = assessment.risk["death"] ** 2
    own = jm.assess(risk[::-1], **outcome, **WINDOW)
    at_risk = subjects.loc[risk.index]
    outcomes, score = Surv.from_arrays(at_risk["status"] == "dead", at_risk["end"]), own.score()
    found = score["estimate"].xs("event", level="event")
    assert found["auc"] == pytest.approx(
        cumulative_dynamic_auc(outcomes, outcomes, risk, 5)[1], abs=1e-6
    )
    assert found["brier"] == pytest.approx(brier_score(outcomes, outcomes, 1 - risk, 5)[1][0])
    times, survival = kaplan_meier_estimator(outcomes["event"], outcomes["time"])
    assert found["observed_over_expected"] == pytest.approx((1 - survival[times <= 5][-1]) / risk.mean())
    assert set(score["validation"]) == {"not stated"}
    assert own.calibration()["observed"].equals(
        assessment.calibration()["observed"].rename({"death": "event"})
    )

    named = jm.assess(
        risk.to_frame(), end=outcome["end"], happened=outcome["happened"].to_frame("death"), **WINDOW
    )
    for sign, (one, other) in zip([1, -1], [(named, assessment), (assessment, named)], strict=True):
        paired = one.score(other)["estimate"].xs("death", level="event")
        assert paired["auc_difference"] == pytest.approx(0)
        assert sign * paired["brier_difference"] > 0


END = pd.Series([2, 2, 3, 4, 4, 6, 0.5])
HAPPENED = pd.DataFrame({"b": [0, 0, 1, 0, 0, 0, 1], "a": [1, 0, 0, 1, 0, 0, 0]})
RISK = pd.DataFrame({"a": [0.9, 0.5, 0.7, 0.4, 0.3, 0.1]})
GIVEN = {"risk": RISK, "end": END, "happened": HAPPENED, "landmark": 1, "horizon": 4}


def test_given_risks_with_a_competing_event():
    """The cohort of `test_ties_and_competing_events`, and one who left before the landmark."""
    assert jm.assess(**GIVEN).score()["estimate"]["auc", "a"] == pytest.approx(
        (3 + 1.25 * 2) / (2.25 * 3)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"risk": RISK[1:]}, r"`risk` has no value for subjects \[0\]"),
        ({"risk": RISK * 2}, r"must be a probability.*\[0, 2\]"),
        ({"risk": RISK["a"]}, "two Series, or as DataFrames"),
        ({"risk": RISK["a"].to_numpy(), "happened": HAPPENED["a"]}, "one per subject id"),
        ({"happened": HAPPENED + 1}, "true or false"),
        ({"happened": HAPPENED.assign(b=1)}, "one event at most"),
        ({"happened": HAPPENED.assign(a="dead")}, "finite numbers"),
        ({"end": END.to_numpy()}, "must be a Series"),
        ({"end": END.where(END < 6)}, r"`end` has no value for subjects \[5\]"),
        ({"horizon": 1}, "later than `landmark`"),
        ({"landmark": "1"}, "numbers"),
        ({"landmark": 7, "horizon": 8}, "Nobody is at risk"),
    ],
)
def test_given_risks_are_checked(change, message):
    with pytest.raises(jm.DataError, match=message):
        jm.assess(**GIVEN | change)


def test_scores_say_whether_they_are_apparent(model, idata, tables):
    visits, subjects = (table[table["id"] <= 200] for table in tables)
    assert set(model.score(idata, visits=visits, subjects=subjects, **WINDOW)["validation"]) == {
        "apparent"
    }
    visits, subjects = trial()
    assert set(model.score(idata, visits=visits, subjects=subjects, **WINDOW)["validation"]) == {
        "external"
    }


@pytest.mark.parametrize("labels", [{"dead": "Dead"}, {"dead": "deceased"}])
def test_other_status_labels_are_refused(model, idata, labels):
    visits, subjects = trial()
    with pytest.raises(jm.DataError, match="'status'"):
        model.score(idata, visits=visits, subjects=subjects.replace({"status": labels}), **WINDOW)


def test_residuals(model, idata, tables):
    events = model.residuals(idata, "event", random_seed=1, progressbar=False)
    martingale = events["martingale"]
    assert abs(martingale.mean()) < LIMIT * martingale.sem()
    np.testing.assert_allclose(
        martingale + events["cox_snell"], tables[1]["status"] == "dead", atol=1e-12
    )
    markers = model.residuals(idata, random_seed=1, progressbar=False)
    np.testing.assert_array_equal(markers["observed"], tables[0]["y"])
    assert abs(markers["residual"].mean()) < LIMIT * markers["residual"].sem()
    assert 0.7 < markers["pearson"].std() < 1  # fitted effects absorb part of the noise


def test_predictive_checks_allow_for_drop_out(model, idata, tables):
    checks = model.sample_posterior_predictive(idata, random_seed=1, progressbar=False)
    late = tables[0]["t"].to_numpy() == 6
    replicated = checks.posterior_predictive["y"][0, :, late].mean("y_visit")
    observed = checks.observed_data["y"][late].mean()
    assert abs(observed - replicated.mean()) < LIMIT * replicated.std()
    assert 1.6 - observed > LIMIT * replicated.std()  # which the population's mean would fail

    died = tables[1]["status"] == "dead"
    curve = stats.ecdf(stats.CensoredData(tables[1]["end"][died], right=tables[1]["end"][~died])).sf
    low, high = (limit.evaluate(5) for limit in curve.confidence_interval(1 - 1e-5))
    assert low < (checks.posterior_predictive["event_time"] > 5).mean() < high
    for name, label in ("event_time", "t, since entry"), ("y", "y"):
        assert (
            model.plot_check(checks, name, num_samples=2).get_viz("figure").axes[0].get_xlabel() == label
        )


def test_plots_have_labels(model, idata, assessment):
    patient = model.plot_patient(idata, assessment.ids[0], **WINDOW).get_viz("figure").axes
    assert [(a.get_xlabel(), a.get_ylabel()) for a in patient] == [
        ("t", "y"),
        ("", "Risk, given event-free at 2"),
    ]
    assert assessment.plot_roc().get_viz("figure").axes[0].get_ylabel() == "Sensitivity"
    assert assessment.plot_calibration().get_viz("figure").axes[0].get_xlabel() == "Predicted risk"


@pytest.mark.slow
def test_cross_validation_on_dask(tables):
    from dask.distributed import Client

    model = build([table[table["id"] <= 300] for table in tables])
    alone = model.cross_validate(**WINDOW, folds=3)
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        spread = model.cross_validate(**WINDOW, folds=3, executor=client.get_executor())
    np.testing.assert_allclose(spread.risks, alone.risks, atol=1e-6)
    score = alone.score(against=model.assess(model.fit(random_seed=1, quiet=True), **WINDOW))
    assert set(score["validation"]) == {"cross-validated"}
    assert 0 < abs(score.loc[("auc_difference", "death"), "estimate"]) < 0.03
    with pytest.warns(jm.ConvergenceWarning, match="Fold 2"):
        model.cross_validate(**WINDOW, folds=2, draws=20)


@pytest.mark.slow
def test_pbc_agrees_with_jmbayes2():
    """The figures are from JMbayes2 0.6-5 (Rizopoulos and others)."""
    marker, event = (
        "log(bili) ~ year * sex + (year | id)",
        "Surv(years, status != 'alive') ~ sex + value(y)",
    )
    model = joint(*jm.datasets.pbc(), marker, event, time="year")
    idata = model.fit(random_seed=1, quiet=True)
    risk = model.predict_event(idata, landmark=5, times=[6, 7, 8, 10], draws=None, random_seed=1)["risk"]
    risk = risk.sel(subject=[2, 25], event="death").mean(("chain", "draw"))
    score = model.score(idata, landmark=5, horizon=8, draws=None)
    print(risk.to_numpy(), score)
    np.testing.assert_allclose(
        risk, [[0.067, 0.152, 0.254, 0.475], [0.008, 0.017, 0.027, 0.046]], atol=0.03
    )
    assert (score["at_risk"] == 202).all()
    np.testing.assert_allclose(score["estimate"][:2], [0.824, 0.123], atol=0.01)
