"""The Cholesky factor of a covariance matrix, from SDs and partial correlations or from any root."""

from typing import Any

import numpy as np
from numba import njit

from pymc_jm.ops.kernel import JIT, Kernel, Shapes, Variables

type Array = np.ndarray


@njit(**JIT)
def cholesky_factor(sd: Array, shifted: Array, pairs: Array) -> tuple[Array, Array]:
    """`shifted` is (partial correlation + 1) / 2 at the (row, column) `pairs`, which are in order.

    Also gives the length that was left of its row at each pair.
    """
    factor, left = np.zeros((len(sd), len(sd))), np.empty(len(pairs))
    for i in range(len(sd)):
        factor[i, i] = sd[i]
    for k in range(len(pairs)):
        i, j = pairs[k, 0], pairs[k, 1]
        left[k] = factor[i, i]
        factor[i, j] = left[k] * (2 * shifted[k] - 1)
        factor[i, i] *= 2 * np.sqrt(shifted[k] * (1 - shifted[k]))
    return factor, left


@njit(**JIT)
def cholesky_gradient(
    bar: Array, sd: Array, shifted: Array, pairs: Array, left: Array
) -> tuple[Array, ...]:
    sd_bar, shifted_bar = np.empty(len(sd)), np.empty(len(pairs))
    for i in range(len(sd)):
        sd_bar[i] = bar[i, i]
    for k in range(len(pairs) - 1, -1, -1):
        i, j, partial = pairs[k, 0], pairs[k, 1], 2 * shifted[k] - 1
        kept = 2 * np.sqrt(shifted[k] * (1 - shifted[k]))
        shifted_bar[k] = 2 * left[k] * (bar[i, j] - sd_bar[i] * partial / kept)
        sd_bar[i] = sd_bar[i] * kept + bar[i, j] * partial
    return sd_bar, shifted_bar


@njit(**JIT)
def triangular_factor(root: Array) -> tuple[Array, Array]:
    """L and Q in root = L Q, by Gram-Schmidt, which unlike root @ root.T keeps a tiny SD accurate."""
    size = len(root)
    factor, rows = np.zeros((size, size)), root.copy()
    for j in range(size):
        factor[j, j] = np.sqrt((rows[j] ** 2).sum())
        for k in range(size):
            rows[j, k] /= factor[j, j]
        for i in range(j + 1, size):
            for k in range(size):
                factor[i, j] += rows[i, k] * rows[j, k]
            for k in range(size):
                rows[i, k] -= factor[i, j] * rows[j, k]
    return factor, rows


@njit(**JIT)
def triangular_gradient(bar: Array, root: Array, factor: Array, rows: Array) -> Array:
    """inv(L') M Q, where the symmetric M has the lower triangle of L' bar (Seeger and others, 2017)."""
    size = len(root)
    root_bar = np.zeros((size, size))
    for i in range(size - 1, -1, -1):
        for j in range(size):
            symmetric = 0.0
            for k in range(max(i, j), size):
                symmetric += factor[k, max(i, j)] * bar[k, min(i, j)]
            for k in range(size):
                root_bar[i, k] += symmetric * rows[j, k]
        for k in range(size):
            for j in range(i + 1, size):
                root_bar[i, k] -= factor[j, i] * root_bar[j, k]
            root_bar[i, k] /= factor[i, i]
    return root_bar


class TriangularFactor(Kernel):
    function, gradient = staticmethod(triangular_factor), staticmethod(triangular_gradient)
    differentiable = 1, 1

    def shapes(self, root: Any) -> Shapes:
        return [root.type.shape] * 2

    def context(self, inputs: Variables, outputs: Variables) -> Variables:
        return outputs


class CholeskyFactor(Kernel):
    function, gradient = staticmethod(cholesky_factor), staticmethod(cholesky_gradient)
    differentiable = 2, 1

    def shapes(self, sd: Any, shifted: Any, pairs: Any) -> Shapes:
        return [sd.type.shape * 2, shifted.type.shape]

    def context(self, inputs: Variables, outputs: Variables) -> Variables:
        return [inputs[2], outputs[1]]
