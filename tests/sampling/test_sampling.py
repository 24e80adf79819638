"""The steps under `pm.sample`, on a mixed model whose posterior is known by integration."""

import arviz as az
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytest
from scipy import stats
from support import assert_moments, reject_every_move, sample

import pymc_jm as jm
from pymc_jm.proposals import GibbsVariance, Proposal, RandomWalk
from pymc_jm.sampling.sweep import Schedule

N, NOISE = 12, 0.7
WHO = np.repeat(np.arange(N), 2)
Y = (
    1
    + np.random.default_rng(0).normal(size=N)[WHO]
    + NOISE * np.random.default_rng(1).normal(size=2 * N)
)


def exact_moments(who, y):
    mu, sd = np.meshgrid(np.linspace(-4, 6, 501), np.linspace(0.0025, 5, 1000))
    density = stats.norm.pdf(mu, 0, 2) * stats.halfnorm.pdf(sd)
    for i in range(N):
        own = y[who == i]
        density *= stats.norm.pdf(own.mean(), mu, np.sqrt(sd**2 + NOISE**2 / len(own)))
    density /= density.sum()
    means = {"mu": (mu, (density * mu).sum()), "sd": (sd, (density * sd).sum())}
    return {name: (m, np.sqrt((density * (x - m) ** 2).sum())) for name, (x, m) in means.items()}


def assert_exact(idata, who=WHO, y=Y):
    for name, moments in exact_moments(who, y).items():
        assert_moments(idata.posterior[name], *moments)


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        b = pm.Normal("b", pm.Normal("mu", 0, 2), pm.HalfNormal("sd"), shape=N)
        pm.Normal("marker", b[pm.Data("who", WHO)], NOISE, observed=pm.Data("y", Y))
    return model


@pytest.fixture(scope="module")
def tuned(model):
    return jm.steps(model["b"], model=model)


@pytest.fixture(scope="module")
def explicit(model):
    with model:
        return [
            jm.RandomEffectsMetropolis([model["b"]]),
            jm.AssociationMetropolis([model["mu"]], proposal=RandomWalk(0.5, drift=0.1)),
            jm.LogVarianceMetropolis([model["sd"]], proposal=GibbsVariance()),
        ]


def test_tuned_steps(model, tuned):
    assert_exact(sample(tuned, 3000, model=model))


def test_plain_conditional_steps(model, explicit):
    assert_exact(sample(explicit, 6000, model=model))


def test_mixes_with_nuts(model):
    assert_exact(sample(jm.steps("b", exclude="mu", model=model), 2000, model=model))


def test_carries_effects_that_another_step_samples(model):
    with model:
        step = [pm.Slice([model["b"], model["mu"]]), jm.LogVarianceMetropolis("sd", carry="b")]
        assert_exact(sample(step, 2000))


def test_follows_set_data(model, tuned):
    who, y = np.r_[WHO[::-1], 3, 3, 5], np.r_[Y, 0, 1, 2] - 1.5
    try:
        pm.set_data({"who": who, "y": y}, model=model)
        assert_exact(sample(tuned, 2000, model=model), who, y)
    finally:
        pm.set_data({"who": WHO, "y": Y}, model=model)


@pytest.mark.parametrize("name", ["tuned", pytest.param("explicit", marks=pytest.mark.slow)])
def test_same_seed_same_draws(model, name, request):
    """Also shows that nothing leaks: workers start afresh, while sequential chains share a step."""
    step = request.getfixturevalue(name)
    first = sample(step, model=model)
    sample(step, model=model, random_seed=2)
    for options in {}, {"cores": 2, "mp_ctx": "fork"}, {"cores": 2, "mp_ctx": "spawn"}:
        again = sample(step, model=model, **options)
        assert again.posterior.equals(first.posterior)
        assert again.sample_stats.equals(first.sample_stats)
    assert not np.array_equal(*first.posterior["mu"])


def test_statistics_hold_the_rule_and_save(model, explicit, tmp_path):
    sample(explicit, model=model).to_netcdf(tmp_path / "fit.nc")
    idata = az.from_netcdf(tmp_path / "fit.nc")
    recorded = idata.sample_stats
    for name in "mu", "sd":
        log_ratio = sum(recorded[f"{name}_log_{term}"] for term in ("target", "jacobian", "proposal"))
        np.testing.assert_allclose(recorded[f"{name}_acceptance"], np.exp(np.minimum(log_ratio, 0)))
        moved = np.diff(idata.posterior[name], axis=1) != 0
        np.testing.assert_array_equal(moved, recorded[f"{name}_accepted"][:, 1:])
    assert (recorded["mu_step_size"].diff("draw") == 0).all()
    assert abs(recorded["mu_acceptance"].mean() - 0.44) < 0.15


def test_a_skipped_move_has_no_statistics(model, tuned):
    (step,) = tuned
    step.setup_chain(np.random.default_rng(0), 0, 0)
    step.chain.sweeper.schedule = Schedule(joint_steps=3)
    point, (first,) = step.step(model.initial_point())
    step.chain.sweeper.schedule = Schedule()
    _, (second,) = step.step(point)
    assert np.isfinite(list(first.values())).all()
    skipped = {name for name, value in second.items() if np.isnan(value)}
    assert skipped == {name for name in first if name.startswith("joint_")} - {"joint_nonfinite"}
    log_ratio = sum(first[f"joint_log_{term}"] for term in ("target", "jacobian", "proposal"))
    assert first["joint_acceptance"] == pytest.approx(min(1, np.exp(log_ratio)))


def test_progress_bar_shows_acceptance(model, tuned, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    sample(tuned, model=model, quiet=False)
    assert "Accept population" in capsys.readouterr().out


def test_warm_up_disperses_chains(model, tuned):
    idata = sample(tuned, 1, tune=1, chains=30, model=model, discard_tuned_samples=False)
    assert idata.warmup_posterior["mu"].std() > exact_moments(WHO, Y)["mu"][1]


def test_nothing_but_sampling_moves_an_untuned_chain(model, tuned, monkeypatch):
    reject_every_move(monkeypatch)
    idata = sample(tuned, 3, tune=0, model=model, initvals={"mu": 3.0})
    np.testing.assert_allclose(idata.posterior["mu"], 3.0)


def test_chains_in_different_modes_stay_apart():
    with pm.Model():
        b = pm.Normal("b", pm.Normal("root", 0, 3) ** 2, 0.5, shape=N)
        pm.Normal("y", b[WHO], NOISE, observed=Y + 3)
        step = jm.steps(b)
        assert az.rhat(sample(step, initvals=[{"root": -2}, {"root": 2}]))["root"] > 1.5
        assert az.rhat(sample(step, chains=12))["root"] > 1.3


class UniformJump(Proposal):
    def draw(self, current, rng):
        return current + rng.uniform(-2, 2, len(current))

    def log_density(self, candidate, current):
        return 0.0


def test_own_proposal_respects_bounds_and_counts_rejections():
    with pm.Model("named"):
        p = pm.Beta("p", 2, 3)
        idata = sample(jm.AssociationMetropolis([p], proposal=UniformJump()), 3000)
    assert_moments(idata.posterior["named::p"], 0.4, 0.2)
    outside = idata.sample_stats["named::p_nonfinite"].to_numpy()
    assert_moments(outside, 0.75, np.sqrt(0.75 * 0.25))


def test_random_walk_learns_a_correlated_shape():
    with pm.Model():
        x = pm.MvNormal("x", 0, cov=np.array([[100, 0.98], [0.98, 0.01]]))
        idata = sample(jm.AssociationMetropolis([x], proposal=RandomWalk(0.1)), 4000, tune=3000)
    assert_moments(idata.posterior["x"][..., 0], 0, 10)


@pytest.mark.parametrize("tune", [0, 100])
def test_step_function_of_the_effects(tune):
    """No probe can see which subject a flat term belongs to, until a move crosses its step."""
    with pm.Model():
        b = pm.Normal("b", shape=5, initval=np.ones(5))
        pm.Potential("bound", pm.math.switch(b > -1, 0, -np.inf).sum())
        idata = sample(jm.steps(b), 1000, tune=tune)
    assert idata.posterior["b"].min() > -1
    assert_moments(
        idata.posterior["b"][..., 3], *np.array(stats.truncnorm.stats(-1, np.inf)) ** [1, 0.5]
    )


def test_dims_model():
    with pm.Model(coords={"subject": range(N), "visit": range(2)}):
        b = pmd.Normal("b", pmd.Normal("mu", 0, 2), pmd.HalfNormal("sd"), dims="subject")
        pmd.Normal("y", b, NOISE, observed=pmd.as_xtensor(Y.reshape(N, 2), dims=("subject", "visit")))
        assert_exact(sample(jm.steps(b), 2000))
