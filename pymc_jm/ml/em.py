"""EM and Monte Carlo EM, with the random effects, as the model writes them, for missing data."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from pymc_jm.density.differences import inverse_curvature_root
from pymc_jm.density.newton import newton_step
from pymc_jm.density.target import Target
from pymc_jm.errors import ModelError
from pymc_jm.ml.integration.integral import Integral, confirm_independence, weighted_states
from pymc_jm.ml.integration.quadrature import MAX_NODES, MAX_VALUES, Rule, monte_carlo
from pymc_jm.ml.problem import Function, Problem, polish


@dataclass(frozen=True)
class EStep:
    """Each subject's posterior at the given parameters, as weighted nodes.

    Attributes
    ----------
    nodes
        The random effects, with shape (subjects, nodes, effects).
    weights
        Shape (subjects, nodes); each row sums to 1.
    """

    nodes: np.ndarray
    weights: np.ndarray
    log_likelihood: float
    values: dict[str, np.ndarray]
    stored: np.ndarray = field(repr=False)  # (nodes, effects, subjects), on PyMC's own scale

    def expect(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Each subject's posterior mean of a function of the (subjects, effects) array."""
        terms = zip(self.weights.T, self.nodes.transpose(1, 0, 2), strict=True)
        return sum((weight * np.asarray(function(b)).T).T for weight, b in terms)  # type: ignore[return-value]


def effects_at(integral: Integral, x: np.ndarray, u: np.ndarray) -> np.ndarray:
    """The (2, subjects, effects) values at u: as PyMC stores them, and on their natural scale."""
    return np.array(np.split(np.column_stack(integral.target.evaluate(x, u).effects), 2, axis=1))


def e_step(integral: Integral, x: np.ndarray, rule: Rule) -> EStep:
    integral.adapt(x, rule)
    if integral.size(rule) * np.prod(integral.target.shape) > MAX_VALUES:
        raise ModelError(f"An E-step with {rule} is too large to hold. Use fewer, or method='direct'.")
    integrated = integral(x, rule)
    stored, natural = np.stack([effects_at(integral, x, u) for u in integral.points(rule)], axis=2)
    stored = np.ascontiguousarray(stored.transpose(1, 2, 0))
    return EStep(natural, integrated.weights.T, integrated.total, {}, stored)


def expected_log_likelihood(complete: Target, expectation: EStep) -> Function:
    """Q: the complete-data log-likelihood, averaged with the E-step's nodes and weights held."""
    weights = expectation.weights.T
    likeliest = np.take_along_axis(expectation.stored, weights.argmax(0)[None, None], axis=0)
    nodes = np.where(weights[:, None] > 0, expectation.stored, likeliest)

    def function(x: np.ndarray) -> tuple[float, np.ndarray]:
        terms = [(s.log_density, s.gradient) for s in weighted_states(complete, x, iter(nodes), weights)]
        return sum(value for value, _ in terms), np.sum([slope for _, slope in terms], axis=0)

    return function


class EM:
    def __init__(self, problem: Problem, complete: Target, accelerate: bool) -> None:
        self.problem, self.complete, self.accelerate = problem, complete, accelerate
        self._root: np.ndarray | None = None  # of Q's inverse curvature, kept while it serves

    def restart(self) -> None:
        """Forget Q's curvature, after a change to the penalty."""
        self._root = None

    def m_step(self, y: np.ndarray, expectation: EStep) -> np.ndarray:
        confirm_independence(self.complete, self.problem.free.x(y), expectation.stored[0])
        objective = self.problem.penalised(expected_log_likelihood(self.complete, expectation))
        state = objective.evaluate(y)
        for _ in range(100):
            if self._root is not None and np.sum((state.gradient @ self._root) ** 2) < 1:
                break
            state, self._root, distance = newton_step(objective, state)
            if distance < 1:
                break
        assert self._root is not None
        return polish(objective, state.x, self._root, tolerance=1e-6).x

    def _iterate(self, y: np.ndarray, rule: Rule) -> tuple[float, np.ndarray]:
        """The penalised log-likelihood at y, and the next y."""
        x = self.problem.free.x(y)
        expectation = e_step(self.problem.integral, x, rule)
        level = expectation.log_likelihood + self.problem.penalty(x)[0]
        return level, self.m_step(y, expectation) if np.isfinite(level) else y

    def run(self, y: np.ndarray, rule: Rule, iterations: int) -> np.ndarray:
        """Iterate until the steps vanish. Acceleration is SQUAREM (Varadhan and Roland, 2008)."""
        level, first = self._iterate(y, rule)
        longest = 4.0
        for _ in range(iterations):
            self.problem.history.append(level)
            assert self._root is not None
            step = np.linalg.solve(self._root, first - y)
            if step @ step < 1e-7:
                break
            reached, second = self._iterate(first, rule)
            before = y
            y, level, first = first, reached, second
            if self.accelerate:
                bend = second - 2 * y + before
                length = np.sqrt(step @ step / np.sum(np.linalg.solve(self._root, bend) ** 2))
                length = np.clip(length, 1.0, longest)
                extrapolated = before + 2 * length * (y - before) + length**2 * bend
                reached, onward = self._iterate(extrapolated, rule)
                if reached >= level:
                    y, level, first = extrapolated, reached, onward
                    if length == longest:
                        longest *= 4
                else:
                    longest = max(4.0, longest / 4)
        return first

    def run_monte_carlo(
        self, y: np.ndarray, rule: Rule, iterations: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, float]:
        """EM to convergence on one importance sample, then on a fresh one twice the size, and so on.

        Two stages differ by Monte Carlo noise alone. It stops when that has twice in a row been
        under a tenth of a standard error, and returns the last difference too.
        """
        effects, subjects = self.complete.shape
        size = 8 * effects
        noises = [np.inf, np.inf]
        y = self.run(y, monte_carlo(effects, subjects, size, rng), iterations)
        objective = self.problem.objective(rule)
        errors = np.linalg.norm(inverse_curvature_root(objective, objective.evaluate(y)), axis=1)
        largest = min(MAX_NODES, MAX_VALUES / effects / subjects)
        while max(noises[-2:]) > 0.1 and 2 * size <= largest:
            size *= 2
            before, y = y, self.run(y, monte_carlo(effects, subjects, size, rng), iterations)
            noises.append(float(np.abs((y - before) / errors).max()))
        return y, noises[-1]
