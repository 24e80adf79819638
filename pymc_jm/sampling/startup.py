"""From a chain's first point to a dispersed one near the mode that it leads to."""

from contextlib import suppress

import numpy as np

from pymc_jm.density.carry import carry_at_modes
from pymc_jm.density.differences import root_across_kinks
from pymc_jm.density.newton import newton_step, shortened
from pymc_jm.density.state import State
from pymc_jm.density.target import Target
from pymc_jm.sampling.subject_move import MissedDependence, SubjectMove

JITTER = 0.5  # half of PyMC's own, as a log hazard adds up several parameters
MAX_ANCHORS = 40  # a posterior without a mode would go on for ever
STEPS_PER_ANCHOR = 4  # a Newton step costs less than a new anchor


def jitter(target: Target, state: State, rng: np.random.Generator) -> State:
    """Shift each parameter at random, but by less where one subject's data would notice that."""
    subjects = target.shape[1]
    curvature = (np.linalg.inv(root_across_kinks(target, state)) ** 2).sum(0)
    reach = np.minimum(JITTER, np.sqrt(subjects / curvature))
    return shortened(target, state, reach * rng.uniform(-1, 1, len(reach)), fall=subjects * len(reach))


def climb(target: Target, state: State, rng: np.random.Generator) -> State:
    """Newton steps in the carried coordinates, until one is no longer than the posterior is wide."""
    for _ in range(MAX_ANCHORS):
        state = _anchored(target, state, rng)
        for steps in range(STEPS_PER_ANCHOR):
            state, _, distance = newton_step(target, state, root_across_kinks)
            is_near = distance < 2 * len(state.x)  # about how far apart two posterior draws are
            if is_near and steps <= 1:  # so the anchor is near too
                return state
            if is_near:
                break
    return state


def _anchored(target: Target, state: State, rng: np.random.Generator) -> State:
    """Refit the carry at the state, and draw the effects afresh."""
    target.approximation = carry_at_modes(target, state.x, state)
    state = target.evaluate(state.x, np.zeros_like(state.u))
    with suppress(MissedDependence):  # the chain's own moves will meet it too, and probe again
        state, _ = SubjectMove(target)(state, 2, rng, tune=False)
    return state


def disperse(target: Target, mode: State, rng: np.random.Generator) -> State:
    """A point about two SDs from the mode in every direction, so that R-hat can see a failure."""
    noise = 2 * rng.standard_normal(len(mode.x))
    step = root_across_kinks(target, mode) @ noise
    return shortened(target, mode, step, fall=float(noise @ noise) + 2)
