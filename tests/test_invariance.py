"""Exact invariance (Gandy and Scott's mcunit): a joint draw stays one after any correct move.

Parameters and data come from a NumPy simulator that shares no code with the model. Each statistic's
mean change over independent replicates must be zero, and must not be once a term is removed.
"""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from support import LIMIT, PYTHON_MODE

import pymc_jm as jm
from pymc_jm.proposals import GibbsVariance, Independence, RandomWalk
from pymc_jm.proposals.halving import Path, halve_until_stable
from pymc_jm.proposals.leaps import Warp, leap
from pymc_jm.sampling import long_path
from pymc_jm.sampling.moves import Outcome
from pymc_jm.sampling.rule import Ratio

N = 3
TIMES = np.array([0.0, 1.0])


def simulate(rng):
    sd, rho = rng.lognormal(-0.5, 0.4, 2), 2 * rng.beta(2, 2) - 1
    chol = np.array([[sd[0], 0], [sd[1] * rho, sd[1] * np.sqrt(1 - rho**2)]])
    alpha, v, frailty = rng.gamma(3, 1 / 4), rng.gamma(3, 1 / 4), rng.gamma(3, 1 / 3, N)
    b = rng.normal(size=(N, 2)) @ chol.T
    y = b[:, :1] + b[:, 1:] * TIMES + np.sqrt(v) * rng.normal(size=(N, 2))
    death = rng.exponential(1 / (frailty * np.exp(alpha * b[:, 0])))
    point = {
        "alpha_log__": np.log(alpha),
        "v_log__": np.log(v),
        "chol_cholesky-cov-packed__": np.array([np.log(chol[0, 0]), chol[1, 0], np.log(chol[1, 1])]),
        "b": b,
        "frailty_log__": np.log(frailty),
    }
    data = {"y": y, "end": np.minimum(death, 2), "died": (death < 2) * 1.0}
    return {name: np.asarray(value) for name, value in point.items()}, data


@cache
def tiny_model():
    with pm.Model() as model:
        data = {name: pm.Data(name, x) for name, x in simulate(np.random.default_rng(0))[1].items()}
        alpha, v = pm.Gamma("alpha", 3, 4), pm.Gamma("v", 3, 4)
        chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.LogNormal.dist(-0.5, 0.4))
        b = pm.MvNormal("b", 0, chol=chol, shape=(N, 2))
        frailty = pm.Gamma("frailty", 3, 3, shape=N)
        pm.Normal("marker", b[:, :1] + b[:, 1:] * TIMES, v**0.5, observed=data["y"])
        hazard = frailty * pm.math.exp(alpha * b[:, 0])
        pm.Potential("survival", (data["died"] * pm.math.log(hazard) - hazard * data["end"]).sum())
    return model


def statistics(point, data):
    b, frailty = point["b"], point["frailty_log__"]
    chol, alpha, v = point["chol_cholesky-cov-packed__"], point["alpha_log__"], point["v_log__"]
    residuals = data["y"] - b[:, :1] - b[:, 1:] * TIMES
    log_hazard = frailty + np.exp(alpha) * b[:, 0]
    scaled = b[:, 0] * np.exp(-chol[0])
    firsts = np.r_[alpha, v, chol, b.mean(0), frailty.mean(), np.log(scaled @ scaled)]
    # The sizes of the conditional scores of log v and log alpha show a chain that is too narrow.
    unexplained = data["died"] - np.exp(log_hazard) * data["end"]
    fit = np.abs(
        [
            (residuals**2).sum() / (2 * np.exp(v)) - 4 * np.exp(v),
            3 + np.exp(alpha) * (b[:, 0] @ unexplained - 4),
        ]
    )
    return np.r_[firsts, np.abs(firsts), np.log((b**2).sum(0)), np.abs(frailty).mean(), fit]


def drift_and_movement(step, replicates, moves):
    """The largest z-score of a statistic's mean change, and the share of replicates that moved."""
    model, rng = tiny_model(), np.random.default_rng(1)
    changes = []
    for _ in range(replicates):
        point, data = simulate(rng)
        pm.set_data(data, model=model)
        before = statistics(point, data)
        for _ in range(moves):
            point, _ = step.step(point)
        changes.append(statistics(point, data) - before)
    changes = np.array(changes)
    moved = np.abs(changes) > 1e-9
    changes = changes[:, moved.any(0)]
    z = changes.mean(0) / changes.std(0) * np.sqrt(replicates)
    return np.abs(z).max(), moved.any(1).mean()


def joint_step(*args, **options):
    return jm.steps(*args, **options)[0]


EFFECTS = ["b", "frailty"]
ASSOCIATION, VARIANCE = jm.AssociationMetropolis, jm.LogVarianceMetropolis
PROPOSALS = {
    "walk": {"log": RandomWalk(0.6, drift=0.3), "natural": RandomWalk(0.5, drift=0.2)},
    "independence": {"log": Independence(stats.t(5, 0.1, 0.6)), "natural": Independence(stats.expon())},
    "gibbs": {"log": GibbsVariance(), "natural": GibbsVariance()},
    "gradient": {"log": None, "natural": None},
}
# name: (step, variable, options, whether the move has a Jacobian)
CASES = {
    f"{variable}-{name}-{scale}": (
        step,
        variable,
        {"proposal": proposal, "scale": scale},
        scale == "log",
    )
    for step, variable in [(ASSOCIATION, "alpha"), (VARIANCE, "v")]
    for name, by_scale in PROPOSALS.items()
    for scale, proposal in by_scale.items()
    if (variable, name) != ("alpha", "gibbs")
} | {
    "chol-walk-log": (VARIANCE, "chol", {"proposal": RandomWalk(0.3, drift=0.1)}, True),
    "chol-walk-natural": (
        VARIANCE,
        "chol",
        {"proposal": RandomWalk(0.2, 0.1), "scale": "natural"},
        False,
    ),
    "chol-gradient": (VARIANCE, "chol", {}, True),
    "alpha-carried": (ASSOCIATION, "alpha", {"carry": EFFECTS}, True),
    # On the natural scale the carry's Jacobian is the only one.
    "v-carried-natural": (
        VARIANCE,
        "v",
        {"proposal": RandomWalk(0.5, drift=0.2), "scale": "natural", "carry": EFFECTS},
        True,
    ),
    "effects": (jm.RandomEffectsMetropolis, EFFECTS, {}, True),
    "joint": (joint_step, EFFECTS, {"sweeps": 1}, True),
}
# These are too slow in Python mode. A gradient's errors also take more moves to add up.
COMPILED = {"joint", "effects", "alpha-carried"} | {c for c in CASES if "gradient" in c or "gibbs" in c}


def frozen_step(case, **more):
    make, variables, options, _ = CASES[case]
    model = tiny_model()
    point, data = simulate(np.random.default_rng(0))
    pm.set_data(data, model=model)
    step = make(variables, model=model, **options | more, **({} if case in COMPILED else PYTHON_MODE))
    step.setup_chain(np.random.default_rng(2), 70, 0)
    for _ in range(70):
        point, _ = step.step(point)
    step.stop_tuning()
    return step


SLOW = COMPILED - {"joint"}


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (c in SLOW)) for c in CASES]
)
def test_invariant_only_with_every_term(case, monkeypatch):
    step = frozen_step(case)
    size = (3000, 6) if case in COMPILED else (1000, 3)
    drift, movement = drift_and_movement(step, *size)
    assert drift < LIMIT
    assert movement > 0.3

    monkeypatch.setattr(Ratio, "log_ratio", property(lambda r: r.log_target + r.log_jacobian))
    assert drift_and_movement(step, *size)[0] > LIMIT
    if CASES[case][3]:
        monkeypatch.setattr(Ratio, "log_ratio", property(lambda r: r.log_target + r.log_proposal))
        assert drift_and_movement(step, *size)[0] > LIMIT


@pytest.fixture
def long_path_alone(monkeypatch):
    step = frozen_step("joint", long_paths=True)
    monkeypatch.setattr(
        type(step.chain), "_move", lambda self, move, state, *_: (state, Outcome(*[0] * 7))
    )
    return step


@pytest.mark.slow
def test_long_path_drifts_without_its_momenta(long_path_alone, monkeypatch):
    monkeypatch.setattr(Ratio, "log_ratio", property(lambda r: r.log_target + r.log_jacobian))
    assert drift_and_movement(long_path_alone, 3000, 2)[0] > LIMIT


@pytest.mark.slow
@pytest.mark.parametrize("angle", [None, 1.6], ids=["as tuned", "mostly halved"])
def test_long_path_is_invariant_only_with_its_thermostats_jacobian(long_path_alone, angle, monkeypatch):
    step = long_path_alone
    if angle:
        step.chain._long_path._angle.size = angle
    drift, movement = drift_and_movement(step, 3000, 2)
    assert drift < LIMIT
    assert movement > 0.3

    monkeypatch.setattr(long_path, "_leap", lambda *args, leap=long_path._leap: (leap(*args)[0], 0.0))
    monkeypatch.setattr(long_path, "MAX_ERROR", np.inf)
    assert drift_and_movement(step, 3000, 2)[0] > LIMIT


def test_a_thermostatted_leap_is_reversible_with_the_stated_jacobian():
    def leapt(start):
        u, momenta, reach = start[:1, None], start[1:].reshape(2, 1, 1).copy(), np.array([0.8])
        u, opening = long_path._leap(u, -(u**3), momenta, reach, 0.0, 0.3, 0.5)
        u, closing = long_path._leap(u, -(u**3), momenta, reach, 0.3, 0.0, 0.0)
        return np.r_[u.ravel(), -momenta.ravel()], opening + closing

    start = np.array([0.3, -1.5, 0.9])
    end, log_jacobian = leapt(start)
    np.testing.assert_allclose(leapt(end)[0], start)
    jacobian = [(leapt(start + 1e-6 * axis)[0] - end) / 1e-6 for axis in np.eye(3)]
    assert abs(log_jacobian) > 0.1
    assert np.linalg.slogdet(jacobian)[1] == pytest.approx(log_jacobian, abs=1e-4)


@pytest.mark.parametrize(("coarse_error_back", "is_reversible"), [(9.0, True), (0.0, False)])
def test_a_halved_path_is_reversible_only_if_the_way_back_is_halved(coarse_error_back, is_reversible):
    def follow(start, momentum, split):
        error = 0.0 if split > 1 else 9.0 if momentum > 0 else coarse_error_back
        return Path(start, start, momentum, error)

    found = halve_until_stable(follow, SimpleNamespace(log_density=0.0), 1.0, tolerance=2, most=3)
    assert (len(found.tries), found.is_reversible) == (2, is_reversible)


def test_a_leap_that_bounces_off_zero_is_reversible_and_keeps_volume():
    root = np.array([[1.0, 0.0], [0.6, 0.8]])
    warp = Warp(np.zeros(2), np.array([0.0, 1.0]), np.array([False, True]))

    def drifted(start):
        y, momentum = start[:2].copy(), start[2:].copy()
        leap(y, momentum, np.zeros(2), root, *warp, 0.0, 1.0)
        return np.r_[y, -momentum]

    start = np.array([0.3, -0.5, -1.0, -1.5])
    end = drifted(start)
    assert (start[:2] + root @ start[2:])[1] < -1 < end[1]
    assert end[2:] @ end[2:] == pytest.approx(start[2:] @ start[2:])
    np.testing.assert_allclose(drifted(end), start)
    jacobian = [(drifted(start + 1e-6 * axis) - end) / 1e-6 for axis in np.eye(4)]
    assert abs(np.linalg.det(jacobian)) == pytest.approx(1, abs=1e-4)
