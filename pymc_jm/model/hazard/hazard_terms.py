"""What each alpha multiplies: products of functions of atoms, times a column of the event's design.

The functions here take NumPy arrays or PyTensor graphs.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pymc_jm.data.design import Design
from pymc_jm.errors import FormulaError
from pymc_jm.formulas.expressions import columns_of, evaluating, value_of
from pymc_jm.formulas.grammar import Call, Tree, is_call, walk
from pymc_jm.formulas.syntax import Association, EventFormula
from pymc_jm.ml.integration.quadrature import sobol
from pymc_jm.model.hazard.associations import RATES, Size, rough_size, typical_levels
from pymc_jm.model.longitudinal.predictors import LinearPredictor

MAX_BASES = 10
MAX_TERMS = 200
SAMPLE = 512
OF_COLUMNS = "bs", "cr", "cs", "cc", "ns", "poly", "center", "scale", "standardize", "C", "factor", "cut"


class Atom(NamedTuple):
    """A linear function of the parameters and effects: an association, or one column of b."""

    association: Any = None
    effect: int = -1


type Values = Mapping[Atom, Any]


class Factor(NamedTuple):
    label: str
    atoms: tuple[Atom, ...]
    function: Callable[[Values], Any] | None = None  # by default, its one atom

    def __call__(self, values: Values) -> Any:
        return self.function(values) if self.function else values[self.atoms[0]]


class Term(NamedTuple):
    label: str
    column: int
    factors: tuple[Factor, ...]

    @property
    def atoms(self) -> list[Atom]:
        return [atom for factor in self.factors for atom in factor.atoms]

    @property
    def is_linear(self) -> bool:
        return len(self.factors) == 1 and self.factors[0].function is None

    def __call__(self, values: Values) -> Any:
        return math.prod(factor(values) for factor in self.factors)


class Associations:
    """An event formula's atoms and terms, with their rough sizes.

    `rows` gives an association's design at the `times`, of which some are events'.

    Attributes
    ----------
    sources
        The predictor behind each atom that is an association.
    levels, sizes
        Each atom's typical value at each of the times, and its rough size.
    knots
        Of each spline of an association, and the centre of each polynomial.
    """

    def __init__(
        self,
        formula: EventFormula,
        design: Design,
        predictors: Mapping[str, LinearPredictor],
        frailties: Mapping[str, int],
        rows: Callable[[Association, LinearPredictor], np.ndarray],
        times: np.ndarray,
        is_event: np.ndarray,
        chosen: Mapping[str, Any],
    ) -> None:
        self.sources: dict[Atom, LinearPredictor] = {}
        self.sizes: dict[Atom, Size] = {}
        self.knots: dict[str, list[float]] = {}
        self._chosen = chosen
        factors = {
            label: list(self._factors(association, predictors, frailties))
            for label, association in formula.associations.items()
        }
        self.designs = {atom: rows(atom.association, source) for atom, source in self.sources.items()}
        for atom, source in self.sources.items():
            self.sizes[atom] = rough_size(source, self.designs[atom], is_event)
        rates = {
            a.association.label: self.sizes[a].mean for a in self.sources if a.association.kind in RATES
        }
        self._rates = chosen.get("rates", rates)
        self.levels = {atom: np.zeros(len(times)) for atom in self.sizes}
        for atom, source in self.sources.items():
            rate = self._rates.get(atom.association.label, 0.0)
            self.levels[atom] = typical_levels(atom.association, source, times, rate)
        self._sample = self._plausible_values(predictors.values())
        factors |= {
            label: self._transformed(label, call, factors) for label, call in formula.transforms.items()
        }
        self.covariates, self.terms = _sort_columns(design, factors)
        self._modifiers = design.matrix[:, [term.column for term in self.terms]]
        with np.errstate(all="ignore"):
            self._typical = np.array([term(self._sample) for term in self.terms]).reshape(-1, SAMPLE)
        for term, values in zip(self.terms, self._typical, strict=True):
            if not np.isfinite(values).all():
                raise FormulaError(
                    f"{term.label!r} is undefined at some plausible values. Transform the marker "
                    "itself, as in `log(y) ~ ...`."
                )

    def _plausible_values(self, predictors: Iterable[LinearPredictor]) -> dict[Atom, np.ndarray]:
        """Normal values of the atoms, at which nonlinear terms show their rough size.

        They are independent, but for one marker's own effects: far from the origin of time, an
        intercept and a slope are nearly collinear, and only their combination is small.
        """
        normal = dict(
            zip(self.sizes, sobol(max(len(self.sizes), 1), SAMPLE).nodes[..., 0].T, strict=False)
        )
        sample = {a: self.levels[a].mean() + self.sizes[a].spread * z for a, z in normal.items()}
        for predictor in predictors:
            atoms = [Atom(effect=effect) for effect in predictor.effects.tolist()]
            if atoms and atoms[0] in sample:
                root = np.linalg.cholesky(predictor.variation.covariance)
                sample |= zip(atoms, root @ [normal[atom] for atom in atoms], strict=True)
        return sample

    def _factors(
        self,
        association: Association,
        predictors: Mapping[str, LinearPredictor],
        frailties: Mapping[str, int],
    ) -> Iterator[Factor]:
        label, kind, name = association.label, association.kind, association.marker

        def effect(label: str, index: int, spread: float) -> Factor:
            self.sizes[atom := Atom(effect=index)] = Size(0.0, spread, spread)
            return Factor(label, (atom,))

        if kind == "frailty":
            if name not in frailties:
                raise FormulaError(f"For {label}, add `(1 | id)` to the formula of {name!r}.")
            yield effect(label, frailties[name], 1.0)
        elif kind == "shared":
            own = predictors[name]
            labels = [f"{label}[{term}]" for term in own.random_labels]
            yield from map(
                effect, labels, own.effects.tolist(), np.diagonal(own.variation.covariance) ** 0.5
            )
        elif (source := predictors.get(f"{name}_log_sigma" if kind == "sd" else name)) is None:
            raise FormulaError(f"For {label}, give {name!r} a formula such as `sigma='~ (1 | id)'`.")
        else:
            self.sources[atom := Atom(association)] = source
            yield Factor(label, (atom,), (lambda values: np.exp(values[atom])) if kind == "sd" else None)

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
        atoms = tuple(atom for factor in inputs.values() for atom in factor.atoms)

        def function(values: Values) -> Any:
            return 1.0 * value_of(inner, {name: factor(values) for name, factor in inputs.items()}, {})

        with evaluating(label):
            sample = function(self._sample) + np.zeros_like(self._sample[atoms[0]])
            if basis is None:
                return [Factor(label, atoms, function)]
            chosen = self._chosen.get("association knots", {}).get(label)
            options = [value_of(option, {}, {}) for option in basis.arguments[1:]]
            named = {name: value_of(option, {}, {}) for name, option in basis.keywords}
            self.knots[label], bases = BASES[basis.function](sample, chosen, *options, **named)
        return [
            Factor(f"{label}[{k}]", atoms, partial(lambda base, values: base(function(values)), base))
            for k, base in enumerate(bases, start=1)
        ]

    @property
    def term_levels(self) -> np.ndarray:
        """Each term's typical value at each row of the design."""
        levels = self._modifiers.copy()
        for column, term, typical in zip(levels.T, self.terms, self._typical, strict=True):
            column *= self.levels[term.atoms[0]] if term.is_linear else typical.mean()
        return levels

    @property
    def covariance(self) -> np.ndarray:
        """Of the terms, roughly, between subjects at one time."""
        if "association covariance" in self._chosen:
            return np.array(self._chosen["association covariance"])
        shares = {atom: size.between / size.spread for atom, size in self.sizes.items()}
        narrowing = np.array([math.prod(map(shares.__getitem__, set(t.atoms))) for t in self.terms])
        among = np.atleast_2d(np.cov(narrowing[:, None] * self._typical, bias=True))
        among[np.abs(among) < 1e-12 * np.sqrt(np.outer(np.diagonal(among), np.diagonal(among)))] = 0
        return among * (self._modifiers.T @ self._modifiers) / len(self._modifiers)

    @property
    def choices(self) -> dict[str, Any]:
        if not self.terms:
            return {}
        covariance = self.covariance.tolist()
        return {
            "association knots": self.knots,
            "rates": self._rates,
            "association covariance": covariance,
        }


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
