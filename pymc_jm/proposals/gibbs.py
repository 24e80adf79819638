"""A Gibbs draw of a variance, read off the model's own conditional."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from pymc_jm.density.state import State
from pymc_jm.density.target import Target
from pymc_jm.errors import ModelError
from pymc_jm.proposals.base import Proposal

POWERS = np.array([-2.0, -1.0, 1.0])  # that turn an SD, a variance or a precision into a precision
SPREAD = 0.25  # between the three points, on the log scale; under a conjugate prior any will do


class _Conditional(NamedTuple):
    """exp(power * (eta - centre)) is Gamma(shape, rate), where eta is the variable's logarithm."""

    centre: np.ndarray
    power: np.ndarray
    shape: np.ndarray
    rate: np.ndarray

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        return self.centre + np.log(rng.gamma(self.shape) / self.rate) / self.power

    def log_density(self, eta: np.ndarray) -> np.ndarray:
        log_gamma = self.power * (eta - self.centre) + np.log(self.rate)
        return self.shape * log_gamma - np.exp(log_gamma) - gammaln(self.shape) + np.log(abs(self.power))


class GibbsVariance(Proposal):
    """Draw a variance, SD or precision, or a vector of them, from its conjugate conditional.

    The gradient at three points fixes the gamma distribution of the precision. Under a conjugate
    prior that is the exact conditional, and every draw is accepted. Under any other it is a local
    match, which the proposal term corrects.
    """

    needs_gradient = True

    def start(self, target: Target, state: State) -> None:
        if target.scale == "unconstrained" or target.has_cholesky:
            raise ModelError(
                "GibbsVariance draws variances, SDs or precisions on the 'log' or 'natural' scale. "
                "An LKJCholeskyCov has no conjugate draw: use the default proposal."
            )

    def propose(self, target: Target, current: State, rng: np.random.Generator) -> tuple[State, float]:
        eta = _conditional(target, current).draw(rng)
        candidate = target.evaluate(eta if target.scale == "log" else np.exp(eta), current.u)
        return candidate, self.log_correction(target, current, candidate)

    def log_correction(self, target: Target, current: State, candidate: State) -> float:
        def log_density(to: State, given: State) -> float:
            eta = _logarithm(target, to)
            per_unit = 0.0 if target.scale == "log" else eta
            return (_conditional(target, given).log_density(eta) - per_unit).sum()

        return log_density(current, candidate) - log_density(candidate, current)


def _logarithm(target: Target, state: State) -> np.ndarray:
    return state.x if target.scale == "log" else np.log(state.x)


def _conditional(target: Target, state: State) -> _Conditional:
    """Solve dlog p / deta = power * (shape - rate * exp(power * (eta - centre))) near the state."""
    centre = _logarithm(target, state)

    def slope(eta: np.ndarray) -> np.ndarray:
        if target.scale == "log":
            return target.evaluate(eta, state.u).gradient
        return target.evaluate(np.exp(eta), state.u).gradient * np.exp(eta) + 1

    below, middle, above = (slope(centre + shift) for shift in (-SPREAD, 0, SPREAD))
    exponent = np.log((above - middle) / (middle - below)) / SPREAD
    power = POWERS[np.abs(exponent[:, None] - POWERS).argmin(1)]
    rate = (below - above) / (2 * power * np.sinh(power * SPREAD))
    shape = middle / power + rate
    fits = (rate > 0) & (shape > 0)  # otherwise, as near a bound, a wide walk on the log scale
    return _Conditional(centre, power, np.where(fits, shape, 1.0), np.where(fits, rate, 1.0))
