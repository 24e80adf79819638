"""Fitting the Gaussian approximation along which random effects are carried.

Arrays here have subjects first, for NumPy's batched linear algebra.
"""

from functools import partial

import numpy as np

from pymc_jm.density.differences import difference_step
from pymc_jm.density.modes import SPOKE, Subjectwise, concave, find_modes, finite
from pymc_jm.density.target import Approximation, State, Target

type Array = np.ndarray

MAX_GROWTH = 0.3  # the SD, over the posterior, of the log of a subject's E


def _data_at(target: Target, theta: Array) -> Subjectwise:
    assert target.effects
    x, rest = np.split(theta.copy(), [target.own.size])

    def evaluate(u: Array) -> State:
        target.rest = rest
        return target.evaluate(x, u)

    return Subjectwise(evaluate, target.effects.prior_precision)


def fit_carry(target: Target, x: Array, near: State, *, roughly: bool = False) -> None:
    """Anchor the target's approximation at x and the present rest, searching from `near`.

    `roughly` lets the curvature follow only the log scales, which saves most of the evaluations.
    """
    anchor, rest = np.concatenate([x, target.rest]), target.rest
    z = target.standardised(near).T
    target.approximation = target.identity()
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
    relative = (np.einsum("nii->ni", curvature) / size).T
    spokes = np.ascontiguousarray(SPOKE * root.transpose(2, 1, 0))  # (spoke, effect, subject)
    weights = np.ascontiguousarray((unspoke / size[:, None, :]).transpose(1, 2, 0))
    slopes = np.empty((len(target.linearised), 2, *z.T.shape), np.float32)
    followed: list[int] = []

    def growth_at(moved: Subjectwise, inverse: Array, shift: Array) -> Array:
        """A hazard's curvature grows fast at a fixed point, but hardly at the mode, which gives way."""
        there = inverse @ (centre + np.einsum("nij,nj->ni", covariance, shift)).T
        slope, growth = moved.gradient(moved.state(there.T)), -relative
        for spoke, weight in zip(spokes, weights, strict=True):
            fall = slope - moved.gradient(moved.state((there + inverse @ spoke).T))
            growth = growth + weight * (inverse.T @ fall.T)
        return finite(growth) / 2

    for k in target.linearised.tolist():
        step, (moved, state) = difference_step(partial(shifted, k))
        inverse = unscale
        if not np.array_equal(state.scale, scale):
            inverse = np.linalg.pinv(finite(state.scale))
            state = moved.state(centre @ inverse.T)
        shift = finite(moved.gradient(state) @ inverse - gradient)
        if not (shift**2 * variance > 1e-20).any():
            continue
        is_skipped = roughly and not (k < len(x) and target.is_logarithmic[k])
        growth = np.zeros_like(relative) if is_skipped else growth_at(moved, inverse, shift)
        slopes[len(followed)] = finite(shift.T - growth * gradient.T) / step, growth / step
        followed.append(k)

    curvature = unscale.T @ concave(scale.T @ curvature @ scale, data.prior) @ unscale
    target.rest = rest
    target.approximation = Approximation(
        anchor=anchor,
        followed=np.array(followed, dtype=np.int64),
        prior=data.prior,
        slopes=finite(slopes[: len(followed)]).reshape(-1, 2 * z.size),
        curvature=np.ascontiguousarray(curvature.transpose(1, 2, 0)),
        gradient=np.ascontiguousarray(finite(gradient).T),
        centre=np.ascontiguousarray(centre.T),
        noise_share=np.zeros(target.shape),
    )


def temper_carry(target: Target, draws: Array) -> None:
    """Limit how much a fresh carry's curvature grows over these draws of x, and find what drives it.

    Where a subject's curvature is near zero, as between two modes, its relative growth means nothing.
    Along a log or logit scale, growth up to the first power is kept, since a residual SD's is real.
    """
    fitted = target.approximation
    is_scale = np.isin(fitted.followed, np.flatnonzero(target.is_logarithmic))
    is_free = (fitted.followed < draws.shape[1]) & ~is_scale
    slopes = fitted.slopes.reshape(len(is_free), 2, *target.shape)

    def growth_variance(is_included: Array) -> Array:
        spread = np.linalg.qr((draws - draws.mean(axis=0))[:, fitted.followed[is_included]], mode="r")
        squares = (np.tensordot(row, slopes[is_included, 1], 1) ** 2 for row in spread)
        return sum(squares, np.zeros(target.shape)) / len(draws)

    free, noise = growth_variance(is_free), growth_variance(is_scale)
    removed = 1 - MAX_GROWTH / np.maximum(np.sqrt(free), MAX_GROWTH)
    fitted.noise_share[:] = noise / (noise + free + 1e-12)
    for k, (shift, growth) in enumerate(slopes):
        kept = growth.clip(-1, 1) if is_scale[k] else (1 - removed) * growth
        shift += (growth - (1 + fitted.noise_share) * kept) * fitted.gradient  # so that dh/dt holds
        growth[:] = kept
