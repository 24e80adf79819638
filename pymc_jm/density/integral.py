"""Each subject's likelihood with the random effects integrated out."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pymc_jm.density.carry import fit_carry
from pymc_jm.density.quadrature import Rule
from pymc_jm.density.target import State, Target
from pymc_jm.errors import ModelError


class Integrated(NamedTuple):
    by_subject: np.ndarray
    common: float  # the terms of no subject
    weights: np.ndarray  # (nodes, subjects): the posterior, which sums to 1 for each subject

    @property
    def total(self) -> float:
        return float(self.by_subject.sum() + self.common)


class Integral:
    """The rule's nodes are values of u, so the carry moves them along with the parameters.

    That keeps a rule accurate far from where it was adapted, and makes `gradient` the exact
    gradient of the rule's sum.
    """

    def __init__(self, target: Target) -> None:
        assert target.effects
        self.target, self._is_normal = target, target.effects.prior_precision > 0

    def adapt(self, x: np.ndarray, rule: Rule) -> None:
        """Centre and scale the nodes on each subject's posterior at x, if the rule is adaptive."""
        target = self.target
        target.weights = np.ones(target.shape[1] + 1)
        if rule.kind == "prior":
            if not self._is_normal.all():
                raise ModelError("Quadrature on the prior needs normal random effects. Use 'adaptive'.")
            target.approximation = target.identity()
            return
        near = target.evaluate(x, np.zeros(target.shape))
        if not np.isfinite(near.subject_density).all():
            target.approximation = target.identity()
            near = target.evaluate(x, np.zeros(target.shape))
        fit_carry(target, x, near)

    def points(self, rule: Rule) -> Iterator[np.ndarray]:
        """Each node for all subjects. Mirroring axes at random stops subjects' errors adding up."""
        shape = self.target.shape
        signs = (
            np.random.default_rng(0).choice([-1.0, 1.0], shape) if rule.kind == "qmc" else np.ones(shape)
        )
        return (np.ascontiguousarray(node * signs) for node in rule.nodes)

    def __call__(self, x: np.ndarray, rule: Rule) -> Integrated:
        weights = np.empty((len(rule.nodes), self.target.shape[1]))
        for row, u in zip(weights, self.points(rule), strict=True):
            state = self.target.evaluate(x, u)
            row[:] = state.subject_density[:-1]
        weights += rule.log_weights[:, None] + np.einsum("kji,kji->ki", rule.nodes, rule.nodes) / 2
        weights[np.isnan(weights)] = -np.inf
        # One array is turned in place from log weights to weights, as it can be large.
        peak = weights.max(axis=0)
        np.exp(np.subtract(weights, peak, out=weights), out=weights)
        total = weights.sum(axis=0)
        weights /= total
        constant = (~self._is_normal).sum() * np.log(2 * np.pi) / 2
        by_subject = peak + np.log(total) + self.target.log_determinants(state) + constant
        return Integrated(by_subject, state.subject_density[-1], weights)

    def evaluate(self, x: np.ndarray, rule: Rule) -> tuple[float, np.ndarray]:
        """The log-likelihood and its gradient."""
        integrated = self(x, rule)
        states = weighted_states(self.target, x, self.points(rule), integrated.weights)
        return integrated.total, sum(state.gradient for state in states)  # type: ignore[return-value]

    def refine(self, x: np.ndarray, ladder: list[Rule], tolerance: float) -> tuple[int, float]:
        """The first rule that the next one confirms, or else the last; and the change between them.

        The change is the larger of the sum and the length of the subjects' changes, over sqrt(n).
        """
        finer = self(x, ladder[0]).by_subject
        for rung, rule in enumerate(ladder[1:]):
            coarser, finer = finer, self(x, rule).by_subject
            changes = finer - coarser
            error = max(abs(changes.sum()), float(np.linalg.norm(changes))) / np.sqrt(len(changes))
            if error < tolerance:
                return rung, error
        return len(ladder) - 1, error


def weighted_states(
    target: Target, x: np.ndarray, points: Iterator[np.ndarray], weights: np.ndarray
) -> Iterator[State]:
    """States whose log-densities, and gradients, add up to their expectation under the weights."""
    for u, row in zip(points, weights, strict=True):
        target.weights = np.append(row, 1 / len(weights))
        # A node that has no weight may have no finite density either.
        yield target.evaluate(x, u if row.all() else np.where(row > 0, u, 0.0))
