"""Linear predictors, Gaussian measurements and the hazard integral, as Ops with gradients.

Rows and panels are the last axis of every array, so that the inner loops are vectorised.
"""

from typing import Any

import numpy as np
from numba import njit

from pymc_jm.ops.kernel import INNER, JIT, Kernel, Shapes, Variables

type Array = np.ndarray

NO_EFFECT, BY_CLUSTER = -1, -2
CHUNK = 512
_TAYLOR = tuple(1 / np.cumprod(np.r_[1.0, 1:11])[::-1])


@njit(**JIT)
def linear(theta: Array, b: Array, table: Array, multipliers: Array, members: Array) -> Array:
    """Sums of columns. Row j of `table` is (left, right, effect, place), and adds to out[place]

    theta[left] * theta[right] * multipliers[j] * b[effect, subject].

    `members` holds subjects, then any clusters. An effect BY_CLUSTER adds the cluster to `right`.
    The table's last row has the last place.
    """
    out = np.zeros((table[-1, 3] + 1, members.shape[1]))
    for j in range(len(table)):
        left, right, effect, place = table[j, 0], table[j, 1], table[j, 2], table[j, 3]
        weight = theta[left] * theta[right]
        if effect == NO_EFFECT:
            for i in range(members.shape[1]):
                out[place, i] += weight * multipliers[j, i]
        elif effect == BY_CLUSTER:
            for i in range(members.shape[1]):
                out[place, i] += theta[left] * theta[right + members[1, i]] * multipliers[j, i]
        else:
            for i in range(members.shape[1]):
                out[place, i] += weight * multipliers[j, i] * b[effect, np.uint64(members[0, i])]
    return out


@njit(**JIT)
def linear_gradient(
    bar: Array, theta: Array, b: Array, table: Array, multipliers: Array, members: Array
) -> tuple[Array, Array]:
    theta_bar, b_bar = np.zeros(len(theta)), np.zeros(b.shape)
    for j in range(len(table)):
        left, right, effect, place = table[j, 0], table[j, 1], table[j, 2], table[j, 3]
        weight, weight_bar = theta[left] * theta[right], 0.0
        if effect == NO_EFFECT:
            for i in range(members.shape[1]):
                weight_bar += bar[place, i] * multipliers[j, i]
        elif effect == BY_CLUSTER:
            for i in range(members.shape[1]):
                own, share = right + members[1, i], bar[place, i] * multipliers[j, i]
                theta_bar[left] += share * theta[own]
                theta_bar[own] += share * theta[left]
        else:
            for i in range(members.shape[1]):
                subject, share = np.uint64(members[0, i]), bar[place, i] * multipliers[j, i]
                weight_bar += share * b[effect, subject]
                b_bar[effect, subject] += share * weight
        theta_bar[left] += weight_bar * theta[right]
        theta_bar[right] += weight_bar * theta[left]
    return theta_bar, b_bar


@njit(**JIT)
def gaussian(mean: Array, sigma: Array, y: Array, residual: Array, visits: Array) -> tuple[Array, Array]:
    """Each subject's log-likelihood and sum of squares, from the rows of a `Compressed`."""
    squares, log_likelihood, count = residual.copy(), np.empty(len(visits)), len(visits)
    for k in range(len(y)):
        for i in range(count):
            squares[i] += (y[k, i] - mean[0, np.uint64(k * count + i)]) ** 2
    precision, constant = 1 / sigma[0] ** 2, np.log(sigma[0] * np.sqrt(2 * np.pi))
    for i in range(count):
        log_likelihood[i] = -precision * squares[i] / 2 - visits[i] * constant
    return log_likelihood, squares


@njit(**JIT)
def gaussian_gradient(
    bar: Array, mean: Array, sigma: Array, y: Array, visits: Array, squares: Array
) -> tuple[Array, Array]:
    mean_bar, total, count, precision = np.empty(mean.shape), 0.0, len(visits), 1 / sigma[0] ** 2
    for k in range(len(y)):
        for i in range(count):
            row = np.uint64(k * count + i)
            mean_bar[0, row] = bar[i] * precision * (y[k, i] - mean[0, row])
    for i in range(count):
        total += bar[i] * (precision * squares[i] - visits[i])
    sigma_bar = np.empty(1)
    sigma_bar[0] = total / sigma[0]
    return mean_bar, sigma_bar


@njit(**INNER, forceinline=True)
def _exp(x: float) -> float:
    """To 3e-13, saturating at exp(709). numba's own exp is not vectorised, nor a cast to integers."""
    x = -700.0 if x < -700 else 709.0 if x > 709 else x
    twos = np.floor(x / np.log(2) + 0.5)
    remainder, series = x - twos * np.log(2), 0.0
    for coefficient in _TAYLOR:
        series = series * remainder + coefficient
    # Adding 2^52 leaves the biased exponent in the lowest bits, from where it is shifted into place.
    exponent = np.float64(twos + (2.0**52 + 1023)).view(np.int64)
    return series * np.int64(exponent << 52).view(np.float64)


@njit(**INNER)
def _run(first: Array, start: int) -> np.uint64:
    """How many panels from `start` on share their baseline coefficients, up to a chunk."""
    stop, limit = start + 1, min(start + CHUNK, len(first))
    while stop < limit and first[np.uint64(stop)] == first[start]:
        stop += 1
    return np.uint64(stop - start)


@njit(**JIT)
def hazard(
    trend: Array,
    baseline: Array,
    curve: Array,
    bases: Array,
    first: Array,
    weights: Array,
    happened: Array,
    stretch: Array,
    group: Array,
    groups: Array,
) -> tuple[Array, Array, Array]:
    """The log-likelihood of each of groups[0] groups of panels, then what the gradient needs.

    The log hazard is trend[0] + baseline[first], plus `curve` (node, panel) unless that is empty, plus
    the `bases` (basis, node, panel). Those are weighted by the rest of `trend` (basis, stretch), and
    then by the next coefficients less baseline[first]: B-splines sum to 1, so the first is left out.
    A panel's last node is its end. Panels are fastest in order of `first`.
    """
    count, nodes, panels = bases.shape
    by_group, slopes, curve_slopes = np.zeros(groups[0]), np.zeros((count + 1, panels)), curve.copy()
    total, rate, own_trend = np.empty(CHUNK), np.empty(CHUNK), np.empty((len(trend), CHUNK))
    # Both passes over a chunk's bases find them in the cache. Unsigned indices need no wrap-around.
    start, trend_bases = 0, len(trend) - 1
    while start < panels:
        at, size, lowest = np.uint64(start), _run(first, start), first[start]
        start += int(size)
        for r in range(len(trend)):
            for i in range(size):
                own_trend[r, i] = trend[r, np.uint64(stretch[at + i])]
        for k in range(nodes):
            level = baseline[lowest]
            for i in range(size):
                rate[i] = level + own_trend[0, i]
            if len(curve):
                for i in range(size):
                    rate[i] += curve[k, at + i]
            for r in range(trend_bases):
                for i in range(size):
                    rate[i] += own_trend[r + 1, i] * bases[r, k, at + i]
            for r in range(trend_bases, count):
                coefficient = baseline[lowest + 1 + r - trend_bases] - level
                for i in range(size):
                    rate[i] += coefficient * bases[r, k, at + i]
            # From here on, `rate` is the slope of the log-likelihood in the log hazard.
            if k < nodes - 1:
                for i in range(size):
                    rate[i] = -weights[k, at + i] * _exp(rate[i])
                    slopes[0, at + i] += rate[i]
            else:
                for i in range(size):
                    exposure = weights[k, at + i] * _exp(rate[i])
                    total[i] = slopes[0, at + i] - exposure + happened[at + i] * rate[i]
                    rate[i] = happened[at + i] - exposure
                    slopes[0, at + i] += rate[i]
            for r in range(count):
                for i in range(size):
                    slopes[r + 1, at + i] += rate[i] * bases[r, k, at + i]
            if len(curve):
                for i in range(size):
                    curve_slopes[k, at + i] = rate[i]
        for i in range(size):
            by_group[np.uint64(group[at + i])] += total[i]
    return by_group, slopes, curve_slopes


@njit(**JIT)
def hazard_gradient(
    bar: Array,
    trend: Array,
    baseline: Array,
    curve: Array,
    first: Array,
    stretch: Array,
    group: Array,
    slopes: Array,
    curve_slopes: Array,
) -> tuple[Array, Array, Array]:
    trend_bar, baseline_bar, curve_bar = np.zeros(trend.shape), np.zeros(len(baseline)), curve.copy()
    start, weight = 0, np.empty(CHUNK)
    while start < len(first):
        at, size, lowest = np.uint64(start), _run(first, start), first[start]
        start += int(size)
        for i in range(size):
            weight[i] = bar[np.uint64(group[at + i])]
        for r in range(len(trend)):
            for i in range(size):
                trend_bar[r, np.uint64(stretch[at + i])] += weight[i] * slopes[r, at + i]
        for j in range(1 + len(slopes) - len(trend)):
            total, row = 0.0, len(trend) + j - 1 if j else 0
            for i in range(size):
                total += weight[i] * slopes[row, at + i]
            baseline_bar[lowest + j] += total
            if j:
                baseline_bar[lowest] -= total
        for k in range(len(curve)):
            for i in range(size):
                curve_bar[k, at + i] = weight[i] * curve_slopes[k, at + i]
    return trend_bar, baseline_bar, curve_bar


class Linear(Kernel):
    function, gradient = staticmethod(linear), staticmethod(linear_gradient)
    differentiable = 2, 1

    def shapes(self, *_: Any) -> Shapes:
        return [(None, None)]


class Gaussian(Kernel):
    function, gradient = staticmethod(gaussian), staticmethod(gaussian_gradient)
    differentiable = 2, 1

    def shapes(self, *_: Any) -> Shapes:
        return [(None,), (None,)]

    def context(self, inputs: Variables, outputs: Variables) -> Variables:
        return [inputs[2], inputs[4], outputs[1]]


class Hazard(Kernel):
    function, gradient = staticmethod(hazard), staticmethod(hazard_gradient)
    differentiable = 3, 1

    def shapes(self, *_: Any) -> Shapes:
        return [(None,), (None, None), (None, None)]

    def context(self, inputs: Variables, outputs: Variables) -> Variables:
        return [inputs[4], inputs[7], inputs[8], *outputs[1:]]
