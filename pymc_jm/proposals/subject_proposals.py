"""Three proposals for a subject's carried effects u, which are roughly standard normal.

- A Langevin step follows the gradient. At full size it is an exact draw for a normal subject.
- An independent Student's t draw leaves a steep wall or a long tail in one move.
- A redraw of one effect from the population of subjects finds other modes, and needs no good carry.

Subjects are the last axis of every array.
"""

import numpy as np
from numba import njit

from pymc_jm.ops.kernel import INNER, JIT

type Array = np.ndarray

DEGREES = 4  # of the t; its chi-square is then minus twice the log of two uniforms


@njit(**INNER)
def _drift(kick: float) -> float:
    """sin(a) given tan(a / 2): the coefficients of one leapfrog step, as in `Hamiltonian`."""
    return 2 * kick / (1 + kick * kick)


@njit(**JIT)
def propose(
    u: Array,
    gradient: Array,
    kicks: Array,
    root: Array,
    mean: Array,
    population: Array,
    normal: Array,
    uniform: Array,
    shares: tuple[float, float],
) -> tuple[Array, Array, Array]:
    """Candidates, their proposal terms, and which are Langevin steps, whose terms are still to add.

    `root` and `mean` are the target's `frame`. `population` holds the mean and the SD of each effect's
    z over all subjects. `shares` are the chances of the first two proposals.
    """
    q, n = u.shape
    moved, log_proposal, is_langevin = u.copy(), np.zeros(n), np.zeros(n, np.bool_)
    z = np.empty(q)
    for i in range(n):
        if uniform[0, i] < shares[0]:
            is_langevin[i] = True
            for j in range(q):
                moved[j, i] += _drift(kicks[i]) * (normal[j, i] + kicks[i] * gradient[j, i])
        elif uniform[0, i] < shares[0] + shares[1]:
            stretch = np.sqrt(DEGREES / (-2 * np.log(uniform[1, i] * uniform[2, i])))
            before = after = float(DEGREES)
            for j in range(q):
                moved[j, i] = stretch * normal[j, i]
                before += u[j, i] ** 2
                after += moved[j, i] ** 2
            log_proposal[i] = (DEGREES + q) / 2 * np.log(after / before)
        else:
            effect = int(q * uniform[1, i])
            for j in range(q - 1, effect - 1, -1):
                z[j] = mean[j, i] + u[j, i]
                for k in range(j + 1, q):
                    z[j] -= root[k, j, i] * z[k]
                z[j] *= root[j, j, i]
            score = (z[effect] - population[0, effect]) / population[1, effect]
            change = (normal[0, i] - score) * population[1, effect]
            for j in range(effect):
                moved[j, i] += root[effect, j, i] * change
            moved[effect, i] += change / root[effect, effect, i]
            log_proposal[i] = (normal[0, i] ** 2 - score**2) / 2
    return moved, log_proposal, is_langevin


@njit(**JIT)
def add_langevin_terms(
    log_proposal: Array,
    is_langevin: Array,
    kicks: Array,
    u: Array,
    gradient: Array,
    new_u: Array,
    new_gradient: Array,
) -> None:
    """log q(u | new_u) - log q(new_u | u), which is the fall in kinetic energy."""
    for i in range(len(kicks)):
        if is_langevin[i]:
            for j in range(len(u)):
                speed = (new_u[j, i] - u[j, i]) / _drift(kicks[i])
                before = speed - kicks[i] * gradient[j, i]
                after = speed + kicks[i] * new_gradient[j, i]
                log_proposal[i] += (before * before - after * after) / 2
