"""Each subject's likelihood with the random effects integrated out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from pymc_jm.density.carry import laplace_carry
from pymc_jm.density.state import State
from pymc_jm.density.structure.subjects import Probe, halves
from pymc_jm.density.target import Target
from pymc_jm.errors import ModelError
from pymc_jm.ml.integration.cover import cover
from pymc_jm.ml.integration.quadrature import MAX_VALUES, Mixture, Rule, evened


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
    gradient of the rule's sum. Where one Gaussian misses part of a posterior, the rule is laid on
    each of a `mixture`.
    """

    def __init__(self, target: Target) -> None:
        assert target.effects
        self.target, self.is_normal = target, target.effects.prior_precision > 0
        self.mixture: Mixture | None = None
        self._weighted: tuple = None, None, None  # the last rule and mixture, and their log weights
        self._rng = np.random.default_rng(0)

    def adapt(self, x: np.ndarray, rule: Rule) -> None:
        """Centre and scale the nodes on each subject's posterior at x, if the rule is adaptive."""
        target = self.target
        self.mixture = None
        target.weights = np.ones(target.shape[1] + 1)
        if rule.kind == "prior":
            if not self.is_normal.all():
                raise ModelError("Quadrature on the prior needs normal random effects. Use 'adaptive'.")
            target.approximation = target.identity()
            return
        near = target.evaluate(x, np.zeros(target.shape))
        if not np.isfinite(near.subject_density).all():
            target.approximation = target.identity()
            near = target.evaluate(x, np.zeros(target.shape))
        target.approximation = laplace_carry(target, x, near)
        self.mixture = self.cover(x)
        if self.mixture:
            self._stop_scaling()

    def _stop_scaling(self) -> None:
        """Let the nodes shift with the parameters but not spread, which would throw distant ones."""
        fitted = self.target.approximation
        shift, growth = fitted.slopes.reshape(-1, 2, *self.target.shape).swapaxes(0, 1)
        shift += growth * fitted.gradient
        growth[:] = 0

    @contextmanager
    def adapted(self, x: np.ndarray, rule: Rule) -> Iterator[None]:
        """Adapt for a while, and then go back to the present nodes."""
        before = self.target.approximation, self.mixture
        self.adapt(x, rule)
        yield
        self.target.approximation, self.mixture = before

    def cover(self, x: np.ndarray) -> Mixture | None:
        """A mixture in the present carry's u, if there are other modes or heavy tails at x."""
        self.target.weights = np.ones(self.target.shape[1] + 1)
        return cover(self.target, x)

    def confirm_independence(self, x: np.ndarray) -> None:
        confirm_independence(self.target, x, self._rng.standard_normal(self.target.shape))

    def size(self, rule: Rule) -> int:
        """The number of nodes for each subject."""
        return len(rule.nodes) * (len(self.mixture.shares) if self.mixture else 1)

    def points(self, rule: Rule) -> Iterator[np.ndarray]:
        """Each node for all subjects. Mirroring axes at random stops subjects' errors adding up."""
        signs = np.ones(self.target.shape)
        if rule.kind == "qmc":
            signs = np.random.default_rng(0).choice(np.array([-1.0, 1.0]), signs.shape)
        if self.mixture:
            return iter(self.mixture.points(evened(rule).nodes * signs))
        return (np.ascontiguousarray(node * signs) for node in rule.nodes)

    def _log_weights(self, rule: Rule) -> np.ndarray:
        if not self.mixture:
            return rule.log_weights[:, None] + np.einsum("kji,kji->ki", rule.nodes, rule.nodes) / 2
        if self._weighted[0] is not rule or self._weighted[1] is not self.mixture:
            points = np.array(list(self.points(rule)))
            self._weighted = rule, self.mixture, self.mixture.log_weights(evened(rule), points)
        return self._weighted[2]

    def __call__(self, x: np.ndarray, rule: Rule) -> Integrated:
        target = self.target
        weights = np.empty((self.size(rule), target.shape[1]))
        # The first node fixes the carry, and its gradient watches for dependence.
        ignored = self._rng.random(target.shape[1]) < 0.5
        points = self.points(rule)
        state = _separated(target, x, next(points), ignored)
        weights[0] = state.subject_density[:-1]
        subjects = target.subjects_at(state, with_gradient=False)
        for row, u in zip(weights[1:], points, strict=True):
            row[:] = subjects(u)[0][:-1]
        weights += self._log_weights(rule)
        weights[np.isnan(weights)] = -np.inf
        # One array is turned in place from log weights to weights, as it can be large.
        peak = weights.max(axis=0)
        np.exp(np.subtract(weights, peak, out=weights), out=weights)
        total = weights.sum(axis=0)
        weights /= total
        constant = (~self.is_normal).sum() * np.log(2 * np.pi) / 2
        by_subject = peak + np.log(total) + self.target.log_determinants(state) + constant
        return Integrated(by_subject, state.subject_density[-1], weights)

    def evaluate(self, x: np.ndarray, rule: Rule) -> tuple[float, np.ndarray]:
        """The log-likelihood and its gradient."""
        integrated = self(x, rule)
        states = weighted_states(self.target, x, self.points(rule), integrated.weights)
        return integrated.total, sum(state.gradient for state in states)  # type: ignore[return-value]

    def refine(self, x: np.ndarray, rules: list[Rule], tolerance: float) -> tuple[int, float]:
        """The level (place) of the first rule that the next confirms, or the last; and their gap."""
        self.confirm_independence(x)
        levels = self._usable(rules)
        if self._is_heavy:  # rules converge slowly, so the finer one has an error to allow for
            tolerance /= 2
        finer = self(x, rules[levels[0]]).by_subject
        for level in levels[:-1]:
            coarser, finer = finer, self(x, rules[level + 1]).by_subject
            if (error := discrepancy(finer, coarser)) < tolerance:
                return level, error
        return levels[-1], error

    @property
    def _is_heavy(self) -> bool:
        """Whether there are long tails that no normal prior cuts off."""
        return bool(self.mixture and self.mixture.stretches.max() > 0.1 and not self.is_normal.all())

    def _usable(self, rules: list[Rule]) -> range:
        """Two levels at least. A mixture's nodes are held for every subject, so they must fit."""
        if not self.mixture:
            return range(len(rules))
        limit = MAX_VALUES / int(np.prod(self.target.shape))
        stop = max(2, sum(self.size(rule) <= limit for rule in rules))
        # On heavy tails, coarse rules can agree by luck while their gradients are far out.
        coarse = sum(len(rule.nodes) < 15 ** self.target.shape[0] for rule in rules)
        return range(min(coarse if self._is_heavy else 0, stop - 2), stop)


def discrepancy(one: np.ndarray, other: np.ndarray) -> float:
    """The larger of the sum and the length of the subjects' differences, over sqrt(n)."""
    changes = one - other
    return max(abs(changes.sum()), float(np.linalg.norm(changes))) / np.sqrt(len(changes))


def confirm_independence(target: Target, x: np.ndarray, u: np.ndarray) -> None:
    """Refuse a term that couples subjects at these parameters, and place any of one subject."""
    for ignored in halves(target.shape[1]):
        _separated(target, x, u, ignored)


def _separated(target: Target, x: np.ndarray, u: np.ndarray, ignored: np.ndarray) -> State:
    """The state, once the effects of the ignored subjects are seen to move no other's terms."""
    assert target.effects
    target.weights = np.append(~ignored, 1.0)
    state = target.evaluate(x, u)
    if (np.abs(state.subject_gradient[:, ignored]) > 1e-8).any():
        point, values = target.origin | target.others.unpack(target.rest), target.effects.values
        here, there = (target.write(s, point) for s in (state, target.evaluate(x, u + 0.1)))
        target.probe(Probe(here, {value.name: there[value.name] for value in values}))
        state = target.evaluate(x, u)
    return state


def weighted_states(
    target: Target, x: np.ndarray, points: Iterator[np.ndarray], weights: np.ndarray
) -> Iterator[State]:
    """States whose log-densities, and gradients, add up to their expectation under the weights."""
    for u, row in zip(points, weights, strict=True):
        target.weights = np.append(row, 1 / len(weights))
        # A node that has no weight may have no finite density either.
        yield target.evaluate(x, u if row.all() else np.where(row > 0, u, 0.0))
