"""The move of every subject's effects at once, in which each subject is accepted on its own."""

import numpy as np
from numba import njit

from pymc_jm.density.state import State
from pymc_jm.density.target import Target
from pymc_jm.ops.kernel import JIT
from pymc_jm.proposals.subject_proposals import add_langevin_terms, propose
from pymc_jm.proposals.tuning import StepSize
from pymc_jm.sampling.rule import Outcome, Ratio, acceptance

type Array = np.ndarray

LANGEVIN_ACCEPTANCE = 0.7  # the optimum is 0.574 (Roberts and Rosenthal, 1998); erring high costs little
# The chances of a Langevin step and of a t draw; redraws take the rest. Nearly normal subjects move
# best by their gradient, and curved or bimodal ones by about equal shares.
NORMAL_SHARES, ROBUST_SHARES = (0.85, 0.1), (0.35, 0.35)
ROUNDING = 1e-8  # the relative change in a subject's log-density that counts as none


class MissedDependence(Exception):
    """Subjects' moves changed terms that were not known to be theirs. It holds both states."""


class SubjectMove:
    """Preserves each subject's conditional distribution of u, given x.

    In each of a move's `rounds`, each subject picks at random from those in `proposals.subjects`.
    """

    def __init__(self, target: Target) -> None:
        effects, subjects = target.shape
        self.target, self.shares = target, ROBUST_SHARES
        self.population = np.array([np.zeros(effects), np.ones(effects)])
        self.kick = StepSize(np.ones(subjects), LANGEVIN_ACCEPTANCE, largest=1.0)

    def learn_population(self, points: Array) -> None:
        """From draws of z: (draw, effect, subject)."""
        self.population = np.array([points.mean(axis=(0, 2)), points.std(axis=(0, 2))])

    def ratio(self, current: State, candidate: State) -> Ratio:
        """Of a Langevin step."""
        log_jacobian = candidate.subject_jacobian - current.subject_jacobian
        log_target = (candidate.subject_density - current.subject_density)[:-1] - log_jacobian
        log_proposal = np.zeros(len(log_target))
        ends = current.u, current.subject_gradient, candidate.u, candidate.subject_gradient
        add_langevin_terms(log_proposal, log_proposal == 0, self.kick.size, *ends)
        return Ratio(log_target, log_jacobian, log_proposal)

    def __call__(
        self, state: State, rounds: int, rng: np.random.Generator, tune: bool
    ) -> tuple[State, Outcome]:
        root, mean = state.root, state.mean
        subjects = self.target.subjects_at(state)
        fields = state.u, state.subject_density, state.subject_gradient, state.subject_jacobian
        u, density, gradient, _ = now = tuple(map(np.array, fields))
        nonfinite = 0.0
        for _ in range(rounds):
            kicks, uniform = self.kick.size, rng.random((4, len(density) - 1))
            noise = rng.standard_normal(u.shape)
            moved, log_proposal, is_langevin = propose(
                u, gradient, kicks, root, mean, self.population, noise, uniform, self.shares
            )
            new_density, new_gradient, _ = new = tuple(subjects(moved))
            if new_density[-1] != density[-1] and np.isfinite(state.log_density):
                # As by a step function, which a probe misses.
                raise MissedDependence(state, self.target.evaluate(state.x, moved))
            add_langevin_terms(log_proposal, is_langevin, kicks, u, gradient, moved, new_gradient)
            chances, sums = _decide(*now, moved, *new, log_proposal, uniform[3])
            nonfinite += sums[-1]
            if tune:
                self.kick.update(np.where(is_langevin, chances, self.kick.goal))
        end = self.target.evaluate(state.x, u)
        if tune and (np.abs(end.subject_density - density) > ROUNDING * (1 + np.abs(density))).any():
            raise MissedDependence(state, self.target.evaluate(state.x, moved))
        return end, Outcome._make([*sums[:-1], kicks.sum() / len(kicks), nonfinite])


@njit(**JIT)
def _decide(
    u: Array,
    density: Array,
    gradient: Array,
    jacobian: Array,
    new_u: Array,
    new_density: Array,
    new_gradient: Array,
    new_jacobian: Array,
    log_proposal: Array,
    uniform: Array,
) -> tuple[Array, tuple[float, ...]]:
    """Copy accepted subjects over the present ones. Returns their chances, and an `Outcome`'s sums."""
    n = len(uniform)
    chances = np.empty(n)
    targets = jacobians = proposals = accepted = nonfinite = 0.0
    for i in range(n):
        log_jacobian = new_jacobian[i] - jacobian[i]
        log_target = new_density[i] - density[i] - log_jacobian
        log_ratio = log_target + log_jacobian + log_proposal[i]
        chances[i] = acceptance(log_ratio)
        if not abs(log_ratio) < np.inf:
            nonfinite += 1
            continue
        targets += log_target
        jacobians += log_jacobian
        proposals += log_proposal[i]
        if uniform[i] < chances[i]:
            accepted += 1
            density[i], jacobian[i] = new_density[i], new_jacobian[i]
            for j in range(len(u)):
                u[j, i], gradient[j, i] = new_u[j, i], new_gradient[j, i]
    return chances, (targets, jacobians, proposals, chances.sum() / n, accepted / n, nonfinite)
