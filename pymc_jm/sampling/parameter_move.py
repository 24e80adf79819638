"""One Metropolis-Hastings move of the population parameters."""

import copy

import numpy as np

from pymc_jm.density.state import State
from pymc_jm.density.target import Target
from pymc_jm.proposals import Proposal
from pymc_jm.sampling.rule import Outcome, Ratio


class ParameterMove:
    """Moves x by a proposal, with u held still."""

    def __init__(self, target: Target, proposal: Proposal) -> None:
        self.target, self.proposal = target, copy.deepcopy(proposal)

    def ratio(self, current: State, candidate: State, log_proposal: float | None = None) -> Ratio:
        if log_proposal is None:
            log_proposal = self.proposal.log_correction(self.target, current, candidate)
        log_jacobian = candidate.log_jacobian - current.log_jacobian
        log_target = candidate.log_density - current.log_density - log_jacobian
        return Ratio(log_target, log_jacobian, log_proposal)

    def __call__(self, state: State, rng: np.random.Generator, tune: bool) -> tuple[State, Outcome]:
        candidate, log_proposal = self.proposal.propose(self.target, state, rng)
        state, outcome = self.decided(state, candidate, log_proposal, self.proposal.step_size, rng)
        if tune:
            self.proposal.tune(state, outcome.acceptance)
        return state, outcome

    def decided(
        self,
        current: State,
        candidate: State,
        log_proposal: float,
        step_size: float,
        rng: np.random.Generator,
    ) -> tuple[State, Outcome]:
        """Whichever of the two states the rule picks."""
        ratio = self.ratio(current, candidate, log_proposal)
        accepted = ratio.accepts(rng.random())
        terms = ratio.log_target, ratio.log_jacobian, ratio.log_proposal
        outcome = Outcome(*terms, ratio.acceptance, accepted, step_size, ratio.is_nonfinite)
        return candidate if accepted else current, outcome
