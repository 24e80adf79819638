"""Hazard ratios per unit and along a curve, against their formulas."""

import matplotlib
import numpy as np
import pytest
from support import as_result, joint, trial

import pymc_jm as jm

matplotlib.use("agg")
V, S = trial(60)
LEVEL, SLOPE = np.random.default_rng(0).normal([1, 0.1], [0.7, 0.1], (60, 2)).T
TERMS = "arm + age + age:t + value(y) + I(value(y)^2) + slope(y) * arm + slope(y):t"
GAMMA = {"arm[T.b]": -0.5, "age": 0.03, "age:t": -0.004}
ALPHA = {"value(y)": 0.8, "I(value(y)**2)": -0.2, "slope(y)": 2.0, "slope(y):t": -0.3}
ALPHA |= {"slope(y):arm[T.b]": 1.0}


@pytest.fixture(scope="module")
def known():
    """The noise is tiny, so the data give each subject's line. Odd draws double the hazard's terms."""
    noise = np.random.default_rng(1).normal(0, 1e-4, len(V))
    visits = V.assign(y=LEVEL.repeat(4) + SLOPE.repeat(4) * V["t"] + noise)
    event = jm.Event(f"Surv(end, status == 'dead') ~ {TERMS}", baseline="exponential")
    model = joint(visits, S, "y ~ t + (t | id)", event)
    values = {"y_beta": [1, 0.1], "y_sigma": 1e-4, "random_sd": [0.7, 0.1], "random_corr": np.eye(2)}
    values["death_log_baseline"] = -3.0
    gamma = np.array([GAMMA[label] for label in model.pymc.coords["death_term"]])
    alpha = np.array([ALPHA[label] for label in model.pymc.coords["death_association"]])
    draws = [values | {"death_gamma": k * gamma, "death_alpha": k * alpha} for k in (1, 2) * 4]
    return model, as_result(model, draws)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # constant draws have no MCSE
def test_ratios_per_sd_and_per_given_unit(known):
    model, idata = known
    plain, table = (model.summary(idata, per=per).loc["death"] for per in (None, "sd"))
    values = LEVEL[:, None] + SLOPE[:, None] * np.outer(S["end"], np.linspace(0, 1, 1001))
    expected = {"arm[T.b]": 1, "age": S["age"].std(), "age:t": S["age"].std()}
    expected |= {"value(y)": values.std(), "I(value(y)**2)": (values**2).std()}
    expected |= {label: SLOPE.std() for label in ALPHA if label.startswith("slope")}
    np.testing.assert_allclose(table["per"][list(expected)], list(expected.values()), rtol=0.01)
    for column in "hazard_ratio", "hr_lower", "hr_upper":
        np.testing.assert_allclose(table[column], plain[column] ** table["per"])
    np.testing.assert_array_equal(table["mean"], plain["mean"])

    given = model.summary(idata, per={"age": -10}).loc["death"]
    assert given["per"].to_dict() == {label: -10 if "age" in label else 1 for label in GAMMA | ALPHA}
    limits = given.loc["age", ["hr_lower", "hazard_ratio", "hr_upper"]]
    np.testing.assert_allclose(limits, np.exp([-0.6, -0.45, -0.3]))
    for shown in plain.round(2).to_string(), repr(table), table._repr_html_():
        assert "conditional on the markers" in shown
    for per, message in ("SD", "Unknown `per`"), ({"y": 2}, r"value\(y\)"), ({"age": 0}, "other than 0"):
        with pytest.raises(jm.FormulaError, match=message):
            model.summary(idata, per=per)


def test_curves_follow_the_formula(known):
    model, idata = known

    def log_ratio(term, **options):
        ratios = model.hazard_ratio(idata, term, **options)
        np.testing.assert_allclose(ratios[0, 1], ratios[0, 0] ** 2)
        return np.log(ratios[0, 0]), ratios["value"].to_numpy()[:, None], ratios["time"].to_numpy()

    found, x, _ = log_ratio("value(y)", reference=1)
    np.testing.assert_allclose(found, 0.8 * (x - 1) - 0.2 * (x**2 - 1))
    assert found.shape == (100, 1)
    found, _, t = log_ratio("slope(y)")
    np.testing.assert_allclose(found, [2 - 0.3 * t])
    assert found.shape == (1, 100)
    found, x, t = log_ratio(
        "slope(y)", values=[0.5, 2], reference=0, times=[0, 5], scenario={"arm": "b"}
    )
    np.testing.assert_allclose(found, x * (3 - 0.3 * t))
    found, x, t = log_ratio("age", values=[60], reference=50, times=[0, 5])
    np.testing.assert_allclose(found, [0.3 - 0.04 * t])
    found, x, _ = log_ratio("arm", scenario={"slope(y)": 0.2})
    assert (x.item(), found.item()) == ("b", pytest.approx(-0.3))
    with pytest.raises(jm.FormulaError, match=r"choose from.*value\(y\)"):
        model.hazard_ratio(idata, "y")


def test_a_curve_is_drawn_along_what_varies(known):
    model, idata = known
    (axes,) = model.plot_hazard_ratio(idata, "slope(y)").get_viz("figure").axes
    assert (axes.get_xlabel(), axes.get_title()) == ("t", "death: slope(y), per unit, at arm = a")
    t, ratio = axes.lines[0].get_data()
    np.testing.assert_allclose(np.log(ratio), 1.5 * (2 - 0.3 * t))
    (axes,) = model.plot_hazard_ratio(idata, "value(y)", reference=1).get_viz("figure").axes
    assert (axes.get_xlabel(), axes.get_title()) == ("value(y)", "death: value(y), against 1")
