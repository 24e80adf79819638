"""Linear predictors and the hazard integral, as Ops with gradients.

Rows and panels are the last axis of every array, so that the inner loops are vectorised.
"""

import numpy as np
from numba import njit

from pymc_jm.density.kernel import JIT, Kernel, Variables

type Array = np.ndarray

NO_EFFECT = -1
CHUNK = 256
_TAYLOR = tuple(1 / np.cumprod(np.r_[1.0, 1:13])[::-1])


@njit(**JIT)
def linear(theta: Array, b: Array, table: Array, multipliers: Array, subject: Array) -> Array:
    """Sums of columns. Row j of `table` is (left, right, effect, place), and adds to out[place]

    theta[left] * theta[right] * multipliers[j] * b[subject, effect].
    """
    out = np.zeros((table[:, 3].max() + 1, len(subject)))
    for j in range(len(table)):
        weight, effect, total = theta[table[j, 0]] * theta[table[j, 1]], table[j, 2], out[table[j, 3]]
        if effect == NO_EFFECT:
            for i in range(len(subject)):
                total[i] += weight * multipliers[j, i]
        else:
            for i in range(len(subject)):
                total[i] += weight * multipliers[j, i] * b[np.uint64(subject[i]), effect]
    return out


@njit(**JIT)
def linear_gradient(
    out_bar: Array, theta: Array, b: Array, table: Array, multipliers: Array, subject: Array
) -> tuple[Array, Array]:
    theta_bar, b_bar = np.zeros(len(theta)), np.zeros(b.shape)
    for j in range(len(table)):
        left, right, effect, bar = table[j, 0], table[j, 1], table[j, 2], out_bar[table[j, 3]]
        weight, weight_bar = theta[left] * theta[right], 0.0
        if effect == NO_EFFECT:
            for i in range(len(subject)):
                weight_bar += bar[i] * multipliers[j, i]
        else:
            for i in range(len(subject)):
                owner, share = np.uint64(subject[i]), bar[i] * multipliers[j, i]
                weight_bar += share * b[owner, effect]
                b_bar[owner, effect] += share * weight
        theta_bar[left] += weight_bar * theta[right]
        theta_bar[right] += weight_bar * theta[left]
    return theta_bar, b_bar


@njit(**JIT)
def _exponentiate(x: Array, bits: Array, powers: Array) -> None:
    """exp in place, to 1e-13, saturating at exp(709). numba's own exp is not vectorised.

    `powers` is the scratch array `bits`, viewed as floats.
    """
    for i in range(len(x)):
        value = -700.0 if x[i] < -700 else 709.0 if x[i] > 709 else x[i]
        twos = np.floor(value / np.log(2) + 0.5)
        remainder, series = value - twos * np.log(2), 0.0
        for coefficient in _TAYLOR:
            series = series * remainder + coefficient
        x[i], bits[i] = series, (np.int64(twos) + 1023) << 52
    for i in range(len(x)):
        x[i] *= powers[i]


@njit(**JIT)
def hazard(
    trend: Array, baseline: Array, bases: Array, first: Array, weights: Array, happened: Array
) -> tuple[Array, Array]:
    """Each panel's log-likelihood, and its derivatives with respect to the bases' coefficients.

    The log hazard is the sum of `bases` (basis, node, panel), weighted first by the rows of `trend`
    and then by the baseline's coefficients from `first` on. A panel's last node is its end.
    """
    count, nodes, panels = bases.shape
    coefficients = np.empty((count, panels))
    for r in range(count):
        for i in range(panels):
            coefficients[r, i] = (
                trend[r, i] if r < len(trend) else baseline[np.uint64(first[i] + r - len(trend))]
            )
    log_likelihood, slopes = np.zeros(panels), np.zeros((count, panels))
    scratch, bits = np.empty(CHUNK), np.empty(CHUNK, dtype=np.int64)
    powers = bits.view(np.float64)
    # Both passes over a chunk's bases find them in the cache. Unsigned indices need no wrap-around.
    for start in range(0, panels, CHUNK):
        at, size = np.uint64(start), np.uint64(min(CHUNK, panels - start))
        rate = scratch[:size]
        for k in range(nodes):
            rate[:] = 0
            for r in range(count):
                for i in range(size):
                    rate[i] += coefficients[r, at + i] * bases[r, k, at + i]
            if k < nodes - 1:
                _exponentiate(rate, bits, powers)
                for i in range(size):
                    rate[i] *= -weights[k, at + i]
                    log_likelihood[at + i] += rate[i]
            else:
                for i in range(size):
                    log_likelihood[at + i] += happened[at + i] * rate[i]
                    rate[i] = happened[at + i]
            for r in range(count):
                for i in range(size):
                    slopes[r, at + i] += rate[i] * bases[r, k, at + i]
    return log_likelihood, slopes


@njit(**JIT)
def hazard_gradient(
    bar: Array, trend: Array, baseline: Array, first: Array, slopes: Array
) -> tuple[Array, Array]:
    trend_bar, baseline_bar = np.empty(trend.shape), np.zeros(len(baseline))
    for r in range(len(trend)):
        for i in range(len(first)):
            trend_bar[r, i] = bar[i] * slopes[r, i]
    for i in range(len(first)):
        for r in range(len(trend), len(slopes)):
            baseline_bar[np.uint64(first[i] + r - len(trend))] += bar[i] * slopes[r, i]
    return trend_bar, baseline_bar


class LinearGradient(Kernel):
    function = staticmethod(linear_gradient)
    output_ndims = (1, 2)


class HazardGradient(Kernel):
    function = staticmethod(hazard_gradient)
    output_ndims = (2, 1)


class Linear(Kernel):
    function = staticmethod(linear)
    output_ndims = (2,)
    differentiable = 2, 1

    def gradients(self, bars: Variables, inputs: Variables, outputs: Variables) -> Variables:
        return LinearGradient()(*bars, *inputs)


class Hazard(Kernel):
    function = staticmethod(hazard)
    output_ndims = (1, 2)
    differentiable = 2, 1

    def gradients(self, bars: Variables, inputs: Variables, outputs: Variables) -> Variables:
        return HazardGradient()(*bars, *inputs[:2], inputs[3], outputs[1])
