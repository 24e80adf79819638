"""The arithmetic of a leap, in coordinates y that make a skewed log scale x nearly normal.

With t = skew * y, x - centre is log(1 + t) / skew on the steep side, which is Wilson and Hilferty's
power, and (t - t^2 / 2) / skew on the flat side. Without skew it is y.

An SD that may be zero has a log with a tail too long for that. It is `walled`: the power holds on
both sides, so that y is the SD itself, and a path bounces off zero (Neal, 2011, section 5.1).
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from pymc_jm.density.kernel import INNER, JIT

type Array = np.ndarray

MAX_BOUNCES = 100


class Warp(NamedTuple):
    centre: Array
    skew: Array
    walled: Array


@njit(**JIT)
def unwarped(x: Array, centre: Array, skew: Array, walled: Array) -> Array:
    y = np.empty(len(x))
    for k in range(len(y)):
        gap = x[k] - centre[k]
        t = skew[k] * gap
        y[k] = np.expm1(t) / skew[k] if t > 0 or walled[k] else 2 * gap / (1 + np.sqrt(1 - 2 * t))
    return y


@njit(**JIT)
def pulled_back(y: Array, gradient: Array, skew: Array, walled: Array) -> tuple[Array, float]:
    """The gradient of the density of y, and log |dx/dy|."""
    pulled, log_jacobian = gradient.copy(), 0.0
    for k in range(len(y)):
        if skew[k]:
            t = skew[k] * y[k]
            is_power = t > 0 or walled[k]
            slope = 1 / (1 + t) if is_power else 1 - t
            pulled[k] = gradient[k] * slope - skew[k] * (slope if is_power else 1 / slope)
            log_jacobian += np.log(slope)
    return pulled, log_jacobian


@njit(**INNER)
def _drift(y: Array, momentum: Array, root: Array, skew: Array, walled: Array, time: float) -> None:
    velocity = np.empty(len(y))
    for _ in range(MAX_BOUNCES):
        free, wall = time, -1
        for j in range(len(y)):
            speed = 0.0
            for k in range(len(y)):
                speed += root[j, k] * momentum[k]
            velocity[j] = speed
            if walled[j] and y[j] + free * speed < -1 / skew[j]:
                free, wall = (-1 / skew[j] - y[j]) / speed, j
        for j in range(len(y)):
            y[j] += free * velocity[j]
        if wall < 0:
            return
        time, length = time - free, 0.0
        for k in range(len(y)):
            length += root[wall, k] ** 2
        for k in range(len(y)):
            momentum[k] -= 2 * velocity[wall] * root[wall, k] / length
    y[0] = np.nan  # the way back has as many bounces, so rejecting is reversible


@njit(**JIT)
def leap(
    y: Array,
    momentum: Array,
    gradient: Array,
    root: Array,
    centre: Array,
    skew: Array,
    walled: Array,
    kick: float,
    drift: float,
) -> tuple[Array, float]:
    """Kick the momentum and drift y, in place. Returns the new x, and log |dx/dy| at the old."""
    pulled, log_jacobian = pulled_back(y, gradient, skew, walled)
    for j in range(len(y)):
        for k in range(len(y)):
            momentum[k] += kick * pulled[j] * root[j, k]
    if drift:
        _drift(y, momentum, root, skew, walled, drift)
    x = centre.copy()
    for k in range(len(y)):
        t = skew[k] * y[k]
        x[k] += np.log1p(t) / skew[k] if t > 0 or walled[k] else y[k] * (1 - t / 2)
    return x, log_jacobian
