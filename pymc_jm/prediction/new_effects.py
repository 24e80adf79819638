"""Draws of subjects' random effects given their histories, one for each posterior draw."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import compile as compile_graph

from pymc_jm.density.modes import Subjectwise, find_modes
from pymc_jm.density.target import State
from pymc_jm.model.specification import Specification
from pymc_jm.model.terms import event_data, event_terms, marker_data, marker_terms
from pymc_jm.prediction.curves import Values
from pymc_jm.prediction.histories import Histories
from pymc_jm.sampling.subject_move import SubjectMove

type Array = np.ndarray

TUNING_ROUNDS, ROUNDS = 40, 9
MAX_OFFSET = 1.5  # in SDs, from the approximation's mean to the mode, before it is refitted


class HistoryLikelihood:
    """The model's own terms, compiled with the data as inputs: new subjects need no compiling."""

    def __init__(self, spec: Specification, example: Values) -> None:
        self.spec, self.names = spec, list(example)
        values = {
            name: pt.tensor(name, dtype="float64", shape=np.shape(v)) for name, v in example.items()
        }
        b = pt.dmatrix("b")
        data = [
            {field: pt.tensor(dtype=a.dtype, shape=(None,) * a.ndim) for field, a in arrays.items()}
            for arrays in self._data(Histories.fitted(spec).take(np.arange(1)))
        ]
        by_name = dict(zip([*spec.markers, *spec.events], data, strict=True))
        terms: Any = sum(marker_terms(m, values, b, by_name[name]) for name, m in spec.markers.items())
        terms += sum(event_terms(spec, values, b, by_name).values())
        inputs = [b, *values.values(), *(tensor for arrays in data for tensor in arrays.values())]
        outputs = [terms, pytensor.grad(pt.sum(terms), b)]
        self.function = compile_graph(inputs, outputs, on_unused_input="ignore", trust_input=True)

    def _data(self, histories: Histories, with_markers: bool = True) -> list[dict[str, Array]]:
        spec, cohort = self.spec, histories.cohort
        spells = spec.grouping.applied(histories.spells, len(histories.ids))
        seen = cohort if with_markers else replace(cohort, visits=cohort.visits[np.arange(0)])
        if spec.from_origin:
            spells = {name: own.from_zero() for name, own in spells.items()}
        markers = [marker_data(marker, seen) for marker in spec.markers.values()]
        events = event_data(spec, cohort, spells, spec.refinement)
        return markers + [events[name] for name in spec.events]

    def draw_effects(
        self, histories: Histories, draws: Sequence[Values], rng: np.random.Generator, with_markers: bool
    ) -> Iterator[Array]:
        """A Markov chain over the draws. In the carried coordinates, each is already near its target."""
        data = [
            np.array(a, order="C")
            for arrays in self._data(histories, with_markers)
            for a in arrays.values()
        ]
        middle = {name: np.asarray(np.mean([draw[name] for draw in draws], axis=0)) for name in draws[0]}
        target = _Conditional(self, data, middle, len(histories.ids))
        move, u = SubjectMove(target), np.zeros(target.shape)
        for k, values in enumerate(draws):
            target.condition_on(values)
            state = target.at(u)
            if not (is_finite := np.isfinite(state.subject_density[:-1])).all():
                state = target.at(u * is_finite)
            if k == 0:
                state, _ = move(state, TUNING_ROUNDS, rng, tune=True)
            state, _ = move(state, ROUNDS, rng, tune=False)
            u = state.u
            yield state.effects[0]


def prior_root(values: Values) -> Array:
    return values["random_sd"][:, None] * np.linalg.cholesky(values["random_corr"])


class _Conditional:
    """b = S z given the history, in coordinates u that a Laplace approximation makes about N(0, I)."""

    def __init__(
        self, likelihood: HistoryLikelihood, data: list[Array], middle: Values, count: int
    ) -> None:
        self._likelihood, self._data = likelihood, data
        self.shape = width, _ = len(middle["random_sd"]), count
        self._no_jacobian = np.zeros(count)
        self._use(middle)
        factor = self._fit()
        inverse = np.linalg.inv(self._scale)
        self._centre = self._mean @ self._scale.T
        self._curvature = inverse.T @ (factor @ factor.mT - np.eye(width)) @ inverse

    def _fit(self) -> Array:
        """Find the modes at the present values; returns the Cholesky factors of the precisions."""
        width, count = self.shape
        self._mean, self._root = np.zeros((count, width)), np.tile(np.eye(width), (count, 1, 1))
        mode, factor = find_modes(Subjectwise(self.at, np.ones(width)), self._mean)
        self._mean, self._root = mode.u.T, np.linalg.inv(factor).mT
        return factor

    def _use(self, values: Values) -> None:
        self._arguments = [*(values[name] for name in self._likelihood.names), *self._data]
        self._scale = prior_root(values)

    def condition_on(self, values: Values) -> None:
        """The prior is exact, and the data are a quadratic with their gradient at these values."""
        self._use(values)
        scale, (_, gradient) = self._scale, self._likelihood.function(self._centre, *self._arguments)
        pull = (np.nan_to_num(gradient) + np.einsum("nij,nj->ni", self._curvature, self._centre)) @ scale
        precision = np.eye(len(scale)) + scale.T @ self._curvature @ scale
        self._root = np.linalg.inv(np.linalg.cholesky(precision)).mT
        self._mean = np.einsum("nij,nj->ni", self._root, np.einsum("nji,nj->ni", self._root, pull))
        if not (self.at(np.zeros(self.shape)).subject_gradient ** 2).sum(axis=0).max() < MAX_OFFSET**2:
            self._fit()

    def frame(self, state: State) -> tuple[Array, Array]:
        """As `Target.frame`."""
        factor = np.linalg.inv(self._root).mT
        mean = np.einsum("nij,ni->jn", factor, self._mean, order="C")
        np.einsum("nii->ni", factor)[:] **= -1
        return np.ascontiguousarray(factor.transpose(1, 2, 0)), mean

    def at(self, u: Array) -> State:
        return self.evaluate(np.zeros(0), u)

    def evaluate(self, x: Array, u: Any = None) -> State:
        z = self._mean + np.einsum("nij,jn->ni", self._root, u)
        b = z @ self._scale.T
        density, gradient = self._likelihood.function(b, *self._arguments)
        gradient = np.einsum("nij,ni->jn", self._root, gradient @ self._scale - z, order="C")
        density = np.append(density - np.einsum("ni,ni->n", z, z) / 2, 0.0)
        return State(x, u, 0.0, 0.0, x, None, gradient, density, self._no_jacobian, effects=[b])
