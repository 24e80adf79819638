"""Models that the steps cannot sample correctly get an error that says why."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from support import sample

import pymc_jm as jm
from pymc_jm.proposals import GibbsVariance, RandomWalk


@pytest.mark.parametrize(
    "coupling",
    [
        lambda b, alpha: -(b.sum() ** 2),
        lambda b, alpha: -((b[1:] - b[:-1]) ** 2),
        lambda b, alpha: -alpha * b[0] * b[7],  # invisible at the initial point, where alpha is 0
        lambda b, alpha: -pt.logsumexp(b),
    ],
)
def test_coupled_subjects(coupling):
    with pm.Model():
        b = pm.Normal("b", shape=8)
        pm.Potential("tangle", coupling(b, pm.Normal("alpha")))
        with pytest.raises(jm.ModelError, match="'tangle' couples subjects"):
            jm.steps(b)


def test_correlated_prior_across_subjects():
    with pm.Model():
        b = pm.MvNormal("b", 0, cov=np.eye(4) + 1)
        with pytest.raises(jm.ModelError, match="'b' couples subjects"):
            jm.RandomEffectsMetropolis(b)


def test_coupling_that_shows_only_during_warm_up():
    with pm.Model():
        alpha, b = pm.Normal("alpha", 5, 0.1, initval=0), pm.Laplace("b", 0, 1, shape=6)
        pm.Potential("late", pt.switch(alpha > 3, -(b.sum() ** 2), 0))
        step = jm.steps(b)
        with pytest.raises(jm.ModelError, match="'late' couples subjects"):
            sample(step)


@pytest.mark.parametrize("carried", [False, True])
def test_nonfinite_start(carried):
    with pm.Model():
        alpha, b = pm.Normal("alpha"), pm.Normal("b", shape=3)
        pm.Potential("survival", pt.log(alpha - 1) - b**2)
        step = jm.steps(b) if carried else jm.AssociationMetropolis(alpha)
        with pytest.raises(jm.ModelError, match="'survival' is not finite"):
            sample(step)


def test_negative_start_on_the_log_scale():
    with pm.Model():
        step = jm.AssociationMetropolis(pm.Normal("alpha", -1), scale="log")
        with pytest.raises(jm.ModelError, match="log scale"):
            sample(step)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jm.steps("scaled"), "not a free variable"),
        (lambda: jm.steps("k"), "discrete"),
        (lambda: jm.steps(["b", "weights"]), "same subjects"),
        (lambda: jm.steps("b"), "'huge' has one value per subject"),
        (lambda: jm.RandomEffectsMetropolis("huge"), "At most 50"),
        (lambda: jm.AssociationMetropolis("b", carry="b"), "both moved and carried"),
        (lambda: jm.AssociationMetropolis("b", scale="logit"), "Unknown scale"),
        (lambda: jm.AssociationMetropolis("b", proposal=RandomWalk), "instance"),
        (lambda: jm.AssociationMetropolis("weights", scale="log"), "constrain each other"),
        (lambda: RandomWalk(0), "positive"),
        (lambda: jm.proposals.Independence(pm.Normal.dist()), "SciPy"),
        (
            lambda: sample(jm.LogVarianceMetropolis("chol", proposal=GibbsVariance())),
            "no conjugate draw",
        ),
    ],
)
def test_bad_arguments(make, message):
    with pm.Model():
        if message == "no conjugate draw":
            pm.LKJCholeskyCov("chol", n=2, eta=1, sd_dist=pm.HalfNormal.dist())
        else:
            pm.Deterministic("scaled", 2 * pm.Normal("b", shape=5))
            pm.Poisson("k", 3)
            pm.Dirichlet("weights", np.ones(3))
            pm.Normal("huge", shape=(2, 1500))
        with pytest.raises(jm.ModelError, match=message):
            make()
