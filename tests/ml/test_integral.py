"""The integral where one Gaussian is not enough, and the pointwise results that hold it."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import optimize, stats
from scipy.special import logsumexp

import pymc_jm as jm

pytestmark = pytest.mark.filterwarnings("error::pymc_jm.ConvergenceWarning")
N, RNG = 400, np.random.default_rng(0)
Y = 3 * (RNG.random(N) < 0.4) + np.hypot(0.3, 1) * RNG.normal(size=N)
LOO, ML = 0.02 * N**0.5, 0.005 * N**0.5  # the documented accuracy of a total


def result(draws):
    return az.from_dict({"posterior": {k: np.array([[d[k] for d in draws]], float) for k in draws[0]}})


def pointwise(likelihood, draws):
    idata = likelihood.compute_log_likelihood(result(draws), progressbar=False)
    return idata.log_likelihood["joint"].to_numpy()[0]


@pytest.fixture(scope="module")
def mixture():
    with pm.Model():
        w, mu = pm.Beta("w", 1, 1), pm.Normal("mu", [1, 2], shape=2)
        b = pm.NormalMixture("b", [1 - w, w], mu, 0.3, shape=N)
        pm.Normal("y", b, pm.HalfNormal("noise"), observed=Y)
        return jm.MarginalLikelihood(b)


def closed_form(w, mu, noise):
    return logsumexp(
        stats.norm.logpdf(Y[:, None], mu, np.hypot(0.3, noise)) + np.log([1 - w, w]), axis=1
    )


@pytest.mark.parametrize("far", [[0.1, 2.9], [3, 0], [-2, 6]])
def test_mixture_effects_at_draws(mixture, far):
    draws = [{"w": 0.4, "mu": [0, 3], "noise": 1}] * 2 + [{"w": 0.5, "mu": far, "noise": 1.1}]
    errors = pointwise(mixture, draws) - [closed_form(**draw) for draw in draws]
    assert np.abs(errors.sum(axis=1)).max() < LOO
    np.testing.assert_allclose(errors[0], 0, atol=1e-3)


def test_mixture_effects_in_the_e_step(mixture):
    step = mixture.e_step({"w": 0.4, "mu": [0, 3], "noise": 1})
    assert step.log_likelihood == pytest.approx(closed_form(0.4, [0, 3], 1).sum(), abs=1e-3)
    upper = 0.4 * stats.norm.pdf(Y, 3, 1.09**0.5) / np.exp(closed_form(0.4, [0, 3], 1))
    np.testing.assert_allclose(step.expect(lambda b: b[:, 0]), (3 * upper + 0.09 * Y) / 1.09, atol=1e-3)


@pytest.mark.parametrize("method", ["direct", pytest.param("em", marks=pytest.mark.slow)])
def test_mixture_effects_by_maximum_likelihood(mixture, method):
    best = optimize.minimize(
        lambda p: -closed_form(p[0], p[1:3], p[3]).sum(), [0.4, 0, 3, 1], method="Nelder-Mead"
    )
    fit = mixture.fit(method)
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=0.01)
    w, low, high, noise = best.x  # the components' labels are arbitrary
    expected = best.x if np.diff(fit.values["mu"]) > 0 else [1 - w, high, low, noise]
    assert (np.abs(fit.estimates["estimate"] - expected) < 0.05 * fit.estimates["se"]).all()


def test_a_second_mode_under_normal_effects():
    y = (1 + RNG.normal(size=N) / 2) ** 2 + 0.2 * RNG.normal(size=N)
    with pm.Model():
        b = pm.Normal("b", pm.Normal("mean"), 1, shape=N)
        pm.Normal("y", b**2, 0.2, observed=y)
        found = jm.MarginalLikelihood(b).e_step({"mean": 0.3}).log_likelihood
    grid = np.linspace(-6, 6, 4001)
    density = stats.norm.pdf(y[:, None], grid**2, 0.2) * stats.norm.pdf(grid, 0.3)
    assert found == pytest.approx(np.log(np.trapezoid(density, grid)).sum(), abs=ML)


def test_cauchy_effects():
    rng, grid = np.random.default_rng(1), np.linspace(-40, 40, 8001)
    y = (0.1 * rng.standard_cauchy(N)).clip(-30, 30) + rng.normal(size=N)
    with pm.Model():
        b = pm.Cauchy("b", 0, pm.HalfNormal("scale"), shape=N)
        pm.Normal("y", b, 1, observed=y)
        likelihood = jm.MarginalLikelihood(b)
    noise = stats.norm.pdf(y[:, None] - grid)

    def by_grid(scale):
        return np.log(np.trapezoid(noise * stats.cauchy.pdf(grid, 0, scale), grid)).sum()

    assert pointwise(likelihood, [{"scale": 0.1}]).sum() == pytest.approx(by_grid(0.1), abs=LOO)
    best, fit = optimize.minimize_scalar(lambda s: -by_grid(s), bounds=(0.03, 1)), likelihood.fit()
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=ML)
    assert abs(fit.values["scale"] - best.x) < 0.1 * fit.estimates.loc["scale", "se"]


def test_dependence_that_starts_far_from_the_initial_values():
    with pm.Model():
        b, mean = pm.Normal("b", shape=N), pm.Normal("mean")
        borrowed = pm.math.switch(mean > 1, 0.3, 0) * b[::-1]
        pm.Normal("y", mean + b + borrowed, 1, observed=Y + 1)
        likelihood = jm.MarginalLikelihood(b)
    exact = stats.norm.logpdf(Y + 1, 0.5, 2**0.5)
    np.testing.assert_allclose(pointwise(likelihood, [{"mean": 0.5}])[0], exact)
    for call in (
        lambda: pointwise(likelihood, [{"mean": m} for m in [*range(-9, 0), 0.5, 1.5, *[0] * 30]]),
        lambda: likelihood.e_step({"mean": 2}, jm.Quadrature(nodes=3)),
        likelihood.fit,
    ):
        with pytest.raises(jm.ModelError, match="'y' couples subjects"):
            call()


def test_a_term_that_an_effect_enters_only_far_from_the_initial_values():
    with pm.Model():
        b, mean = pm.Normal("b", shape=N), pm.Normal("mean")
        pm.Normal("y", mean + pm.math.switch(mean > 1, b, 0), 1, observed=Y)
        step = jm.MarginalLikelihood(b).e_step({"mean": 2})
    assert step.log_likelihood == pytest.approx(stats.norm.logpdf(Y, 2, 2**0.5).sum())


@pytest.fixture(scope="module")
def two_parts():
    with pm.Model(coords={"subject": np.arange(1, 41)}):
        b = pm.Normal("b", pm.Normal("mean"), dims="subject")
        pm.Normal("y", b, observed=Y[:40])
        pm.Normal("z", b, observed=Y[40:80])
        likelihood = jm.MarginalLikelihood(b)
    assert likelihood.e_step({}).nodes.shape[1] == 3  # an ordinary model keeps its one Gaussian
    return likelihood


def draws(centre=1.2):
    return result([{"mean": m} for m in np.random.default_rng(0).normal(centre, 0.15, 200)])


@pytest.mark.parametrize("method", ["stacking", "BB-pseudo-BMA", "pseudo-BMA"])
def test_parts_compare_only_with_their_like(two_parts, method, tmp_path):
    joint, event, other = (
        two_parts.compute_log_likelihood(draws(centre), given=given, progressbar=False)
        for centre, given in [(1.2, ()), (1.2, "y"), (3, "y")]
    )
    event.to_netcdf(tmp_path / "event.nc")
    with pytest.raises(ValueError, match=r"number of observations|broadcast"):
        az.compare({"joint": joint, "event": xr.load_datatree(tmp_path / "event.nc")}, method=method)
    assert az.compare({"other": other, "event": event}, method=method).index[0] == "event"
    subjects = az.loo(event.sel(subject=range(1, 41)))
    assert az.loo(event).elpd == pytest.approx(subjects.elpd)
    assert az.loo(event).warning == subjects.warning


@pytest.mark.parametrize("kind", ["zarr", "netcdf"])
def test_saving_over_the_file_that_was_read(two_parts, kind, tmp_path):
    path, original = tmp_path / "fit", draws()
    original["sample_stats"] = xr.Dataset({"lp": -original.posterior["mean"]})
    getattr(original, f"to_{kind}")(path)
    idata = getattr(az, f"from_{kind}")(path)
    two_parts.compute_log_likelihood(idata, progressbar=False)
    getattr(idata, f"to_{kind}")(path, mode="w")
    saved = getattr(az, f"from_{kind}")(path)
    for group in "posterior", "sample_stats":
        xr.testing.assert_equal(saved[group].to_dataset(), original[group].to_dataset())
    assert np.isfinite(saved.log_likelihood["joint"]).all()
