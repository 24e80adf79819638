"""Linear predictors and the hazard integral, as Ops with gradients.

Rows and panels are the last axis of every array, so that the inner loops are vectorised.
"""

import numpy as np
from numba import njit

from pymc_jm.density.kernel import JIT, Kernel, Variables

type Array = np.ndarray

NO_EFFECT = -1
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
def _exponentiate(x: Array) -> None:
    """exp in place, to 1e-13, saturating at exp(709). numba's own exp is not vectorised."""
    bits = np.empty(len(x), dtype=np.int64)
    for i in range(len(x)):
        value = -700.0 if x[i] < -700 else 709.0 if x[i] > 709 else x[i]
        twos = np.floor(value / np.log(2) + 0.5)
        remainder, series = value - twos * np.log(2), 0.0
        for coefficient in _TAYLOR:
            series = series * remainder + coefficient
        x[i], bits[i] = series, (np.int64(twos) + 1023) << 52
    powers = bits.view(np.float64)
    for i in range(len(x)):
        x[i] *= powers[i]


@njit(**JIT)
def hazard(
    trend: Array, baseline: Array, bases: Array, first: Array, weights: Array, happened: Array
) -> tuple[Array, Array]:
    """Each panel's log-likelihood, and its derivative with respect to the log hazard at each node.

    The log hazard is the sum of `bases` (basis, node, panel), weighted first by the rows of `trend`
    and then by the baseline's coefficients from `first` on. A panel's last node is its end.
    """
    count, nodes, panels = bases.shape
    slopes, coefficient = np.zeros((nodes, panels)), np.empty(panels)
    for r in range(count):
        for i in range(panels):
            coefficient[i] = trend[r, i] if r < len(trend) else baseline[first[i] + r - len(trend)]
        for k in range(nodes):
            for i in range(panels):
                slopes[k, i] += coefficient[i] * bases[r, k, i]
    log_likelihood = np.empty(panels)
    for i in range(panels):
        log_likelihood[i], slopes[-1, i] = happened[i] * slopes[-1, i], happened[i]
    for k in range(nodes - 1):
        _exponentiate(slopes[k])
        for i in range(panels):
            slopes[k, i] *= -weights[k, i]
            log_likelihood[i] += slopes[k, i]
    return log_likelihood, slopes


@njit(**JIT)
def hazard_gradient(
    bar: Array, trend: Array, baseline: Array, bases: Array, first: Array, slopes: Array
) -> tuple[Array, Array]:
    count, nodes, panels = bases.shape
    totals, baseline_bar = np.zeros((count, panels)), np.zeros(len(baseline))
    for r in range(count):
        total = totals[r]
        for k in range(nodes):
            for i in range(panels):
                total[i] += slopes[k, i] * bases[r, k, i]
        for i in range(panels):
            total[i] *= bar[i]
    for i in range(panels):
        for r in range(len(trend), count):
            baseline_bar[np.uint64(first[i] + r - len(trend))] += totals[r, i]
    return totals[: len(trend)], baseline_bar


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
        return HazardGradient()(*bars, *inputs[:4], outputs[1])
