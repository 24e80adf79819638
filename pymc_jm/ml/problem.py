"""One maximisation: the integrated likelihood plus any penalty, over the free coordinates."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize

from pymc_jm.density.state import State
from pymc_jm.density.target import Target
from pymc_jm.ml.integration.integral import Integral
from pymc_jm.ml.integration.quadrature import Rule
from pymc_jm.ml.parameters import Free, Objective
from pymc_jm.ml.smoothing import Smoothing

type Function = Callable[[np.ndarray], tuple[float, np.ndarray]]


class Problem:
    def __init__(self, integral: Integral, penalty: Target | None, free: Free) -> None:
        self.integral, self._penalty, self.free = integral, penalty, free
        self.history: list[float] = []  # of the penalised log-likelihood
        self.smoothing: Smoothing | None = None

    def penalty(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        if self._penalty is None:
            return 0.0, np.zeros_like(x)
        state = self._penalty.evaluate(x)
        return state.log_density, state.gradient

    def penalised(self, function: Function) -> Objective:
        def total(x: np.ndarray) -> tuple[float, np.ndarray]:
            (value, gradient), (penalty, slope) = function(x), self.penalty(x)
            return value + penalty, gradient + slope

        return Objective(self.free, total)

    def objective(self, rule: Rule) -> Objective:
        return self.penalised(lambda x: self.integral.evaluate(x, rule))

    def adapt(self, y: np.ndarray, rule: Rule) -> None:
        self.integral.adapt(self.free.x(y), rule)


def polish(objective: Objective, y: np.ndarray, root: np.ndarray, tolerance: float) -> State:
    """BFGS from y, in coordinates that `root` makes about standard normal."""

    def negated(step: np.ndarray) -> tuple[float, np.ndarray]:
        state = objective.evaluate(y + root @ step)
        if not np.isfinite(state.log_density + state.gradient.sum()):
            return np.inf, np.zeros_like(step)
        return -state.log_density, -state.gradient @ root

    options = {"gtol": tolerance, "maxiter": 200}
    found = minimize(negated, np.zeros(len(y)), jac=True, method="BFGS", options=options)
    return State(y + root @ found.x, None, [-found.fun])
