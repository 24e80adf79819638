"""Population parameters by name on their natural scale, and as the optimisers' coordinates."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
from pytensor.tensor import TensorVariable
from scipy.linalg import qr

from pymc_jm.density.graphs import Point, plain
from pymc_jm.density.state import State
from pymc_jm.density.target import Target
from pymc_jm.errors import ModelError
from pymc_jm.labels import element_labels
from pymc_jm.linking.program import Program
from pymc_jm.linking.rewriting import simplified
from pymc_jm.ml.classification import parameters_of

type Values = dict[str, np.ndarray]


class Parameters:
    """Converts for a target. Its own variables are estimated; those in its rest are only held."""

    def __init__(self, model: pm.Model, target: Target) -> None:
        self.target = target
        self._values = target.own.values + target.others.values
        self.rvs = [model.values_to_rvs[value] for value in self._values]
        own = self.rvs[: len(target.own.values)]
        derived = [
            d
            for d in model.deterministics
            if (read := parameters_of(model, [d])) and set(read) <= set(own)
        ]
        self.reported = own + derived
        self._shown = self.rvs + derived
        naturals = [plain(graph) for graph in model.replace_rvs_by_values(self._shown)]
        self._natural = Program(model, self._values, simplified(naturals))
        self._stored = Program(model, self.rvs, [stored_value(model, rv) for rv in self.rvs])
        at_origin = self.natural(target.origin)
        self.labels = {v.name: _labels(model, v, at_origin[v.name].shape) for v in self._shown}

    def natural(self, point: Point) -> Values:
        values = self._natural(*(point[value.name] for value in self._values))
        return {variable.name: value for variable, value in zip(self._shown, values, strict=True)}

    def at(self, x: np.ndarray) -> Values:
        target = self.target
        values = target.evaluate(x, np.zeros(target.shape)).values
        return self.natural(target.own.unpack(values) | target.others.unpack(target.rest))

    def flat(self, x: np.ndarray) -> np.ndarray:
        values = self.at(x)
        return np.concatenate([values[variable.name].ravel() for variable in self.reported])

    def point(self, values: Mapping[str, np.ndarray]) -> Point:
        stored = self._stored(*(np.asarray(values[rv.name]) for rv in self.rvs))
        return self.target.origin | {v.name: x for v, x in zip(self._values, stored, strict=True)}

    def overridden(self, given: Mapping[str, Any]) -> tuple[Values, list[str]]:
        """Initial values, changed by name or by label such as "beta[1]", and the labels changed."""
        initial = self.natural(self.target.origin)
        values = {rv.name: np.array(initial[rv.name]) for rv in self.rvs}
        where = {label: (name, k) for name in values for k, label in enumerate(self.labels[name])}
        changed = []
        for key, value in given.items():
            if key not in values and key not in where:
                raise ModelError(
                    f"{key!r} is not a parameter of the likelihood; those are {list(where)}."
                )
            name, index = (key, slice(None)) if key in values else where[key]
            shape = values[name].shape if key in values else ()
            try:
                numbers = np.broadcast_to(np.asarray(value, float), shape)
            except (ValueError, TypeError):
                raise ModelError(f"{key!r} takes numbers of shape {shape}, not {value!r}.") from None
            values[name].flat[index] = numbers.ravel().squeeze()
            changed += self.labels[name] if key in values else [key]
        return values, changed

    def locate(self, given: Mapping[str, Any]) -> np.ndarray:
        """The x of the initial values with these changes. The target's rest is set to match."""
        point = self.point(self.overridden(given)[0])
        if not all(np.isfinite(point[value.name]).all() for value in self._values):
            raise ModelError(f"The values {dict(given)} are not inside their parameters' ranges.")
        self.target.approximation = self.target.identity()
        self.target.check_start(point)
        return self.target.locate(point)[0]


def stored_value(model: pm.Model, rv: TensorVariable) -> TensorVariable:
    """A variable on the scale on which PyMC samples it, as a graph of natural values."""
    transform = model.rvs_to_transforms[rv]
    return plain(transform.forward(rv, *rv.owner.inputs) if transform else rv)


def _labels(model: pm.Model, variable: TensorVariable, shape: Sequence[int]) -> list[str]:
    dims = [*(model.named_vars_to_dims.get(variable.name) or ()), *[None] * len(shape)]
    axes = [model.coords.get(dim) or range(size) for dim, size in zip(dims, shape, strict=False)]
    return element_labels(variable.name, axes)


class Free:
    """The directions in which x can move while some parameters stay fixed: x = offset + basis @ y."""

    def __init__(self, parameters: Parameters, x: np.ndarray, fixed: Sequence[str]) -> None:
        labels = [label for v in parameters.reported for label in parameters.labels[v.name]]
        self.is_fixed = np.isin(labels, fixed)
        self.kept, self.basis = np.arange(len(x)), np.eye(len(x))
        if count := int(self.is_fixed.sum()):
            held = parameters.flat(x)[self.is_fixed]
            slopes = np.array([parameters.flat(x + e / 64)[self.is_fixed] - held for e in self.basis]).T
            slopes /= np.linalg.norm(slopes, axis=1, keepdims=True)
            pivots = qr(slopes, mode="r", pivoting=True)[1]
            self.kept = np.sort(pivots[count:])
            self.basis = self.basis[:, self.kept]
            self.basis[pivots[:count]] = -np.linalg.solve(
                slopes[:, pivots[:count]], slopes[:, self.kept]
            )
            moved = parameters.flat(x + self.basis @ np.linspace(0.2, 0.4, len(self.kept)))
            if not np.allclose(moved[self.is_fixed], held, rtol=1e-7, atol=1e-9):
                raise ModelError(
                    f"{list(fixed)} cannot be held while the rest move. Fix whole variables."
                )
        if not len(self.kept):
            raise ModelError(
                "Every parameter is fixed. `e_step(values).log_likelihood` evaluates a point."
            )
        self.start, self._offset = x[self.kept], x - self.basis @ x[self.kept]
        self.is_logarithmic = parameters.target.is_logarithmic[self.kept]

    def x(self, y: np.ndarray) -> np.ndarray:
        return self._offset + self.basis @ y


class Objective:
    """A function of x with its gradient, as a function of the free coordinates y."""

    def __init__(self, free: Free, function: Callable[[np.ndarray], tuple[float, np.ndarray]]) -> None:
        self.free, self.function, self.is_logarithmic = free, function, free.is_logarithmic

    def evaluate(self, x: np.ndarray, u: Any = None) -> State:
        value, gradient = self.function(self.free.x(x))
        return State(x, None, [value, 0.0, x, gradient @ self.free.basis])
