"""Expressions in formulas mean what they do in R, on arrays and on PyTensor variables."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from support import EVENT, MARKER, as_result, joint, log_density, prior_point, trial

import pymc_jm as jm
from pymc_jm.formulas.expressions import evaluate, value_of
from pymc_jm.formulas.functions import OF_NUMBERS
from pymc_jm.formulas.grammar import label, parse, unparse

ROWS = pd.DataFrame({"t": [0.5, 1, 2.5, 5], "d": [True, False, True, True], "code": [0.0, 1, 2, 0]})
ROWS["arm"], ROWS["text"] = pd.Categorical(list("abca")), pd.Categorical(list("0101"))
ROWS["stage"] = pd.Categorical(["low", "mid", "high", "low"], ["low", "mid", "high"], ordered=True)
# What R 4.2 gives for these rows.
IN_R = {
    "d & t < 3": [1, 0, 1, 0],
    "code == 1 | d": [1, 1, 1, 1],
    "(t > 2) + (t > 4)": [0, 0, 1, 2],
    "!d & t > 1": [0, 0, 0, 0],
    "!t > 2": [1, 1, 0, 0],
    "!code %in% c(1, 2)": [1, 0, 0, 1],
    "-t^2": [-0.25, -1, -6.25, -25],
    "2^-t": [0.7071068, 0.5, 0.1767767, 0.03125],
    "t * !d": [0, 1, 0, 0],
    "code + 1 %in% 1:2": [1, 2, 3, 1],
    "code %in% 1:2 * 3": [0, 3, 3, 0],
    "t %% 2 + t %/% 2": [0.5, 1, 1.5, 3],
    "-t %% 2": [1.5, 1, 1.5, 1],
    "pmax(t - 2, 0, code)": [0, 1, 2, 3],
    "pmin(t, 3L)": [0.5, 1, 2.5, 3],
    "ifelse(arm == 'a', t, -1)": [0.5, -1, -1, 5],
    "arm != 'a' & d == TRUE": [0, 0, 1, 0],
    "text != 0": [0, 1, 0, 1],
    "code == '1'": [0, 1, 0, 0],
    "log(t + 1, 2) + log10(t + 1)": [0.7610538, 1.30103, 2.351423, 3.363114],
    "plogis(t) * sign(code - 1)": [-0.6224593, 0, 0.9241418, -0.9933071],
    "round(t / 2) + ceiling(t) + as.integer(-t)": [1, 0, 2, 2],
    "d + d": [2, 0, 2, 2],
    "d - T": [0, -1, 0, 0],
    "as.numeric(arm %in% c('b', 'c'))": [0, 1, 1, 0],
    "stage >= 'mid'": [0, 1, 1, 0],
    "cut(t, c(0, 2, Inf), right=FALSE) == '[0,2)'": [1, 1, 0, 0],
    "1 - 2 - t / 2 / 4": [-1.0625, -1.125, -1.3125, -1.625],
}
AS_IN_PYTHON = {
    "d & ~(t > 2)": [1, 0, 0, 0],
    "arm.isin(['a', 'c'])": [1, 0, 1, 1],
    "np.where(t ** 2 > 2, np.maximum(t, 3), 0)": [0, 0, 3, 5],
    "(t - 1).clip(0) + (d == True).astype(int)": [1, 0, 2.5, 5],
    "exp10(code)": [1, 10, 100, 1],
}


@pytest.mark.parametrize(("expression", "expected"), (IN_R | AS_IN_PYTHON).items())
def test_value(expression, expected):
    np.testing.assert_allclose(evaluate(expression, ROWS).astype(float), expected, rtol=1e-6)
    assert parse(unparse(parse(expression))) == parse(expression)


def test_pytensor_variables_give_the_same_values():
    expressions = [
        text for text in IN_R if not any(word in text for word in ("arm", "text", "stage", "'"))
    ]
    expressions += [f"{name}(t / 6)" for name in OF_NUMBERS if name[0].isalpha()]
    names = {name: pt.as_tensor(ROWS[name].to_numpy()) for name in ("t", "d", "code")}
    for text in expressions:
        found = value_of(parse(text), names, {}).eval(mode="FAST_COMPILE")
        np.testing.assert_allclose(found, evaluate(text, ROWS), err_msg=text)


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        ("I((t^2)/10)", "I(t ** 2 / 10)"),
        ("I((t>1)&(t<2.50))", "I((t > 1) & (t < 2.5))"),
        ('C(arm,contr.treatment("b"))', "C(arm, contr.treatment('b'))"),
        ("bs(t, knots = [1e1, 20], degree=2)", "bs(t, knots=[10.0, 20], degree=2)"),
    ],
)
def test_labels_are_those_of_stored_results(written, stored):
    assert label(parse(written)) == stored


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("open('ran', 'w')", "no function open"),
        ("t.__class__()", "no function"),
        ("np.load('x')", "no function np.load"),
        ("[x for x in t]", "Cannot read"),
        ("1 < t < 2", "Cannot read"),
        ("max(t - 2, 0)", "pmax"),
        ("arm == c('a', 'b')", "%in%"),
        ("code == c(0, 1)", "%in%"),
        ("arm + 1", "arithmetic on labels"),
        ("arm > 'a'", "arithmetic on labels"),
        ("log(t, bass=2)", "has no option 'bass'"),
        ("t %in% 1:1e9", "at most"),
    ],
)
def test_refused(expression, message):
    with pytest.raises(jm.FormulaError, match=message):
        evaluate(expression, ROWS)


V, S = trial(40)
S["dead"], S["site"] = S["status"] == "dead", np.resize([1, 2, 3], 40)
S["died_at"], S["onset"] = S["end"].where(S["dead"]), S["entry"].where(S["site"] > 1)
V["n"], V["failures"] = V["count"] + 4, 4
SURV = "Surv(end, status == 'dead')"
BINOMIAL = jm.Marker("count ~ t + (1 | id)", "binomial", trials="n")
# As R users write it, and as it could already be written.
SAME = [
    ({"event": "Surv(time = end, event = dead) ~ age + value(y) + cluster(id)"}, {}),
    ({"event": "Surv(event = dead == TRUE, end, type = 'right') ~ age + value(y)"}, {}),
    ({"event": "Surv(end, !status %in% c('alive', 'moved')) ~ age + value(y)"}, {}),
    ({"marker": "y ~ t + as.factor(arm) + (t | id)"}, {}),
    ({"marker": "y ~ t + ifelse(arm == 'b', 1, 0) + (t | id)"}, {}),
    (
        {"marker": "y ~ t + relevel(arm, ref = 'b') + (t | id)"},
        {"marker": "y ~ t + I(arm == 'a') + (t | id)"},
    ),
    ({"event": "Surv(ifelse(is.na(died_at), end, died_at), !is.na(died_at)) ~ age + value(y)"}, {}),
    (
        {"event": f"{SURV} ~ I(!is.na(onset) & t > onset)"},
        {"event": f"{SURV} ~ I(site > 1 & t > entry)"},
    ),
    (
        {"marker": "y ~ splines::ns(t, k=2, B=c(0, 8)) + (1 | id)"},
        {"marker": "y ~ ns(t, knots=[2], Boundary.knots=[0, 8]) + (1 | id)"},
    ),
    (
        {"marker": "y ~ bs(t, degree=1, knots=2) + (1 | id)"},
        {"marker": "y ~ bs(t, degree=1, knots=[2]) + (1 | id)"},
    ),
    ({"marker": "y ~ (t > 2) + (t | id)"}, {"marker": "y ~ I(t > 2) + (t | id)"}),
    ({"marker": "y ~ t + (1 | site/id)"}, {"marker": "y ~ t + (1 | site) + (1 | id)", "subject": "id"}),
    ({"marker": "cbind(count, n - count) ~ t + (1 | id)"}, {"marker": BINOMIAL}),
    ({"marker": jm.Marker("cbind(count, failures) ~ t + (1 | id)", "binomial")}, {"marker": BINOMIAL}),
    ({"event": f"{SURV} ~ log2(value(y) + 9)"}, {"event": f"{SURV} ~ I(log(value(y) + 9) / log(2))"}),
    (
        {"event": f"{SURV} ~ pmax(value(y), 1)"},
        {"event": f"{SURV} ~ I((value(y) + 1 + abs(value(y) - 1)) / 2)"},
    ),
]


@pytest.mark.parametrize(("in_r", "plain"), SAME)
def test_same_model(in_r, plain):
    models = joint(V, S, **in_r), joint(V, S, **plain)
    point = prior_point(models[1])[0]
    assert log_density(models[0], point) == pytest.approx(log_density(models[1], point))


def test_missing_values_are_as_in_r():
    rows = pd.DataFrame({"x": [np.nan, 1, 3]})
    expected = {
        "x > 2": [np.nan, 0, 1],
        "!(x == 1)": [np.nan, 0, 1],
        "is.na(x) | x > 2": [1, 0, 1],
        "!is.na(x) & x > 2": [0, 0, 1],
        "ifelse(x > 2, 5, 6)": [np.nan, 6, 5],
        "x %in% 1:2": [0, 1, 0],
        "pmax(x, 2, na.rm=TRUE)": [2, 2, 3],
    }
    for text, values in expected.items():
        np.testing.assert_array_equal(evaluate(text, rows).astype(float), values, text)
    with pytest.raises(jm.DataError, match="is missing in 10 rows"):
        joint(V, S, event="Surv(end, ifelse(status == 'moved', NA, dead)) ~ 1")
    with pytest.raises(jm.DataError, match="Give them a level"):
        joint(V, S, "y ~ ifelse(age > 55, 'old', ifelse(age > 45, 'mid', NA)) + (1 | id)")


def test_pbc_events_are_counted_as_in_r():
    visits, subjects = jm.datasets.pbc()
    subjects = subjects.assign(
        dead=subjects["status"] == "dead", code=subjects["status"] == "transplanted"
    )
    for status, count in ("dead & years < 10", 131), ("code == 1 | dead", 169):
        event = f"Surv(years, {status}) ~ value(y)"
        model = joint(visits, subjects, "log(bili) ~ year + (1 | id)", event, time="year")
        assert f"{count} events" in repr(model)


@pytest.mark.parametrize(
    "options",
    [
        {"event": f"{SURV} ~ value(y) + value(y):end"},
        {"event": f"{SURV} ~ value(y) + strata(status)"},
        {"event": {"a": EVENT, "b": "Surv(end, status == 'moved') ~ log(end)"}},
        {"marker": "y ~ t + I(end - t) + (1 | id)"},
    ],
)
def test_the_outcome_is_no_covariate(options):
    with pytest.raises(jm.FormulaError, match=r"part of the outcome.*use 't'"):
        joint(V, S, **options)


def test_where_the_clock_starts_may_be_a_covariate():
    subjects = S.assign(exit=S["age"] + S["end"])
    assert "age" in joint(V, subjects, MARKER, "Surv(exit - age, dead) ~ age").pymc.coords["death_term"]


def test_a_factor_of_time_cannot_be_followed_between_visits():
    visits = V.assign(t=np.floor(V["t"]))
    with pytest.raises(jm.FormulaError, match=r"only at the visits.*ns\(t, df=3\)") as error:
        joint(visits, S, "y ~ C(t) + (1 | id)")
    assert len(str(error.value)) < 200
    joint(visits, S, "y ~ C(t) + (1 | id)", f"{SURV} ~ shared(y)")
    joint(visits, S, "y ~ cut(t, c(-Inf, 2, Inf)) + (1 | id)")


@pytest.mark.parametrize("terms", ["C(id)", "C(id %% 400):C(id %/% 100)"])
def test_huge_factors_are_refused_before_their_matrix_is_made(terms, monkeypatch):
    monkeypatch.setattr("formulaic.ModelSpec.get_model_matrix", None)
    with pytest.raises(ValueError, match="500"):
        joint(*trial(2000), f"y ~ {terms} + (1 | id)")


def test_simulation_writes_what_the_formulas_read():
    visits = V.assign(t=V["t"] + V["id"].map(S.set_index("id")["age"]))
    marker, event = "cbind(count, failures) ~ 1 + (1 | id)", "Surv(age, age + end, dead & end < 6) ~ 1"
    model = joint(visits, S, marker, jm.Event(event, baseline="exponential"))
    values = prior_point(model)[1] | {"death_log_baseline": np.log(0.2)}
    visits, subjects = model.simulate(values, n_subjects=2000, follow_up=5, random_seed=1)
    assert subjects["age"].isin(S["age"]).all()
    assert subjects["end"].max() == pytest.approx(5)
    assert (subjects["dead"] == (subjects["end"] < 4.99999)).all()
    assert abs(subjects["dead"].sum() / subjects["end"].sum() - 0.2) < 4.5 * 0.2 / np.sqrt(1200)
    assert (visits["count"] + visits["failures"]).isin(V["n"]).all()


def test_a_time_on_a_plateau_is_simulated_at_its_edge():
    model = joint(V[V["t"] < 5], S, event="Surv(pmin(end, 5), dead & end < 5) ~ 1")
    assert model.simulate(prior_point(model)[1], random_seed=1).subjects["end"].max() == pytest.approx(5)


def test_log_likelihood_is_on_the_scale_of_the_column():
    visits = V.assign(size=np.exp(V["y"]), cells=np.round(V["y"] ** 2, 1))
    logged = joint(visits, S, "log(size) ~ t + (1 | id)")
    point = prior_point(logged)[0]
    expected = -visits.groupby("id")["y"].sum()
    np.testing.assert_allclose(log_density(logged, point, "y_jacobian"), expected, rtol=1e-8)
    assert (visits["cells"] == 0).any()
    assert np.isfinite(log_density(joint(visits, S, "sqrt(cells) ~ t + (1 | id)"), point))
    assert (
        "y_jacobian" not in joint(V, S, jm.Marker("y > 1 ~ t + (1 | id)", "bernoulli")).pymc.named_vars
    )


def test_a_custom_family_is_replicated_as_numbers():
    family = jm.Family(lambda m: pm.Gamma.dist(5, 5 / pt.exp(m)), mean=np.exp, allows=lambda y: y > 1)
    model = joint(V.assign(y=1.1 + V["y"] ** 2), S, jm.Marker("y ~ 1 + (1 | id)", family))
    checks = model.sample_posterior_predictive(as_result(model, [prior_point(model)[1]]))
    assert (checks.posterior_predictive["y"] % 1 != 0).all()
    np.testing.assert_allclose(checks.observed_data["y"], 1.1 + V["y"] ** 2)
