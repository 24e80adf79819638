"""What one evaluation of a target gives."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# Places among the outputs of a target's graph, after the log-density and the log Jacobian.
VALUES, GRADIENT, SUBJECT_GRADIENT, SUBJECT_DENSITY, SUBJECT_JACOBIAN, ROOT, MEAN, LOADING = range(2, 10)
EFFECTS = LOADING + 4


def _output(place: int, meaning: str) -> Any:
    """Unpacked only when it is read, as a leapfrog step needs just the gradient."""
    return property(lambda state: state.outputs[place], doc=meaning)


class State:
    """The target at (x, u). It holds until the rest of the point or the approximation changes."""

    __slots__ = "log_density", "outputs", "u", "x"

    def __init__(self, x: np.ndarray, u: Any, outputs: Sequence[Any]) -> None:
        self.x, self.u, self.outputs = x, u, outputs
        self.log_density = float(outputs[0])  # log target + log Jacobian, up to a constant

    values = _output(VALUES, "x as PyMC stores it.")
    gradient = _output(GRADIENT, "Of the log-density, in x.")
    subject_gradient = _output(SUBJECT_GRADIENT, "Of the log-density, in u.")
    subject_density = _output(SUBJECT_DENSITY, "One for each subject, then the terms of no subject.")
    subject_jacobian = _output(SUBJECT_JACOBIAN, "Of each subject's effects' own transforms.")
    root = _output(ROOT, "The carry's C, with its diagonal inverted: z = C^-T (mean + u).")
    mean = _output(MEAN, "The carry's.")

    @property
    def log_jacobian(self) -> float:
        return float(self.outputs[1])

    @property
    def loading(self) -> list[np.ndarray]:
        """The followed parameters, S, r and m."""
        return [self.outputs[place] for place in range(LOADING, EFFECTS)]

    @property
    def effects(self) -> list[np.ndarray]:
        """As PyMC stores them, and for a selection then on their natural scale."""
        return [self.outputs[place] for place in range(EFFECTS, len(self.outputs))]
