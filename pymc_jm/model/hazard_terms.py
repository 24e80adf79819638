"""What each alpha multiplies: products of functions of atoms, times a column of the event's design.

The functions here use only operations that NumPy arrays and PyTensor graphs both have.
"""

import ast
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pymc_jm.density.quadrature import sobol
from pymc_jm.errors import FormulaError
from pymc_jm.model.associations import rough_size
from pymc_jm.model.design import Design, evaluating
from pymc_jm.model.predictors import LinearPredictor
from pymc_jm.model.syntax import Association, EventFormula, arguments, column_names

MAX_BASES = 10
MAX_TERMS = 200
FUNCTIONS: dict[str, Any] = {
    "I": lambda x: x,
    "abs": abs,
    "exp": np.exp,
    "expit": lambda x: (1 + np.tanh(x / 2)) / 2,
    "log": np.log,
    "sqrt": np.sqrt,
}


class Atom(NamedTuple):
    """A linear function of the parameters and effects: an association, or one column of b."""

    association: Association | None = None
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
    """An event formula's atoms and terms, with rough sizes from the raw measurements.

    Attributes
    ----------
    sources
        The predictor behind each atom that is an association.
    levels, spreads
        Each atom's typical value at each of the times, and its typical spread.
    knots
        Of each spline of an association, and the centre of each polynomial.
    """

    def __init__(
        self,
        formula: EventFormula,
        design: Design,
        predictors: Mapping[str, LinearPredictor],
        frailties: Mapping[str, int],
        times: np.ndarray,
    ) -> None:
        self.sources: dict[Atom, LinearPredictor] = {}
        self.levels: dict[Atom, np.ndarray] = {}
        self.spreads: dict[Atom, float] = {}
        self.knots: dict[str, list[float]] = {}
        factors = {
            label: list(self._factors(association, predictors, frailties, times))
            for label, association in formula.associations.items()
        }
        # Independent normal values of the atoms, at which nonlinear terms show their rough size.
        normal = sobol(max(len(self.spreads), 1), 512).nodes[..., 0].T
        self._sample = {
            a: self.levels[a].mean() + s * z
            for (a, s), z in zip(self.spreads.items(), normal, strict=False)
        }
        factors |= {
            label: self._transformed(label, call, factors) for label, call in formula.transforms.items()
        }
        self.covariates, self.terms = _sort_columns(design, factors)
        self._modifiers = design.matrix[:, [term.column for term in self.terms]]
        with np.errstate(all="ignore"):
            self._typical = np.array([term(self._sample) for term in self.terms]).reshape(
                -1, normal.shape[1]
            )
        for term, values in zip(self.terms, self._typical, strict=True):
            if not np.isfinite(values).all():
                raise FormulaError(
                    f"{term.label!r} is undefined at some plausible values. Transform the marker "
                    "itself, as in `log(y) ~ ...`."
                )

    def _factors(
        self,
        association: Association,
        predictors: Mapping[str, LinearPredictor],
        frailties: Mapping[str, int],
        times: np.ndarray,
    ) -> Iterator[Factor]:
        label, kind, name = association.label, association.kind, association.marker

        def effect(label: str, index: int, spread: float) -> Factor:
            self.levels[atom := Atom(effect=index)], self.spreads[atom] = np.zeros(len(times)), spread
            return Factor(label, (atom,))

        if kind == "frailty":
            if name not in frailties:
                raise FormulaError(f"For {label}, add `(1 | id)` to the formula of {name!r}.")
            yield effect(label, frailties[name], 1.0)
        elif kind == "shared":
            own = predictors[name]
            labels = [f"{label}[{term}]" for term in own.random_labels]
            yield from map(effect, labels, own.effects.tolist(), own.effect_spreads)
        elif (source := predictors.get(f"{name}_log_sigma" if kind == "sd" else name)) is None:
            raise FormulaError(f"For {label}, give {name!r} a formula such as `sigma='~ (1 | id)'`.")
        else:
            self.sources[atom := Atom(association)] = source
            self.levels[atom], self.spreads[atom] = rough_size(association, source, times)
            yield Factor(label, (atom,), (lambda values: np.exp(values[atom])) if kind == "sd" else None)

    def _transformed(self, label: str, call: str, known: Mapping[str, Sequence[Factor]]) -> list[Factor]:
        basis = call.partition("(")[0].strip()
        inner, *options = (basis in ("ns", "poly") and arguments(call, basis)) or [call]
        names = column_names(inner)
        if strangers := [name for name in names if len(known.get(name, ())) != 1]:
            raise FormulaError(
                f"In {label!r}, {strangers} cannot be inside a function: only single associations can. "
                "Multiply by a covariate outside it, with `:`."
            )
        inputs = {f"_{k}": known[name][0] for k, name in enumerate(names)}
        atoms = tuple(atom for factor in inputs.values() for atom in factor.atoms)
        with evaluating(f"{label}, which may use {[*FUNCTIONS]}, and outermost ns or poly"):
            code = compile(
                re.sub("`(.*?)`", lambda name: f"_{names.index(name[1])}", inner), label, "eval"
            )

            def function(values: Values) -> Any:
                return eval(
                    code, {"__builtins__": {}} | FUNCTIONS, {k: f(values) for k, f in inputs.items()}
                )

            sample = function(self._sample) + np.zeros_like(self._sample[atoms[0]])
            if inner is call:
                return [Factor(label, atoms, function)]
            self.knots[label], bases = (_spline if basis == "ns" else _polynomial)(sample, *options)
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
        """Of the terms, roughly, as the atoms vary."""
        among = np.atleast_2d(np.cov(self._typical, bias=True))
        among[np.abs(among) < 1e-12 * np.sqrt(np.outer(np.diagonal(among), np.diagonal(among)))] = 0
        return among * (self._modifiers.T @ self._modifiers) / len(self._modifiers)


def _sort_columns(
    design: Design, factors: Mapping[str, Sequence[Factor]]
) -> tuple[list[int], list[Term]]:
    """Tell the design's covariates from its associations."""
    covariates: list[int] = []
    terms: list[Term] = []
    for term, columns in design.spec.term_indices.items():
        names = [factor.expr for factor in term.factors]
        if any(set(column_names(name)) & factors.keys() for name in names if name not in factors):
            raise FormulaError(
                f"Write {str(term).replace('`', '')!r} with `I(...)` around the association."
            )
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


def _count(option: str, name: str) -> int:
    if not 1 <= (count := int(re.sub(rf"^{name}\s*=", "", option))) <= MAX_BASES:
        raise ValueError(f"`{name}` must be 1 to {MAX_BASES}.")
    return count


def _polynomial(sample: np.ndarray, degree: str) -> tuple[list[float], list[Callable]]:
    centre = float(sample.mean())
    powers = range(1, _count(degree, "degree") + 1)
    return [centre], [partial(lambda power, x: (x - centre) ** power, power) for power in powers]


def _spline(sample: np.ndarray, option: str) -> tuple[list[float], list[Callable]]:
    """A restricted cubic spline in Harrell's basis: x itself, and a column for each inner knot."""
    if re.match(r"knots\s*=", option):
        knots = [float(knot) for knot in ast.literal_eval(option.partition("=")[2].strip())]
        if not (2 <= len(knots) <= MAX_BASES + 1 and (np.diff(knots) > 0).all()):
            raise ValueError(f"`knots` must be 2 to {MAX_BASES + 1} increasing values.")
    else:
        knots = np.quantile(sample, np.linspace(0.05, 0.95, _count(option, "df") + 1)).tolist()
    *_, near, last = knots

    def column(knot: float, x: Any) -> Any:
        own, after_near, after_last = (((x - k + abs(x - k)) / 2) ** 3 for k in (knot, near, last))
        straightening = (after_last * (near - knot) - after_near * (last - knot)) / (last - near)
        return (own + straightening) / (last - knots[0]) ** 2

    return knots, [lambda x: x, *(partial(column, knot) for knot in knots[:-2])]
