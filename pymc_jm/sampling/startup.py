"""From a chain's first point to a dispersed one near the mode that it leads to."""

import numpy as np

from pymc_jm.sampling.carry import fit_carry
from pymc_jm.sampling.differences import inverse_curvature_root
from pymc_jm.sampling.moves import SubjectMove
from pymc_jm.sampling.target import State, Target

MAX_ROUNDS = 40
MAX_LOG_STEP = 2.0


def _shortened(target: Target, state: State, step: np.ndarray, fall: float) -> State:
    """The longest of step, step / 2, ... that lowers the log-density by less than `fall`."""
    for halvings in range(30):
        moved = target.evaluate(state.x + step / 2**halvings, state.u)
        if moved.log_density > state.log_density - fall and np.isfinite(moved.gradient).all():
            return moved
    return state


def _anchored(target: Target, state: State, rng: np.random.Generator) -> State:
    """Refit the carry at the state, and draw the effects afresh."""
    fit_carry(target, state.x, state)
    state = target.evaluate(state.x, np.zeros_like(state.u))
    return SubjectMove(target)(state, rng, tune=False)[0]


def jitter(target: Target, state: State, rng: np.random.Generator) -> State:
    """Shift each parameter by up to 0.5, or less where one subject's data would notice that."""
    subjects = target.shape[1]
    curvature = (np.linalg.inv(inverse_curvature_root(target, state)) ** 2).sum(0)
    reach = np.minimum(0.5, np.sqrt(subjects / curvature))
    step = reach * rng.uniform(-1, 1, len(reach))
    return _shortened(target, state, step, fall=(10 + subjects) * len(reach))


def climb(target: Target, state: State, rng: np.random.Generator) -> State:
    """Newton steps in the carried coordinates, until one is no longer than the posterior is wide."""
    for _ in range(MAX_ROUNDS):
        state = _anchored(target, state, rng)
        root = inverse_curvature_root(target, state)
        slope = np.nan_to_num(state.gradient) @ root
        step = root @ slope
        step /= max(1.0, np.abs(step[target.is_logarithmic]).max(initial=0) / MAX_LOG_STEP)
        before, state = state, _shortened(target, state, step, fall=0.0)
        if state is before or slope @ slope < len(slope) + 4:
            break
    return _anchored(target, state, rng)


def disperse(target: Target, mode: State, rng: np.random.Generator) -> State:
    """A point about two SDs from the mode in every direction, so that R-hat can see a failure."""
    noise = 2 * rng.standard_normal(len(mode.x))
    step = inverse_curvature_root(target, mode) @ noise
    return _shortened(target, mode, step, fall=float(noise @ noise) + 4)
