"""The fixed kernel: which moves make one draw, and how often."""

from typing import NamedTuple

import numpy as np

from pymc_jm.density.state import State
from pymc_jm.sampling.joint_move import JointMove
from pymc_jm.sampling.parameter_move import ParameterMove
from pymc_jm.sampling.rule import SKIPPED, Outcome
from pymc_jm.sampling.subject_move import SubjectMove


class Schedule(NamedTuple):
    """A draw is some sweeps, each of the subjects, then the parameters, and then perhaps both."""

    sweeps: int = 1
    rounds: int = 1  # of proposals, in one move of the subjects
    joint_steps: int = 0  # leapfrog steps in a joint path
    period: int = 1  # sweeps from one move of the subjects to the next


class Sweeper:
    """Each move preserves the target, and none is chosen by the state, so every schedule does."""

    def __init__(self, subjects: SubjectMove | None, parameters: ParameterMove | None) -> None:
        self.subjects, self.parameters = subjects, parameters
        self.joint = JointMove(subjects, parameters) if subjects and parameters else None
        self.schedule = Schedule()
        self._swept = 0
        self.visited: list[np.ndarray] = []  # x after each sweep of warm-up's present window

    def __call__(
        self, state: State, rng: np.random.Generator, tune: bool
    ) -> tuple[State, list[Outcome]]:
        """The next state, and what each of the step's moves last did in this draw."""
        sweeps, rounds, joint_steps, period = self.schedule
        subjects = parameters = joint = SKIPPED
        for _ in range(sweeps):
            if self.subjects and self._swept % period == 0:
                state, outcome = self.subjects(state, rounds, rng, tune)
                subjects = outcome.after(subjects)
            if self.parameters:
                state, outcome = self.parameters(state, rng, tune)
                parameters = outcome.after(parameters)
            if self.joint and joint_steps:
                state, outcome = self.joint(state, joint_steps, rng, tune)
                joint = outcome.after(joint)
            if tune:
                self.visited.append(state.x)
            self._swept += 1
        if self.joint:
            return state, [subjects, parameters, joint]
        return state, [subjects if self.subjects else parameters]
