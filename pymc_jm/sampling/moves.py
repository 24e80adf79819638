"""One Metropolis-Hastings move of the population parameters, or of every subject."""

import copy
from typing import Any, NamedTuple, Protocol

import numpy as np
from numba import njit

from pymc_jm.density.kernel import JIT
from pymc_jm.density.target import State, Target
from pymc_jm.proposals import Proposal
from pymc_jm.proposals.tuning import StepSize
from pymc_jm.sampling.rule import Ratio

type Array = np.ndarray


class Outcome(NamedTuple):
    """The sampler statistics of a move. Over subjects, terms are summed and rates averaged."""

    log_target: float
    log_jacobian: float
    log_proposal: float
    acceptance: float
    accepted: float
    step_size: float
    nonfinite: float


class MissedDependence(Exception):
    """Subjects' moves changed terms that were not known to be theirs. Its argument is the candidate."""


class ParameterMove:
    """Moves x by a proposal, with u held still."""

    def __init__(self, target: Target, proposal: Proposal) -> None:
        self.target, self.proposal = target, copy.deepcopy(proposal)

    def start(self, state: State) -> None:
        self.proposal.start(self.target, state)

    def ratio(self, current: State, candidate: State, log_proposal: float | None = None) -> Ratio:
        if log_proposal is None:
            log_proposal = self.proposal.log_correction(self.target, current, candidate)
        log_jacobian = candidate.log_jacobian - current.log_jacobian
        log_target = candidate.log_density - current.log_density - log_jacobian
        return Ratio(log_target, log_jacobian, log_proposal)

    def __call__(self, state: State, rng: np.random.Generator, tune: bool) -> tuple[State, Outcome]:
        candidate, log_proposal = self.proposal.propose(self.target, state, rng)
        ratio = self.ratio(state, candidate, log_proposal)
        accepted = ratio.accepts(rng.random())
        outcome = Outcome(
            ratio.log_target,
            ratio.log_jacobian,
            ratio.log_proposal,
            ratio.acceptance,
            accepted,
            self.proposal.step_size,
            ratio.is_nonfinite,
        )
        state = candidate if accepted else state
        if tune:
            self.proposal.tune(state, outcome.acceptance)
        return state, outcome


class SubjectTarget(Protocol):
    shape: tuple[int, int]

    def evaluate(self, x: Array, u: Any = None) -> State: ...


class SubjectMove:
    """Moves every subject's u by one leap, a Langevin proposal, and accepts each on its own.

    At the full step size the proposal is an exact independent draw for a Gaussian subject.
    """

    def __init__(self, target: SubjectTarget) -> None:
        self.target = target
        # Optimal Langevin acceptance is 0.574 (Roberts and Rosenthal, 1998); erring high costs little.
        self._kick = StepSize(np.ones(target.shape[1]), goal=0.7, largest=1.0)

    def start(self, state: State) -> None:
        self._kick = StepSize(np.ones(self.target.shape[1]), self._kick.goal, self._kick.largest)

    @property
    def kicks(self) -> Array:
        """Each subject's step size: 1 if its u is standard normal, and less if that is steep."""
        return self._kick.size

    def ratio(self, current: State, candidate: State, kicks: np.ndarray | None = None) -> Ratio:
        kicks = self.kicks if kicks is None else kicks
        log_jacobian = candidate.subject_jacobian - current.subject_jacobian
        log_target = (candidate.subject_density - current.subject_density)[:-1] - log_jacobian
        ends = current.u, current.subject_gradient, candidate.u, candidate.subject_gradient
        return Ratio(log_target, log_jacobian, _kinetic_fall(*ends, kicks))

    def __call__(self, state: State, rng: np.random.Generator, tune: bool) -> tuple[State, Outcome]:
        # An occasional much shorter step frees a subject that has strayed into a steep tail.
        kicks = self.kicks * 0.3 if rng.random() < 0.05 else self.kicks
        u = _leap(state.u, state.subject_gradient, rng.standard_normal(state.u.shape), kicks)
        candidate = self.target.evaluate(state.x, u)
        if candidate.subject_density[-1] != state.subject_density[-1] and np.isfinite(state.log_density):
            raise MissedDependence(candidate)  # as by a step function, which is flat to a probe
        ratio = self.ratio(state, candidate, kicks)
        accepted = ratio.accepts(rng.random(len(kicks)))
        count, moved = len(kicks), np.count_nonzero(accepted)
        mixed = candidate
        if moved < count:
            mixed = self.target.evaluate(state.x, np.where(accepted, u, state.u))
        if tune:
            _check_independence(state, candidate, mixed, accepted)
            self._kick.update(ratio.acceptance)
        return mixed, Outcome(
            ratio.log_target.sum(),
            ratio.log_jacobian.sum(),
            ratio.log_proposal.sum(),
            ratio.acceptance.sum() / count,
            moved / count,
            kicks.sum() / count,
            ratio.is_nonfinite.sum(),
        )


@njit(**JIT)
def _drift(kick: float) -> float:
    """sin(a) given tan(a / 2): the coefficients of one leap, as in `Hamiltonian`."""
    return 2 * kick / (1 + kick * kick)


@njit(**JIT)
def _leap(u: Array, gradient: Array, momentum: Array, kicks: Array) -> Array:
    moved = np.empty(u.shape)
    for j in range(len(u)):
        for i in range(len(kicks)):
            moved[j, i] = u[j, i] + _drift(kicks[i]) * (momentum[j, i] + kicks[i] * gradient[j, i])
    return moved


@njit(**JIT)
def _kinetic_fall(u: Array, gradient: Array, new_u: Array, new_gradient: Array, kicks: Array) -> Array:
    """log q(u | new_u) - log q(new_u | u) for each subject."""
    fall = np.zeros(len(kicks))
    for j in range(len(u)):
        for i in range(len(kicks)):
            speed = (new_u[j, i] - u[j, i]) / _drift(kicks[i])
            before, after = speed - kicks[i] * gradient[j, i], speed + kicks[i] * new_gradient[j, i]
            fall[i] += (before * before - after * after) / 2
    return fall


def _check_independence(current: State, candidate: State, mixed: State, accepted: np.ndarray) -> None:
    """A probe can miss a dependence, so see that the accepted subjects' changes are the only ones."""
    expected = np.where(np.append(accepted, False), candidate.subject_density, current.subject_density)
    if (np.abs(mixed.subject_density - expected) > 1e-8 * (1 + np.abs(expected))).any():
        raise MissedDependence(candidate)
