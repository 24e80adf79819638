"""From a chain's first point to a dispersed one near the mode that it leads to."""

from contextlib import suppress

import numpy as np

from pymc_jm.density.carry import fit_carry
from pymc_jm.density.differences import inverse_curvature_root
from pymc_jm.density.newton import newton_step, shortened
from pymc_jm.density.target import State, Target
from pymc_jm.sampling.moves import MissedDependence, SubjectMove

MAX_ROUNDS = 40
STEPS_PER_ANCHOR = 4  # a step costs less than a new anchor


def _anchored(target: Target, state: State, rng: np.random.Generator) -> State:
    """Refit the carry at the state, and draw the effects afresh."""
    fit_carry(target, state.x, state, roughly=True)
    state = target.evaluate(state.x, np.zeros_like(state.u))
    with suppress(MissedDependence):  # the chain's own moves will meet it too, and probe again
        state, _ = SubjectMove(target)(state, rng, tune=False)
    return state


def jitter(target: Target, state: State, rng: np.random.Generator) -> State:
    """Shift each parameter by up to 0.5, or less where one subject's data would notice that."""
    subjects = target.shape[1]
    curvature = (np.linalg.inv(inverse_curvature_root(target, state)) ** 2).sum(0)
    reach = np.minimum(0.5, np.sqrt(subjects / curvature))
    step = reach * rng.uniform(-1, 1, len(reach))
    return shortened(target, state, step, fall=(10 + subjects) * len(reach))


def climb(target: Target, state: State, rng: np.random.Generator) -> State:
    """Newton steps in the carried coordinates, until one is no longer than the posterior is wide."""
    near = len(state.x) + 4
    for _ in range(MAX_ROUNDS):
        state, _, distance = newton_step(target, _anchored(target, state, rng))
        if distance < near:
            break
        for _ in range(STEPS_PER_ANCHOR - 1):
            state, _, distance = newton_step(target, state)
            if distance < near:
                break
    return state


def disperse(target: Target, mode: State, rng: np.random.Generator) -> State:
    """A point about two SDs from the mode in every direction, so that R-hat can see a failure."""
    noise = 2 * rng.standard_normal(len(mode.x))
    step = inverse_curvature_root(target, mode) @ noise
    return shortened(target, mode, step, fall=float(noise @ noise) + 4)
