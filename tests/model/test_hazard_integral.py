"""The hazard integral across knots, jumps and kinks; the default knots; and refining after a fit."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from defaults import DESIGNS, attempt, build, draw_tables
from scipy import stats
from scipy.integrate import quad
from scipy.interpolate import BSpline
from scipy.optimize import linprog
from support import EVENT, LIMIT, as_result, joint, log_density, prior_point, trial

import pymc_jm as jm
from pymc_jm.data.nodes import gauss_legendre
from pymc_jm.model.hazard.panels import Panels

V, S = trial(12)
S["onset"] = S["end"] * np.linspace(0.2, 0.9, 12)
DIED = (S["status"] == "dead").to_numpy()
SURV = "Surv(end, status == 'dead')"


def by_quad(log_hazard, points):
    """`log_hazard` takes a subject and a time, and `points` a subject."""
    terms = []
    for i, end in enumerate(S["end"]):
        inside = [t for t in points(i) if t < end]
        exposure = quad(lambda t, i=i: np.exp(log_hazard(i, t)), 0, end, points=inside or None)[0]
        terms.append(DIED[i] * log_hazard(i, end) - exposure)
    return terms


def assert_density(model, point, expected):
    found = log_density(model, point, "death_likelihood")
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


# A term, its value by hand given the subject's onset, and where it is not smooth.
TERMS = {
    "I(t > 1)": (lambda t, onset: t > 1, lambda onset: [1]),
    "I(t >= 30 / 365)": (lambda t, onset: t >= 30 / 365, lambda onset: [30 / 365]),
    "np.maximum(t - 1.7, 0)": (lambda t, onset: max(t - 1.7, 0), lambda onset: [1.7]),
    "abs(t - 2.2)": (lambda t, onset: abs(t - 2.2), lambda onset: [2.2]),
    "np.floor(t)": (lambda t, onset: np.floor(t), lambda onset: range(1, 8)),
    "I(between(t, 1.5, 1.6) + t)": (lambda t, onset: (1.5 < t < 1.6) + t, lambda onset: [1.5, 1.6]),
    "log(t)": (lambda t, onset: np.log(t), lambda onset: [0.01]),
    "I(t > onset)": (lambda t, onset: t > onset, lambda onset: [onset]),
    "I(1 * ((t > onset) & (t < onset + 0.02)) + t)": (
        lambda t, onset: (onset < t < onset + 0.02) + t,
        lambda onset: [onset, onset + 0.02],
    ),
}


@pytest.mark.parametrize("term", TERMS)
def test_a_term_of_time_in_the_hazard(term):
    value, breaks = TERMS[term]
    model = joint(V, S, event=jm.Event(f"{SURV} ~ {term}:center(age)", baseline="exponential"))
    point, v = prior_point(model)
    age = S["age"] - S["age"].mean()

    def log_hazard(i, t):
        return np.log(v["death_rate"]) + v["death_gamma"][0] * age[i] * value(t, S["onset"][i])

    assert_density(model, point, by_quad(log_hazard, lambda i: breaks(S["onset"][i])))


@pytest.mark.parametrize("bend", ["1.3", "onset"])
def test_value_slope_and_area_of_a_broken_stick(bend):
    marker = f"y ~ t + np.maximum(t - {bend}, 0) + (0 + np.maximum(t - {bend}, 0) | id) + (1 | id)"
    terms = "value(y) + slope(y, lag=0.25) + area(y)"
    model = joint(V, S, marker, jm.Event(f"{SURV} ~ {terms}", baseline="exponential"))
    point, v = prior_point(model)
    bends = S["onset"] if bend == "onset" else np.full(12, 1.3)

    def log_hazard(i, t):
        level, slope, change = v["y_beta"] + [v["b"][i, 1], 0, v["b"][i, 0]]
        after = max(t - bends[i], 0)
        features = [
            level + slope * t + change * after,
            slope + change * (t - 0.25 > bends[i]),
            level * t + (slope * t**2 + change * after**2) / 2,
        ]
        return np.log(v["death_rate"]) + v["death_alpha"] @ features

    assert_density(model, point, by_quad(log_hazard, lambda i: [bends[i], bends[i] + 0.25]))


def test_a_spline_with_close_knots():
    knots = [0, 30 / 365, 1, 3, 5, 8]
    model = joint(V, S, event=jm.Event(f"{SURV} ~ 1", knots=knots))
    coefficients = np.array([1.0, -1, -3, -3, -2.5, -3, -3])
    spline = BSpline(np.r_[0, 0, knots, 8, 8], coefficients, 2)
    values = prior_point(model)[1] | {"death_log_baseline": coefficients}
    result = as_result(model, [values])
    exposure = [quad(lambda t: np.exp(spline(t)), 0, end, points=knots[1:3])[0] for end in S["end"]]
    np.testing.assert_allclose(model.residuals(result, "event")["cox_snell"], exposure, rtol=1e-3)
    first_month = -np.expm1(-quad(lambda t: np.exp(spline(t)), 0, knots[1])[0])
    risk = model.predict_event(result, landmark=0, times=[knots[1]])["risk"]
    np.testing.assert_allclose(risk, first_month, rtol=1e-4)
    ends = model.simulate(values, n_subjects=4000, follow_up=1, random_seed=1).subjects["end"]
    assert abs((ends < knots[1]).mean() - first_month) < LIMIT * np.sqrt(first_month / 4000)


SPREAD = np.linspace(0.01, 1, 200)
TIMES = {
    "ten events": np.array([0.1, 0.5, 0.55, 2, 2.1, 4, 4.05, 6, 7.9, 8]),
    "four visits": np.resize([2.0, 4, 6, 8], 200),
    "uneven visits": np.resize([0.2, 0.4, 0.6, 1.2, 2.4, 8], 200),
    "heaped on the closing date": np.where(SPREAD > 0.8, 8, 10 * SPREAD**2 + 1.5 * SPREAD),
}


@pytest.mark.parametrize("name", TIMES)
def test_no_spline_can_rise_at_the_events_and_at_no_node(name, monkeypatch):
    times = TIMES[name]
    visits, subjects = trial(len(times))
    subjects = subjects.assign(end=times, status="dead")
    model = joint(visits.assign(t=visits["t"] / 1000), subjects, event=jm.Event(EVENT, ties="exact"))
    event = model._spec.events["death"]

    def gain():
        nodes = np.unique(Panels(event.baseline, event.spells, 2).clock)
        at_events, at_nodes = event.baseline.matrix(times).mean(axis=0), event.baseline.matrix(nodes)
        return -linprog(-at_events, at_nodes, np.zeros(len(nodes)), bounds=(-1, 1)).fun

    assert gain() < 1e-5
    monkeypatch.setattr("pymc_jm.model.hazard.baselines.gauss_radau", gauss_legendre)
    assert gain() > 1e-4


def test_default_knots_are_dense_only_where_the_rate_changes_fast():
    def knots(name, unit=1):
        visits, subjects = draw_tables(DESIGNS[name], 0)
        tables = visits.assign(t=visits["t"] * unit), subjects.assign(end=subjects["end"] * unit)
        return build(DESIGNS[name], *tables)._spec.events["event"].baseline.knots / unit

    peak = knots("early_peak")
    assert (peak < 0.25).sum() > 5
    np.testing.assert_allclose(np.diff(peak)[-8:], 10 / 9)
    np.testing.assert_allclose(knots("early_peak", 365), peak)
    np.testing.assert_allclose(knots("wide_levels"), np.linspace(0, 4, 10))


def steep_model(n=300):
    """The hazard falls by a factor of e^40 over a panel, which no default rule can follow."""
    rng = np.random.default_rng(0)
    time = np.where(rng.random(n) < 0.5, rng.exponential(0.05, n), 6)
    subjects = pd.DataFrame({"id": range(n), "end": time, "dead": time < 6})
    visits = pd.DataFrame(
        {"id": np.repeat(range(n), 2), "t": np.tile([0, 1e-6], n), "y": rng.normal(size=2 * n)}
    )
    event = jm.Event("Surv(end, dead) ~ t", baseline="exponential", nodes=4)
    flat = dict.fromkeys(["death_gamma", "death_log_baseline"], pm.Normal.dist(0, 1000))
    return joint(visits, subjects, "y ~ 1 + (1 | id)", event, priors=flat), subjects


def test_tasks_refine_the_rule_for_their_draws():
    model, subjects = steep_model()
    values = prior_point(model)[1] | {"death_gamma": np.array([-20.0])}
    values["death_log_baseline"] = np.log(14) - 20 * model._spec.events["death"].centre["t"]
    found = model.residuals(as_result(model, [values]), "event")["cox_snell"]
    np.testing.assert_allclose(found, -0.7 * np.expm1(-20 * subjects["end"]), rtol=2e-3)
    assert model._spec.refinement > 1


@pytest.mark.slow
def test_a_fit_refines_its_rule(tmp_path):
    model, subjects = steep_model()
    grid = np.linspace(5, 40, 3501)
    profile = -grid * subjects.query("dead")["end"].sum()
    profile -= subjects["dead"].sum() * np.log(-np.expm1(-np.outer(grid, subjects["end"])).sum(1) / grid)
    best = -grid[profile.argmax()]
    assert model.fit_ml().values["death_gamma"][0] == pytest.approx(best, abs=0.2)
    for options in {}, {"checkpoint": tmp_path}:
        idata = model.fit(chains=2, cores=1, quiet=True, random_seed=1, **options)
        draws = idata.posterior["death_gamma"]
        assert abs(draws.mean() - best) < 0.3 * draws.std()
        assert model._spec.refinement > 1


@pytest.mark.slow
@pytest.mark.parametrize("name", DESIGNS)
def test_defaults_recover_the_truth(name):
    for quantity, found in attempt(DESIGNS[name], 0).items():
        if quantity not in ("r_hat", "seconds"):
            truth, mean, lower, upper = found
            assert abs(mean - truth) < LIMIT * (upper - lower) / (2 * stats.norm.ppf(0.975)), quantity
