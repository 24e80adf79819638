"""Formulas, options and priors."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats
from support import EVENT, as_result, joint, log_density, prior_point, trial

import pymc_jm as jm

V, S = trial()
SURV = "Surv(end, status == 'dead')"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"marker": "y ~ t"}, "no random effects"),
        ({"marker": "y ~ t + (t | id"}, "Unbalanced"),
        ({"marker": "t + (t | id)"}, "needs one `~`"),
        ({"marker": "y ~ t + (1 | id) + (1 | arm)"}, "say which is the subject"),
        ({"marker": "y ~ lg(t) + (1 | id)"}, "Cannot evaluate"),
        ({"marker": "y ~ I(t - t.mean()) + (1 | id)"}, "depends on the other rows"),
        ({"marker": "y ~ t + I(age / age.max()) + (1 | id)"}, "depends on the other rows"),
        ({"marker": "y - y.mean() ~ t + (1 | id)"}, "depends on the other rows"),
        ({"marker": "y ~ t + offset(age - age.min()) + (1 | id)"}, "depends on the other rows"),
        ({"event": "Surv(end, end < end.max()) ~ value(y)"}, "depends on the other rows"),
        ({"marker": "y ~ cr(t, df=3) + (1 | id)"}, r"ns\(t, df=3\)"),
        ({"marker": "y ~ t + (1 | id) + (t | id)"}, "collinear"),
        ({"marker": jm.Marker("y ~ t + (1 | id)", "normal")}, "Unknown family 'normal'.*gaussian"),
        ({"marker": "y ~ t + (1 | id)", "event": f"{SURV} ~ slope(y)"}, "collinear with .*baseline"),
        ({"event": "end ~ value(y)"}, "must start with Surv"),
        ({"event": f"{SURV} ~ value(bili)"}, r"Unknown marker .*'bili'.*\['y'\]"),
        ({"event": f"{SURV} ~ value(y, window=1)"}, "Unknown option"),
        ({"event": f"{SURV} ~ value(y, lag=-1)"}, "positive number"),
        ({"event": f"{SURV} ~ I(value(y) * age)"}, "cannot be inside a function"),
        ({"event": f"{SURV} ~ bs(value(y), df=4)"}, "outermost ns or poly"),
        ({"event": f"{SURV} ~ log(value(y))"}, "undefined at some plausible"),
        ({"event": f"{SURV} ~ value(y) + I(2 * value(y))"}, "collinear"),
        ({"event": f"{SURV} ~ acceleration(y)"}, "always zero"),
        ({"event": f"{SURV} ~ change(y)"}, "over how long"),
        ({"event": f"{SURV} ~ sd(y)"}, "give 'y' a formula"),
        ({"event": f"{SURV} ~ frailty(death)"}, r"add `\(1 \| id\)`"),
        ({"event": f"{SURV} ~ age + (t | id)"}, "frailty must be"),
        ({"event": jm.Event(EVENT, recurrent="gap")}, "needs its rows at risk"),
        ({"event": jm.Event(EVENT, transition="dead")}, "needs `transition="),
        ({"event": jm.Event(EVENT, shrinkage="lasso")}, "Unknown `shrinkage`"),
        ({"event": jm.Event("Surv(entry, end, type='interval2') ~ 1", data=S)}, "not `data=`"),
        ({"event": jm.Event(EVENT, ties="efron")}, "Unknown `ties`"),
        ({"marker": "y ~ ns(t, knots=[20]) + (1 | id)"}, "inside the boundary knots"),
        ({"marker": jm.Marker("count ~ t + (1 | id)", "binomial")}, "need `trials`"),
        ({"marker": jm.Marker("count ~ t + (1 | id)", "poisson", lower=1)}, "only the Gaussian"),
        ({"marker": jm.Marker("count ~ t + (1 | id)", "poisson", sigma="~ t")}, "no residual SD"),
        ({"marker": "y ~ t + (1 | id) + (t | arm)", "subject": "id"}, r"write `\(t \|\| arm\)`"),
        ({"event": f"{SURV} ~ value(y):strata(arm)"}, "add strata"),
        ({"event": f"{SURV} ~ arm + strata(arm)"}, "collinear"),
        ({"event": {"y": EVENT}}, "both a marker and an event"),
        ({"event": jm.Event(EVENT, baseline="cox")}, "Unknown baseline"),
        ({"event": jm.Event(EVENT, knots=10**9)}, "`knots` must be"),
        ({"event": jm.Event(EVENT, knots=[3, 2])}, "`knots` must be"),
        ({"event": jm.Event(EVENT, baseline="weibull", knots=3)}, "Only the spline"),
        ({"event": jm.Event(EVENT, nodes=10**6)}, "`nodes` must be"),
        ({"event": jm.Event(EVENT, centre={"agee": 1})}, "Unknown term"),
        ({"after_follow_up": "keep"}, "Unknown `after_follow_up`"),
        ({"priors": {"alpha": pm.Normal.dist()}}, "Unknown prior name 'alpha'.*death_alpha"),
        ({"priors": {"death_alpha": stats.norm()}}, "must be like"),
        ({"priors": {"y_beta": pm.Normal.dist([0, 0])}}, r"shape \(3,\)"),
        ({"priors": {"y_sigma": pm.Normal.dist()}}, "is positive"),
        ({"priors": {"random_corr": pm.Normal.dist()}}, "LKJCorr"),
    ],
)
def test_refused(options, message):
    with pytest.raises(jm.FormulaError, match=message):
        joint(V, S, **options)


@pytest.mark.parametrize(
    ("terms", "gamma", "alpha"),
    [
        ("1", (), ()),
        ("0 + arm + C(dose > 0)", ("arm[T.b]", "C(dose > 0)[T.True]"), ()),
        (
            "shared(y) + area( y, window = 2.0 )",
            (),
            ("shared(y)[Intercept]", "shared(y)[t]", "area(y, window=2)"),
        ),
        ("value(y):arm", (), ("value(y):arm[a]", "value(y):arm[b]")),
    ],
)
def test_labels(terms, gamma, alpha):
    coords = joint(V, S, "y ~ t + I(t^2) + (t | id)", f"{SURV} ~ {terms}").pymc.coords
    assert (coords.get("death_term", ()), coords.get("death_association", ())) == (gamma, alpha)


def test_formulas_do_not_see_the_callers_variables():
    weight = np.ones(len(V))  # noqa: F841
    with pytest.raises(jm.FormulaError, match="'weight'"):
        joint(V, S, "y ~ t + weight + (1 | id)")


def test_every_prior_can_be_replaced():
    shared = pm.Normal.dist(0.5, 2)
    priors = {
        "y_beta": pm.MvNormal.dist(np.zeros(3), np.eye(3) + 1),
        "y_sigma": pm.Exponential.dist(2),
        "random_sd": pm.HalfNormal.dist([1, 3]),
        "random_corr": pm.LKJCorr.dist(n=2, eta=4),
        "death_gamma": shared,
        "death_alpha": shared,
        "death_smoothing": pm.Gamma.dist(1, 1),
    }
    model = joint(V, S, priors=priors)
    point, v = prior_point(model)
    expected = {
        "y_beta": stats.multivariate_normal(cov=np.eye(3) + 1).logpdf(v["y_beta"]),
        "y_sigma": stats.expon(scale=0.5).logpdf(v["y_sigma"]) + np.log(v["y_sigma"]),
        "random_sd": stats.halfnorm(scale=[1, 3]).logpdf(v["random_sd"]) + np.log(v["random_sd"]),
        "random_partial": stats.beta(5, 5).logpdf(v["random_partial"])
        + np.log(special.beta(5, 5) / special.beta(4, 4)),
        "death_gamma": stats.norm(0.5, 2).logpdf(v["death_gamma"]),
        "death_alpha": stats.norm(0.5, 2).logpdf(v["death_alpha"]),
        "death_smoothing": stats.expon.logpdf(v["death_smoothing"]) + np.log(v["death_smoothing"]),
    }
    for name, terms in expected.items():
        np.testing.assert_allclose(log_density(model, point, name), terms)
    assert "death_alpha ~ Normal(0.5, 2)" in repr(model)


@pytest.mark.parametrize("baseline", ["spline", "piecewise", "weibull", "gompertz", "exponential"])
def test_default_model_is_the_same_in_any_units(baseline):
    """Days for years, mg for g, and a calendar year change the density by a constant only."""
    marker = "y ~ t * age + (t | id)"
    event = jm.Event(f"{SURV} ~ age * value(y) + slope(y)", baseline=baseline)
    usual = joint(V, S, marker, event)
    subjects = S.assign(end=S["end"] * 365, age=S["age"] + 1950)
    other = joint(V.assign(t=V["t"] * 365, y=1000 * V["y"] + 77), subjects, marker, event)
    gaps = []
    for point in usual.pymc.initial_point(), prior_point(usual)[0]:
        shifts = {
            "y_sigma_log__": np.log(1000),
            "random_sd_log__": np.log([1000, 1000 / 365]),
            "death_log_baseline": -np.log(365),
        }
        converted = {name: value + shifts.get(name, 0) for name, value in point.items()}
        converted["b"] = point["b"] * [1000, 1000 / 365]
        gaps.append(log_density(usual, point) - log_density(other, converted))
    assert gaps[0] == pytest.approx(gaps[1], abs=1e-6)


def test_a_column_may_have_the_name_of_a_contrast():
    marker = "y ~ t * arm + (1 | id)"
    event = f"{SURV} ~ C(arm) + value(y) + value(y):arm"
    usual = joint(V, S, marker, event)
    subjects = S.rename(columns={"arm": "Treatment"})
    named = joint(V, subjects, *(text.replace("arm", "Treatment") for text in (marker, event)))
    point = prior_point(usual)[0]
    assert log_density(named, point) == pytest.approx(log_density(usual, point))
    assert list(named.pymc.coords["death_association"]) == ["value(y)", "value(y):Treatment[T.b]"]


@pytest.mark.parametrize(
    ("marker", "terms"),
    [
        ("y ~ 0 + t * age + (1 | id) - t:age", ["t", "age"]),
        ("y ~ (1 | id) - 1 + t", ["t"]),
        ("y ~ t + offset(age) + (1 | id) - 1", ["t"]),
    ],
)
def test_terms_are_removed_after_a_bar(marker, terms):
    assert list(joint(V, S, marker).pymc.coords["y_term"]) == terms


def test_an_offset_keeps_its_centre_for_new_rows():
    marker = joint(V, S, "y ~ t + factor(dose) + offset(center(age)) + (1 | id)")._spec.markers["y"]
    alone = marker.by_row(marker.rows[np.arange(4)])["offset"]
    np.testing.assert_allclose(alone, S["age"][0] - S["age"].mean())


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("ns(x, 2)", [[0.0, 0.486338, 0.1344831], [0.0, -0.1907121, 1.1809243]]),
        (
            "ns(x, df=3)",
            [[0.0, 0.2075735, -0.4594595], [0.0, 0.5541234, 0.4054054], [0.0, -0.2809276, 1.0540541]],
        ),
        (
            "ns(x, knots=c(2, 6), Boundary.knots=c(1, 10))",
            [
                [0.1318124, 0.1488974, -1.4821429],
                [-0.3954373, 0.5408078, 0.6964286],
                [0.2636249, -0.3397052, 1.7857143],
            ],
        ),
    ],
)
def test_natural_splines_are_those_of_r(term, expected):
    """At 0, 4 and 15, from `splines::ns` in R 4.2."""
    visits = V[V["id"] <= 10].groupby("id").head(1).assign(t=0.0, x=[0, 0, 0, 1, 2, 3, 4, 5, 8, 13])
    model = joint(visits, S, f"y ~ {term} + (1 | id)", f"{SURV} ~ age")
    design = model._spec.markers["y"].mean.fixed(pd.DataFrame({"x": [0.0, 4, 15]}))
    np.testing.assert_allclose(design[:, 1:].T, expected, atol=1e-7)


def test_spline_bases_get_no_hazard_ratio():
    model = joint(V, S, event=f"{SURV} ~ arm + ns(age, df=2) + poly(value(y), 2) + slope(y)")
    ratios = model.summary(as_result(model, [prior_point(model)[1]] * 8)).loc["death", "hazard_ratio"]
    assert ratios.dropna().index.tolist() == ["arm[T.b]", "slope(y)"]
