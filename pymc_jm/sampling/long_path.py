"""A long Hamiltonian path of the parameters and every subject's effects together."""

from functools import partial

import numpy as np
from numba import njit

from pymc_jm.density.kernel import JIT
from pymc_jm.density.target import State
from pymc_jm.proposals import Hamiltonian
from pymc_jm.proposals.halving import Path, halve_until_stable
from pymc_jm.proposals.tuning import StepSize
from pymc_jm.sampling.moves import ParameterMove, SubjectMove

type Array = np.ndarray

LEAPS = 16  # in a stretch, which is halved on its own
STRETCHES, TUNING_STRETCHES = 6, 3  # on average
MAX_HALVINGS, MAX_ERROR = 3, 2.0
THERMOSTAT = 1 / 3  # its pace, against an effect's own


class LongPath:
    """For subjects whose data say so little that the carry cannot follow the parameters.

    The two short moves then take turns at a random walk along a ridge. This one keeps its direction,
    so it needs about the square root of their evaluations. It borrows their scales.

    Where the carry misjudges the effects' spread, a plain path soon spends its energy on squeezing
    them, however long it is. So each effect has a Nosé-Hoover thermostat, which draws that heat off
    reversibly.
    """

    def __init__(self, subjects: SubjectMove, parameters: ParameterMove) -> None:
        self._subjects, self._parameters = subjects, parameters
        self._angle = StepSize(0.3, goal=0.8, largest=1.0)

    def __call__(self, state: State, rng: np.random.Generator, tune: bool) -> State:
        follow = partial(self._stretch, self._angle.size * rng.uniform(0.7, 1.2))
        stretches = round((TUNING_STRETCHES if tune else STRETCHES) * rng.uniform(0.5, 1.5))
        end, momentum = state, rng.standard_normal(state.x.size + 2 * state.u.size)
        log_proposal, errors = 0.0, []
        for _ in range(stretches):
            tries, is_reversible = halve_until_stable(follow, end, momentum, MAX_ERROR, MAX_HALVINGS)
            errors.append(tries[0].error)
            if is_reversible and (path := tries[-1]).error < MAX_ERROR:
                end, momentum, log_proposal = path.end, path.momentum, log_proposal + path.log_correction
            else:  # turning back keeps the whole path reversible
                momentum = -momentum
        if tune:
            self._angle.update(np.nan_to_num(np.exp(-np.array(errors))).mean())
        return end if self._parameters.ratio(state, end, log_proposal).accepts(rng.random()) else state

    def _stretch(self, angle: float, start: State, momentum: Array, split: int) -> Path:
        """The momentum is that of x, then of u, then of the thermostats."""
        guide, reach = self._parameters.proposal, self._subjects.kicks
        assert isinstance(guide, Hamiltonian)
        own, before = np.split(momentum, [start.x.size])
        after, log_jacobian = before.reshape(2, *start.u.shape).copy(), 0.0

        def leap_effects(at: State, *sizes: float) -> Array:
            nonlocal log_jacobian
            u, growth = _leap(at.u, at.subject_gradient, after, reach, *sizes)
            log_jacobian += growth
            return u

        path = guide.follow(start, own, angle / split, LEAPS * split, leap_effects)
        fall = (before @ before - np.vdot(after, after)) / 2
        momentum = np.append(path.momentum, after)
        return Path(start, path.end, momentum, path.log_correction + fall + log_jacobian)


@njit(**JIT)
def _leap(
    u: Array, gradient: Array, momenta: Array, reach: Array, closing: float, opening: float, drift: float
) -> tuple[Array, float]:
    """A kick, the thermostat and a kick, in place. Returns the drifted u, and the log Jacobian."""
    moved, time, log_jacobian = np.empty(u.shape), THERMOSTAT * (closing + opening), 0.0
    for j in range(len(u)):
        for i in range(len(reach)):
            force = reach[i] * gradient[j, i]
            speed = momenta[0, j, i] + closing * force
            friction = momenta[1, j, i] + time * (speed * speed - 1) / 2
            speed *= np.exp(-time * friction)
            log_jacobian -= time * friction
            momenta[1, j, i] = friction + time * (speed * speed - 1) / 2
            momenta[0, j, i] = speed + opening * force
            moved[j, i] = u[j, i] + drift * reach[i] * momenta[0, j, i]
    return moved, log_jacobian
