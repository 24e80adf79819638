"""Every subject's mode and curvature at once. Arrays have subjects first."""

from collections.abc import Callable

import numpy as np

from pymc_jm.density.state import State

type Array = np.ndarray

DIFFERENCE = 1e-2  # the length of a finite difference in the effects, in posterior SDs
MAX_NEWTON_STEPS = 30  # and shortenings of one; a mode only shapes proposals, so it need not be exact
LEAST_GAIN = 0.05  # in the log-density, which leaves a subject about a third of an SD from its mode
ROUNDING = 1e-13  # relative to a subject's largest curvature


class Subjectwise:
    """The data's part of each subject's density at fixed parameters, as a function of z."""

    def __init__(self, evaluate: Callable[[Array], State], prior: Array) -> None:
        """`evaluate` includes a normal prior, whose precision is the diagonal `prior`."""
        self._evaluate, self.prior = evaluate, prior

    def state(self, z: Array) -> State:
        return self._evaluate(np.ascontiguousarray(z.T))

    def gradient(self, state: State) -> Array:
        return (state.subject_gradient + self.prior[:, None] * state.u).T

    def falls(self, state: State, shifts: Array) -> Array:
        """How much the gradient falls along each column of each subject's shifts."""
        ends = [self.gradient(self.state(state.u.T + shift)) for shift in shifts.transpose(2, 0, 1)]
        return self.gradient(state)[..., None] - np.stack(ends, axis=-1)


def finite(array: Array) -> Array:
    return np.where(np.isfinite(array), array, 0)


def concave(curvature: Array, prior: Array) -> Array:
    """The curvature, made positive semi-definite, and definite where no normal prior helps."""
    curvature = finite(curvature + curvature.mT) / 2
    diagonal = np.abs(np.einsum("nii->ni", curvature))
    unit = np.sqrt(diagonal + np.where(diagonal > 0, prior, 1.0))
    units = unit[:, :, None] * unit[:, None, :]
    values, vectors = np.linalg.eigh(curvature / units)
    # Where the curvature is huge, rounding would otherwise swamp the prior and leave it indefinite.
    floor = ROUNDING * np.abs(values).max(axis=1, keepdims=True) + (
        0.0 if prior.all() else DIFFERENCE**2
    )
    return (vectors * np.maximum(np.abs(values), floor)[:, None, :]) @ vectors.mT * units


def find_modes(data: Subjectwise, z: Array) -> tuple[State, Array]:
    """The state at every subject's mode, and the Cholesky factors of the precisions near it."""
    n, q = z.shape
    state = data.state(z)
    factor = np.tile(np.eye(q) / DIFFERENCE, (n, 1, 1))
    root = np.linalg.inv(factor).mT
    for _ in range(MAX_NEWTON_STEPS):
        curvature = concave(data.falls(state, DIFFERENCE * root) @ factor.mT / DIFFERENCE, data.prior)
        factor = np.linalg.cholesky(curvature + np.diag(data.prior))
        root = np.linalg.inv(factor).mT
        step = (root @ (root.mT @ finite(state.subject_gradient.T)[..., None]))[..., 0]
        for remaining in reversed(range(MAX_NEWTON_STEPS)):
            reached = data.state(state.u.T + step)
            gain = (reached.subject_density - state.subject_density)[:-1]
            is_worse = (gain < -(ROUNDING**0.5)) | (np.isnan(gain) & step.any(axis=1))
            if not is_worse.any():
                break
            step[is_worse] *= 1 / 4 if remaining > 1 else 0.0
        state = reached
        if not (gain > LEAST_GAIN).any():
            break
    return state, factor
