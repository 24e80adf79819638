"""Direct maximisation of the integrated likelihood."""

import numpy as np

from pymc_jm.density.differences import inverse_curvature_root
from pymc_jm.density.newton import newton_step, shortened
from pymc_jm.ml.integration.quadrature import Rule, axes
from pymc_jm.ml.problem import Problem, polish

STEERING_NODES = 50
MAX_UPDATES = 30


def steering(problem: Problem, rules: list[Rule]) -> Rule:
    """A cheap rule to steer by. Two nodes an axis serve only for near-normal posteriors."""
    if rules[0].kind == "prior":
        return rules[0]
    if problem.integral.is_normal.all() and not problem.integral.mixture:
        return axes(rules[0].nodes.shape[1])
    return [rules[0], *(rule for rule in rules if len(rule.nodes) <= STEERING_NODES)][-1]


def approach(problem: Problem, rules: list[Rule], iterations: int) -> tuple[np.ndarray, np.ndarray]:
    """Newton steps on a cheap rule, to near the optimum; and the inverse curvature's root."""
    y = problem.free.start
    for _ in range(iterations):
        problem.adapt(y, rules[0])
        objective = problem.objective(steering(problem, rules))
        state, root, distance = newton_step(objective, objective.evaluate(y))
        y = state.x
        problem.history.append(state.log_density)
        if distance < 4:
            break
    return y, root


def settle_smoothing(
    problem: Problem, y: np.ndarray, rules: list[Rule]
) -> tuple[np.ndarray, np.ndarray]:
    """From near an optimum, alternate updates of the smoothing with Newton steps until both rest."""
    smoothing = problem.smoothing
    assert smoothing
    for _ in range(MAX_UPDATES):
        problem.adapt(y, rules[0])
        objective = problem.objective(steering(problem, rules))
        state = objective.evaluate(y)
        step, root, change = smoothing.update(state, inverse_curvature_root(objective, state))
        y = shortened(objective, objective.evaluate(y), step, fall=0.0).x
        if change < 0.02 and np.linalg.norm(np.linalg.solve(root, y - state.x)) < 1:
            smoothing.is_settled = True
            break
    return y, root


def maximise(problem: Problem, y: np.ndarray, root: np.ndarray, rule: Rule) -> np.ndarray:
    """BFGS, with the nodes adapted afresh until that no longer moves the optimum."""
    for _ in range(10):
        problem.adapt(y, rule)
        state = polish(problem.objective(rule), y, root, tolerance=1e-3)
        distance, y = np.linalg.norm(np.linalg.solve(root, state.x - y)), state.x
        problem.history.append(state.log_density)
        if distance < (0.2 if problem.integral.mixture else 1):  # the carry follows only one mode
            break
    return y
