"""What each alpha multiplies: products of functions of features, times a column of the event's design.

The functions here take NumPy arrays or PyTensor graphs.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pymc_jm.data.cohort import SubjectTimes
from pymc_jm.data.design import Design
from pymc_jm.errors import FormulaError
from pymc_jm.formulas.expressions import columns_of, evaluating, value_of
from pymc_jm.formulas.grammar import Call, Tree, is_call, walk
from pymc_jm.formulas.syntax import EventFormula
from pymc_jm.ml.integration.quadrature import sobol
from pymc_jm.model.hazard import associations as kinds
from pymc_jm.model.hazard.associations import ASSOCIATIONS, Factor, Feature, Links, Values

MAX_BASES = 10
MAX_TERMS = 200
SAMPLE = 512
OF_COLUMNS = "bs", "cr", "cs", "cc", "ns", "poly", "center", "scale", "standardize", "C", "factor", "cut"


class Term(NamedTuple):
    label: str
    column: int
    factors: tuple[Factor, ...]

    @property
    def features(self) -> list[Feature]:
        return [feature for factor in self.factors for feature in factor.features]

    @property
    def is_linear(self) -> bool:
        return len(self.factors) == 1 and self.factors[0].function is None and self.features[0].is_linear

    def __call__(self, values: Values) -> Any:
        return math.prod(factor(values) for factor in self.factors)


class Associations:
    """An event formula's features and terms, with their rough sizes at some times, `at`.

    Attributes
    ----------
    of_trajectories, effects
        The features of those two sorts, the second by column of b.
    designs, levels, sizes
        Each feature's design, if it is linear, and typical value at each of the times; and its size.
    knots
        Of each spline of an association, and the centre of each polynomial.
    """

    def __init__(
        self,
        formula: EventFormula,
        design: Design,
        links: Links,
        at: SubjectTimes,
        is_event: np.ndarray,
        chosen: Mapping[str, Any],
    ) -> None:
        self.knots: dict[str, list[float]] = {}
        self._chosen = chosen
        self._markers = links.markers.values()
        factors = {
            label: ASSOCIATIONS[association.kind].factors(association, links)
            for label, association in formula.associations.items()
        }
        features = [factor.features[0] for own in factors.values() for factor in own]
        self.effects = {f.index: f for f in features if isinstance(f, kinds.RandomEffect)}
        self.of_trajectories = [f for f in features if isinstance(f, kinds.Functional)]
        features = [*self.effects.values(), *self.of_trajectories]
        self.designs: dict[Feature, np.ndarray] = {f: f.design(at) for f in features if f.is_linear}
        self._at, self._of_curves = at, [f for f in self.of_trajectories if not f.is_linear]
        self._sample: dict[Feature, np.ndarray] = dict.fromkeys(features, np.zeros(0))
        if not links.cohort.is_outline:  # which has no rows, and needs no priors
            self._size_up(at, is_event)
        for label, call in formula.transforms.items():
            factors[label] = self._transformed(label, call, factors)
        self.covariates, self.terms = _sort_columns(design, factors)
        self._modifiers = design.matrix[:, [term.column for term in self.terms]]
        if not links.cohort.is_outline:
            self._find_typical()

    def _size_up(self, at: SubjectTimes, is_event: np.ndarray) -> None:
        self.sizes = {f: f.rough_size(rows, is_event) for f, rows in self.designs.items()}
        self.sizes |= {f: f.sampled_size(at.take(is_event)) for f in self._of_curves}
        features = list(self.sizes)
        rates = {f.association.label: self.sizes[f].mean for f in features if isinstance(f, kinds.Rate)}
        self._rates = self._chosen.get("rates", rates)
        self.levels = {f: f.levels(at.time, self._rates) for f in features}
        self._sample = self._plausible_values()

    def _find_typical(self) -> None:
        with np.errstate(all="ignore"):
            self._typical = np.array([term(self._sample) for term in self.terms]).reshape(-1, SAMPLE)
        for term, values in zip(self.terms, self._typical, strict=True):
            if not np.isfinite(values).all():
                raise FormulaError(
                    f"{term.label!r} is undefined at some plausible values. Transform the marker "
                    "itself, as in `log(y) ~ ...`."
                )

    def _from_scores(self, scores: Values) -> dict[Feature, np.ndarray]:
        return {f: self.sizes[f].at_scores(self.levels[f].mean(), z) for f, z in scores.items()}

    def _plausible_values(self) -> dict[Feature, np.ndarray]:
        """Normal values of the features, at which nonlinear terms show their rough size.

        They are independent, but for one marker's own effects: far from the origin of time, an
        intercept and a slope are nearly collinear, and only their combination is small.
        """
        nodes = sobol(max(len(self.sizes), 1), SAMPLE).nodes[..., 0].T
        normal = dict(zip(self.sizes, nodes, strict=False))
        sample = self._from_scores(normal)
        for own in (predictor for marker in self._markers for predictor in marker.mean.predictors):
            if shared := [self.effects[k] for k in own.effects.tolist() if k in self.effects]:
                root = np.linalg.cholesky(own.variation.covariance)
                sample |= zip(shared, root @ [normal[f] for f in shared], strict=True)
        return sample

    def arbitrary_terms(self, subject: np.ndarray) -> np.ndarray:
        """Each term at each row of the design, for one arbitrary choice of beta and b."""
        rng = np.random.default_rng(0)
        count = subject.max() + 1
        b = {index: rng.normal(size=count)[subject] for index in self.effects}
        coefficients = {}
        linear = [feature for feature in self.of_trajectories if feature.is_linear]
        for own in dict.fromkeys(feature.trajectory for feature in linear):
            fixed = own.x.shape[1]
            unit = np.sqrt((own.matrix**2).mean(axis=0))
            coefficients[own] = drawn = rng.normal(size=(count, len(unit)))[subject] / unit
            drawn[:, :fixed] = drawn[0, :fixed]
            b |= zip(own.effects.tolist(), drawn[:, fixed:].T, strict=False)
        values: dict[Feature, np.ndarray] = {f: b[index] for index, f in self.effects.items()}
        for feature in linear:
            values[feature] = (self.designs[feature] * coefficients[feature.trajectory]).sum(axis=1)
        for feature in self._of_curves:
            rough, effects = feature.trajectory.arbitrary_draw(self._at.cohort)
            with np.errstate(all="ignore"):
                values[feature] = np.nan_to_num(feature(rough, effects, feature.early(self._at))[0])
        plausible = self._from_scores({f: (x - x.mean()) / (x.std() or 1) for f, x in values.items()})
        with np.errstate(all="ignore"):
            terms = [term(values if term.is_linear else plausible) for term in self.terms]
            return np.nan_to_num(np.transpose(terms) * self._modifiers)

    def _transformed(
        self, label: str, call: Tree, known: Mapping[str, Sequence[Factor]]
    ) -> list[Factor]:
        basis = call if isinstance(call, Call) and call.function in BASES and call.arguments else None
        inner = basis.arguments[0] if basis else call
        if any(is_call(node, *OF_COLUMNS) for node in walk(inner)):
            raise FormulaError(
                f"In {label!r}, an association takes functions of numbers, and an outermost ns or poly."
            )
        names = columns_of(inner)
        if strangers := [name for name in names if len(known.get(name, ())) != 1]:
            raise FormulaError(
                f"In {label!r}, {strangers} cannot be inside a function: only single associations can. "
                "Multiply by a covariate outside it, with `:`."
            )
        inputs = {name: known[name][0] for name in names}
        features = tuple(f for factor in inputs.values() for f in factor.features)

        def function(values: Values) -> Any:
            return 1.0 * value_of(inner, {name: factor(values) for name, factor in inputs.items()}, {})

        with evaluating(label):
            sample = function(self._sample) + np.zeros_like(self._sample[features[0]])
            if basis is None:
                return [Factor(label, features, function)]
            chosen = self._chosen.get("association knots", {}).get(label)
            options = [value_of(option, {}, {}) for option in basis.arguments[1:]]
            named = {name: value_of(option, {}, {}) for name, option in basis.keywords}
            self.knots[label], bases = BASES[basis.function](sample, chosen, *options, **named)
        composed = [partial(lambda base, values: base(function(values)), base) for base in bases]
        return [Factor(f"{label}[{k}]", features, own) for k, own in enumerate(composed, start=1)]

    @property
    def term_levels(self) -> np.ndarray:
        """Each term's typical value at each row of the design."""
        levels = self._modifiers.copy()
        for column, term, typical in zip(levels.T, self.terms, self._typical, strict=True):
            column *= self.levels[term.features[0]] if term.is_linear else typical.mean()
        return levels

    @property
    def covariance(self) -> np.ndarray:
        """Of the terms, roughly, between subjects at one time."""
        if "association covariance" in self._chosen:
            return np.array(self._chosen["association covariance"])
        shares = {f: size.between / size.spread for f, size in self.sizes.items()}
        narrowing = np.array([math.prod(shares[f] for f in set(t.features)) for t in self.terms])
        among = np.atleast_2d(np.cov(narrowing[:, None] * self._typical, bias=True))
        among[np.abs(among) < 1e-12 * np.sqrt(np.outer(np.diagonal(among), np.diagonal(among)))] = 0
        return among * (self._modifiers.T @ self._modifiers) / len(self._modifiers)

    @property
    def choices(self) -> dict[str, Any]:
        if not self.terms:
            return {}
        own = {"association knots": self.knots, "rates": self._rates}
        return own | {"association covariance": self.covariance.tolist()}


def _sort_columns(
    design: Design, factors: Mapping[str, Sequence[Factor]]
) -> tuple[list[int], list[Term]]:
    """Tell the design's covariates from its associations."""
    covariates: list[int] = []
    terms: list[Term] = []
    for term, columns in design.spec.term_indices.items():
        names = [factor.expr for factor in term.factors]
        if not (found := [name for name in names if name in factors]):
            covariates += columns if names != ["1"] else []
            continue
        for j, *chosen in itertools.product(columns, *(factors[name] for name in found)):
            label = f":{design.labels[j]}:"
            for name, factor in zip(found, chosen, strict=True):
                label = label.replace(f":{name}:", f":{factor.label}:")
            terms.append(Term(label[1:-1], j, tuple(chosen)))
            if len(terms) > MAX_TERMS:
                raise FormulaError(f"An event can have at most {MAX_TERMS} association terms.")
    return covariates, terms


def _count(count: int, name: str) -> int:
    if count not in range(1, MAX_BASES + 1):
        raise ValueError(f"`{name}` must be 1 to {MAX_BASES}.")
    return count


def _polynomial(
    sample: np.ndarray, chosen: list[float] | None, degree: int
) -> tuple[list[float], list[Callable]]:
    (centre,) = chosen or [float(sample.mean())]
    powers = range(1, _count(degree, "degree") + 1)
    return [centre], [partial(lambda power, x: (x - centre) ** power, power) for power in powers]


def _spline(
    sample: np.ndarray, chosen: list[float] | None, df: int = 0, knots: list[float] | None = None
) -> tuple[list[float], list[Callable]]:
    """A restricted cubic spline in Harrell's basis: x itself, and a column for each inner knot."""
    if knots is not None:
        knots = [float(knot) for knot in knots]
        if not (2 <= len(knots) <= MAX_BASES + 1 and (np.diff(knots) > 0).all()):
            raise ValueError(f"`knots` must be 2 to {MAX_BASES + 1} increasing values.")
    else:
        shares = np.linspace(0.05, 0.95, _count(df, "df") + 1)
        knots = chosen or np.quantile(sample, shares).tolist()
    *_, near, last = knots

    def column(knot: float, x: Any) -> Any:
        own, after_near, after_last = (((x - k + abs(x - k)) / 2) ** 3 for k in (knot, near, last))
        straightening = (after_last * (near - knot) - after_near * (last - knot)) / (last - near)
        return (own + straightening) / (last - knots[0]) ** 2

    return knots, [lambda x: x, *(partial(column, knot) for knot in knots[:-2])]


BASES: dict[str, Callable] = {"ns": _spline, "poly": _polynomial}
