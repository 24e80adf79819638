"""Derivatives of the target's gradient, by finite differences: kernels have no second derivatives."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np

from pymc_jm.density.state import State

CHANGE = 3e-5  # in the log-density, that a difference aims at
LEEWAY = 30  # the factor by which it may miss, and stay far from both rounding error and one
FLAT = 1e-10  # a curvature, relative to the diagonal, that differences cannot tell from none
WIDEST_LOG_SD = 2.0  # a log scale is flat in one tail, but no posterior on it is much wider
MISJUDGED = 4.0  # times the expected curvature, past which a leapfrog step of one SD diverges
MAX_SHORTENINGS = 10  # of a difference; each gains at least a factor of two


class Differentiable(Protocol):
    is_logarithmic: np.ndarray

    def evaluate(self, x: np.ndarray, u: Any = None) -> State: ...


def difference_step[T](
    attempt: Callable[[float], tuple[float, T]], step: float = CHANGE
) -> tuple[float, T]:
    """A step that changes the log-density by well over rounding error and well under one.

    This finds each parameter's own unit, whether the user measures in days or years. `attempt`
    gives the change that a step makes, and a result to hand back with the step.
    """
    for remaining in range(MAX_SHORTENINGS, -1, -1):
        change, result = attempt(step)
        is_small = abs(change) < CHANGE / LEEWAY
        if not remaining or (step > 1 if is_small else abs(change) < CHANGE * LEEWAY):
            break
        # The change goes as the step or, at a mode, as its square.
        step *= np.clip(np.nan_to_num(CHANGE / np.abs(change)) ** (2 / 3), LEEWAY**-2, LEEWAY**2)
    return step, result


def inverse_curvature_root(target: Differentiable, state: State) -> np.ndarray:
    """A matrix R such that R R' is the inverse of the absolute curvature in x at the state."""

    def shifted(axis: np.ndarray, step: float) -> tuple[float, State]:
        moved = target.evaluate(state.x + step * axis, state.u)
        return moved.log_density - state.log_density, moved

    guesses = np.nan_to_num(CHANGE / np.abs(state.gradient)).clip(FLAT, CHANGE * LEEWAY)
    tried = map(difference_step, (partial(shifted, axis) for axis in np.eye(len(state.x))), guesses)
    curvature = np.array([(state.gradient - moved.gradient) / step for step, moved in tried])
    curvature[~np.isfinite(curvature)] = 0
    ridge = np.where(target.is_logarithmic, WIDEST_LOG_SD**-2, 0.0)
    diagonal = np.abs(np.diagonal(curvature))
    ridge[diagonal + ridge == 0] = 1
    unit = 1 / np.sqrt(diagonal + ridge)
    values, vectors = np.linalg.eigh((curvature + curvature.T) / 2 * np.outer(unit, unit))
    absolute = (vectors * np.maximum(np.abs(values), FLAT)) @ vectors.T + np.diag(ridge * unit**2)
    values, vectors = np.linalg.eigh(absolute)
    return unit[:, None] * vectors / np.sqrt(values)


def root_across_kinks(target: Differentiable, state: State) -> np.ndarray:
    """As `inverse_curvature_root`, but over about one SD if the curvature is far greater at that reach.

    Small differences pass between the kinks of a Laplace density, and see no curvature at all.
    """
    root = inverse_curvature_root(target, state)

    def fall(step: np.ndarray) -> np.ndarray:
        return state.gradient - target.evaluate(state.x + step, state.u).gradient

    diagonal = root.sum(axis=1) / np.sqrt(len(root))
    if diagonal @ fall(diagonal) < MISJUDGED:
        return root
    falls = np.empty_like(root)
    for k in range(len(root)):
        for _ in range(MAX_SHORTENINGS):
            falls[:, k] = fall(root[:, k])
            if (curvature := root[:, k] @ falls[:, k]) < MISJUDGED:
                break
            root[:, k] /= np.sqrt(curvature if np.isfinite(curvature) else MISJUDGED**2)
    curvature = np.nan_to_num(root.T @ falls, posinf=0, neginf=0)
    values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
    return root @ vectors / np.sqrt(np.maximum(np.abs(values), 1 / MISJUDGED))
