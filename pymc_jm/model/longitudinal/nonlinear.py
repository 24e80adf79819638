"""A trajectory that is a curve: an expression of time, and of parameters that are linear predictors."""

from collections.abc import Iterator
from functools import cached_property, partial, reduce
from operator import or_
from typing import Any

import numpy as np
import pandas as pd

from pymc_jm.data.breaks import Breaks, TimeTerms
from pymc_jm.data.cohort import Cohort, SubjectTimes
from pymc_jm.data.design import Design
from pymc_jm.data.tables import Table
from pymc_jm.errors import FormulaError
from pymc_jm.formulas.expressions import columns_of, evaluating, value_of
from pymc_jm.formulas.grammar import Call, Literal, Name, Tree, is_call, unparse
from pymc_jm.formulas.syntax import CurveTerms, added
from pymc_jm.ml.integration.quadrature import sobol
from pymc_jm.model.clusters import Clusters
from pymc_jm.model.longitudinal.magnitudes import Rough, magnitudes, rough_values
from pymc_jm.model.longitudinal.predictors import LinearPredictor, Scale, breaks_of
from pymc_jm.model.longitudinal.variation import Variation
from pymc_jm.model.priors import Named, Priors
from pymc_jm.ops.columns import linear_sums, prefixed, stacked

type Array = np.ndarray
type Arrays = dict[str, Array]

MAX_EXPONENT = 100.0  # exp saturates there, so that products and squares of a curve stay finite
ROUGH_DRAWS = 32


class CurveParameter(LinearPredictor):
    """Nothing measures it directly, so its scale comes from the curve's `magnitudes`."""

    rough: Rough

    @property
    def prior_unit(self) -> float:
        return self.rough.prior_unit

    def add_parameters(self, priors: Priors) -> None:
        if not (self.rough.is_known or self.beta.name in priors.given):
            raise FormulaError(
                f"The curve does not say how large {self.name!r} is, so that parameter needs a prior, "
                f"as in `priors={{{self.beta.name!r}: pm.Normal.dist(0, 1)}}`. If it only multiplies or "
                "shifts another, remove one of them."
            )
        super().add_parameters(priors)

    @cached_property
    def variation(self) -> Variation:
        if not len(self.z):
            return super().variation
        precision = self.z.T @ self.z / len(self.z)
        beta = self.flat_at(self.rough.value)
        return Variation(beta, self.spread**2 * np.linalg.inv(precision), np.nan, np.zeros(0))


class Curve:
    """It is called on the `arrays_at` some times, as a `LinearPredictor` is on its `arrays`.

    The parts of the expression that hold no parameter, such as `pmax(t, 0)`, are its inputs, and are
    data. Those that hold no column, such as `exp(grow)`, are its constants.

    A scenario's effect accrues as a ratio if the curve `is_relative` or a multiple of an `exp`.
    """

    is_linear = False

    def __init__(
        self,
        rows: Table,
        cohort: Cohort,
        clusters: Clusters,
        stored: Named,
        name: str,
        terms: CurveTerms,
        first_effect: int,
        scale: Scale,
        is_relative: bool,
    ) -> None:
        self.name, self.terms, self._clusters = name, terms, clusters
        self.level, self.spread, measured = scale
        self.span = cohort.last
        time = rows.frame[cohort.time].to_numpy()
        self.typical_time = float(np.median(time[time > 0])) if (time > 0).any() else self.span
        self._accrues_as_ratio = is_relative or _is_multiple_of_exp(terms.expression)

        self._inputs: dict[str, Tree] = {}
        self._constants: dict[str, Tree] = {}
        self._expression = _saturating(self._with_parts_named(terms.expression))
        if not (self._inputs and terms.parameters):
            raise FormulaError(f"The curve of {name!r} needs parameters, and a column such as the time.")
        sum_of_inputs = added([("+", Literal(0)), *(("+", x) for x in self._inputs.values())])
        self._design = Design(sum_of_inputs, rows, stored.get(name, {}).get("splines", {}))
        self.designs = [self._design]
        self._time_terms = TimeTerms(self.designs, cohort.time, self.span)
        sizes = dict.fromkeys(terms.parameters, Rough(0.0, 0.0, 1.0, 1.0, True))
        if not cohort.is_outline:  # which has no rows, and needs no priors
            evaluate = partial(self._design.part, frame=rows.frame)
            with evaluating(unparse(terms.expression)):
                found = magnitudes(terms.expression, list(terms.parameters), evaluate, measured)
                curve = partial(self._value, inputs=self._input_values(rows.frame))
                sizes = rough_values(found, curve, measured)

        self.by_name: dict[str, CurveParameter] = {}
        for own, own_terms in terms.parameters.items():
            common = rows, cohort, clusters, stored, f"{name}_{own}", own_terms
            own_scale = Scale(sizes[own].centre, sizes[own].spread, measured)
            self.by_name[own] = predictor = CurveParameter(*common, first_effect, own_scale)
            predictor.rough = sizes[own]
            first_effect += len(predictor.effects)
        self.predictors = list(self.by_name.values())
        self.effects = np.concatenate([own.effects for own in self.predictors])
        self.parameters = [parameter for own in self.predictors for parameter in own.parameters]
        self._is_steady = all(own.is_steady for own in self.predictors)

    def _with_parts_named(self, tree: Tree) -> Tree:
        if not (names := set(columns_of(tree))):
            return tree
        if names <= self.terms.parameters.keys():
            return _named(tree, "constant", self._constants)
        if isinstance(tree, Call) and names & self.terms.parameters.keys():
            return tree.mapped(self._with_parts_named)
        return _named(Call("as.numeric", (tree,)), "input", self._inputs)

    def _value(self, parameters: Named, inputs: Named, stretch: Any = None) -> Any:
        """`stretch` says which of the parameters' values each column of the inputs has."""
        constants = {name: value_of(tree, parameters, {}) for name, tree in self._constants.items()}
        if stretch is not None:
            constants = {name: constant[stretch] for name, constant in constants.items()}
        return value_of(self._expression, {**constants, **inputs}, {})

    def _input_values(self, frame: pd.DataFrame) -> Arrays:
        if not len(frame):
            return dict.fromkeys(self._inputs, np.zeros(0))
        return {name: self._design.part(term, frame)[:, 0] for name, term in self._inputs.items()}

    def describe(self) -> dict[str, Any]:
        parameters = {name: own.describe() for name, own in self.by_name.items()}
        return {"inputs": self._design.describe(), "parameters": parameters}

    def __call__(self, values: Named, b: Any, data: Named, prefix: str = "") -> Any:
        """The trajectory as (node, row): a graph for graphs, and an array for arrays."""
        curve = self._evaluate(values, b, data, prefix)
        if prefix + "has_started" not in data:
            return curve
        new, old = (self._evaluate(values, b, data, prefix + which) for which in ("new_", "old_"))
        with np.errstate(all="ignore"):
            changed = new * (curve / old) if self._accrues_as_ratio else new + (curve - old)
        return np.where(data[prefix + "has_started"], changed, curve)

    def _evaluate(self, values: Named, b: Any, data: Named, prefix: str) -> Any:
        sums = linear_sums([values[parameter.name] for parameter in self.parameters], b, data, prefix)
        inputs = {name: data[prefix + name] for name in self._inputs}
        if self._is_steady:
            parameters = {name: sums[k] for k, name in enumerate(self.by_name)}
            return self._value(parameters, inputs, data[prefix + "stretch"])
        count = len(self.by_name)
        return self._value({name: sums[k::count] for k, name in enumerate(self.by_name)}, inputs)

    def arrays_at(self, at: SubjectTimes, nodes: int) -> Arrays:
        """`at` holds the same subjects once for each node."""
        frame = at.cohort.covariates(self.terms.columns, at.subject, at.time, at.held_at)
        return self._accrued(frame, at, nodes)

    def row_arrays(self, cohort: Cohort, rows: Table) -> Arrays:
        """For rows that hold their time and covariates, as one node."""
        time = rows.frame[cohort.time].to_numpy()
        return self._accrued(rows.frame, SubjectTimes(cohort, rows.subject, time, time), 1)

    def _accrued(self, frame: pd.DataFrame, at: SubjectTimes, nodes: int) -> Arrays:
        """Under a scenario, also the curves with and without it, over the time since it started."""
        cohort, subject, scenario = at.cohort, at.subject, at.cohort.scenario
        if scenario is None:
            return self._arrays(frame, at, nodes)
        start = scenario.start[subject]
        has_started = at.held_at >= start
        if has_started.all() and (start == scenario.since).all():
            return self._arrays(scenario.changed(frame, subject), at, nodes)
        early = frame.assign(**{cohort.time: scenario.since + np.maximum(at.time - start, 0)})
        arrays = self._arrays(frame, at, nodes) | {"has_started": has_started.reshape(nodes, -1)}
        arrays |= prefixed("new_", self._arrays(scenario.changed(early, subject), at, nodes))
        return arrays | prefixed("old_", self._arrays(early, at, nodes))

    def _arrays(self, frame: pd.DataFrame, at: SubjectTimes, nodes: int) -> Arrays:
        subject = at.subject[: len(frame) // nodes]
        arrays = {name: x.reshape(nodes, len(subject)) for name, x in self._input_values(frame).items()}
        if self._is_steady:  # then each subject's parameters serve all its rows and nodes
            subject, rows, arrays["stretch"] = np.unique(subject, return_index=True, return_inverse=True)
            frame, nodes = frame.iloc[rows], 1
        count = len(subject)
        designs = [own.rows_design(frame) for own in self.predictors]
        sizes = [sum(parameter.size for parameter in own.parameters) for own in self.predictors]
        firsts = np.cumsum([1, *sizes]).tolist()
        places = [
            own.columns(design[node * count : (node + 1) * count].T, first)
            for node in range(nodes)
            for own, design, first in zip(self.predictors, designs, firsts, strict=False)
        ]
        return arrays | stacked(places, self._clusters.membership(at.cohort, subject))

    def breaks(self, cohort: Cohort, last: float) -> Breaks:
        """Where its inputs or parameters jump or bend, up to `last` at least."""
        own = breaks_of(self._time_terms, self.terms.columns, cohort, last)
        return reduce(or_, (predictor.breaks(cohort, last) for predictor in self.predictors), own)

    def _rough(self, scores: Array) -> tuple[Arrays, Array]:
        """Rough values of the population's parameters, and b from its (subject, effect) scores."""
        values: Arrays = {}
        b = np.zeros((len(scores), self.effects[-1] + 1))
        for own in self.predictors:
            values |= {p.name: np.full(p.shape, float(p.positive)) for p in own.parameters}
            values[own.beta.name] = own.variation.beta
            root = np.linalg.cholesky(own.variation.covariance)
            b[:, own.effects] = scores[:, own.effects - self.effects[0]] @ root.T
        return values, b

    def rough_draws(self, cohort: Cohort) -> Iterator[tuple[Arrays, Array]]:
        """Each has the same effects for all subjects, so that their order cannot matter."""
        for scores in sobol(len(self.effects), ROUGH_DRAWS).nodes[..., 0]:
            yield self._rough(np.tile(scores, (len(cohort.end), 1)))

    def arbitrary_draw(self, cohort: Cohort) -> tuple[Arrays, Array]:
        rng = np.random.default_rng(self.effects[0])
        return self._rough(rng.normal(size=(len(cohort.end), len(self.effects))))


def _named(part: Tree, kind: str, parts: dict[str, Tree]) -> Name:
    """The name under which a part of a curve is among the `parts`, to which a new one is added."""
    names = {own: name for name, own in parts.items()}
    parts[name := names.get(part, f"{kind} {len(parts)}")] = part
    return Name(name, is_quoted=True)


def _is_multiple_of_exp(tree: Tree) -> bool:
    if isinstance(tree, Call) and tree.function in ("*", "/"):
        return _is_multiple_of_exp(tree.arguments[0])
    return is_call(tree, "exp", "np.exp")


def _saturating(tree: Tree) -> Tree:
    """With a limit on each exponent that can grow with the data, as `exp(grow) * t` can."""
    if not isinstance(tree, Call):
        return tree
    tree = tree.mapped(_saturating)
    has_input = any(name.startswith("input ") for name in columns_of(tree))
    if has_input and is_call(tree, "exp", "expm1", "np.exp", "np.expm1", "sinh", "cosh"):
        return tree.mapped(lambda exponent: Call("pmin", (exponent, Literal(MAX_EXPONENT))))
    return tree
