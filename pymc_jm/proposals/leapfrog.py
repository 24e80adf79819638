"""The arithmetic of a leapfrog step, with a reflecting boundary for an SD that may be zero.

The log of such an SD has a long flat tail, which a path cannot cross. So it moves as
y = (exp(k (x - centre)) - 1) / k, which is the SD itself, and bounces off zero (Neal, 2011, section
5.1). Any other coordinate has k = 0, and y = x - centre.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from pymc_jm.ops.kernel import INNER, JIT

type Array = np.ndarray

MAX_BOUNCES = 100  # in one step; only a path that has already diverged needs more


class Boundaries(NamedTuple):
    centre: Array
    power: Array  # k


@njit(**JIT)
def unlogged(x: Array, centre: Array, power: Array) -> Array:
    """The y of x."""
    y = np.empty(len(x))
    for k in range(len(y)):
        y[k] = np.expm1(power[k] * (x[k] - centre[k])) / power[k] if power[k] else x[k] - centre[k]
    return y


@njit(**JIT)
def pulled_back(y: Array, gradient: Array, power: Array) -> tuple[Array, float]:
    """The gradient of the density of y, and log |dx/dy|."""
    pulled, log_jacobian = gradient.copy(), 0.0
    for k in range(len(y)):
        if power[k]:
            slope = 1 / (1 + power[k] * y[k])
            pulled[k] = (gradient[k] - power[k]) * slope
            log_jacobian += np.log(slope)
    return pulled, log_jacobian


@njit(**INNER)
def _drift(y: Array, momentum: Array, root: Array, power: Array, time: float) -> None:
    velocity = np.empty(len(y))
    for _ in range(MAX_BOUNCES):
        free, boundary = time, -1
        for j in range(len(y)):
            speed = 0.0
            for k in range(len(y)):
                speed += root[j, k] * momentum[k]
            velocity[j] = speed
            if power[j] and y[j] + free * speed < -1 / power[j]:
                free, boundary = (-1 / power[j] - y[j]) / speed, j
        for j in range(len(y)):
            y[j] += free * velocity[j]
        if boundary < 0:
            return
        time, length = time - free, 0.0
        for k in range(len(y)):
            length += root[boundary, k] ** 2
        for k in range(len(y)):
            momentum[k] -= 2 * velocity[boundary] * root[boundary, k] / length
    y[0] = np.nan  # the way back has as many bounces, so rejecting is reversible


@njit(**JIT)
def leapfrog_step(
    y: Array,
    momentum: Array,
    gradient: Array,
    root: Array,
    centre: Array,
    power: Array,
    kick: float,
    drift: float,
) -> tuple[Array, float]:
    """Kick the momentum and drift y, in place. Returns the new x, and log |dx/dy| at the old."""
    pulled, log_jacobian = pulled_back(y, gradient, power)
    for j in range(len(y)):
        for k in range(len(y)):
            momentum[k] += kick * pulled[j] * root[j, k]
    if drift:
        _drift(y, momentum, root, power, drift)
    x = centre.copy()
    for k in range(len(y)):
        x[k] += np.log1p(power[k] * y[k]) / power[k] if power[k] else y[k]
    return x, log_jacobian
