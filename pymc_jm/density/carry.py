"""Fitting the Gaussian approximation along which random effects are carried.

The fit reads the density at a few points for each subject: draws from its posterior, or points
around its mode. It needs first derivatives only, so a kink does not mislead it. Nothing here changes
the target.
"""

from functools import partial

import numpy as np

from pymc_jm.density.differences import MISJUDGED, difference_step
from pymc_jm.density.modes import Subjectwise, find_modes, finite
from pymc_jm.density.state import State
from pymc_jm.density.target import Approximation, Target
from pymc_jm.ops.carry_kernels import subject_gradients, uncarry

type Array = np.ndarray

ROUNDING = 1e-12  # relative to one; keeps a singular matrix invertible, and changes nothing else
LAPLACE_RADIUS = 0.03  # in SDs: near enough for the mode's own curvature, and far enough for rounding
MAX_WIDENINGS = 5  # each takes the square root of the error in a kink's scale
CENTRING_STEPS = 2  # with 0, sparse data mixed half as fast; with 6, so did a trial of 40 subjects
RIDGE = 1e-3  # halves the growth of a curvature that is 3% of its subject's precision, as that is noise
RIDGE_PER_MISFIT = 0.5  # without it, growth fitted to a skewed subject's few draws stalled some chains


def laplace_carry(target: Target, x: Array, near: State) -> Approximation:
    """Fitted to the curvature at each subject's mode. The search starts at the state `near`."""
    mode, precision = _modes(target, x, near)
    return fit_carry(target, x, _around(mode, precision / LAPLACE_RADIUS**2))


def carry_at_modes(target: Target, x: Array, near: State) -> Approximation:
    """As `laplace_carry`, but fitted one SD around the modes, as a kink's own curvature is endless."""
    mode, precision = _modes(target, x, near)
    for _ in range(MAX_WIDENINGS):
        points = _around(mode, precision)
        narrower = precision
        _, precision = _gaussians(target, x, points)
        if (np.einsum("nii->ni", narrower) < MISJUDGED * np.einsum("nii->ni", precision)).all():
            break
    return fit_carry(target, x, points)


def _modes(target: Target, x: Array, near: State) -> tuple[Array, Array]:
    assert target.effects
    data = Subjectwise(
        partial(target.given(target.identity()).evaluate, x), target.effects.prior_precision
    )
    mode, factor = find_modes(data, target.standardised(near).T)
    return mode.u, factor @ factor.mT


def _around(centre: Array, precision: Array) -> Array:
    """The centre, and points one SD from it along and against each axis."""
    axes = np.linalg.inv(_cholesky(precision)).transpose(1, 2, 0)
    return np.array([centre, *(centre + axes), *(centre - axes)], order="C")


def _cholesky(matrices: Array) -> Array:
    return np.linalg.cholesky(matrices * (1 + ROUNDING * np.eye(matrices.shape[-1])))


def fit_carry(target: Target, x: Array, points: Array) -> Approximation:
    """The approximation anchored at x and the present rest. `points` are z: (point, effect, subject)."""
    return _with_slopes(target.given(_at_anchor(target, x, points)), x, points)


def _at_anchor(target: Target, x: Array, points: Array) -> Approximation:
    """Each subject's Gaussian, with no slopes yet."""
    assert target.effects
    plain, prior = target.given(target.identity()), target.effects.prior_precision
    mean, precision = _gaussians(target, x, points)

    # The data's part of the precision, which is nothing where a posterior is wider than its prior.
    root = _cholesky(precision)
    inverse = np.linalg.inv(root)
    priors_share, axes = np.linalg.eigh(inverse * prior @ inverse.mT)
    axes = root @ axes
    curvature = axes * np.maximum(1 - priors_share, 0)[:, None, :] @ axes.mT

    # Growing data pull a subject towards their own mode, so centre on that as far as they are strong.
    pull = prior[:, None] * mean
    for _ in range(CENTRING_STEPS):
        step = inverse.mT @ (inverse @ pull)
        mean = mean + step
        pull = pull - curvature @ step

    # From z to the scaled effects d.
    followed, scale, spread, prior_mean = plain.evaluate(x, points[0]).loading
    spread = spread.T[..., None] if spread.size else np.ones((1, 1, 1))
    unscale = finite(np.linalg.pinv(scale) / spread.mT)
    centre = (spread * scale @ mean)[..., 0].T + (prior_mean if prior_mean.size else 0)
    return plain.approximation._replace(
        anchor=np.concatenate([followed, target.rest]),
        prior=prior,
        curvature=np.ascontiguousarray((unscale.mT @ curvature @ unscale).transpose(1, 2, 0)),
        gradient=np.ascontiguousarray((unscale.mT @ pull)[..., 0].T),
        centre=np.ascontiguousarray(centre),
    )


def _gaussians(target: Target, x: Array, points: Array) -> tuple[Array, Array]:
    """Means and precisions P, subjects first, that solve P cov(points) P = cov(gradients).

    That minimises the Fisher divergence from a standard normal, and is exact for a normal posterior.
    """
    plain = target.given(target.identity())
    gradients = np.array([plain.evaluate(x, z).subject_gradient for z in points])
    is_usable = np.isfinite(gradients).all(axis=1, keepdims=True)
    z_mean, z = _centred(points, is_usable)
    gradient_mean, gradient = _centred(gradients, is_usable)
    # In each subject's own units, as effects may differ in scale by many powers of ten.
    unit = np.sqrt((z**2).mean(axis=2, keepdims=True))
    unit[unit == 0] = 1
    z, gradient = z / unit, gradient * unit
    half = _square_root(z @ z.mT)
    inverse_half = np.linalg.inv(half)
    precision = inverse_half @ _square_root(half @ gradient @ gradient.mT @ half) @ inverse_half
    mean = z_mean + unit * np.linalg.solve(precision, unit * gradient_mean)
    return mean, precision / (unit * unit.mT)


def _square_root(matrices: Array) -> Array:
    """Symmetric and invertible. A zero matrix, as of a subject that never moved, gives the identity."""
    values, vectors = np.linalg.eigh(finite(matrices))
    largest = values[:, -1:]
    values = np.maximum(values, np.where(largest > 0, ROUNDING * largest, 1.0))
    return vectors * np.sqrt(values)[:, None, :] @ vectors.mT


def _centred(values: Array, is_usable: Array) -> tuple[Array, Array]:
    """The mean over usable points, and their deviations from it: (subject, row, point)."""
    values, is_usable = values.T, is_usable.T
    mean = np.where(is_usable, values, 0).sum(axis=2, keepdims=True)
    mean /= np.maximum(is_usable.sum(axis=2, keepdims=True), 1)
    return mean, np.where(is_usable, values - mean, 0)


def _with_slopes(target: Target, x: Array, points: Array) -> Approximation:
    """The slopes under which each parameter's score, at fixed u, varies least over the points.

    That variance is the missing information, which sets how slowly the parameter mixes.
    """
    still = target.approximation
    q, n = target.shape
    start = target.evaluate(x, points[0])
    us = [uncarry(z, start.root, start.mean) for z in points]
    directions = _directions(target, start)
    densities, projection = _least_squares(target, x, us)

    def change(k: int, step: float, point: int) -> Array:
        """In the subjects' densities at a point, as element k of the anchor moves."""
        if k < len(x):
            moved = target.subject_density(x + step * directions[k], us[point])
        else:
            rest = target.rest + step * np.eye(1, len(target.rest), k - len(x))[0]
            moved = target.given(still, rest).subject_density(x, us[point])
        return moved[:-1] - densities[point]

    def attempt(k: int, step: float) -> tuple[float, Array]:
        first = change(k, step, 0)
        return np.abs(first[np.isfinite(densities[0])]).max(initial=0), first

    slopes = np.empty((len(target.linearised), 2 * q, n), np.float32)
    followed: list[int] = []
    for k in target.linearised.tolist():
        step, first = difference_step(partial(attempt, k))
        scores = finite(np.array([first, *(change(k, step, point) for point in range(1, len(us)))]))
        if np.ptp(scores, axis=0).max() > ROUNDING:
            slopes[len(followed)] = np.einsum("mjn,mn->jn", projection, scores) / step
            followed.append(k)
    return still._replace(
        followed=np.array(followed, dtype=np.int64),
        slopes=finite(slopes[: len(followed)]).reshape(-1, 2 * q * n),
    )


def _directions(target: Target, state: State) -> Array:
    """In each row, the change in x that moves one of the followed values alone."""
    step = ROUNDING**0.5
    moved = [target.evaluate(x, state.u).loading[0] for x in state.x + step * np.eye(len(state.x))]
    jacobian = finite(np.reshape(moved, 2 * state.x.shape) - state.loading[0]) / step
    unit = np.abs(jacobian).max(axis=0, initial=ROUNDING)
    return np.linalg.pinv(jacobian / unit, rtol=step) / unit[:, None]


def _least_squares(target: Target, x: Array, us: list[Array]) -> tuple[Array, Array]:
    """The densities at the points, and the map from scores there to the slopes that cancel them."""
    q, n = target.shape
    first = target.evaluate(x, us[0])
    scale, spread = (np.array(array, order="C") for array in first.loading[1:3])
    context = target.carried(first)[2:]
    densities, features = np.empty((len(us), n)), np.empty((len(us), 2 * q, n))
    misfit = np.zeros(n)
    for k, u in enumerate(us):
        state = target.evaluate(x, u)
        misfit += finite(fisher_divergence(state)) / len(us)
        densities[k] = state.subject_density[:-1]
        features[k] = subject_gradients(state.subject_gradient, 0.0, scale, spread, u, *context)[0]
    is_usable = np.isfinite(densities[:, None]) & np.isfinite(features).all(axis=1, keepdims=True)
    _, features = _centred(features, is_usable)
    _, squares = _centred(np.square(us), is_usable)  # the growth's feature if the data are everything
    normal = features @ features.mT
    ridge = ROUNDING * np.einsum("nii->ni", normal)
    ridge[:, q:] += (RIDGE + RIDGE_PER_MISFIT * misfit[:, None]) * (squares**2).sum(axis=2)
    ridge[ridge == 0] = 1
    projection = -np.linalg.solve(normal + ridge[..., None] * np.eye(2 * q), features)
    return densities, np.ascontiguousarray(projection.T)


def fisher_divergence(state: State) -> Array:
    """At one point, how far each subject's u is from a standard normal, whose gradient is -u."""
    return ((state.subject_gradient + state.u) ** 2).mean(axis=0)
