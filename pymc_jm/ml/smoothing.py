"""Estimating the precisions of quadratic penalties, with the penalised coefficients integrated out.

The likelihood itself is unbounded in a precision. Laplace's approximation to that integral is not,
and the Fellner-Schall update (Wood and Fasiolo, 2017) climbs it.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pymc as pm
import pytensor
from pytensor.graph.replace import graph_replace
from pytensor.tensor import TensorVariable

from pymc_jm.density.state import State
from pymc_jm.errors import ModelError
from pymc_jm.ml.classification import parameters_of
from pymc_jm.ml.information import curvature
from pymc_jm.ml.parameters import Objective, Values

type Array = np.ndarray

STRAIGHT = 0.01  # degrees of freedom: a precision stops growing when its penalty leaves only these
MAX_FACTOR = 30.0  # by which one update may lower a precision, as the curvature is only local


class Precisions:
    """Stand-ins for variables in the penalties, which can be set to anything.

    The variables themselves stay put, since the coefficients' coordinates may depend on them.
    """

    def __init__(self, model: pm.Model, rvs: Sequence[TensorVariable]) -> None:
        self._model, self._rvs = model, rvs
        self._shared = {
            rv.name: pytensor.shared(np.ones((1,) * rv.ndim), shape=(None,) * rv.ndim) for rv in rvs
        }

    def put_in(self, penalty: TensorVariable) -> TensorVariable:
        """The penalty with the stand-ins, except where a prior of its coefficients has them."""
        if not self._rvs:
            return penalty
        blanks = {rv: rv.type() for rv in parameters_of(self._model, [penalty])}
        filled = {
            blank: rv.type.filter_variable(self._shared[rv.name]) if rv in self._rvs else rv
            for rv, blank in blanks.items()
        }
        return graph_replace(graph_replace(penalty, blanks), filled)

    @property
    def values(self) -> Values:
        return {name: shared.get_value() for name, shared in self._shared.items()}

    @values.setter
    def values(self, values: Mapping[str, Array]) -> None:
        for name, shared in self._shared.items():
            shared.set_value(np.asarray(values[name], float))

    @property
    def flat(self) -> Array:
        return np.concatenate([value.ravel() for value in self.values.values()])

    @flat.setter
    def flat(self, flat: Array) -> None:
        old = self.values
        pieces = np.split(flat, np.cumsum([value.size for value in old.values()])[:-1])
        self.values = {name: p.reshape(old[name].shape) for name, p in zip(old, pieces, strict=True)}


class Smoothing:
    """The precisions of one maximisation, each of which multiplies a quadratic penalty."""

    def __init__(self, precisions: Precisions, penalty: Objective, is_free: Array) -> None:
        self.precisions, self._penalty = precisions, penalty
        y = penalty.free.start
        self._matrices = self._per_unit(lambda: curvature(penalty, y, np.ones(len(y)))[0])
        self._refuse_other_forms(y)
        sizes = np.linalg.norm(self._matrices, axis=(1, 2))
        values, vectors = np.linalg.eigh((self._matrices[sizes > 0].T / sizes[sizes > 0]).sum(axis=-1))
        self._rough = vectors[:, values > 1e-10]  # the directions that are penalised
        self.is_estimated = is_free & (sizes > 0)
        self.is_settled = not self.is_estimated.any()

    def _per_unit(self, measure: Callable[[], Array]) -> Array:
        """What one unit of each precision adds to a measure of the penalty."""
        present = self.precisions.flat

        def at(flat: Array) -> Array:
            self.precisions.flat = flat
            return measure()

        added = np.array([at(unit) for unit in np.eye(len(present))]) - at(0 * present)
        self.precisions.flat = present
        return added

    def _refuse_other_forms(self, y: Array) -> None:
        step = np.cos(np.arange(len(y)))
        moved = self._penalty.evaluate(y + step)
        present = self.precisions.flat
        slopes = self._per_unit(lambda: self._penalty.evaluate(y).gradient) - self._matrices @ step
        expected = moved.gradient + 2 * present @ slopes
        self.precisions.flat = 3 * present
        found = self._penalty.evaluate(y + step).gradient
        self.precisions.flat = present
        if not np.allclose(found, expected, atol=1e-6 * np.abs(found).max()):
            raise ModelError(
                f"Each of {list(self.precisions.values)} must be a precision: it must multiply a "
                "penalty that is quadratic in the coefficients."
            )

    @property
    def matrix(self) -> Array:
        """The penalties' curvature at the present precisions."""
        return self._total(self.precisions.flat)

    def _total(self, flat: Array) -> Array:
        return np.tensordot(flat, self._matrices, 1)

    def _degrees_of_freedom(self, flat: Array, information: Array) -> Array:
        """What each penalty leaves of the directions that it acts on."""
        rough, penalty = self._rough, self._total(flat)
        prior, posterior = (np.linalg.inv(rough.T @ m @ rough) for m in (penalty, information + penalty))
        return flat * (self._matrices * (rough @ (prior - posterior) @ rough.T)).sum(axis=(1, 2))

    def update(self, state: State, root: Array) -> tuple[Array, Array, float]:
        """Set the best precisions for the likelihood's quadratic expansion at a state.

        That takes no evaluation of the likelihood. Returns the step to the new optimum, the root of
        the inverse curvature there, and the largest change in a penalty's degrees of freedom.
        """
        first = flat = self.precisions.flat
        information = _semidefinite(np.linalg.inv(root), self._total(first))
        levels = self._per_unit(lambda: np.array(self._penalty.evaluate(state.x).log_density))
        slopes = self._per_unit(lambda: self._penalty.evaluate(state.x).gradient)
        for _ in range(2000):
            matrix = information + self._total(flat)
            step = np.linalg.solve(matrix, state.gradient + (flat - first) @ slopes)
            roughness = step @ self._matrices @ step - 2 * (levels + slopes @ step)
            df = self._degrees_of_freedom(flat, information)
            factor = df / np.maximum(flat * roughness, STRAIGHT)
            proposed = np.maximum(flat * factor, first / MAX_FACTOR)
            before, flat = flat, np.where(self.is_estimated, proposed, flat)
            if np.allclose(flat, before, rtol=1e-4, atol=0):
                break
        self.precisions.flat = flat
        change = np.abs(df - self._degrees_of_freedom(first, information)).max()
        return step, np.linalg.inv(np.linalg.cholesky(matrix)).T, float(change)

    def integrated_out(self, y: Array, matrix: Array) -> tuple[float, int]:
        """What the integral adds to the log-likelihood, and takes from the count of parameters.

        `matrix` is the curvature of the penalised log-likelihood at its optimum y.
        """
        rough, flat = self._rough, self.precisions.flat
        levels = self._per_unit(lambda: np.array(self._penalty.evaluate(y).log_density))
        prior, posterior = (np.linalg.slogdet(rough.T @ m @ rough)[1] for m in (self.matrix, matrix))
        removed = int(rough.shape[1] - self.is_estimated.sum())
        return float(flat @ levels + (prior - posterior) / 2), removed


def _semidefinite(factor: Array, penalty: Array) -> Array:
    """factor' factor less the penalty, without the negative part that differences may leave."""
    root = np.linalg.inv(factor)
    values, vectors = np.linalg.eigh(root.T @ penalty @ root)
    return (factor.T @ vectors * np.maximum(1 - values, 1e-12)) @ vectors.T @ factor
