"""The carry's map from u to standardised effects z, its inverse and its gradient.

With d = m + r S z the effects as the data see them, where the diagonal r is a subject's own `spread`
if it has one, and t the followed values' offset from the anchor, a subject's data contribute roughly
h'd - d'Ld / 2, where

    L = E curvature E,    h = E (gradient + G t) + L centre,    E = diag(exp(W t)),

and each row of `slopes` holds a column of G, then of W. With K the prior precision of z and
C C' = K + S'rLrS,

    z = C^-T (C^-1 S'r(h - Lm) + u).

Subjects are the last axis of every array, so that the inner loops are vectorised.
"""

from typing import Any

import numpy as np
from numba import njit

from pymc_jm.ops.kernel import INNER, JIT, Jitted, Kernel, Shapes, Variables

type Array = np.ndarray

CHUNK = np.uint64(1024)  # elements that stay in the cache over all slopes


@njit(**INNER)
def _add_scaled(out: Array, weight: float, x: Array) -> None:
    for i in range(len(out)):
        out[i] += weight * x[i]


@njit(**INNER)
def _add_product(out: Array, weight: float, x: Array, y: Array) -> None:
    for i in range(len(out)):
        out[i] += weight * x[i] * y[i]


@njit(**INNER)
def _multiply(out: Array, x: Array) -> None:
    for i in range(len(out)):
        out[i] *= x[i]


@njit(**INNER)
def _sum(x: Array) -> float:
    total = 0.0
    for i in range(len(x)):
        total += x[i]
    return total


@njit(**INNER)
def _dot(x: Array, y: Array) -> float:
    total = 0.0
    for i in range(len(x)):
        total += x[i] * y[i]
    return total


@njit(**INNER)
def _solve(root: Array, x: Array) -> None:
    """x <- C^-1 x. `root` holds C with its diagonal inverted."""
    for j in range(len(x)):
        for k in range(j):
            _add_product(x[j], -1.0, root[j, k], x[k])
        _multiply(x[j], root[j, j])


@njit(**INNER)
def _solve_transposed(root: Array, x: Array) -> None:
    """x <- C^-T x."""
    for j in range(len(x) - 1, -1, -1):
        for k in range(j + 1, len(x)):
            _add_product(x[j], -1.0, root[k, j], x[k])
        _multiply(x[j], root[j, j])


@njit(**JIT)
def solved(root: Array, x: Array) -> Array:
    x = x.copy()
    _solve(root, x)
    return x


@njit(**JIT)
def solved_transposed(root: Array, x: Array) -> Array:
    x = x.copy()
    _solve_transposed(root, x)
    return x


@njit(**INNER)
def _offsets(x: Array, rest: Array, anchor: Array, followed: Array) -> Array:
    offset = np.empty(len(followed))
    for k, j in enumerate(followed):
        offset[k] = (x[j] if j < len(x) else rest[j - len(x)]) - anchor[j]
    return offset


@njit(**INNER)
def _data_part(
    offset: Array, slopes: Array, curvature: Array, gradient: Array, centre: Array
) -> tuple[Array, Array, Array, Array]:
    """L, h, and for the gradient: E, and dlog E / d(W t)."""
    q, n = centre.shape
    flat = np.zeros(2 * q * n)
    for start in range(0, len(flat), CHUNK):
        at = np.uint64(start)
        for k in range(len(offset)):
            weight = offset[k]
            for i in range(at, at + min(CHUNK, np.uint64(len(flat) - start))):
                flat[i] += weight * slopes[k, i]
    linear = flat.reshape(2 * q, n)
    shift, growth, rate = np.empty((q, n)), np.empty((q, n)), np.empty((q, n))
    for j in range(q):
        for i in range(n):
            # exp(4 asinh(x / 4)) is exp(x) to second order, and cannot overflow far from the anchor.
            x = linear[q + j, i] / 4
            hypotenuse = np.sqrt(1 + x * x)
            growth[j, i] = (x + hypotenuse) ** 4
            rate[j, i] = 1 / hypotenuse
            shift[j, i] = growth[j, i] * (gradient[j, i] + linear[j, i])
    precision = curvature.copy()
    for j in range(q):
        for k in range(q):
            _multiply(precision[j, k], growth[j])
            _multiply(precision[j, k], growth[k])
            _add_product(shift[j], 1.0, precision[j, k], centre[k])
    return precision, shift, growth, rate


@njit(**INNER)
def _posterior(scale: Array, prior: Array, precision: Array, shift: Array) -> tuple[Array, Array, Array]:
    """C, C^-1 S'h, and LS."""
    q, n = shift.shape
    scaled, root, mean = np.zeros((q, q, n)), np.zeros((q, q, n)), np.zeros((q, n))
    for a in range(q):
        for k in range(q):
            if scale[a, k] != 0:
                _add_scaled(mean[k], scale[a, k], shift[a])
                for j in range(q):
                    _add_scaled(scaled[j, k], scale[a, k], precision[j, a])
    for j in range(q):
        for k in range(j + 1):
            entry = root[j, k]
            for a in range(q):
                if scale[a, j] != 0:
                    _add_scaled(entry, scale[a, j], scaled[a, k])
            for a in range(k):
                _add_product(entry, -1.0, root[j, a], root[k, a])
            if k < j:
                _multiply(entry, root[k, k])
            else:
                for i in range(n):
                    entry[i] = 1 / np.sqrt(entry[i] + prior[j])
    _solve(root, mean)
    return root, mean, scaled


@njit(**INNER)
def _sum_logs(x: Array) -> float:
    """The sum of log x, with one logarithm for every eight elements."""
    total, whole = 0.0, len(x) - len(x) % 8
    for i in range(0, whole, 8):
        product = 1.0
        for k in range(8):
            product *= x[i + k]
        total += np.log(product)
    for i in range(whole, len(x)):
        total += np.log(x[i])
    return total


@njit(**JIT)
def carry(
    x: Array,
    scale: Array,
    spread: Array,
    prior_mean: Array,
    u: Array,
    rest: Array,
    anchor: Array,
    followed: Array,
    prior: Array,
    slopes: Array,
    curvature: Array,
    gradient: Array,
    centre: Array,
) -> tuple[Array, ...]:
    """z and log det dz/du, then what the gradient needs."""
    offset = _offsets(x, rest, anchor, followed)
    centre = centre.copy()
    if prior_mean.size:
        for j in range(len(u)):
            _add_scaled(centre[j], -1.0, prior_mean[j])
    precision, shift, growth, rate = _data_part(offset, slopes, curvature, gradient, centre)
    if spread.size:
        for j in range(len(u)):
            _multiply(shift[j], spread[j])
            _multiply(growth[j], spread[j])
            for k in range(len(u)):
                _multiply(precision[j, k], spread[j])
                _multiply(precision[j, k], spread[k])
    root, mean, scaled = _posterior(scale, prior, precision, shift)
    z = mean.copy()
    _add_scaled(z.ravel(), 1.0, u.ravel())
    _solve_transposed(root, z)
    log_det = np.zeros(1)
    for j in range(len(z)):
        log_det[0] += _sum_logs(root[j, j])
    return z, log_det, root, mean, centre, scaled, precision, shift, growth, rate


@njit(**JIT)
def uncarry(z: Array, root: Array, mean: Array) -> Array:
    """The u that gives z."""
    q, n = z.shape
    u = np.empty((q, n))
    for j in range(q):
        for i in range(n):
            u[j, i] = z[j, i] / root[j, j, i] - mean[j, i]
        for k in range(j + 1, q):
            _add_product(u[j], 1.0, root[k, j], z[k])
    return u


@njit(**INNER)
def _precision_gradient(root: Array, mean: Array, u: Array, u_bar: Array, weight: float) -> Array:
    """The symmetric gradient with respect to CC', through its Cholesky factor."""
    q, n = u.shape
    inner = np.zeros((q, q, n))
    for j in range(q):
        for k in range(q):
            _add_product(inner[j, k], -0.5, u[max(j, k)], u_bar[min(j, k)])
            _add_product(inner[j, k], -0.5, u_bar[j], mean[k])
            _add_product(inner[j, k], -0.5, u_bar[k], mean[j])
        for i in range(n):
            inner[j, j, i] -= weight / 2
        _solve_transposed(root, inner[j])
    outer = np.zeros((q, q, n))
    for j in range(q):
        for k in range(q):
            _add_scaled(outer[j, k], 1.0, inner[k, j])
        _solve_transposed(root, outer[j])
    return outer


@njit(**JIT)
def subject_gradients(
    u_bar: Array,
    log_det_bar: float,
    scale: Array,
    spread: Array,
    u: Array,
    root: Array,
    mean: Array,
    centre: Array,
    scaled: Array,
    precision: Array,
    shift: Array,
    growth: Array,
    rate: Array,
) -> tuple[Array, Array, Array, Array]:
    """Gradients with respect to each subject's (G t, W t), S, r and m, given that of u."""
    q, n = u.shape
    pull_bar = solved_transposed(root, u_bar)  # of S'rh
    posterior_bar = _precision_gradient(root, mean, u, u_bar, log_det_bar)

    scale_bar, shift_bar = np.empty((q, q)), np.zeros((q, n))
    linear_bar = np.zeros((2 * q, n))
    for j in range(q):
        for k in range(q):
            through = np.zeros(n)
            for a in range(q):
                _add_product(through, 2.0, scaled[j, a], posterior_bar[a, k])
            scale_bar[j, k] = _sum(through) + _dot(shift[j], pull_bar[k])
            _add_scaled(linear_bar[q + j], scale[j, k], through)
            _add_scaled(shift_bar[j], scale[j, k], pull_bar[k])
    spread_bar, mean_bar = np.empty(spread.shape), np.zeros((q, n))
    for j in range(q):
        growth_bar, back = linear_bar[q + j], mean_bar[j]
        _add_product(growth_bar, 1.0, shift_bar[j], shift[j])
        for k in range(q):
            _add_product(back, -1.0, precision[j, k], shift_bar[k])
        for i in range(spread.shape[1]):
            spread_bar[j, i] = growth_bar[i] / spread[j, i]
            back[i] /= spread[j, i]
        _add_product(growth_bar, -1.0, back, centre[j])
        _multiply(growth_bar, rate[j])
        _add_product(linear_bar[j], 1.0, shift_bar[j], growth[j])
    return linear_bar, scale_bar, spread_bar, mean_bar


@njit(**JIT)
def carry_gradient(
    z_bar: Array,
    log_det_bar: Array,
    x: Array,
    scale: Array,
    spread: Array,
    prior_mean: Array,
    u: Array,
    followed: Array,
    slopes: Array,
    root: Array,
    mean: Array,
    centre: Array,
    scaled: Array,
    precision: Array,
    shift: Array,
    growth: Array,
    rate: Array,
) -> tuple[Array, Array, Array, Array, Array]:
    """Gradients with respect to x, S, r, m and u. `y_bar` is the gradient with respect to y."""
    u_bar = solved(root, z_bar)
    linear_bar, scale_bar, spread_bar, mean_bar = subject_gradients(
        u_bar,
        log_det_bar[0],
        scale,
        spread,
        u,
        root,
        mean,
        centre,
        scaled,
        precision,
        shift,
        growth,
        rate,
    )
    x_bar, flat = np.zeros(len(x)), linear_bar.ravel()
    for start in range(0, len(flat), CHUNK):
        at = np.uint64(start)
        for k, j in enumerate(followed):
            total = 0.0
            for i in range(at, at + min(CHUNK, np.uint64(len(flat) - start))):
                total += slopes[k, i] * flat[i]
            if j < len(x):
                x_bar[j] += total
    return x_bar, scale_bar, spread_bar, mean_bar if prior_mean.size else np.empty((len(u), 0)), u_bar


class Solve(Jitted):
    """With `SolveTransposed`, all that is left of the carry and its gradient where x is held."""

    __props__ = ()
    function = staticmethod(solved)

    def shapes(self, root: Any, x: Any) -> Shapes:
        return [x.type.shape]


class SolveTransposed(Solve):
    function = staticmethod(solved_transposed)


class Carry(Kernel):
    function, gradient = staticmethod(carry), staticmethod(carry_gradient)
    differentiable = 5, 2

    def shapes(self, x: Any, scale: Any, spread: Any, prior_mean: Any, u: Any, *_: Any) -> Shapes:
        return [u.type.shape, (1,), *((None,) * ndim for ndim in (3, 2, 2, 3, 3, 2, 2, 2))]

    def context(self, inputs: Variables, outputs: Variables) -> Variables:
        followed, _, slopes = inputs[7:10]
        return [followed, slopes, *outputs[2:]]
