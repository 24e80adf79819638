"""The Metropolis-Hastings rule."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from pymc_jm.ops.kernel import JIT


@njit(**JIT)
def acceptance(log_ratio: float) -> float:
    """min(1, exp(log_ratio)), or 0 if that is NaN or infinite."""
    if not abs(log_ratio) < np.inf:  # fast-math can fold `isfinite` away
        return 0.0
    return 1.0 if log_ratio >= 0 else np.exp(log_ratio)


class Outcome(NamedTuple):
    """The sampler statistics of a move. Over subjects, terms are summed and rates averaged."""

    log_target: float
    log_jacobian: float
    log_proposal: float
    acceptance: float
    accepted: float
    step_size: float
    nonfinite: float

    def after(self, earlier: "Outcome") -> "Outcome":
        """This one, counting the non-finite candidates of the draw's earlier moves too."""
        return self._replace(nonfinite=self.nonfinite + earlier.nonfinite) if earlier.nonfinite else self


SKIPPED = Outcome(np.nan, np.nan, np.nan, np.nan, np.nan, np.nan, nonfinite=0.0)


@dataclass(slots=True)
class Ratio:
    """The terms of one move's log acceptance ratio: numbers, or arrays with one per subject.

    Attributes
    ----------
    log_target
        log p(candidate) - log p(current), with every variable on its natural scale.
    log_jacobian
        The change in `log |d natural values / d coordinates of the move|`.
    log_proposal
        log q(current | candidate) - log q(candidate | current), in the coordinates of the move.
    acceptance
        The probability of accepting; zero where the ratio is NaN or infinite.
    """

    log_target: Any
    log_jacobian: Any
    log_proposal: Any
    acceptance: Any = field(init=False)

    def __post_init__(self) -> None:
        log_ratio = self.log_ratio
        is_number = isinstance(log_ratio, float)
        self.acceptance = (acceptance if is_number else np.vectorize(acceptance))(log_ratio)

    @property
    def log_ratio(self) -> Any:
        return self.log_target + self.log_jacobian + self.log_proposal

    @property
    def is_nonfinite(self) -> Any:
        """Whether the candidate has no finite density, or its ratio is undefined."""
        # Comparisons serve numbers and arrays alike, and cost a number far less than NumPy's calls.
        is_finite = abs(self.log_target + self.log_jacobian) < np.inf
        return (is_finite & (self.log_proposal <= np.inf)) == 0

    def accepts(self, uniform: Any) -> Any:
        """The decision, given a draw from the uniform distribution on [0, 1)."""
        return uniform < self.acceptance
