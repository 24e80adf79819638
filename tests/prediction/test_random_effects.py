"""`jm.sample_random_effects` on hand-written models, against closed forms and integration on grids."""

import runpy
import warnings
from functools import partial

import arviz as az
import numba
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from scipy import stats
from support import LIMIT, PYTHON_MODE, SHARED, assert_moments, needs_shared

import pymc_jm as jm
from pymc_jm.prediction import random_effects

QUIETLY = {"random_seed": 1, "progressbar": False}


def shuffled(choices, draws):
    """A result of two chains that visit some parameter values at random, and which is where."""
    which = np.random.default_rng(0).integers(len(choices), size=(2, draws))
    posterior = {name: np.array([own[name] for own in choices], float)[which] for name in choices[0]}
    return az.from_dict({"posterior": posterior}), which


def z_scores(draws, grid, log_density):
    """The errors of a mean and of a variance, in Monte Carlo standard errors."""
    weight = np.exp(log_density - log_density.max())
    mean = np.average(grid, weights=weight)
    variance = np.average((grid - mean) ** 2, weights=weight)
    fourth = np.average((grid - mean) ** 4, weights=weight)
    squares = (draws - mean) ** 2
    # The exact spreads, since a rare mode may have no draws to show them.
    errors = np.array([draws.mean() - mean, squares.mean() - variance])
    ess = np.array([az.ess(own[None], method="mean") for own in (draws, squares)])
    return errors / np.sqrt([variance, fourth - variance**2] / ess)


def conjugate_data(subjects, seed):
    """Of three subjects or more, the last has no visit."""
    rng = np.random.default_rng(seed)
    who = np.repeat(np.arange(subjects - (subjects > 2)), 3)
    visits = {"who": who, "t": rng.uniform(0, 3, len(who)), "measured": rng.normal(1, 2, len(who))}
    return visits | {"arm": rng.integers(2, size=subjects), "counted": rng.poisson(3, subjects)}


def conjugate_model(data, as_data):
    """Normal lines whose mean is the arm's, and a gamma frailty of a count."""
    with pm.Model(coords={"subject": range(len(data["arm"])), "effect": ["level", "slope"]}) as model:
        d = {name: as_data(name, values) for name, values in data.items()}
        mean, sd = pm.Normal("mean", shape=(2, 2)), pm.HalfNormal("sd", shape=2)
        b = pm.Normal("b", mean[d["arm"]], sd, dims=("subject", "effect"))
        line = pm.Deterministic("line", b[d["who"], 0] + b[d["who"], 1] * d["t"])
        pm.Normal("y", line, pm.HalfNormal("sigma"), observed=d["measured"], shape=line.shape)
        shape = pm.Uniform("shape", 0.5, 9)
        frailty = pm.Gamma("frailty", shape, shape, dims="subject")
        pm.Poisson("count", 2 * frailty, observed=d["counted"], dims="subject")
        pm.Normal("unrelated")
    return model


@pytest.fixture(scope="module")
def conjugate():
    return conjugate_model(conjugate_data(8, 0), pm.Data)


@pytest.fixture(scope="module")
def fit():
    """Every draw differs, and by more than a posterior's would."""
    rng, shape = np.random.default_rng(0), (2, 500)
    posterior = {
        "mean": rng.normal([[1, 0], [-1, 0.5]], 0.5, (*shape, 2, 2)),
        "sd": rng.lognormal([0, -1], 0.3, (*shape, 2)),
        "sigma": rng.lognormal(-0.5, 0.3, shape),
        "shape": rng.uniform(1, 6, shape),
        "unrelated": rng.normal(size=shape),
        "b": np.zeros((*shape, 8, 2)),
    }
    return az.from_dict({"posterior": posterior}, dims={"b": ["subject", "effect"]})


def set_subjects(model, subjects, seed):
    data = conjugate_data(subjects, seed)
    model.set_dim("subject", subjects, [f"new {k}" for k in range(subjects)])
    pm.set_data(data, model=model)
    return data


def assert_conjugate(new, data):
    """Standardised by its own draw's exact conditional, each effect is a standard normal."""
    p = {name: values.to_numpy() for name, values in new.posterior.items()}
    for k, arm in enumerate(data["arm"]):
        own = data["who"] == k
        z, noise = np.c_[np.ones(own.sum()), data["t"][own]], p["sigma"][..., None] ** -2
        precision = noise[..., None] * (z.T @ z) + np.eye(2) / p["sd"][..., None] ** 2
        pull = noise * (z.T @ data["measured"][own]) + p["mean"][:, :, arm] / p["sd"] ** 2
        error = p["b"][:, :, k, :, None] - np.linalg.solve(precision, pull[..., None])
        scores = (np.linalg.cholesky(precision).mT @ error)[..., 0]
        gamma = stats.gamma(p["shape"] + data["counted"][k], scale=1 / (p["shape"] + 2))
        for score in scores[..., 0], scores[..., 1], stats.norm.ppf(gamma.cdf(p["frailty"][:, :, k])):
            assert_moments(score, 0, 1)


@pytest.mark.parametrize("subjects", [8, 1, 13])
def test_equals_the_closed_form_after_set_data(conjugate, fit, subjects):
    data = set_subjects(conjugate, subjects, seed=subjects)
    new = jm.sample_random_effects(fit, ["b", "frailty"], model=conjugate, **QUIETLY)
    assert new.posterior["b"].sel(subject="new 0", effect="slope").shape == (2, 500)
    assert_conjugate(new, data)


@pytest.mark.slow
@pytest.mark.parametrize("subjects", [1, 5])
def test_equals_the_closed_form_when_rebuilt(fit, subjects):
    data = conjugate_data(subjects, 1)
    with conjugate_model(data, lambda name, values: values):
        assert_conjugate(jm.sample_random_effects(fit, ["b", "frailty"], **QUIETLY), data)


def test_the_closed_form_would_notice_effects_of_another_draw(conjugate, fit, monkeypatch):
    real = random_effects.as_values
    monkeypatch.setattr(random_effects, "as_values", lambda posterior: real(posterior.roll(draw=1)))
    with pytest.raises(AssertionError):
        test_equals_the_closed_form_after_set_data(conjugate, fit, 1)


def test_pymc_takes_the_result(conjugate, fit):
    data = set_subjects(conjugate, 3, seed=0)
    with conjugate, warnings.catch_warnings(action="error"):
        new = jm.sample_random_effects(fit, ["b", "frailty"], draws=200, **QUIETLY)
        line = pm.compute_deterministics(new.posterior, progressbar=False, **PYTHON_MODE)["line"]
        y = pm.sample_posterior_predictive(new, **QUIETLY, **PYTHON_MODE).posterior_predictive["y"]
    assert new.posterior["sigma"].equals(fit.posterior["sigma"][:, ::5])
    b = new.posterior["b"].to_numpy()[:, :, data["who"]]
    np.testing.assert_allclose(line, b[..., 0] + b[..., 1] * data["t"])
    noise = (y.to_numpy() - line.to_numpy()) / new.posterior["sigma"].to_numpy()[..., None]
    assert_moments(noise.reshape(2, -1), 0, 1)


def test_second_patient_compiles_nothing(conjugate, fit, monkeypatch):
    def draw(subjects):
        set_subjects(conjugate, subjects, seed=0)
        return jm.sample_random_effects(fit, ["b", "frailty"], model=conjugate, draws=10, **QUIETLY)

    first = draw(1)
    monkeypatch.setattr(pytensor, "function", None)
    with numba.core.event.install_recorder("numba:compile") as compilations:
        assert draw(4).posterior["b"].shape == (2, 5, 4, 2)
    assert not compilations.buffer
    assert draw(1).posterior.equals(first.posterior)


def test_refusals(conjugate, fit):
    def draw(idata=fit, effects=("b", "frailty"), **options):
        jm.sample_random_effects(idata, effects, model=conjugate, **{"draws": 4} | options | QUIETLY)

    def changed(**variables):
        return az.from_dict({"posterior": dict(fit.posterior.items()) | variables})

    data = set_subjects(conjugate, 3, seed=0)
    with pytest.raises(jm.ModelError, match=r"\['frailty'\] also have a value for each subject"):
        draw(effects="b")
    with pytest.raises(jm.ResultError, match="posterior group"):
        draw(fit.posterior)
    with pytest.raises(jm.ResultError, match=r"lacks \['sigma'\]"):
        draw(fit.map_over_datasets(lambda group: group.drop_vars("sigma", errors="ignore")))
    with pytest.raises(jm.ResultError, match="'sd' has the shape"):
        draw(changed(sd=np.ones((2, 500, 3))))
    with pytest.raises(jm.ModelError, match="no finite density"):
        draw(changed(sigma=np.where(np.arange(500) == 250, -1.0, np.ones((2, 1)))))
    with pytest.raises(jm.DataError, match="`rounds`"):
        draw(rounds=0)
    pm.set_data({"measured": data["measured"] * np.nan}, model=conjugate)
    with pytest.raises(jm.ModelError, match="'y' is not finite"):
        draw()


def test_data_of_more_subjects_than_the_model_has_are_refused_every_time(conjugate, fit):
    set_subjects(conjugate, 3, seed=0)
    jm.sample_random_effects(fit, ["b", "frailty"], model=conjugate, draws=2, **QUIETLY)
    pm.set_data(conjugate_data(6, 0), model=conjugate)
    for _ in range(2):
        with pytest.raises(jm.ModelError, match="set_dim"):
            jm.sample_random_effects(fit, ["b", "frailty"], model=conjugate, draws=2, **QUIETLY)


def test_only_the_number_of_subjects_changes():
    idata = az.from_dict({"posterior": {"sd": np.full((1, 3), 2.0)}})
    with (
        pm.Model(coords={"subject": [1, 2]}) as model,
        pytensor.config.change_flags(mode="FAST_COMPILE"),
    ):
        b = pm.Normal("b", 0, pm.HalfNormal("sd"), dims="subject")
        pm.Normal("y", b[0], observed=1.0)
        jm.sample_random_effects(idata, b, **QUIETLY)
        model.set_dim("subject", 200, range(200))
        unmeasured = jm.sample_random_effects(idata, b, **QUIETLY).posterior["b"][0, -1, 1:]
    assert stats.kstest(unmeasured, stats.norm(0, 2).cdf).pvalue > 1e-4


# The modes are about 30 SDs apart, and trade their weights from draw to draw.
SEPARATE = [
    {"share": [0.2, 0.8], "means": [-3, 3], "sigma": 3.0},
    {"share": [0.9, 0.1], "means": [-2.5, 4], "sigma": 2.0},
]


@pytest.fixture(scope="module")
def two_groups():
    with pm.Model() as model:
        y, means = pm.Data("measured", [0.0]), pm.Normal("means", shape=2)
        b = pm.NormalMixture("b", pm.Dirichlet("share", [1, 1]), means, [0.1, 0.3], shape=y.shape)
        pm.Normal("y", b, pm.HalfNormal("sigma"), observed=y)
    return model


@pytest.mark.parametrize("measured", [[0.5], [-2.0, 0.0, 1.0, 3.0]])
def test_separate_modes_have_their_weights_at_each_draw(two_groups, measured):
    pm.set_data({"measured": measured}, model=two_groups)
    idata, which = shuffled(SEPARATE, 500)
    b = jm.sample_random_effects(idata, "b", model=two_groups, **QUIETLY).posterior["b"].to_numpy()
    grid = np.linspace(-6, 7, 5001)
    for k, values in enumerate(SEPARATE):
        prior = stats.norm.pdf(grid[:, None], values["means"], [0.1, 0.3]) @ values["share"]
        for draws, y in zip(b[which == k].T, measured, strict=True):
            density = np.log(prior) + stats.norm.logpdf(y, grid, values["sigma"])
            assert np.abs(z_scores(draws, grid, density)).max() < LIMIT
            assert az.ess(draws[None]) > len(draws) / 2


@pytest.mark.parametrize("bug", ["no search", "no proposal term"])
def test_separate_modes_would_notice(two_groups, monkeypatch, bug):
    if bug == "no search":
        monkeypatch.setattr(random_effects, "search_modes", lambda *_: None)
    else:
        ratio = random_effects.Ratio
        monkeypatch.setattr(random_effects, "Ratio", lambda target, *_: ratio(target, 0.0, 0.0))
    with pytest.raises(AssertionError):
        test_separate_modes_have_their_weights_at_each_draw(two_groups, [0.5])


@pytest.mark.slow
def test_two_modes_from_the_likelihood_under_a_normal_prior():
    choices = [{"mean": 0.4, "shift": 0.0}, {"mean": -0.2, "shift": 1.0}]
    with pm.Model():
        b = pm.Normal("b", pm.Normal("mean"), 1, shape=1)
        pm.Normal("y", b**2 + pm.Normal("shift"), 0.1, observed=[3.0])
        idata, which = shuffled(choices, 2000)
        b = jm.sample_random_effects(idata, b, **QUIETLY).posterior["b"].to_numpy()
    grid = np.linspace(-3, 3, 6001)
    for k, values in enumerate(choices):
        density = -((grid - values["mean"]) ** 2 + ((grid**2 + values["shift"] - 3) / 0.1) ** 2) / 2
        assert np.abs(z_scores(b[which == k][:, 0], grid, density)).max() < LIMIT


def workload(name, draws):
    """Draws of a hard model's effects, at three parameter values as far apart as draws are."""
    hard = runpy.run_path(str(SHARED / "workloads" / "hard_models.py"))
    model, effects = hard["build"](name)
    table, rng = (
        pd.read_csv(SHARED / "workloads/reference" / f"{name}.csv", index_col=0),
        np.random.default_rng(0),
    )
    choices = []
    for _ in range(3):
        flat = pd.Series(rng.normal(table["mean"], table["sd"]), table.index.str.split("[").str[0])
        choices.append({variable: np.array(flat[variable]) for variable in hard["population"](model)})
        if name == "mixture":
            choices[-1]["share"] /= choices[-1]["share"].sum()
    idata, which = shuffled(choices, draws)
    posterior = jm.sample_random_effects(idata, effects, model=model, **QUIETLY).posterior
    b = np.stack([posterior[rv.name] for rv in effects], axis=-1)
    least = az.ess(posterior, var_names=[rv.name for rv in effects]).to_dataset().to_dataarray().min()
    print(f"least ESS {least:.0f} of {which.size}")
    assert least > 100
    # With each value's draws come those of another, which a test with any power must reject.
    return hard, [(p, b[which == k], b[which == (k + 1) % 3]) for k, p in enumerate(choices)]


def assert_standard_normal(scores):
    """No one score is far out, and small biases do not add up."""
    largest, typical = np.abs(scores).max(), np.sqrt((scores**2).mean())
    print(f"{scores.size} scores: RMS {typical:.2f}, largest {largest:.2f}")
    assert largest < stats.norm.isf(1e-4 / scores.size)
    assert typical < 1.2


def assert_only_the_first_agree(scores):
    right, wrong = np.swapaxes(scores, 0, 1)
    assert_standard_normal(right)
    with pytest.raises(AssertionError):
        assert_standard_normal(wrong)


@pytest.fixture
def shared_workloads(monkeypatch):
    monkeypatch.syspath_prepend(SHARED / "workloads")


@pytest.mark.slow
@needs_shared
def test_mixture_workload_equals_integration(shared_workloads):
    _, cases = workload("mixture", 1500)
    # The workload's data, simulated again.
    rng, n = np.random.default_rng(2), 400
    truth = np.where(rng.random(n) < 0.4, 1.2, -1.0) + 0.4 * rng.normal(size=n)
    death = rng.exponential(size=n) / np.exp(-2 + 0.8 * truth)
    who, _ = np.nonzero(np.arange(3) < np.minimum(death, 5)[:, None])
    y, grid, scores = truth[who] + rng.normal(size=len(who)), np.linspace(-4, 4, 801), []
    for p, *draws in cases:
        prior = np.log(stats.norm.pdf(grid[:, None], p["means"], p["sd"]) @ p["share"])
        level = p["level"] + p["alpha"] * grid
        for k in range(n):
            density = prior + stats.norm.logpdf(y[who == k, None], grid, p["sigma"]).sum(axis=0)
            density += (death[k] < 5) * level - np.exp(level) * min(death[k], 5) ** p["shape"]
            scores.append([z_scores(b[:, k, 0], grid, density) for b in draws])
    assert_only_the_first_agree(scores)


def tumour_density(p, visits, subject, covariates, first, shrink, grow):
    arm, density = int(subject["arm"] != "Docetaxel"), 0.0
    for t, sld in zip(visits["year"], visits["sld"], strict=True):
        size = np.exp(first) * (np.exp(-np.exp(shrink) * max(t, 0)) + np.expm1(np.exp(grow) * t))
        density += np.where(
            size > 0, -(((sld / size - 1) / p["sigma"]) ** 2) / 2 - np.log(size), -np.inf
        )
    density -= ((first - p["mean_first"]) / p["sd_first"]) ** 2 / 2
    density -= ((shrink - p["mean_shrink"][arm]) / p["sd_shrink"][arm]) ** 2 / 2
    density -= ((grow - p["mean_grow"][arm]) / p["sd_grow"][arm]) ** 2 / 2
    level = p["level"] + p["alpha"] * grow + covariates @ p["gamma"]
    density += subject["os_event"] * level - np.exp(level) * subject["os_time"] ** p["shape"]
    return np.nan_to_num(density, nan=-np.inf, neginf=-np.inf)


def marginals(density, limits):
    """Each axis and its log-density, on a grid that has closed in on the mass."""
    for size in 70, 70, 130:
        axes = [np.linspace(*own, size) for own in limits]
        with np.errstate(all="ignore"):
            values = density(*np.ix_(*axes))
        inside = np.nonzero(values > values.max() - 20)
        limits = [
            a[[max(i.min() - 2, 0), min(i.max() + 2, size - 1)]]
            for a, i in zip(axes, inside, strict=True)
        ]
    weights = np.exp(values - values.max()) + 1e-300
    return [(axis, np.log(np.moveaxis(weights, k, 0).sum(axis=(1, 2)))) for k, axis in enumerate(axes)]


@pytest.mark.slow
@needs_shared
def test_tumour_workload_equals_integration(shared_workloads):
    hard, cases = workload("tumour", 1500)
    visits, subjects, who = hard["linked"]("oak")
    x = pd.get_dummies(subjects[["ecog", "age", "race", "sex"]], drop_first=True).astype(float)
    x, scores = ((x - x.mean()) / x.std()).to_numpy(), []
    for p, *draws in cases:
        for k in range(0, len(subjects), 10):
            density = partial(tumour_density, p, visits[who == k], subjects.iloc[k], x[k])
            exact = marginals(density, [(1, 7), (-9, 7), (-8, 5)])
            scores += [[z_scores(b[:, k, j], *own) for b in draws] for j, own in enumerate(exact)]
    assert_only_the_first_agree(scores)
