"""Proposals that need no gradient."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pymc_jm.density.state import State
from pymc_jm.density.target import Target
from pymc_jm.errors import ModelError
from pymc_jm.proposals.base import Proposal
from pymc_jm.proposals.tuning import StepSize


class RandomWalk(Proposal):
    """Increments N(drift, scale^2).

    Parameters
    ----------
    scale, drift
        Each a number, or one per element.
    adapt
        Whether warm-up stretches the increments, drift included, to the chain's covariance and to
        an acceptance of 0.44 in one dimension and 0.234 in many (Roberts and Rosenthal, 2001).

    Raises
    ------
    ModelError
        If `scale` is not positive, or either is not finite.
    """

    def __init__(self, scale: ArrayLike = 1.0, drift: ArrayLike = 0.0, *, adapt: bool = True) -> None:
        self.scale, self.drift, self.adapt = np.asarray(scale, float), np.asarray(drift, float), adapt
        if not ((self.scale > 0).all() and np.isfinite(self.scale).all() and np.isfinite(drift).all()):
            raise ModelError("RandomWalk needs a positive `scale` and a finite `drift`.")

    def start(self, target: Target, state: State) -> None:
        size = len(state.x)
        if not {self.scale.size, self.drift.size} <= {1, size}:
            raise ModelError(f"RandomWalk's `scale` and `drift` need 1 or {size} values.")
        self._root = np.diag(np.broadcast_to(self.scale.ravel(), size))
        self._inverse_root = np.linalg.inv(self._root)
        self._mean = self.drift.ravel() / self.scale.ravel()
        self._stretch = StepSize(1.0, goal=0.234 + 0.206 / size)
        self._history: list[np.ndarray] = []
        self._update_step_size()

    def _update_step_size(self) -> None:
        self.step_size = self._stretch.size * np.sqrt((self._root**2).sum(1).mean())

    def draw(self, current: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        noise = self._mean + rng.standard_normal(len(current))
        return current + self._stretch.size * self._root @ noise

    def log_density(self, candidate: np.ndarray, current: np.ndarray) -> float:
        noise = self._inverse_root @ (candidate - current) / self._stretch.size - self._mean
        return -noise @ noise / 2

    def tune(self, current: State, acceptance: float) -> None:
        if not self.adapt:
            return
        self._stretch.update(acceptance)
        self._history.append(current.x)
        self._update_step_size()

    def learn(self, current: State) -> None:
        if len(current.x) > 1 and len(self._history) > 1:
            self._learn_shape(np.array(self._history))
        self._history = []
        self._update_step_size()

    def _learn_shape(self, window: np.ndarray) -> None:
        """Follow the window's covariance, shrunk towards the present shape, at the same volume."""
        count, size = window.shape
        covariance = np.cov(window @ self._inverse_root.T, rowvar=False)
        if (spread := np.trace(covariance) / size) > 0:
            change = np.linalg.cholesky(covariance / spread + size / count * np.eye(size))
            self._root = self._root @ change / np.exp(np.log(np.diagonal(change)).mean())
            self._inverse_root = np.linalg.inv(self._root)
            self._stretch.restart()


class Independence(Proposal):
    """Candidates from one distribution, whatever the current value.

    Parameters
    ----------
    distribution
        A frozen SciPy one, such as `scipy.stats.t(4, 1.2, 0.1)`. It lies on the step's scale, and
        should have heavier tails than the posterior. A univariate one serves each element
        independently.

    Raises
    ------
    ModelError
        If it has no `rvs` or `logpdf`.
    """

    def __init__(self, distribution: Any) -> None:
        if not (hasattr(distribution, "rvs") and hasattr(distribution, "logpdf")):
            raise ModelError("Independence takes a frozen SciPy distribution: scipy.stats.norm(0, 1).")
        self.distribution = distribution

    def draw(self, current: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        is_multivariate = hasattr(self.distribution, "dim")
        return self.distribution.rvs(size=1 if is_multivariate else len(current), random_state=rng)

    def log_density(self, candidate: np.ndarray, current: np.ndarray) -> float:
        return float(np.sum(self.distribution.logpdf(candidate)))
