"""Fitting the Gaussian approximation along which random effects are carried.

Arrays here have subjects first, for NumPy's batched linear algebra.
"""

from functools import partial

import numpy as np

from pymc_jm.density.differences import difference_step
from pymc_jm.density.modes import SPOKE, Subjectwise, concave, find_modes, finite
from pymc_jm.density.target import Approximation, State, Target

type Array = np.ndarray


def _data_at(target: Target, theta: Array) -> Subjectwise:
    assert target.effects
    x, rest = np.split(theta.copy(), [target.own.size])

    def evaluate(u: Array) -> State:
        target.rest = rest
        return target.evaluate(x, u)

    return Subjectwise(evaluate, target.effects.prior_precision)


def fit_carry(target: Target, x: Array, near: State) -> None:
    """Anchor the target's approximation at x and the present rest, searching from `near`."""
    anchor, rest = np.concatenate([x, target.rest]), target.rest
    z = target.standardised(near).T
    target.use(target.identity())
    data = _data_at(target, anchor)
    mode, factor = find_modes(data, z)
    z, scale, unscale = mode.u.T, mode.scale, np.linalg.pinv(mode.scale)
    root = scale @ np.linalg.inv(factor).mT
    centre, covariance, unspoke = z @ scale.T, root @ root.mT, factor.mT @ unscale / SPOKE

    def shifted(k: int, step: float) -> tuple[float, tuple[Subjectwise, State]]:
        data = _data_at(target, anchor + step * np.eye(1, len(anchor), k)[0])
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
            inverse = np.linalg.pinv(finite(state.scale))
            state = moved.state(centre @ inverse.T)
        shift = finite(moved.gradient(state) @ inverse - gradient)
        if not (np.abs(shift) * np.sqrt(variance) > 1e-10).any():
            continue
        # A hazard's curvature grows fast at a fixed point, but hardly at the mode, which gives way.
        state = moved.state((centre + (covariance @ shift[..., None])[..., 0]) @ inverse.T)
        new_falls = inverse.T @ moved.falls(state, SPOKE * inverse @ root)
        growth = finite(np.einsum("nij,nji->ni", new_falls - falls, unspoke) / size) / 2
        followed.append(k)
        slopes.append(
            finite((np.hstack([shift - growth * gradient, growth]).T / step).astype(np.float32))
        )

    curvature = unscale.T @ concave(scale.T @ curvature @ scale, data.prior) @ unscale
    target.rest = rest
    target.use(
        Approximation(
            anchor=anchor,
            followed=np.array(followed, dtype=np.int64),
            prior=data.prior,
            slopes=np.array(slopes, np.float32).reshape(-1, 2 * z.shape[1], len(z)),
            curvature=np.ascontiguousarray(curvature.transpose(1, 2, 0)),
            gradient=np.ascontiguousarray(finite(gradient).T),
            centre=np.ascontiguousarray(centre.T),
        )
    )
