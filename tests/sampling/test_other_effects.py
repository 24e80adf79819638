"""`jm.steps` on subjects that are far from normal, against numerical integration or NUTS."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats
from support import assert_agree, assert_moments, sample

import pymc_jm as jm

N, VISITS = 30, 3
RNG = np.random.default_rng(0)
WHO = np.repeat(np.arange(N), VISITS)
GROUP = np.arange(N) % 2
Y = 2 + (0.5 * RNG.standard_t(4, N) * (1 + GROUP))[WHO] + RNG.laplace(0, 0.4, len(WHO))

# name: the effects' prior in PyMC and in SciPy, from a location and a scale
PRIORS = {
    "normal": (pm.Normal, stats.norm.pdf),
    "student_t": (
        lambda name, m, s, shape: pm.StudentT(name, nu=3, mu=m, sigma=s, shape=shape),
        lambda b, m, s: stats.t.pdf(b, 3, m, s),
    ),
    "laplace": (pm.Laplace, stats.laplace.pdf),
    "lognormal": (pm.LogNormal, lambda b, m, s: stats.lognorm.pdf(b, s, scale=np.exp(m))),
    "mixture": (
        lambda name, m, s, shape: pm.NormalMixture(name, [0.5, 0.5], m + np.r_[-1, 1], s, shape=shape),
        lambda b, m, s: (stats.norm.pdf(b, m - 1, s) + stats.norm.pdf(b, m + 1, s)) / 2,
    ),
}


def integrated(density):
    """The posterior mean and SD of the location and the scale, on grids."""
    b = np.linspace(-5, 10, 1501)
    likelihood = stats.laplace.pdf(Y[:, None], b, 0.4).reshape(N, VISITS, -1).prod(axis=1)
    mu, sd = np.meshgrid(np.linspace(-1, 4, 126), np.linspace(0.05, 3, 119))
    log_weight = np.array([
        np.log(density(b, m[:, None], s[:, None]) @ likelihood.T + 1e-300).sum(axis=1)
        for m, s in zip(mu, sd, strict=True)
    ])  # fmt: skip
    weight = (
        np.exp(log_weight - log_weight.max()) * stats.norm.pdf(mu, 0, 3) * stats.gamma.pdf(sd, 4, 0, 0.2)
    )
    for name, grid in ("mu", mu), ("sd", sd):
        mean = np.average(grid, weights=weight)
        yield name, mean, np.sqrt(np.average((grid - mean) ** 2, weights=weight))


@pytest.mark.parametrize(
    "prior",
    [name if name == "normal" else pytest.param(name, marks=pytest.mark.slow) for name in PRIORS],
)
def test_any_prior_under_noise_with_a_kink(prior):
    build, density = PRIORS[prior]
    with pm.Model():
        b = build("b", pm.Normal("mu", 0, 3), pm.Gamma("sd", 4, 5), shape=N)
        pm.Laplace("y", b[WHO], 0.4, observed=Y)
        idata = sample(jm.steps(b), 2000)
    for name, mean, sd in integrated(density):
        assert az.ess(idata.posterior[name].to_numpy()) > 800
        assert_moments(idata.posterior[name], mean, sd)


def by_group():
    mean, sd = pm.Normal("mean", 0, 3, shape=2), pm.Gamma("sd", 4, 5, shape=2)
    return pm.Normal("b", mean[GROUP], sd[GROUP])


def centres():
    centre = pm.Normal("mean", 0, 3) + pm.HalfNormal("between") * pm.Normal("centre", shape=5)
    return pm.Normal("b", centre[np.arange(N) % 5], pm.Gamma("sd", 4, 5))


def kinked_coefficient():
    b = pm.Normal("b", pm.Normal("mean", 0, 3), pm.Gamma("sd", 4, 5), shape=N)
    return b + pm.Laplace("shift", 0, 0.2) * GROUP


def latent_class(is_summed):
    mean, sd = pm.Normal("mean", 0, 3), pm.Gamma("sd", 4, 5)
    share = pm.Beta("share", 2, 6)
    if is_summed:
        return pm.NormalMixture("b", [1 - share, share], [mean, mean + 1.5], sd, shape=N)
    return pm.Normal("b", mean + 1.5 * pm.Bernoulli("class", share, shape=N), sd)


def summary(effects, make_step):
    with pm.Model() as model:
        pm.Normal("y", effects()[WHO], pm.HalfNormal("sigma"), observed=Y)
        names = [rv.name for rv in model.free_RVs if rv.name not in ("b", "class")]
        table = az.summary(sample(make_step(), 3000, tune=500), var_names=names, round_to="none")
    assert table["r_hat"].max() < 1.01
    return table


@pytest.mark.slow
@pytest.mark.parametrize("effects", [by_group, centres, kinked_coefficient])
def test_structure_above_the_subject(effects):
    nuts = summary(effects, lambda: pm.NUTS(target_accept=0.9))
    assert_agree(summary(effects, lambda: jm.steps("b")), nuts)


@pytest.mark.slow
def test_beside_a_discrete_variable_that_pymc_samples():
    ours = summary(lambda: latent_class(is_summed=False), lambda: jm.steps("b"))
    assert_agree(ours, summary(lambda: latent_class(is_summed=True), pm.NUTS))
