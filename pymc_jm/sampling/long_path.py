"""A long Hamiltonian path of the parameters and every subject's effects together."""

import math

import numpy as np

from pymc_jm.density.target import State
from pymc_jm.proposals import Hamiltonian
from pymc_jm.proposals.tuning import StepSize
from pymc_jm.sampling.moves import ParameterMove, SubjectMove

FIRST_LEAPS, FEWEST_LEAPS, MOST_LEAPS = 48, 32, 256


class LongPath:
    """For subjects whose data say so little that the carry cannot follow the parameters.

    The two short moves then take turns at a random walk along a ridge. This one keeps its direction,
    so it needs about the square root of their evaluations. It borrows their scales.
    """

    def __init__(self, subjects: SubjectMove, parameters: ParameterMove) -> None:
        self._subjects, self._parameters = subjects, parameters
        self._angle = StepSize(0.3, goal=0.8, largest=1.0)
        self.leaps: float = FIRST_LEAPS

    def lengthen(self, shortfall: float) -> None:
        """Given the factor by which draws are too correlated."""
        self.leaps = np.clip(self.leaps * math.sqrt(shortfall), FEWEST_LEAPS, MOST_LEAPS)

    def __call__(self, state: State, rng: np.random.Generator, tune: bool) -> State:
        guide, reach = self._parameters.proposal, self._subjects.kicks
        assert isinstance(guide, Hamiltonian)
        momentum = rng.standard_normal(state.u.shape)
        kinetic = (momentum**2).sum() / 2

        def leap_effects(at: State, kick: float, drift: float) -> np.ndarray:
            momentum[:] += kick * reach * at.subject_gradient
            return at.u + drift * reach * momentum

        # The shorter angles get into a funnel's neck.
        angle = self._angle.size * rng.uniform(0.4, 1.2)
        leaps = round(self.leaps * rng.uniform(0.5, 1.5))
        path = guide.follow(state, rng.standard_normal(len(state.x)), angle, leaps, leap_effects)
        log_proposal = path.log_correction + kinetic - (momentum**2).sum() / 2
        ratio = self._parameters.ratio(state, path.end, log_proposal)
        if tune:
            self._angle.update(ratio.acceptance)
        return path.end if ratio.accepts(rng.random()) else state
