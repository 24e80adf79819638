"""Hand-checkable Metropolis ratios."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from support import PYTHON_MODE

import pymc_jm as jm
from pymc_jm.proposals import GibbsVariance, Independence, Proposal, RandomWalk
from pymc_jm.sampling import subject_move


def close(value):
    return pytest.approx(value, abs=1e-4)


@pytest.mark.parametrize(
    ("candidate", "log_ratio", "acceptance"),
    [(0.1, 0.0529, 1), (0.5, 0.1155, 1), (1, -0.1873, 0.8292), (2, -2.5556, 0.0776)],
)
def test_association(candidate, log_ratio, acceptance):
    with pm.Model():
        alpha = pm.Normal("alpha")
        pm.Potential("event", alpha - 0.4 * pm.math.exp(alpha))
        step = jm.AssociationMetropolis([alpha], proposal=RandomWalk(0.5), **PYTHON_MODE)
    ratio = step.ratio(current={"alpha": 0}, candidate={"alpha": candidate})
    assert (ratio.log_target, ratio.log_jacobian, ratio.log_proposal) == close((log_ratio, 0, 0))
    assert ratio.acceptance == close(acceptance)


@pytest.mark.parametrize("transform", [{}, {"default_transform": None}])
@pytest.mark.parametrize(("scale", "jacobian"), [("log", 1.5), ("natural", 1), ("unconstrained", 1.5)])
def test_jacobian_counts_once(transform, scale, jacobian):
    with pm.Model():
        alpha = pm.Gamma("alpha", 2, 1, **transform)
        step = jm.AssociationMetropolis([alpha], proposal=RandomWalk(), scale=scale, **PYTHON_MODE)
    ratio = step.ratio({"alpha": 1.0}, {"alpha": 1.5})
    assert np.exp([ratio.log_target, ratio.log_jacobian]) == close([0.9098, jacobian])
    assert np.exp(ratio.log_ratio) == close(1.3647 * jacobian / 1.5)
    assert ratio.acceptance == close(min(1, 0.9098 * jacobian))


class Lopsided(Proposal):
    def log_density(self, candidate, current):
        return np.log(0.2 if candidate[0] > current[0] else 0.5)


@pytest.mark.parametrize(
    ("proposal", "target_ratio", "acceptance"), [(RandomWalk(), 0.7, 0.7), (Lopsided(), 0.4, 1)]
)
def test_given_target_ratio(proposal, target_ratio, acceptance):
    with pm.Model():
        alpha = pm.Flat("alpha")
        pm.Potential("target", alpha * np.log(target_ratio))
        step = jm.AssociationMetropolis([alpha], proposal=proposal, **PYTHON_MODE)
    ratio = step.ratio({"alpha": 0}, {"alpha": 1})
    assert np.exp(ratio.log_ratio) == close(acceptance)
    assert ratio.acceptance == close(acceptance)


def variance_ratio(b, rate, candidate, **options):
    with pm.Model():
        v = pm.Exponential("v", rate)
        effects = pm.Normal("b", 0, v**0.5, shape=len(b))
        pm.Bernoulli("y", logit_p=effects, observed=np.arange(len(b)) % 2)
        step = jm.LogVarianceMetropolis([v], **options, **PYTHON_MODE)
    return step.ratio({"v": 0.25, "b": b}, {"v": candidate})


THREE = [0.4, -0.2, 0.6]
UP = 0.25 * np.exp(0.8)


@pytest.mark.parametrize(
    ("b", "rate", "candidate", "drift", "log_ratio", "acceptance"),
    [
        ([0.5, -0.3], 2, 0.5, 0, -0.16, 0.8521),
        (THREE, 1, UP, 0, -0.0896, 0.9143),
        (THREE, 1, UP, 0.1, -0.7296, 0.4821),
    ],
)
def test_variance(b, rate, candidate, drift, log_ratio, acceptance):
    ratio = variance_ratio(b, rate, candidate, proposal=RandomWalk(0.5, drift=drift))
    assert (ratio.log_ratio, ratio.acceptance) == close((log_ratio, acceptance))
    assert ratio.log_proposal == close(-0.64 if drift else 0)


def test_uniform_draw_decides():
    ratio = variance_ratio(THREE, 1, UP, proposal=RandomWalk(0.5))
    assert ratio.accepts(0.70)
    assert not ratio.accepts(0.95)


class LogNormalWalk(Proposal):
    def log_density(self, candidate, current):
        return stats.lognorm.logpdf(candidate, 0.5, scale=current * np.exp(0.1)).sum()


def test_variance_scale_gives_the_same_ratio():
    ratio = variance_ratio(THREE, 1, UP, proposal=LogNormalWalk(), scale="natural")
    assert (ratio.log_ratio, ratio.log_jacobian) == close((-0.7296, 0))


def test_independence_proposal_term():
    ratio = variance_ratio(THREE, 1, UP, proposal=Independence(stats.expon(scale=2)), scale="natural")
    assert ratio.log_proposal == close((UP - 0.25) / 2)


@pytest.mark.parametrize("scale", ["log", "natural"])
@pytest.mark.parametrize("written_as", ["variance", "precision", "sd"])
def test_gibbs_is_always_accepted_under_a_conjugate_prior(written_as, scale):
    with pm.Model():
        if written_as == "variance":
            sd = pm.InverseGamma("v", [3, 2], 2) ** 0.5
        elif written_as == "precision":
            sd = pm.Gamma("v", [3, 2], 2) ** -0.5
        else:
            sd = pm.HalfFlat("v", shape=2)
        pm.Normal("y", 0, sd, observed=np.arange(10).reshape(5, 2) / 7)
        step = jm.LogVarianceMetropolis("v", proposal=GibbsVariance(), scale=scale, **PYTHON_MODE)
    ratio = step.ratio({"v": [0.3, 4.0]}, {"v": [2.0, 0.9]})
    assert abs(ratio.log_target) > 1
    assert ratio.log_ratio == pytest.approx(0, abs=1e-8)


def test_gradient_proposal_has_no_ratio():
    with pytest.raises(NotImplementedError, match="no density"):
        variance_ratio(THREE, 1, UP)


def test_a_subject_with_an_undefined_or_infinite_ratio_is_rejected_and_counted():
    def fields(density):
        return np.array([density[:-1]]), np.array(density), np.zeros((1, 4)), np.zeros(4)

    now, candidate = fields([0.0] * 5), fields([np.nan, np.inf, -np.inf, 1, 0])
    chances, sums = subject_move._decide(*now, *candidate, np.zeros(4), np.zeros(4))
    assert chances.tolist() == now[0][0].tolist() == [0, 0, 0, 1]
    assert sums[-1] == 3
