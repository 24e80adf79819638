"""Markers that follow a curve, against SciPy and curves that are written out by hand."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytensor
import pytest
from catalogue import CURVES, stein_fojo
from scipy import stats
from scipy.optimize import minimize_scalar
from support import as_result, joint, log_density, needs_shared, prior_point, trial

import pymc_jm as jm
from pymc_jm.density.graphs import point_function

VISITS, SUBJECTS = trial(10)
VISITS["y"] = 20 * np.exp(VISITS["y"] / 2)
VISITS.loc[VISITS["t"] == 0, "t"] = -0.1
SUBJECTS["centre"] = np.resize(["p", "q", "r"], len(SUBJECTS))
WHO, TREATED = VISITS["id"].to_numpy() - 1, (SUBJECTS["arm"] == "b").to_numpy(int)
BY_ARM = "0 + arm + (1 | gr(id, by=arm))"
NOISES = {
    "gaussian": lambda m, v: stats.norm(m, v["y_sigma"]),
    "lognormal": lambda m, v: stats.lognorm(v["y_sigma"], scale=m),
    "proportional": lambda m, v: stats.norm(m, v["y_sigma"] * m),
    "additive_proportional": lambda m, v: stats.norm(m, np.hypot(v["y_sigma"], v["y_cv"] * m)),
}


def quick(names, *chosen):
    return [name if name in chosen else pytest.param(name, marks=pytest.mark.slow) for name in names]


def built(marker, terms="value(y)", visits=VISITS, subjects=SUBJECTS, **options):
    event = jm.Event(f"Surv(end, status == 'dead') ~ {terms}", baseline="exponential", nodes=12)
    return joint(visits, subjects, marker, event, subject="id", **options)


def by_arm(name, family="gaussian", **options):
    return jm.Marker(
        f"y ~ {name}(t)", family, parameters=dict.fromkeys(CURVES[name][2], BY_ARM), **options
    )


def own_parameters(model, values, treated=TREATED):
    """Of a `by_arm` marker, each as a column of subjects."""
    names = [label.split(":")[0] for label in model.pymc.coords["effect"]]
    return {
        name[2:]: (values[f"{name}_beta"][treated] + b * values[f"{name}_sd"][treated] / sd)[:, None]
        for name, b, sd in zip(names, values["b"].T, values["random_sd"], strict=True)
    }


def integral(function, start, stop, cuts=()):
    """By a rule of 40 nodes between the cuts, along a new last axis."""
    nodes, weights = np.polynomial.legendre.leggauss(40)
    edges = [start, *(np.clip(cut, start, stop) for cut in cuts), stop]
    pieces = (((a + b) / 2, (b - a) / 2) for a, b in pairwise(edges))
    return sum((function(mid + half * nodes) * half * weights).sum(-1) for mid, half in pieces)


def assert_hazard(model, point, values, *features, cuts=(), tolerance=1e-6):
    """Each of the `features` takes times of shape (subject, any)."""
    end = SUBJECTS[["end"]].to_numpy()
    terms = list(zip(values["death_alpha"], features, strict=True))

    def log_hazard(t):
        return values["death_intercept"] + sum(alpha * feature(t) for alpha, feature in terms) + 0 * t

    expected = (SUBJECTS["status"] == "dead") * log_hazard(end)[:, 0]
    expected -= integral(lambda t: np.exp(log_hazard(t)), 0 * end, end, cuts)
    np.testing.assert_allclose(log_density(model, point, "death_likelihood"), expected, atol=tolerance)
    assert all(np.ptp(alpha * feature(end)) > 100 * tolerance for alpha, feature in terms)


@pytest.mark.parametrize("is_censored", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CURVES)
def test_each_named_curve_and_noise(name, is_censored):
    function, noise, (*_, last) = CURVES[name]
    limits = {"lower": 25, "upper": 45} if is_censored else {}
    model = built(by_arm(name, noise, **limits), f"value(y) + parameter(y, {last})")
    point, values = prior_point(model)
    own = own_parameters(model, values)
    assert_hazard(model, point, values, lambda t: function(t, **own), lambda t: own[last])

    y = VISITS["y"].to_numpy()
    m = function(VISITS["t"].to_numpy(), **{p: x[WHO, 0] for p, x in own.items()})
    rows = (distribution := NOISES[noise](m, values)).logpdf(y)
    if limits:
        rows = np.select([y <= 25, y >= 45], [distribution.logcdf(25), distribution.logsf(45)], rows)
    np.testing.assert_allclose(log_density(model, point, "y_likelihood"), np.bincount(WHO, rows))


def derivative(order, t, first, shrink, grow):
    s, g = np.exp(shrink), np.exp(grow)
    return np.exp(first) * ((-s) ** order * np.exp(-s * t) + g**order * np.exp(g * t))


def area(t, own, window=np.inf, half_life=np.inf):
    t, own = t[..., None], {name: x[..., None] for name, x in own.items()}
    weighted = lambda s: stein_fojo(s, **own) * 0.5 ** ((t - s) / half_life)  # noqa: E731
    return integral(weighted, (t - window).clip(0), t)


FEATURES = {
    "log(value(y, lag=1))": lambda t, own: np.log(stein_fojo((t - 1).clip(0), **own)),
    "slope(y)": lambda t, own: derivative(1, t, **own),
    "acceleration(y)": lambda t, own: derivative(2, t, **own),
    "change(y, window=1)": lambda t, own: stein_fojo(t, **own) - stein_fojo((t - 1).clip(0), **own),
    "area(y)": area,
    "area(y, half_life=2)": lambda t, own: area(t, own, half_life=2),
    "average(y, window=1)": lambda t, own: area(t, own, window=1) / np.minimum(t, 1),
    "parameter(y, exp(grow - shrink))": lambda t, own: np.exp(own["grow"] - own["shrink"]),
}


@pytest.mark.parametrize("terms", [list(FEATURES)[::2], list(FEATURES)[1::2]], ids=" + ".join)
def test_each_association(terms):
    model = built(by_arm("stein_fojo"), " + ".join(terms))
    point, values = prior_point(model)
    own = own_parameters(model, values)
    features = [partial(FEATURES[term], own=own) for term in terms]
    assert_hazard(model, point, values, *features, cuts=[1])


@pytest.mark.parametrize("name", quick(list(CURVES)[:3], "generalised_stein_fojo"))
def test_regrowth_is_when_the_curve_is_least(name):
    model = built(by_arm(name), "parameter(y, regrowth)")
    point, values = prior_point(model, y_shrink_beta_whitened__=np.array([4.0, 4]))
    own = own_parameters(model, values)

    def least(i):
        curve = lambda t: CURVES[name][0](np.float64(t), **{p: x[i, 0] for p, x in own.items()})  # noqa: E731
        return [minimize_scalar(curve, bounds=(0, 30), options={"xatol": 1e-9}).x]

    times = np.array([least(i) for i in range(len(SUBJECTS))])
    assert_hazard(model, point, values, lambda t: times)


def test_own_curve_with_centres_and_a_changing_covariate():
    parameters = {"a": "age + (1 | id) + (1 | centre)", "k": "dose"}
    model = built(jm.Marker("y ~ a * exp(-exp(k) * t) + (arm == 'b')", parameters=parameters), "area(y)")
    point, v = prior_point(model)
    a = v["y_a_beta"][0] + v["y_a_beta"][1] * SUBJECTS["age"].to_numpy() + v["b"][:, 0]
    a = (a + np.resize(v["y_a_cluster"], len(a)))[:, None]
    rates = np.exp(v["y_k_beta"][0] + v["y_k_beta"][1] * VISITS["dose"].to_numpy().reshape(-1, 4))
    changes = VISITS["t"].to_numpy().reshape(-1, 4).T[1:, :, None]

    def exact(t):
        edges = [0, *(np.minimum(change, t) for change in changes), t]
        pieces = zip(rates.T[..., None], pairwise(edges), strict=True)
        total = sum((np.exp(-k * start) - np.exp(-k * stop)) / k for k, (start, stop) in pieces)
        return a * total + TREATED[:, None] * t

    assert_hazard(model, point, v, exact, cuts=changes)


def test_a_line_may_have_sds_by_group_too():
    model = built("y ~ t + (t | gr(id, by=arm))")
    point, v = prior_point(model)
    assert np.sqrt(v["y_sd"].reshape(2, 2).prod(axis=1)) == pytest.approx(v["random_sd"])
    level, slope = (v["y_beta"] + v["b"] * v["y_sd"].reshape(2, 2).T[TREATED] / v["random_sd"]).T
    rows = stats.norm.logpdf(VISITS["y"], level[WHO] + slope[WHO] * VISITS["t"], v["y_sigma"])
    np.testing.assert_allclose(log_density(model, point, "y_likelihood"), np.bincount(WHO, rows))
    assert_hazard(model, point, v, lambda t: level[:, None] + slope[:, None] * t)


def test_effects_correlate_across_parameters_and_markers():
    curve = jm.Marker("y ~ stein_fojo(t)", parameters={"shrink": "(1 | id)", "grow": "(1 | id)"})
    model = built({"y": curve, "count": jm.Marker("count ~ t + (1 | id)", "poisson")}, "shared(y)")
    assert "  y_first: Intercept\n  y_shrink: Intercept, y_grow: Intercept, count: Intercept" in str(
        model
    )
    point, v = prior_point(model)
    assert_hazard(model, point, v, *(lambda t, k=k: v["b"][:, [k]] for k in range(3)))


@pytest.mark.slow
def test_survival_to_entry_averages_over_the_curves():
    marker = jm.Marker("y ~ exp(a) * exp(-exp(k) * t)", parameters={"a": "arm", "k": "1 + (1 | id)"})
    event = jm.Event("Surv(entry, end, status == 'dead') ~ value(y)", baseline="exponential")
    model = joint(VISITS, SUBJECTS, marker, event, effects_at="origin")
    point, v = prior_point(model)
    size, entry = (
        np.exp(v["y_a_beta"][0] + v["y_a_beta"][1] * TREATED)[:, None],
        SUBJECTS[["entry"]].values,
    )

    def log_survival(b):
        curve = lambda t: size * np.exp(-np.exp(v["y_k_beta"] + b) * t)  # noqa: E731
        hazard = lambda t: np.exp(v["death_intercept"] + v["death_alpha"] * curve(t))  # noqa: E731
        return -integral(hazard, 0 * entry, entry)

    scores = np.linspace(-8, 8, 161)
    average = sum(0.1 * stats.norm.pdf(z) * np.exp(log_survival(z * v["random_sd"])) for z in scores)
    expected = log_survival(v["b"]) - np.log(average)
    np.testing.assert_allclose(log_density(model, point, "survival_to_entry"), expected, atol=1e-6)
    assert np.abs(expected).max() > 1e-4


@pytest.mark.parametrize("name", quick(CURVES, "generalised_stein_fojo", "emax"))
def test_units_change_nothing(name):
    """At one point of the sampler's coordinates, only the measurements' Jacobians differ."""
    marker = jm.Marker(f"y ~ {name}(t)", "lognormal" if name != "emax" else "gaussian")
    visits, subjects = VISITS.eval("t = 365 * t\ny = y / 1000"), SUBJECTS.eval("end = 365 * end")
    models = built(marker, "slope(y)"), built(marker, "slope(y)", visits, subjects)
    found = []
    for model in models:
        point, values = prior_point(model)
        point["b"] = np.random.default_rng(1).normal(size=point["b"].shape) * values["random_sd"]
        found.append([log_density(model, point, f"{part}_likelihood") for part in ("y", "death")])
    np.testing.assert_allclose(found[1][0] - found[0][0], 4 * np.log(1000), atol=1e-6)
    dead = SUBJECTS["status"] == "dead"
    np.testing.assert_allclose(found[1][1] - found[0][1], -np.log(365) * dead, atol=1e-6)


def test_a_curve_that_is_written_out_gets_the_named_ones_priors():
    curve = "y ~ exp(first) * (exp(-exp(shrink) * pmax(t, 0)) + exp(exp(grow) * t) - 1)"
    own = jm.Marker(curve, parameters=dict.fromkeys(["first", "shrink", "grow"], "1 + (1 || id)"))
    assert str(built(own)).split("Priors")[1] == str(built("y ~ stein_fojo(t)")).split("Priors")[1]


def test_a_curve_that_overflows_has_a_finite_density_and_gradient():
    pymc = built(jm.Marker("y ~ stein_fojo(t)", "proportional"), "log(value(y))").pymc
    point = pymc.initial_point()
    point["b"][0] = 0, 5, 5
    density = pymc.logp()
    found = point_function(pymc, [density, *pytensor.grad(density, pymc.value_vars)])(point)
    assert all(np.isfinite(x).all() for x in found)


@pytest.mark.parametrize("name", quick(["stein_fojo", "emax"], "stein_fojo"))
def test_a_scenario_accrues_from_the_landmark(name):
    """As a ratio for a tumour's size, and as a difference for a curve that adds."""
    model, function = built(by_arm(name)), CURVES[name][0]
    values = prior_point(model)[1]
    values |= {"random_sd": 1e-9 * values["random_sd"], "b": 0 * values["b"]}
    times = np.array([0.5, 1, 2, 4])
    options = {"landmark": 1, "times": times, "scenario": {"arm": "b"}, "progressbar": False}
    found = model.predict_marker(as_result(model, [values]), **options)["value"][0, 0, :, 0]
    own, since = own_parameters(model, values), (times - 1).clip(0)
    new, old = function(since, **own_parameters(model, values, 1 + 0 * TREATED)), function(since, **own)
    expected = (
        function(times, **own) + new - old if name == "emax" else function(times, **own) * new / old
    )
    np.testing.assert_allclose(found, np.where(times < 1, function(times, **own), expected), rtol=1e-6)


ID = "1 + (1 | id)"


@pytest.mark.parametrize(
    ("marker", "terms", "message"),
    [
        (jm.Marker("y ~ a * exp(k * t)", parameters={"a": ID}), "1", "Column 'k' .* was not found"),
        (jm.Marker("y ~ a * t", parameters={"a": ID, "k": "1"}), "1", "Unknown parameter .* 'k'"),
        (jm.Marker("y ~ age * t", parameters={"age": ID}), "1", "both a column and a parameter"),
        (jm.Marker("y ~ a * t", parameters={"a": "1"}), "1", "no random effects"),
        (jm.Marker("y ~ a * t", parameters=["a"]), "1", "`parameters` must be like"),
        (jm.Marker("y ~ a * k * t", parameters={"a": ID, "k": "1"}), "1", "'y_a' is.* needs a prior"),
        (jm.Marker("y ~ a * sqrt(t - exp(k))", parameters={"a": ID, "k": "1"}), "1", "undefined.* k = "),
        (jm.Marker("y ~ t + (1 | id)", "proportional"), "1", "is for a curve"),
        (jm.Marker("I(y * dose) ~ emax(t)", "proportional"), "1", "other than 0, or censored"),
        ("y ~ stein_fojo(t) + (1 | id)", "1", "belong in the formulas of its parameters"),
        ("y ~ stein_fojo(t, arm)", "1", "give only the time"),
        ("y ~ stein_fojo(t)", "parameter(y, half)", "Unknown parameter of 'y': 'half'"),
        ("y ~ stein_fojo(t)", "parameter(y)", "parameter\\(marker, name\\)"),
        ("y ~ t + (1 | id)", "parameter(y, t)", "has no curve"),
        (by_arm("emax"), "shared(y)", "groups whose SDs differ"),
        ("y ~ t + (1 | id) + (1 | gr(centre, by=arm))", "1", "Only subjects' SDs"),
    ],
)
def test_mistakes_are_named(marker, terms, message):
    with pytest.raises((jm.FormulaError, jm.DataError), match=message):
        built(marker, terms)


# jmpost's means and SDs, as printed in RCONIS's TGI-OS course. Pairs are docetaxel and atezolizumab.
PUBLISHED = {
    "sld_first_beta": [(3.76, 0.037)],
    "sld_shrink_beta": [(-0.02, 0.24), (-1.06, 0.33)],
    "sld_grow_beta": [(-0.585, 0.139), (-0.892, 0.139)],
    "random_sd": [(0.530, 0.027)],
    "sld_shrink_sd": [(0.94, 0.18), (1.36, 0.25)],
    "sld_grow_sd": [(0.684, 0.081), (0.956, 0.095)],
    "sld_sigma": [(0.129, 0.004)],
    "death_shape": [(1.81, 0.17)],
    "death_alpha": [(0.880, 0.235)],
}


@needs_shared
@pytest.mark.slow
@pytest.mark.filterwarnings("error::pymc_jm.ConvergenceWarning")
def test_oak_agrees_with_jmpost():
    from tumour_curves import oak

    means = oak().fit(cores=1, quiet=True, random_seed=1).posterior.mean(("chain", "draw"))
    for name, published in PUBLISHED.items():
        mean, sd = np.transpose(published)
        distance = (np.ravel(means[name])[: len(mean)] - mean) / sd
        print(name, distance.round(2))
        assert (np.abs(distance) < 0.3).all(), name


@pytest.mark.slow
@pytest.mark.filterwarnings("error::pymc_jm.ConvergenceWarning")
def test_a_trial_of_700_converges_by_default():
    import tumour_curves as study

    posterior = study.trial().fit(cores=1, quiet=True, random_seed=1).posterior
    truth = {f"sld_{name}_beta": means for name, (means, _) in study.TRIAL.items()}
    truth |= {"random_sd": [sd for _, sd in study.TRIAL.values()], "sld_sigma": study.SIGMA}
    truth |= {"death_shape": study.SHAPE, "death_alpha": study.ALPHA}
    for name, value in truth.items():
        draws = posterior[name].to_numpy()
        z = (draws.mean((0, 1)) - value) / draws.std((0, 1))
        print(name, z.round(2))
        assert (np.abs(z) < 4).all(), name
