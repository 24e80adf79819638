"""A built model's log-density against SciPy, with the trajectories and hazards written out by hand."""

import itertools

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from scipy.integrate import quad
from scipy.interpolate import BSpline, CubicSpline
from scipy.special import expit
from support import LIMIT, joint, log_density, prior_point, trial

import pymc_jm as jm
from pymc_jm.density.graphs import point_function

VISITS, SUBJECTS = trial(12)
CURVED = "y ~ t * arm + I(t**2) + dose + (t | id)"
KNOTS = [0, 1, 2.5, 3, 5, 8]


def dose(i, t):
    """Left-continuous, and carried back before the first visit."""
    own = VISITS[VISITS["id"] == i + 1]
    return own["dose"].to_numpy()[max(np.searchsorted(own["t"], t) - 1, 0)]


class Truth:
    def __init__(self, model, values):
        self.values, self.centre = values, model._spec.events["death"].centre
        self.beta = dict(zip(model.pymc.coords["y_term"], values["y_beta"], strict=True))

    def slope(self, i, t):
        treated = SUBJECTS["arm"][i] == "b"
        line = self.beta["t"] + self.beta["t:arm[T.b]"] * treated + self.values["b"][i, 1]
        return line + 2 * self.beta["I(t ** 2)"] * max(t, 0)

    def value(self, i, t):
        t, beta = max(t, 0), self.beta
        level = (
            beta["Intercept"] + beta["arm[T.b]"] * (SUBJECTS["arm"][i] == "b") + self.values["b"][i, 0]
        )
        return level + self.slope(i, 0) * t + beta["I(t ** 2)"] * t**2 + beta["dose"] * dose(i, t)

    def area(self, i, t, window=np.inf, half_life=np.inf):
        start, stop = max(t - window, 0), max(t, 0)
        jumps = [s for s in VISITS["t"][VISITS["id"] == i + 1] if start < s < stop]
        nodes, weights = np.polynomial.legendre.leggauss(2 if half_life == np.inf else 4)
        return sum(
            (hi - lo) / 2 * weight * self.value(i, s) * 0.5 ** ((t - s) / half_life)
            for lo, hi in itertools.pairwise([start, *jumps, stop])
            for s, weight in zip((lo + hi + nodes * (hi - lo)) / 2, weights, strict=True)
        )

    def log_baseline(self, kind, t, stratum=...):
        level = self.values["death_log_baseline"][stratum]
        if kind == "spline":
            return BSpline(np.r_[0, 0, KNOTS, 8, 8], level, 2)(t)
        if kind == "piecewise":
            return level[np.searchsorted(KNOTS, t) - 1]
        if kind == "exponential":
            return np.log(self.values["death_rate"][stratum])
        shape, scale = self.values["death_shape"][stratum], self.values["death_scale"][stratum]
        return np.log(shape / scale) + (shape - 1) * np.log(t / scale)

    def linear(self, kind, terms):
        """Splines and pieces apply at the centring values, a Weibull or exponential at zero."""
        coefficients = np.r_[self.values.get("death_gamma", []), self.values.get("death_alpha", [])]
        centre = list(self.centre.values())[: len(terms)] if kind in ("spline", "piecewise") else 0
        return coefficients @ (np.array(terms) - centre)


def by_quad(log_hazard, i, start, stop, happened, lags=(0,)):
    times = [0, *VISITS["t"][VISITS["id"] == i + 1]]
    rough = [s for s in [*KNOTS, *np.add.outer(times, lags).ravel()] if start < s < stop]
    edges = np.unique([start, *rough, stop])
    pieces = itertools.pairwise(edges)
    cumulative = sum(
        quad(lambda t: np.exp(log_hazard(i, t)), lo, hi, epsabs=1e-9)[0] for lo, hi in pieces
    )
    return happened * log_hazard(i, stop) - cumulative


def event(formula, baseline="spline", **options):
    knots = KNOTS if baseline in ("spline", "piecewise") else None
    return jm.Event(formula, baseline=baseline, knots=knots, **options)


def assert_event_density(model, point, expected):
    np.testing.assert_allclose(
        log_density(model, point, "death_likelihood"), expected, rtol=1e-4, atol=1e-4
    )


DIED = (SUBJECTS["status"] == "dead").to_numpy()
# formula: (the terms by hand, the lags at which they have kinks)
ASSOCIATIONS = {
    "value(y)": (lambda m, i, t: [m.value(i, t)], [0]),
    "value(y, lag=0.7)": (lambda m, i, t: [m.value(i, t - 0.7)], [0.7]),
    "slope(y)": (lambda m, i, t: [m.slope(i, t)], [0]),
    "slope(y, lag=1)": (lambda m, i, t: [m.slope(i, t - 1)], [1]),
    "area(y)": (lambda m, i, t: [m.area(i, t)], [0]),
    "area(y, lag=0.5, window=2)": (lambda m, i, t: [m.area(i, t - 0.5, 2)], [0.5, 2.5]),
    "average(y)": (lambda m, i, t: [m.area(i, t) / t], [0]),
    "average(y, window=1.5)": (lambda m, i, t: [m.area(i, t, 1.5) / min(t, 1.5)], [0, 1.5]),
    "acceleration(y):age": (lambda m, i, t: [2 * m.beta["I(t ** 2)"] * SUBJECTS["age"][i]], [0]),
    "change(y, window=1.5)": (lambda m, i, t: [m.value(i, t) - m.value(i, t - 1.5)], [0, 1.5]),
    "area(y, half_life=2)": (lambda m, i, t: [m.area(i, t, half_life=2)], [0]),
    "expit(value(y) - 1):age": (lambda m, i, t: [expit(m.value(i, t) - 1) * SUBJECTS["age"][i]], [0]),
    "value(y) * slope(y)": (
        lambda m, i, t: [m.value(i, t), m.slope(i, t), m.value(i, t) * m.slope(i, t)],
        [0],
    ),
    "poly(value(y), 2)": (lambda m, i, t: (m.value(i, t) - VISITS["y"].mean()) ** np.array([1, 2]), [0]),
    "value(y):poly(t, 2, raw=True)": (lambda m, i, t: m.value(i, t) * t ** np.array([1, 2]), [0]),
    "shared(y)": (lambda m, i, t: [*m.values["b"][i]], [0]),
    "value(y) * arm": (
        lambda m, i, t: (
            np.array([0, 1, 0]) * m.value(i, t)
            + (SUBJECTS["arm"][i] == "b") * np.array([1, 0, m.value(i, t)])
        ),
        [0],
    ),
    "dose + value(y) + value(y):t": (
        lambda m, i, t: [dose(i, t), m.value(i, t), m.value(i, t) * t],
        [0],
    ),
}


@pytest.mark.parametrize("terms", ASSOCIATIONS)
def test_association(terms):
    model = joint(VISITS, SUBJECTS, CURVED, event(f"Surv(end, status == 'dead') ~ {terms}"))
    point, values = prior_point(model)
    truth, (by_hand, lags) = Truth(model, values), ASSOCIATIONS[terms]

    def log_hazard(i, t):
        return truth.log_baseline("spline", t) + truth.linear("spline", by_hand(truth, i, t))

    expected = [by_quad(log_hazard, i, 0, SUBJECTS["end"][i], DIED[i], lags) for i in range(12)]
    assert_event_density(model, point, expected)


def intervals():
    """Delayed entry, a gap, and a covariate that changes."""
    first = SUBJECTS.assign(start=SUBJECTS["entry"], stop=1.7, died=0, on_drug=0.0)
    second = SUBJECTS.assign(start=1.9, stop=SUBJECTS["end"], died=DIED * 1, on_drug=SUBJECTS["id"] % 3)
    return pd.concat([second, first])[["id", "start", "stop", "died", "on_drug"]]


@pytest.mark.parametrize("entry", ["origin", "delayed", "intervals"])
@pytest.mark.parametrize("baseline", ["spline", "piecewise", "weibull", "exponential"])
def test_baseline_and_entry_with_strata(baseline, entry):
    rows = SUBJECTS.assign(
        start=SUBJECTS["entry"] * (entry == "delayed"), stop=SUBJECTS["end"], died=DIED
    )
    surv = {"origin": "end, status == 'dead'", "delayed": "entry, end, status == 'dead'"}
    formula, covariate, data = f"Surv({surv.get(entry)}) ~ age", "age", None
    if entry == "intervals":
        formula, covariate, rows = "Surv(start, stop, died) ~ on_drug", "on_drug", (data := intervals())
    model = joint(
        VISITS, SUBJECTS, CURVED, event(f"{formula} + value(y) + strata(arm)", baseline, data=data)
    )
    # One Weibull hazard is infinite at 0, and the other steep.
    shapes = {"death_shape_log__": np.log([0.25, 3.0])} if baseline == "weibull" else {}
    point, values = prior_point(model, **shapes)
    truth, expected = Truth(model, values), np.zeros(12)
    for row in rows.itertuples():

        def log_hazard(i, t, row=row):
            stratum = int(SUBJECTS["arm"][i] == "b")
            terms = [getattr(row, covariate), truth.value(i, t)]
            return truth.log_baseline(baseline, t, stratum) + truth.linear(baseline, terms)

        expected[row.id - 1] += by_quad(log_hazard, row.id - 1, row.start, row.stop, row.died)
    assert_event_density(model, point, expected)


def test_gompertz_has_its_closed_form():
    """With a straight-line marker, the log hazard is a + c t. One stratum's baseline falls."""
    formula = "Surv(entry, end, status == 'dead') ~ age + value(y) + strata(arm)"
    model = joint(VISITS, SUBJECTS, "y ~ t + (t | id)", event(formula, "gompertz"))
    point, v = prior_point(model, death_shape_whitened__=np.array([-2.0, 2.0]))
    assert v["death_shape"][0] < -0.1 < 0.1 < v["death_shape"][1]
    stratum, start, stop = 1 * (SUBJECTS["arm"] == "b"), SUBJECTS["entry"], SUBJECTS["end"]
    level, slope = v["death_alpha"] * (v["y_beta"] + v["b"]).T
    a = np.log(v["death_rate"][stratum]) + v["death_gamma"] * SUBJECTS["age"] + level
    c = v["death_shape"][stratum] + slope
    expected = DIED * (a + c * stop) - (np.exp(a + c * stop) - np.exp(a + c * start)) / c
    np.testing.assert_allclose(log_density(model, point, "death_likelihood"), expected, rtol=1e-6)

    # The prior of the stored coordinates, with the Jacobian.
    shape, stored = v["death_shape"], point["death_shape_whitened__"]
    prior = stats.norm.logpdf(shape, 0, 10 / (stop.max() - start.min())) + np.log(shape / stored)
    np.testing.assert_allclose(log_density(model, point, "death_shape"), prior)

    # The usual parameters stand for the centred one.
    usual = {name: x for name, x in v.items() if name not in ("death_log_baseline", "death_intercept")}
    pd.testing.assert_frame_equal(*(model.simulate(x, random_seed=1).subjects for x in (v, usual)))


def test_covariate_recorded_at_the_event_time_does_not_enter():
    formula = "Surv(end, status == 'dead') ~ dose + value(y)"
    final = pd.DataFrame({"id": SUBJECTS["id"], "t": SUBJECTS["end"], "dose": 9.0})
    models = [
        joint(visits, SUBJECTS, CURVED, formula) for visits in (VISITS, pd.concat([VISITS, final]))
    ]
    point, _ = prior_point(models[0])
    assert log_density(models[1], point) == pytest.approx(log_density(models[0], point), rel=1e-12)


@pytest.mark.parametrize("basis", ["bs(t, knots=[2], degree=2)", "ns(t, df=3)", "poly(t, 3)"])
def test_slope_and_area_follow_from_a_spline(basis):
    terms = "value(y) + slope(y) + area(y)"
    marker = f"y ~ {basis} * arm + ({basis} || id)"
    model = joint(
        VISITS, SUBJECTS, marker, event(f"Surv(end, status == 'dead') ~ {terms}", "exponential")
    )
    point, values = prior_point(model)
    grid, designs = np.linspace(0, 8, 801), model._spec.markers["y"]
    expected = []
    for i in range(12):
        frame = pd.DataFrame({"t": grid, "arm": SUBJECTS["arm"][i]})
        curve = CubicSpline(
            grid, designs.mean.rows_design(frame) @ np.r_[values["y_beta"], values["b"][i]]
        )

        def log_hazard(i, t, curve=curve):
            features = [curve(t), curve(t, 1), curve.integrate(0, t)]
            return np.log(values["death_rate"]) + values["death_alpha"] @ features

        expected.append(by_quad(log_hazard, i, 0, SUBJECTS["end"][i], DIED[i]))
    # The slope of a spline has kinks inside the panels.
    np.testing.assert_allclose(
        log_density(model, point, "death_likelihood"), expected, rtol=2e-3, atol=2e-3
    )


def test_markers_and_competing_risks():
    visits = VISITS.assign(y=VISITS["y"].mask(VISITS.index % 5 == 0))
    markers = {
        "y": "y ~ t + (t | id)",
        "sick": jm.Marker("sick ~ t + (1 | id)", "bernoulli"),
        "count": jm.Marker("count ~ 1 + (0 + t | id)", "poisson"),
    }
    events = {
        "death": event("Surv(end, status == 'dead') ~ value(sick)", "exponential"),
        "move": event("Surv(end, status == 'moved') ~ value(count)", "exponential"),
    }
    model = joint(visits, SUBJECTS, markers, events)
    point, v = prior_point(model)
    b, t = v["b"][visits["id"] - 1], visits["t"]
    gaussian = stats.norm.logpdf(
        visits["y"], v["y_beta"][0] + b[:, 0] + (v["y_beta"][1] + b[:, 1]) * t, v["y_sigma"]
    )
    odds = np.exp(v["sick_beta"][0] + v["sick_beta"][1] * t + b[:, 2])
    growth = v["move_alpha"] * v["b"][:, 3]
    rate, end = v["move_rate"] * np.exp(v["move_alpha"] * v["count_beta"]), SUBJECTS["end"]
    expected = {
        "y": np.nansum(gaussian.reshape(12, 4), axis=1),
        "sick": stats.bernoulli.logpmf(visits["sick"], odds / (1 + odds)).reshape(12, 4).sum(1),
        "count": stats.poisson.logpmf(visits["count"], np.exp(v["count_beta"] + b[:, 3] * t))
        .reshape(12, 4)
        .sum(1),
        "move": (SUBJECTS["status"] == "moved") * (np.log(rate) + growth * end)
        - rate * np.expm1(growth * end) / growth,
    }
    for name, terms in expected.items():
        np.testing.assert_allclose(log_density(model, point, f"{name}_likelihood"), terms, rtol=1e-7)
    covariance = v["random_corr"] * np.outer(v["random_sd"], v["random_sd"])
    np.testing.assert_allclose(
        log_density(model, point, "b"), stats.multivariate_normal(cov=covariance).logpdf(v["b"])
    )


@pytest.mark.parametrize(
    ("random", "correlate", "pairs"),
    [
        ("(t | id)", True, [(1, 0), (2, 0), (2, 1)]),
        ("(t | id)", False, [(1, 0)]),
        ("(t || id)", True, []),
        ("(1 | id) + (0 + t | id)", True, [(2, 0)]),
    ],
)
def test_correlation_structure_is_lkj_within_blocks(random, correlate, pairs):
    markers = {"y": f"y ~ t + {random}", "count": "count ~ t + (1 | id)"}
    model = joint(VISITS, SUBJECTS, markers, correlate_markers=correlate)
    draws = pm.draw(model.pymc["random_corr"], 2000, random_seed=1, mode="FAST_COMPILE")
    assert list(zip(*np.nonzero(np.tril(draws[0], -1)), strict=True)) == pairs
    shape = 2 + (len(pairs) == 3) / 2  # LKJ(2) in d dimensions has Beta(1 + d / 2) margins
    for i, j in pairs:
        assert stats.kstest(draws[:, i, j], stats.beta(shape, shape, -1, 2).cdf).pvalue > 1e-5


def test_spline_prior_is_a_penalty_on_second_differences():
    model = joint(VISITS, SUBJECTS)
    names = "death_log_baseline", "death_smoothing"
    xi, tau = pm.draw([model.pymc[name] for name in names], 1000, random_seed=1, mode="FAST_COMPILE")
    scaled = np.diff(xi, 2) * np.sqrt(tau)[:, None]
    assert abs(scaled.var() - 1) < LIMIT * np.sqrt(2 / scaled.size)

    natural = pm.model.transform.conditioning.remove_value_transforms(model.pymc)
    logp = natural.compile_logp([natural[names[0]]], mode="FAST_COMPILE")
    point, values = prior_point(model)
    crude, trend = np.log(DIED.sum() / SUBJECTS["end"].sum()), np.linspace(-1, 1, 11)
    contrasts = np.vstack([np.full(11, 1 / 11), trend / (trend @ trend), np.diff(np.eye(11), 2, axis=0)])
    precision = contrasts.T @ np.diag([1 / 25] * 2 + [values[names[1]]] * 9) @ contrasts
    prior = stats.multivariate_normal(np.full(11, crude), np.linalg.inv(precision))
    assert logp({rv.name: values[rv.name] for rv in natural.free_RVs}) == pytest.approx(
        prior.logpdf(values[names[0]])
    )

    # With the transform's Jacobian, it is the density of the stored coordinates.
    stored = f"{names[0]}_whitened__"
    backward = point_function(model.pymc, model.pymc.replace_rvs_by_values([model.pymc[names[0]]]))
    jacobian = [backward(point | {stored: point[stored] + e})[0] - values[names[0]] for e in np.eye(11)]
    expected = prior.logpdf(values[names[0]]) + np.linalg.slogdet(jacobian)[1]
    assert log_density(model, point, names[0]) == pytest.approx(expected)
