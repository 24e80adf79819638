"""Exact invariance (Gandy and Scott's mcunit): a joint draw stays one after any correct move.

Parameters and data come from a NumPy simulator that shares no code with the model. Each statistic's
mean change over independent replicates must be zero, and must not be once a term is removed.
"""

from functools import cache

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from support import LIMIT

import pymc_jm as jm
from pymc_jm.proposals import GibbsVariance, Independence, RandomWalk
from pymc_jm.proposals.leapfrog import Boundaries, leapfrog_step
from pymc_jm.sampling import subject_move
from pymc_jm.sampling.rule import Ratio
from pymc_jm.sampling.sweep import Schedule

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
# A gradient's errors take more moves to add up.
LONGER = {"joint", "effects", "alpha-carried"} | {c for c in CASES if "gradient" in c or "gibbs" in c}


@cache
def frozen_step(case):
    make, variables, options, _ = CASES[case]
    model = tiny_model()
    point, data = simulate(np.random.default_rng(0))
    pm.set_data(data, model=model)
    step = make(variables, model=model, **options)
    step.setup_chain(np.random.default_rng(2), 70, 0)
    for _ in range(70):
        point, _ = step.step(point)
    step.stop_tuning()
    return step


def drop_term(term, monkeypatch):
    """Plant a bug in the rule, for the parameters and for the subjects."""
    decide = getattr(subject_move._decide, "whole", subject_move._decide)

    def log_ratio(ratio):
        return ratio.log_target + (ratio.log_jacobian if term == "proposal" else ratio.log_proposal)

    def faulty(*arguments):
        *fields, log_proposal, uniform = arguments
        wrong = 0 * log_proposal if term == "proposal" else log_proposal - fields[7] + fields[3]
        return decide(*fields, wrong, uniform)

    faulty.whole = decide
    monkeypatch.setattr(Ratio, "log_ratio", property(log_ratio))
    monkeypatch.setattr(subject_move, "_decide", faulty)


SLOW = LONGER - {"joint"} | {"v-carried-natural", "chol-walk-log", "chol-walk-natural"}


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (c in SLOW)) for c in CASES]
)
def test_invariant_only_with_every_term(case, monkeypatch):
    step = frozen_step(case)
    size = (3000, 6) if case in LONGER else (1000, 3)
    drift, movement = drift_and_movement(step, *size)
    assert drift < LIMIT
    assert movement > 0.3

    for term in ["proposal", "jacobian"] if CASES[case][3] else ["proposal"]:
        drop_term(term, monkeypatch)
        # A slight bug needs more replicates to show.
        assert any(drift_and_movement(step, k * size[0], size[1])[0] > LIMIT for k in (1, 4, 16))


def assert_invariant_only_with_proposal_term(step, monkeypatch, moves, replicates=3000):
    drift, movement = drift_and_movement(step, replicates, moves)
    assert drift < LIMIT
    assert movement > 0.3
    drop_term("proposal", monkeypatch)
    assert drift_and_movement(step, replicates, moves)[0] > LIMIT


SCHEDULES = {
    "several rounds": Schedule(sweeps=2, rounds=3),
    "a period": Schedule(sweeps=2, period=3),
    "a joint path": Schedule(rounds=2, joint_steps=8),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEDULES)
def test_every_schedule_is_invariant(name, monkeypatch):
    step = frozen_step("joint")
    monkeypatch.setattr(step.chain.sweeper, "schedule", SCHEDULES[name])
    assert_invariant_only_with_proposal_term(step, monkeypatch, moves=3)


@pytest.mark.slow
@pytest.mark.parametrize("shares", [(1.0, 0.0), (0.0, 1.0), (0.0, 0.0)], ids=["langevin", "t", "redraw"])
def test_each_subject_proposal_is_invariant(shares, monkeypatch):
    step = frozen_step("effects")
    monkeypatch.setattr(step.chain.sweeper.subjects, "shares", shares)
    assert_invariant_only_with_proposal_term(step, monkeypatch, moves=6)


@pytest.mark.slow
def test_paths_that_bounce_off_zero_are_invariant(monkeypatch):
    step = frozen_step("v-gradient-log")
    boundaries = Boundaries(centre=np.array([-0.5]), power=np.array([0.5]))
    monkeypatch.setattr(step.chain.sweeper.parameters.proposal, "boundaries", boundaries)
    assert_invariant_only_with_proposal_term(step, monkeypatch, moves=6, replicates=15_000)


@pytest.mark.slow
def test_diverged_paths_are_retried_invariantly_only_if_the_way_back_is_checked(monkeypatch):
    step = frozen_step("v-gradient-log")
    proposal = step.chain.sweeper.parameters.proposal
    monkeypatch.setattr(proposal, "root", 2 * proposal.root)
    drift, movement = drift_and_movement(step, 15_000, 6)
    assert drift < LIMIT
    assert movement > 0.3

    def unchecked(target, current, rng):
        momentum = rng.standard_normal(1)
        path = proposal.follow(current, momentum, 1.0, 2)
        path = path if path.is_stable else proposal.follow(current, momentum, 0.25, 8)
        return path.end, path.log_correction

    monkeypatch.setattr(proposal, "propose", unchecked)
    assert drift_and_movement(step, 15_000, 6)[0] > LIMIT


def test_a_step_that_bounces_off_zero_is_reversible_and_keeps_volume():
    root = np.array([[1.0, 0.0], [0.6, 0.8]])
    boundaries = Boundaries(np.zeros(2), np.array([0.0, 1.0]))

    def drifted(start):
        y, momentum = start[:2].copy(), start[2:].copy()
        leapfrog_step(y, momentum, np.zeros(2), root, *boundaries, 0.0, 1.0)
        return np.r_[y, -momentum]

    start = np.array([0.3, -0.5, -1.0, -1.5])
    end = drifted(start)
    assert (start[:2] + root @ start[2:])[1] < -1 < end[1]
    assert end[2:] @ end[2:] == pytest.approx(start[2:] @ start[2:])
    np.testing.assert_allclose(drifted(end), start)
    jacobian = [(drifted(start + 1e-6 * axis) - end) / 1e-6 for axis in np.eye(4)]
    assert abs(np.linalg.det(jacobian)) == pytest.approx(1, abs=1e-4)
