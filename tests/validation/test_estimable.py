"""Scores give no number that the follow-up cannot, and know the fitted subjects."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import as_result, joint

import pymc_jm as jm
from pymc_jm.validation.accuracy import Outcomes
from pymc_jm.validation.assessment import Assessment, _percentile_limits
from pymc_jm.validation.overlap import was_fitted

matplotlib.use("agg")


def assessed(end, died, horizon=4.0):
    """Subjects in order of predicted risk."""
    risks = np.tile(np.linspace(0.1, 0.9, len(end))[:, None, None], (1, 1, 10))
    outcomes = Outcomes(np.array(end, float), np.array(died, int) - 1)
    times = np.linspace(0, horizon, 11)
    return Assessment(pd.RangeIndex(len(end)), outcomes, ["a"], times, risks, "external")


def kaplan_meier_risk(end, died, horizon):
    end, died = np.array(end, float), np.array(died, bool)
    return stats.ecdf(stats.CensoredData(end[died], right=end[~died])).cdf.evaluate(horizon)


@pytest.mark.parametrize("method", ["score", "roc", "calibration", "plot_roc", "plot_calibration"])
@pytest.mark.parametrize(("last", "latest"), [(0, "is 3.9"), (1, "is just before 3.9")])
def test_a_horizon_past_follow_up_is_refused(method, last, latest):
    with pytest.raises(jm.DataError, match=latest):
        getattr(assessed([1, 2, 2.5, 3, 3.5, 3.9], [1, 0, 1, 0, 0, last]), method)()


def test_the_latest_usable_horizon_is_usable():
    end, died = [1, 2, 3, 3.9, 3.9, 3.9], [1, 0, 1, 1, 0, 0]
    ratio = assessed(end, died, 3.9).score().loc[("observed_over_expected", "a"), "estimate"]
    assert ratio * 0.5 == pytest.approx(kaplan_meier_risk(end, died, 3.9))


@pytest.mark.parametrize("censored", [0, 2])
def test_everybody_having_the_event_is_estimable(censored):
    assessment = assessed(np.linspace(1, 3, 30), np.arange(30) >= censored)
    score = assessment.score().xs("a", level="event")
    assert score.loc["brier", "estimate"] == pytest.approx(
        np.mean((1 - assessment.risk["a"][censored:]) ** 2)
    )
    assert score.loc["auc", ["estimate", "lower", "upper"]].isna().all()
    np.testing.assert_allclose(assessment.calibration(1)[["observed", "lower", "upper"]], 1)
    assert "No AUC" in assessment.plot_roc().get_viz("figure").axes[0].get_legend().texts[0].get_text()


def test_groups_without_follow_up_have_no_observed_risk():
    early, died = np.linspace(1, 3.5, 20), np.resize([1, 0, 1, 0, 0], 20)
    groups = [
        (early + 2, died),  # many are left
        (np.r_[early[:-1], 5], died),  # one is left, and a third of the resamples lack it
        (early, died),  # the last is censored
        (early, died[::-1]),  # the last happens to die
    ]
    assessment = assessed(*np.hstack(groups))
    table = assessment.calibration(4)
    expected = [kaplan_meier_risk(*group, 4) for group in groups[:2]]
    np.testing.assert_allclose(table["observed"], [*expected, np.nan, np.nan])
    assert table["upper"].notna().tolist() == [True, False, False, False]
    legend = assessment.plot_calibration(4).get_viz("figure").axes[0].get_legend()
    assert [text.get_text() for text in legend.texts] == ["No interval", "Nobody left to observe"]


def test_resamples_without_a_value_widen_the_interval():
    resampled = np.r_[np.arange(991.0), np.full(10, np.nan)]
    np.testing.assert_allclose(_percentile_limits(resampled[None], 0.95), [[15, 975]])


def cohort(seed, n=200):
    """Ids 1 to n, in order of arm, with one schedule of visits and one closing date."""
    rng = np.random.default_rng(seed)
    level, death = rng.normal(size=n), rng.exponential(25, n) + 2
    subjects = pd.DataFrame({"id": np.arange(1, n + 1), "end": death.clip(0, 6), "died": death < 6})
    subjects["arm"] = np.where(subjects["id"] <= n / 2, "a", "b")
    visits = pd.DataFrame({"id": np.repeat(subjects["id"], 4), "t": np.tile(np.arange(4) / 3, n)})
    y = np.repeat(level, 4) + rng.normal(0, 0.5, 4 * n)
    return visits.assign(y=y, sick=(y > 1) * 1), subjects


def build(tables, marker="y"):
    formula = jm.Marker(f"{marker} ~ t + (1 | id)", "bernoulli" if marker == "sick" else "gaussian")
    return joint(*tables, formula, jm.Event("Surv(end, died) ~ arm + value(y)", baseline="exponential"))


def recognised(model, other):
    new = other._spec.cohort
    return was_fitted(model._spec, new.subjects, new.visits, new.end)


CHANGES = {
    "rounded times": lambda table: table.round({"t": 1, "end": 1}),
    "text ids": lambda table: table.assign(id=table["id"].map("{:04}".format)),
    "new ids": lambda table: table.assign(id="P" + (500 - table["id"]).astype(str)),
    "everything": lambda table: table.round(2).assign(id=201 - table["id"]),
    "single precision": lambda table: table.astype(dict.fromkeys(table.select_dtypes(float), "float32")),
}


@pytest.mark.parametrize(
    ("marker", "change"), [*(("y", c) for c in CHANGES), ("sick", "rounded times"), ("sick", "text ids")]
)
def test_fitted_subjects_are_recognised(marker, change):
    changed = build(map(CHANGES[change], cohort(0)), marker)
    assert recognised(build(cohort(0), marker), changed).all()


@pytest.mark.parametrize("marker", ["y", "sick"])
def test_other_cohorts_with_the_same_ids_and_closing_date_are_not(marker):
    model = build(cohort(0), marker)
    assert not any(recognised(model, build(cohort(seed), marker)).any() for seed in range(1, 6))


def test_the_overlap_is_reported():
    model = build(cohort(0))
    values = {"y_beta": [0, 0], "y_sigma": 0.5, "random_sd": [1], "random_corr": [[1]]}
    values |= {"death_alpha": [0.1], "death_gamma": [0], "death_log_baseline": -3}
    idata, window = as_result(model, [values] * 4), {"landmark": 1, "horizon": 5, "progressbar": False}
    for count, validation in (30, "external"), (120, "apparent"):
        visits, subjects = (
            pd.concat([old[old["id"] <= count], new[new["id"] > count]]).round(3).astype({"id": str})
            for old, new in zip(cohort(0), cohort(1), strict=True)
        )
        assessment = model.assess(idata, visits=visits, subjects=subjects, **window)
        assert (assessment.overlap, assessment.validation) == (count, validation)
        assert (assessment.score()["overlap"] == count).all()
    assert model.assess(idata, **window).overlap == 200
    assert model.assess(idata, subjects=cohort(1)[1], **window).overlap == 0


def test_cross_validation_refuses_before_it_fits():
    visits, subjects = cohort(0)
    subjects.loc[0, ["end", "died"]] = 9, True
    with pytest.raises(jm.DataError, match="just before 9"):
        build((visits, subjects)).cross_validate(landmark=1, horizon=9)
