"""The Cholesky factor of a covariance matrix, from SDs and partial correlations."""

from typing import Any

import numpy as np
from numba import njit

from pymc_jm.density.kernel import JIT, Kernel, Shapes, Variables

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


class CholeskyFactor(Kernel):
    function, gradient = staticmethod(cholesky_factor), staticmethod(cholesky_gradient)
    differentiable = 2, 1

    def shapes(self, sd: Any, shifted: Any, pairs: Any) -> Shapes:
        return [sd.type.shape * 2, shifted.type.shape]

    def context(self, inputs: Variables, outputs: Variables) -> Variables:
        return [inputs[2], outputs[1]]
