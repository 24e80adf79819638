"""Direct maximisation of the integrated likelihood."""

import numpy as np

from pymc_jm.density.newton import newton_step
from pymc_jm.density.quadrature import Rule, axes
from pymc_jm.ml.problem import Problem, polish


def approach(problem: Problem, rule: Rule, iterations: int) -> tuple[np.ndarray, np.ndarray]:
    """Newton steps on the cheapest rule, to near the optimum; and the inverse curvature's root."""
    y = problem.free.start
    cheap = rule if rule.kind == "prior" else axes(rule.nodes.shape[1])
    objective = problem.objective(cheap)
    for _ in range(iterations):
        problem.adapt(y, cheap)
        state, root, distance = newton_step(objective, objective.evaluate(y))
        y = state.x
        problem.history.append(state.log_density)
        if distance < 4:
            break
    return y, root


def maximise(problem: Problem, y: np.ndarray, root: np.ndarray, rule: Rule) -> np.ndarray:
    """BFGS, with the nodes adapted afresh until that no longer moves the optimum."""
    for _ in range(10):
        problem.adapt(y, rule)
        state = polish(problem.objective(rule), y, root, tolerance=1e-3)
        distance, y = np.linalg.norm(np.linalg.solve(root, state.x - y)), state.x
        problem.history.append(state.log_density)
        if distance < 1:
            break
    return y
