"""What a proposal must provide."""

import math

import numpy as np

from pymc_jm.density.state import State
from pymc_jm.density.target import Target


class Proposal:
    """A way to suggest the next value. Subclasses write `draw` and `log_density`.

    Both work on one flat vector: the step's variables in the model's order, on the step's scale.
    Each chain gets its own copy of the proposal, so tuning never leaks.
    """

    needs_gradient = False
    step_size = math.nan  # recorded in the sampler statistics

    def draw(self, current: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Suggest the next value.

        Parameters
        ----------
        current
            The present flat vector.
        rng
            The only randomness that it may use.

        Returns
        -------
        numpy.ndarray
            The candidate, of the same length.

        Raises
        ------
        NotImplementedError
            Unless a subclass defines it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `draw`.")

    def log_density(self, candidate: np.ndarray, current: np.ndarray) -> float:
        """The density of one suggestion.

        Parameters
        ----------
        candidate, current
            Flat vectors.

        Returns
        -------
        float
            log q(candidate | current), up to a constant.

        Raises
        ------
        NotImplementedError
            Unless a subclass defines it.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has no density, so a given move has no ratio. Use a proposal "
            "that defines `log_density`, such as RandomWalk."
        )

    def tune(self, current: State, acceptance: float) -> None:
        """Adapt after a warm-up move. It is never called once draws are kept.

        Parameters
        ----------
        current
            The state in which the move ended, whose flat vector is `current.x`.
        acceptance
            The move's probability of being accepted.
        """

    def learn(self, current: State) -> None:
        """Adapt more deeply as a window of the warm-up ends. Each is twice as long as the last."""

    def start(self, target: Target, state: State) -> None:
        """Fit to the target: before a chain's first move, and when warm-up has moved it far."""

    def log_correction(self, target: Target, current: State, candidate: State) -> float:
        """log q(current | candidate) - log q(candidate | current)."""
        return self.log_density(current.x, candidate.x) - self.log_density(candidate.x, current.x)

    def propose(self, target: Target, current: State, rng: np.random.Generator) -> tuple[State, float]:
        """A candidate and its `log_correction`."""
        x = np.array(self.draw(current.x.copy(), rng), dtype=float).reshape(current.x.shape)
        candidate = target.evaluate(x, current.u)
        return candidate, self.log_correction(target, current, candidate)
