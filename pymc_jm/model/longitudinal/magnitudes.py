"""The rough size of a curve's parameters, by dimensional analysis of its expression.

The curve is as large as the measurements, the terms of a sum are as large as each other, and what `exp`
or any such function takes is about 1. In the logs of the sizes, those are linear equations. Their
solution changes with the units as the parameters do, and involves no fit.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from pymc_jm.formulas.expressions import columns_of, value_of
from pymc_jm.formulas.grammar import Call, Name, Tree, is_call
from pymc_jm.formulas.syntax import summands

type Form = np.ndarray | None  # a log size: each parameter's coefficient, then a constant. Or unknown
type Evaluate = Callable[[Tree], np.ndarray]

BASES = {"exp": np.e, "expm1": np.e, "exp2": 2, "exp10": 10}
ALIKE = "+", "-", "pmax", "pmin", "maximum", "minimum", "clip", "abs", "I"
CUTS = "pmin", "pmax", "clip", "np.minimum", "np.maximum"
COMPARISONS = "<", ">", "<=", ">=", "==", "!=", "between"
POWERS = {"sqrt": 0.5, "square": 2}
SPREAD = 0.5  # of a parameter between subjects, as a share of its size
CENTRES = np.outer([1, -1], [1, 0.3, 0.1, 0.03, 0.01]).ravel()  # shares of its size, if it has a sign
STARTS = 1, 0.5, -0.5  # of those shares, for least squares
RIDGE = 1e-3  # holds a parameter of which the pooled measurements say nothing


class Magnitude(NamedTuple):
    log_size: float
    is_known: bool  # or else the equations leave it open
    per_log: float | None  # if the parameter is itself a log or a logit, its change per unit of that


def magnitudes(
    curve: Tree, parameters: Sequence[str], evaluate: Evaluate, measured: np.ndarray
) -> dict[str, Magnitude]:
    """`evaluate` gives the values, at the visits, of an expression that holds no parameter."""
    analysis = _Analysis(parameters, evaluate)
    if isinstance(curve, Call) and is_call(curve, "log", "np.log") and len(curve.children) == 1:
        analysis.equate(analysis.size(curve.arguments[0]), analysis.constant(np.exp(measured.mean())))
    else:
        analysis.equate(analysis.size(curve), analysis.constant(np.sqrt((measured**2).mean())))
    equations = np.array(analysis.equations)
    inverse = np.linalg.pinv(equations[:, :-1])
    is_known = np.isclose(np.diagonal(inverse @ equations[:, :-1]), 1)
    found = zip(parameters, (-inverse @ equations[:, -1]).tolist(), is_known.tolist(), strict=True)
    return {name: Magnitude(size, known, analysis.per_log.get(name)) for name, size, known in found}


class Rough(NamedTuple):
    centre: float  # of a parameter's prior
    value: float  # at which the sizes of associations are judged
    prior_unit: float
    spread: float  # between subjects
    is_known: bool


def rough_values(
    sizes: Mapping[str, Magnitude], curve: Callable[[Mapping[str, float]], np.ndarray], y: np.ndarray
) -> dict[str, Rough]:
    """A log stands at its size. Any other parameter needs a sign, and may be far below its size.

    Least squares on the pooled measurements gives both. Its prior takes only the nearest of `CENTRES`.
    """
    units = {name: own.per_log or float(np.exp(own.log_size)) for name, own in sizes.items()}
    logs = {name: own.per_log * own.log_size for name, own in sizes.items() if own.per_log}
    signed = [name for name in sizes if name not in logs]

    def values(shares: np.ndarray) -> dict[str, float]:
        return logs | {name: float(units[name] * x) for name, x in zip(signed, shares, strict=True)}

    def misfit(shares: np.ndarray) -> np.ndarray:
        return np.r_[(curve(values(shares)) - y) / (y.std() * np.sqrt(len(y))), RIDGE * (shares - 1)]

    shares = np.ones(len(signed))
    spreads = {name: SPREAD * unit for name, unit in units.items()}
    starts = [start * shares for start in STARTS if signed and np.isfinite(misfit(start * shares)).all()]
    if fits := [least_squares(misfit, start, max_nfev=100) for start in starts]:
        fit = min(fits, key=lambda fit: round(fit.cost, 6))
        shares = fit.x.round(4)  # so that the order of the rows cannot matter
        # Subjects differ by no more than the measurements do.
        for name, slope in zip(signed, np.linalg.norm(fit.jac, axis=0), strict=True):
            spreads[name] = float(f"{min(SPREAD, 1 / slope):.2g}") * units[name]
    centres = values(CENTRES[np.abs(shares[:, None] - CENTRES).argmin(axis=1)])
    if not np.isfinite(curve(centres)).all():
        listing = ", ".join(f"{name} = {centre:.3g}" for name, centre in centres.items())
        raise ValueError(
            f"it is undefined at some visits when {listing}. Write a parameter that must be positive as "
            "`exp(name)`, and one between 0 and 1 as `expit(name)`."
        )
    return {
        name: Rough(centres[name], value, SPREAD * units[name], spreads[name], sizes[name].is_known)
        for name, value in values(shares).items()
    }


def _is_negation(call: Call) -> bool:
    return call.function == "-" and len(call.arguments) == 1


class _Analysis:
    def __init__(self, parameters: Sequence[str], evaluate: Evaluate) -> None:
        self._evaluate = evaluate
        *rows, self._one = np.eye(len(parameters) + 1)
        self._unknowns = dict(zip(parameters, rows, strict=True))
        self._unit = 0 * self._one
        self.equations = [self._unit]
        self.per_log: dict[str, float] = {}

    def constant(self, values: np.ndarray | float) -> Form:
        """Most values are smaller, so that a curve of this size is tame over most of the data."""
        sizes = np.abs(values)[(values != 0) & np.isfinite(values)]
        return np.log(np.quantile(sizes, 0.9)) * self._one if sizes.size else None

    def equate(self, *forms: Form) -> Form:
        known = [form for form in forms if form is not None]
        self.equations += [form - known[0] for form in known[1:]]
        return known[0] if known else None

    def size(self, tree: Tree) -> Form:
        if not columns_of(tree):
            return self.constant(np.asarray(value_of(tree, {}, {}), float))
        if not self._unknowns.keys() & set(columns_of(tree)):
            # Little may be left of a column, as of time in `pmin(t, 0)`, yet its scale is the same.
            if isinstance(tree, Call) and (tree.function in CUTS or _is_negation(tree)):
                return self.size(next(part for part in tree.children if columns_of(part)))
            return self.constant(self._evaluate(tree))
        if not isinstance(tree, Call):
            return self._unknowns[columns_of(tree)[0]]
        function, parts = tree.function.removeprefix("np.").lstrip("."), tree.children
        if function in BASES:
            return self._exponential(parts[0], np.log(BASES[function]))
        if function in ("expit", "plogis"):
            self.equate(self._exponential(parts[0], 1), self._unit)
            return self._unit
        if function in ("**", "power"):
            return self._power(*parts)
        if function in ("ifelse", "where"):
            self.size(parts[0])
            return self.equate(*map(self.size, parts[1:]))
        return self._combined(function, [self.size(part) for part in parts])

    def _combined(self, function: str, sizes: list[Form]) -> Form:
        if function in ALIKE:
            return self.equate(*sizes)
        if function in COMPARISONS:
            self.equate(*sizes)
        elif function in ("*", "/", *POWERS):
            if sizes[0] is None or sizes[-1] is None:
                return None
            if function in POWERS:
                return POWERS[function] * sizes[0]
            return sizes[0] + sizes[1] if function == "*" else sizes[0] - sizes[1]
        elif function in ("log", "log2", "log10"):  # any unit of its argument only shifts it
            return None
        else:
            self.equate(self._unit, *sizes)
        return self._unit

    def _exponential(self, exponent: Tree, log_base: float) -> Form:
        """A parameter that is a term of an exponent is the log of a size."""
        total = self._unit
        for sign, term in summands(exponent):
            if isinstance(term, Name) and term.name in self._unknowns:
                self.per_log[term.name] = 1 / log_base
                total = total + (1 if sign == "+" else -1) * self._unknowns[term.name]
            elif self._unknowns.keys() & set(columns_of(term)):
                self.equate(self.size(term), self._unit)
        return total

    def _power(self, base: Tree, exponent: Tree) -> Form:
        if not columns_of(base):
            return self._exponential(exponent, np.log(value_of(base, {}, {})))
        size = self.size(base)
        if columns_of(exponent):
            self.equate(self.size(exponent), self._unit)
            return size
        return None if size is None else value_of(exponent, {}, {}) * size
