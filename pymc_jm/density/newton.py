"""Damped Newton steps, whose curvature comes from differences of the gradient."""

from collections.abc import Callable

import numpy as np

from pymc_jm.density.differences import WIDEST_LOG_SD, Differentiable, inverse_curvature_root
from pymc_jm.density.state import State

MAX_HALVINGS = 30  # which leave a billionth of a step


def shortened(target: Differentiable, state: State, step: np.ndarray, fall: float) -> State:
    """The longest of step, step / 2, ... that lowers the log-density by less than `fall`."""
    for halvings in range(MAX_HALVINGS):
        moved = target.evaluate(state.x + step / 2**halvings, state.u)
        if moved.log_density > state.log_density - fall and np.isfinite(moved.gradient).all():
            return moved
    return state


def newton_step(
    target: Differentiable, state: State, find_root: Callable[..., np.ndarray] = inverse_curvature_root
) -> tuple[State, np.ndarray, float]:
    """A higher state if there is one, the inverse curvature's root, and the squared distance in SDs."""
    root = find_root(target, state)
    slope = np.nan_to_num(state.gradient) @ root
    step = root @ slope
    step /= max(1.0, np.abs(step[target.is_logarithmic]).max(initial=0) / WIDEST_LOG_SD)
    moved = shortened(target, state, step, fall=0.0)
    return moved, root, 0.0 if moved is state else float(slope @ slope)
