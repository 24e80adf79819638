"""State-occupation probabilities, from Kolmogorov's forward equation."""

import numpy as np
from numba import njit

from pymc_jm.ops.kernel import JIT

type Array = np.ndarray

CERTAIN = 40.0  # an exposure that nobody outlasts
ORDER = 8


@njit(**JIT)
def occupy(exposures: Array, moves: Array, start: Array, states: int) -> tuple[Array, Array]:
    """Each transition's expected number in each step, and each state's probability after it.

    `exposures` is (transition, subject, step), and `moves` has each transition's (from, to). Within
    a step, hazards are taken as proportional: the matrix exponential is a series over short parts.
    """
    count, subjects, steps = exposures.shape
    flows, occupation = np.zeros(exposures.shape), np.empty((states, subjects, steps))
    now, term, change, rate = np.empty(states), np.empty(states), np.empty(states), np.empty(count)
    for i in range(subjects):
        for state in range(states):
            now[state] = state == start[i]
        for step in range(steps):
            change[:] = 1e-300
            for k in range(count):
                change[moves[k, 0]] += exposures[k, i, step]
            total = 0.0
            for k in range(count):
                rate[k] = exposures[k, i, step] * min(1.0, CERTAIN / change[moves[k, 0]])
                total += rate[k]
            parts = int(3 * total) + 1 if np.isfinite(total) else 1
            for _ in range(parts):
                for state in range(states):
                    term[state] = now[state]
                for power in range(1, ORDER + 1):
                    change[:] = 0
                    for k in range(count):
                        flow = term[moves[k, 0]] * rate[k] / (parts * power)
                        flows[k, i, step] += flow
                        change[moves[k, 0]] -= flow
                        change[moves[k, 1]] += flow
                    for state in range(states):
                        term[state] = change[state]
                        now[state] += change[state]
            for state in range(states):
                occupation[state, i, step] = now[state]
    return flows, occupation
