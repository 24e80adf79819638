"""A step's density, Jacobians and gradients against PyMC's own logp and finite differences."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_jm as jm
from pymc_jm.density.carry import carry_at_modes, fit_carry
from pymc_jm.density.modes import concave
from pymc_jm.proposals import RandomWalk

N = 4
RNG = np.random.default_rng(0)
WHO, T, Y = np.repeat(np.arange(N), 3), RNG.uniform(0, 2, 3 * N), RNG.normal(size=3 * N)


def derivative(f, x):
    return np.array([f(x + h) - f(x - h) for h in 1e-4 * np.eye(len(x))]) / 2e-4


def lkj(n=2):
    return pm.LKJCholeskyCov("chol", n=n, eta=2, sd_dist=pm.HalfNormal.dist())[0]


def centred():
    chol = lkj(3)
    b = pm.MvNormal("b", pm.Normal("mean", shape=3), chol=chol, shape=(N, 3))
    return ["b"], b[:, 0] + b[:, 2] ** 2 / 5, b[:, 1], chol


def non_centred():
    chol = lkj()
    c = 0.3 + pm.Normal("b", shape=(N, 2)) @ chol.T
    return ["b"], c[:, 0], c[:, 1], chol


def transposed():
    chol = lkj()
    c = pt.dot(chol, pm.Normal("b", shape=(N, 2)).T)
    return ["b"], c[0], c[1], chol


def separate():
    sd, rho = pm.HalfNormal("sd", shape=2), pm.Uniform("rho", -1, 1)
    z0, z1 = pm.Normal("z0", shape=N), pm.Normal("z1", shape=N)
    rest = pt.sqrt(1 - rho**2)
    slope = pm.Deterministic("slope", sd[1] * (rho * z0 + rest * z1))
    return ["z0", "z1"], sd[0] * z0, slope, sd[:, None] * pt.stack([[1, 0], pt.stack([rho, rest])])


def not_normal():
    b0 = pm.Gamma("b0", pm.HalfNormal("shape") + 2, 2, shape=N)
    return ["b0", "b1"], b0, pm.Normal("b1", b0 / 3, 1), pt.eye(2)


def sd_by_group():
    sd = pm.HalfNormal("sd", shape=(2, 2))[np.arange(N) % 2]
    b = pm.Normal("b", pm.Normal("mean", shape=2), sd, shape=(N, 2))
    return ["b"], b[:, 0], b[:, 1], pt.eye(2)


def one_sd_by_group():
    sd, by_group = pm.HalfNormal("sd"), pm.HalfNormal("by_group", shape=2)[np.arange(N) % 2]
    z0, z1 = pm.Normal("z0", shape=N), pm.Normal("z1", shape=N)
    return ["z0", "z1"], sd * z0, 0.2 + by_group * z1, pt.diag(pt.stack([sd, 1]))


def within_centres():
    by_centre = pm.HalfNormal("centre_sd") * pm.Normal("centre", shape=2)[np.arange(N) % 2]
    sd = pm.HalfNormal("sd", shape=2)
    b = pm.Normal("b", by_centre[:, None], sd, shape=(N, 2))
    return ["b"], b[:, 0], b[:, 1], pt.diag(sd)


def joint_model(effects):
    with pm.Model() as model:
        names, intercept, slope, scale = effects()
        pm.Deterministic("scale", scale)
        pm.Normal("y", intercept[WHO] + slope[WHO] * T, pm.HalfNormal("sigma"), observed=Y)
        level = pm.Normal("alpha") * intercept
        pm.Potential("survival", pt.dot(np.arange(N) % 2, level) - pt.exp(level).sum() / 3)
    return model, names


@pytest.mark.parametrize(
    "effects",
    [
        centred,
        non_centred,
        transposed,
        separate,
        not_normal,
        sd_by_group,
        one_sd_by_group,
        within_centres,
    ],
)
def test_carried_density(effects):
    model, names = joint_model(effects)
    (step,) = jm.steps(names, model=model)
    step.setup_chain(np.random.default_rng(0), 1, 0)
    point, _ = step.step(model.initial_point())
    target = step.target
    state = target.read(point)
    assert len(target.approximation.followed) > 0
    for name, value in target.write(state, point).items():
        np.testing.assert_allclose(value, point[name], atol=1e-9)

    def evaluate(flat):
        return target.evaluate(flat[: len(state.x)], flat[len(state.x) :].reshape(state.u.shape))

    def stored(flat):
        return np.concatenate([v.ravel() for v in target.write(evaluate(flat), point).values()])

    # The sampled density is PyMC's times the determinant of the whole change of variables.
    logp = model.compile_logp(mode="FAST_COMPILE")
    here = np.r_[state.x, state.u.ravel()]
    gaps = []
    for flat in here, here + 0.1 * np.random.default_rng(1).normal(size=len(here)):
        moved = evaluate(flat)
        log_det = np.linalg.slogdet(derivative(stored, flat))[1]
        gaps.append(moved.log_density - logp(target.write(moved, point)) - log_det)
        gradient = derivative(lambda v: evaluate(v).log_density, flat)
        exact = np.r_[moved.gradient, moved.subject_gradient.ravel()]
        np.testing.assert_allclose(exact, gradient, rtol=1e-4, atol=1e-4)
    assert gaps[0] == pytest.approx(gaps[1], abs=1e-4)

    natural = model.compile_logp(jacobian=False, mode="FAST_COMPILE")
    change = natural(target.write(moved, point)) - natural(point)
    assert step.chain.sweeper.parameters.ratio(state, moved, 0.0).log_target == pytest.approx(change)

    scale = model.replace_rvs_by_values([model["scale"]])[0]
    scale = model.compile_fn(
        scale, inputs=model.value_vars, on_unused_input="ignore", mode="FAST_COMPILE"
    )
    found = state.loading[1]
    np.testing.assert_allclose(found.T @ found, scale(point).T @ scale(point), atol=1e-9)


def test_subject_ratios_are_each_subjects_own():
    model, names = joint_model(non_centred)
    step = jm.RandomEffectsMetropolis(names, model=model)
    before, after = np.random.default_rng(1).normal(size=(2, N, 2))
    ratio = step.ratio({"b": before, "alpha": 0.7}, {"b": after})
    logp = model.compile_logp(mode="FAST_COMPILE")
    point = model.initial_point() | {"alpha": 0.7, "b": before}
    for i in range(N):
        one_moved = np.where(np.arange(N)[:, None] == i, after, before)
        assert ratio.log_target[i] == pytest.approx(logp(point | {"b": one_moved}) - logp(point))


def test_conditional_holds_conditional_priors_and_dependent_bounds():
    with pm.Model() as model:
        alpha = pm.Gamma("alpha", 2, 1)
        pm.Normal("child", alpha, 1)
        pm.Normal("y", pm.Uniform("bounded", 0, alpha), observed=0.3)
        pm.Normal("unrelated")
        step = jm.AssociationMetropolis([alpha], proposal=RandomWalk(), scale="log")
    assert {factor.source.name for factor in step.target.factors} == {"alpha", "child", "bounded", "y"}
    logp = model.compile_logp(mode="FAST_COMPILE")
    point = {"alpha_log__": 0.0, "child": 2.0, "bounded_interval__": 0.0, "unrelated": 0.0}
    ratio = step.ratio({"alpha": 1.0, "child": 2.0, "bounded": 0.5}, {"alpha": 2.0})
    assert ratio.log_ratio == pytest.approx(logp(point | {"alpha_log__": np.log(2)}) - logp(point))


@pytest.mark.parametrize("transform", [{}, {"default_transform": None}])
@pytest.mark.parametrize("scale", ["natural", "log"])
def test_candidate_outside_the_support_is_rejected(scale, transform):
    with pm.Model():
        sd = pm.Uniform("sd", 0.5, 2, **transform)
        step = jm.LogVarianceMetropolis([sd], proposal=RandomWalk(), scale=scale)
    assert step.ratio({"sd": 1}, {"sd": 1.5}).acceptance == pytest.approx(1)
    for outside in 0.2, 3.0, np.nan, np.inf:
        ratio = step.ratio({"sd": 1}, {"sd": outside})
        assert ratio.acceptance == 0
        assert ratio.is_nonfinite


def test_huge_curvature_in_one_direction_keeps_a_cholesky_factor():
    direction = np.random.default_rng(0).normal(size=(200, 3, 1))
    precision = concave(1e20 * direction @ direction.mT, np.ones(3)) + np.eye(3)
    factor = np.linalg.cholesky(precision)
    np.testing.assert_allclose(factor @ factor.mT, 1e20 * direction @ direction.mT, rtol=1e-6)


def distance_from_the_modes(model, anchor, x):
    """In posterior SDs at x, of the carry that was fitted at the anchor."""
    target = jm.steps("b", model=model)[0].target
    u = np.zeros((1, N))
    target.approximation = carry_at_modes(target, np.array(anchor), target.evaluate(np.array(anchor), u))
    return np.abs(target.evaluate(np.array(x), u).subject_gradient).max()


def test_carry_follows_a_normal_marker_far_down_its_residual_sd(monkeypatch):
    with pm.Model() as model:
        mean = pm.Normal("mean")
        b = pm.Normal("b", mean, shape=N)
        pm.Normal("y", b[WHO], pm.HalfNormal("sigma"), observed=Y)
    assert distance_from_the_modes(model, [0.0, -1.0], [0.5, -2.5]) < 0.05
    monkeypatch.setattr("pymc_jm.density.carry.CENTRING_STEPS", 0)
    assert distance_from_the_modes(model, [0.0, -1.0], [0.5, -2.5]) > 0.1


@pytest.mark.parametrize("is_scaled_first", [True, False])
def test_carry_follows_an_sd_times_centres_effects(is_scaled_first, monkeypatch):
    with pm.Model() as model:
        sd, standard = pm.HalfNormal("sd"), pm.Normal("centre", shape=2)
        by_centre = (sd * standard)[WHO % 2] if is_scaled_first else sd * standard[WHO % 2]
        pm.Normal("y", by_centre + pm.Normal("b", shape=N)[WHO], 0.3, observed=Y)
    assert distance_from_the_modes(model, [0.0, 0.5, -0.5], [1.0, 2.0, 1.0]) < 0.05
    monkeypatch.setattr("pymc_jm.density.target_graph.find_products", lambda *_: {})
    assert distance_from_the_modes(model, [0.0, 0.5, -0.5], [1.0, 2.0, 1.0]) > 2


def test_carry_is_exact_for_normal_subjects_whose_sd_differs_by_group():
    with pm.Model() as model:
        b = pm.Normal("b", 0, pm.HalfNormal("sd", shape=2)[np.arange(N) % 2], shape=N)
        pm.Normal("y", b[WHO], 0.3, observed=Y)
    target = jm.steps(b, model=model)[0].target
    untouched = target.approximation
    fitted = fit_carry(target, np.zeros(2), np.random.default_rng(0).normal(size=(9, 1, N)))
    assert target.approximation is untouched
    u = np.random.default_rng(1).normal(size=(1, N))
    far = target.given(fitted).evaluate(np.array([-3.0, 1.0]), u)
    np.testing.assert_allclose(far.subject_gradient, -u, atol=0.02)


def test_one_subjects_invalid_sd_spoils_no_other_subject():
    with pm.Model() as model:
        b = pm.Normal("b", 1, 0.5, shape=N)
        pm.Normal("y", 0, b[WHO], observed=Y)
    step = jm.RandomEffectsMetropolis(b, model=model)
    ratio = step.ratio({"b": np.ones(N)}, {"b": [-1, 1.1, 1.1, 1.1]})
    assert ratio.is_nonfinite.tolist() == [True, False, False, False]
