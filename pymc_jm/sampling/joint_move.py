"""One long Hamiltonian path of the parameters and every subject's effects together."""

import numpy as np

from pymc_jm.density.state import State
from pymc_jm.proposals import Hamiltonian
from pymc_jm.proposals.tuning import StepSize, jittered
from pymc_jm.sampling.parameter_move import ParameterMove
from pymc_jm.sampling.rule import Outcome
from pymc_jm.sampling.subject_move import SubjectMove

JOINT_ACCEPTANCE = 0.8  # the default of NUTS in Stan and PyMC


class JointMove:
    """Preserves the joint distribution of x and u (Neal, 2011), with the two other moves' scales.

    Where the carry cannot follow the parameters, those moves take turns at a random walk along a
    ridge. This one keeps its direction, as NUTS would, so it needs about the square root of their
    evaluations.
    """

    def __init__(self, subjects: SubjectMove, parameters: ParameterMove) -> None:
        self._subjects, self._parameters = subjects, parameters
        self._angle = StepSize(0.5, JOINT_ACCEPTANCE, largest=1.0)

    def __call__(
        self, state: State, steps: int, rng: np.random.Generator, tune: bool
    ) -> tuple[State, Outcome]:
        proposal, reach = self._parameters.proposal, self._subjects.kick.size
        assert isinstance(proposal, Hamiltonian)
        momentum = rng.standard_normal(state.u.shape)
        energy = np.vdot(momentum, momentum) / 2

        def move_effects(at: State, kick: float, drift: float) -> np.ndarray:
            momentum[:] += kick * reach * at.subject_gradient
            return at.u + drift * reach * momentum

        angle = jittered(self._angle.size, rng)
        path = proposal.follow(state, rng.standard_normal(len(state.x)), angle, steps, move_effects)
        log_proposal = path.log_correction + energy - np.vdot(momentum, momentum) / 2
        state, outcome = self._parameters.decided(state, path.end, log_proposal, angle, rng)
        if tune:
            self._angle.update(outcome.acceptance)
        return state, outcome
