"""Fitting the Gaussian approximation along which random effects are carried.

Arrays here have subjects first, for NumPy's batched linear algebra.
"""

from functools import partial

import numpy as np

from pymc_jm.density.differences import difference_step
from pymc_jm.density.target import Approximation, State, Target

type Array = np.ndarray

SPOKE = 1e-2  # the length of a finite difference in the effects, in posterior SDs


class _Data:
    """The data's part of each subject's density at fixed parameters, as a function of z."""

    def __init__(self, target: Target, theta: Array) -> None:
        assert target.effects
        self.target, self.prior = target, target.effects.prior_precision
        self.x, self.rest = np.split(theta.copy(), [target.own.size])

    def state(self, z: Array) -> State:
        self.target.rest = self.rest
        return self.target.evaluate(self.x, np.ascontiguousarray(z.T))

    def gradient(self, state: State) -> Array:
        return state.subject_gradient.T + self.prior * state.u.T

    def falls(self, state: State, spokes: Array) -> Array:
        """How much the gradient falls along each column of each subject's spokes."""
        ends = [self.gradient(self.state(state.u.T + spoke)) for spoke in spokes.transpose(2, 0, 1)]
        return self.gradient(state)[..., None] - np.stack(ends, axis=-1)


def _finite(array: Array) -> Array:
    return np.where(np.isfinite(array), array, 0)


def _concave(curvature: Array, prior: Array) -> Array:
    """The curvature, made positive semi-definite, and definite where no normal prior helps."""
    curvature = _finite(curvature + curvature.mT) / 2
    diagonal = np.abs(np.einsum("nii->ni", curvature))
    unit = np.sqrt(diagonal + np.where(diagonal > 0, prior, 1.0))
    units = unit[:, :, None] * unit[:, None, :]
    values, vectors = np.linalg.eigh(curvature / units)
    floor = 0.0 if prior.all() else 1e-4
    return (vectors * np.maximum(np.abs(values), floor)[:, None, :]) @ vectors.mT * units


def _find_modes(data: _Data, z: Array) -> tuple[State, Array]:
    """The state at every subject's mode, and the Cholesky factors of the precisions near it."""
    n, q = z.shape
    state, factor = data.state(z), np.tile(100 * np.eye(q), (n, 1, 1))
    root = np.linalg.inv(factor).mT
    for _ in range(30):
        curvature = _concave(data.falls(state, SPOKE * root) @ factor.mT / SPOKE, data.prior)
        factor = np.linalg.cholesky(curvature + np.diag(data.prior))
        root = np.linalg.inv(factor).mT
        step = (root @ (root.mT @ _finite(state.subject_gradient.T)[..., None]))[..., 0]
        for shortenings in range(20):
            reached = data.state(state.u.T + step)
            gain = (reached.subject_density - state.subject_density)[:-1]
            if not (worse := (gain < -1e-6) | np.isnan(gain) & step.any(axis=1)).any():
                break
            step[worse] *= 0.25 if shortenings < 18 else 0.0
        state = reached
        if not (gain > 0.05).any():
            break
    return state, factor


def fit_carry(target: Target, x: Array, near: State) -> None:
    """Anchor the target's approximation at x and the present rest, searching from `near`."""
    anchor, rest = np.concatenate([x, target.rest]), target.rest
    z = target.standardised(near).T
    target.use(target.identity())
    data = _Data(target, anchor)
    mode, factor = _find_modes(data, z)
    z, scale, unscale = mode.u.T, mode.scale, np.linalg.pinv(mode.scale)
    root = scale @ np.linalg.inv(factor).mT
    centre, covariance, unspoke = z @ scale.T, root @ root.mT, factor.mT @ unscale / SPOKE

    def shifted(k: int, step: float) -> tuple[float, tuple[_Data, State]]:
        data = _Data(target, anchor + step * np.eye(1, len(anchor), k)[0])
        state = data.state(z)
        return np.abs(state.subject_density - mode.subject_density)[:-1].max(), (data, state)

    # From here on, gradients and curvatures are in the scaled effects S z.
    gradient = data.gradient(mode) @ unscale
    falls = unscale.T @ data.falls(mode, SPOKE * unscale @ root)
    curvature = falls @ unspoke
    variance = np.einsum("nii->ni", covariance)
    # Where the data say almost nothing, the relative change of their curvature is noise.
    size = np.abs(np.einsum("nii->ni", curvature)) + 1e-2 / variance
    slopes, followed = [], []
    for k in target.linearised.tolist():
        step, (moved, state) = difference_step(partial(shifted, k))
        inverse = unscale
        if not np.array_equal(state.scale, scale):
            inverse = np.linalg.pinv(_finite(state.scale))
            state = moved.state(centre @ inverse.T)
        shift = _finite(moved.gradient(state) @ inverse - gradient)
        if not (np.abs(shift) * np.sqrt(variance) > 1e-10).any():
            continue
        # A hazard's curvature grows fast at a fixed point, but hardly at the mode, which gives way.
        state = moved.state((centre + (covariance @ shift[..., None])[..., 0]) @ inverse.T)
        new_falls = inverse.T @ moved.falls(state, SPOKE * inverse @ root)
        growth = _finite(np.einsum("nij,nji->ni", new_falls - falls, unspoke) / size) / 2
        followed.append(k)
        slopes.append(
            _finite((np.hstack([shift - growth * gradient, growth]).T / step).astype(np.float32))
        )

    curvature = unscale.T @ _concave(scale.T @ curvature @ scale, data.prior) @ unscale
    target.rest = rest
    target.use(
        Approximation(
            anchor=anchor,
            followed=np.array(followed, dtype=np.int64),
            prior=data.prior,
            slopes=np.array(slopes, np.float32).reshape(-1, 2 * z.shape[1], len(z)),
            curvature=np.ascontiguousarray(curvature.transpose(1, 2, 0)),
            gradient=np.ascontiguousarray(_finite(gradient).T),
            centre=np.ascontiguousarray(centre.T),
        )
    )
