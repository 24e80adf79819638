"""Design matrices by formulaic's algebra of terms, frozen so that new rows get the same columns."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from formulaic import Formula, ModelSpec
from formulaic.parser.types import Factor

from pymc_jm.data.tables import Table
from pymc_jm.errors import DataError, FormulaError
from pymc_jm.formulas.expressions import State, column_names, columns_of, evaluating, names_in, value_of
from pymc_jm.formulas.grammar import Call, Literal, Name, Tree, is_call, label, parse, walk
from pymc_jm.formulas.syntax import added, factors_in, is_algebra, summands

MAX_COLUMNS = 500
CACHED_VALUES = 100_000


class Design:
    """The right side of a formula, with the levels, knots and scalings of the rows it first saw.

    `reach` holds further rows that B-splines' boundary knots must cover, and `splines` any
    natural splines' bases that are already chosen. For an outline, which has no rows to learn from,
    `splines` holds all that the design had `frozen`, under its `key`.
    """

    def __init__(
        self, terms: str, rows: Table, splines: Mapping[str, dict], reach: pd.DataFrame | None = None
    ) -> None:
        self.terms, self.key = terms, f"~ {terms}"
        frozen = splines.get(self.key)
        self._columns = column_names(terms)
        tree = parse(terms)
        self.factors = {label(factor): factor for factor in factors_in(tree)}
        frame = rows.frame[self._columns].copy()
        for name, column in frame.select_dtypes("category").items():
            frame[name] = column.cat.remove_unused_categories()
        with evaluating(terms):
            self.state: State = (
                frozen["state"] if frozen else self._boundaries(frame, reach) | dict(splines)
            )
            values = self._values(frame, self.state)
            formula = Formula(added((sign, _by_label(term)) for sign, term in summands(tree)))
            spec = ModelSpec(formula=formula, output="pandas", na_action="ignore")
            if frozen:
                for name, levels in frozen["levels"].items():
                    spec.encoder_state[name] = Factor.Kind.CATEGORICAL, {"categories": levels}
            else:
                self._refuse_oversized(formula, values)
            fitted = spec.get_model_matrix(_no_columns(frame), context=values)
        self.spec = fitted.model_spec
        self.matrix = np.asarray(fitted, dtype=float)
        self.labels = list(self.spec.column_names)
        if not 0 < len(self.labels) <= MAX_COLUMNS:
            raise FormulaError(f"`{terms}` gives {len(self.labels)} columns; 1 to {MAX_COLUMNS} work.")
        for name, column in zip(self.labels, self.matrix.T, strict=True):
            rows.numbers(column, name)

    def _values(self, frame: pd.DataFrame, state: State) -> dict[str, Any]:
        names = names_in(frame, self._columns)
        values = {name: value_of(factor, names, state) for name, factor in self.factors.items()}
        for name, value in values.items():
            if isinstance(value, list) or not (isinstance(value, dict) or np.ndim(value)):
                raise ValueError(f"{name} is a constant, not a term.")
            if isinstance(value, pd.Series) and value.isna().any():
                raise DataError(f"`{name}` is missing in {value.isna().sum()} rows. Give them a level.")
        return values

    def _boundaries(self, frame: pd.DataFrame, reach: pd.DataFrame | None) -> State:
        state: State = {}
        if reach is not None and any(is_call(node, "bs") for node in walk(parse(self.terms))):
            self._values(pd.concat([frame, reach[self._columns]], ignore_index=True), state)
        splines = [call for call in state if call.startswith("bs(")]
        return {s: {end: state[s][end] for end in ("lower_bound", "upper_bound")} for s in splines}

    def _refuse_oversized(self, formula: Any, values: Mapping[str, Any]) -> None:
        """Before the matrix is made, as that could take all the memory."""
        widths = {}
        for name, value in values.items():
            if isinstance(labels := getattr(value, "__wrapped__", value), pd.Series):
                if not 1 < (levels := labels.nunique()) <= MAX_COLUMNS:
                    raise DataError(
                        f"Factor {name!r} has {levels} level(s) in the rows that `{self.terms}` uses, "
                        f"but needs 2 to {MAX_COLUMNS}. Remove it from the formula, or recode it."
                    )
                widths[name] = levels - 1
        least = sum(math.prod(widths.get(f.expr, 1) for f in term.factors) for term in formula)
        if least > MAX_COLUMNS:
            raise FormulaError(f"`{self.terms}` gives {least} columns or more; 1 to {MAX_COLUMNS} work.")

    def __call__(self, frame: pd.DataFrame) -> np.ndarray:
        if not len(frame):
            return np.zeros((0, len(self.labels)))
        with evaluating(self.terms):
            values = self._values(frame, self.state)
            matrix = np.asarray(self.spec.get_model_matrix(_no_columns(frame), context=values), float)
        if not np.isfinite(matrix).all():
            raise FormulaError(
                f"`{self.terms}` is infinite or undefined at some times from 0 to the end of follow-up, "
                "where the hazard needs it. Change the transformation, as in log(t + 1)."
            )
        return matrix

    def part(self, tree: Tree, frame: pd.DataFrame) -> np.ndarray:
        """The columns of an expression within the formula; for labels, one of their codes."""
        with evaluating(label(tree)):
            values = value_of(tree, names_in(frame, columns_of(tree)), self.state)
        values = getattr(values, "__wrapped__", values)
        if isinstance(values, dict):
            return np.column_stack(list(values.values()))
        if isinstance(values, pd.Series):
            values = pd.factorize(values)[0]
        return np.asarray(values, float).reshape(len(frame), -1)

    @property
    def levels(self) -> dict[str, list[Any]]:
        """Of each factor."""
        return {name: s["categories"] for name, (_, s) in self.spec.encoder_state.items() if s}

    @property
    def frozen(self) -> dict[str, Any]:
        """All that it took from the rows."""
        return {"levels": self.levels, "state": self.state}

    def describe(self) -> dict[str, Any]:
        transforms = {call: kept for call, kept in self.state.items() if call[:3] != "ns("}
        return {"columns": self.labels, "levels": self.levels, "transforms": transforms}


def _by_label(term: Tree) -> Tree:
    """With each factor as a name, so that formulaic looks its values up and evaluates nothing."""
    if isinstance(term, Call) and is_algebra(term):
        return term.mapped(_by_label)
    return term if isinstance(term, Literal) else Name(label(term), is_quoted=True)


def _no_columns(frame: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(index=pd.RangeIndex(len(frame)))


def splines_of(designs: Sequence[Design]) -> dict[str, dict]:
    """The basis of each natural spline, by its call."""
    states = (state for design in designs for state in design.state.items())
    return {call: kept for call, kept in states if call[:3] == "ns("}


def _triangle(matrix: np.ndarray) -> np.ndarray:
    """R of its QR decomposition, from as many rows at a time as stay in the cache."""
    rows = max(CACHED_VALUES // max(1, matrix.shape[1]), 4 * matrix.shape[1])
    triangle = matrix[:0]
    for start in range(0, len(matrix), rows):
        triangle = np.linalg.qr(np.vstack([triangle, matrix[start : start + rows]]), mode="r")
    return triangle


def whitening(matrix: np.ndarray) -> np.ndarray:
    """W such that the columns of matrix @ W are orthogonal, each with a mean square of one."""
    triangle = _triangle(matrix)
    return np.linalg.inv(triangle * np.sign(np.diagonal(triangle))[:, None] / np.sqrt(len(matrix)))


def coefficient_spreads(design: np.ndarray, spread: float) -> np.ndarray:
    """The SD of each coefficient, if each orthonormal term has an SD of `spread`."""
    return spread * np.sqrt((whitening(design) ** 2).sum(axis=1))


def refuse_collinear(matrix: np.ndarray, labels: Sequence[str], where: str) -> None:
    """Name the first column that earlier ones determine."""
    if not matrix.size:
        return
    triangle = _triangle(matrix)
    lengths = np.linalg.norm(triangle, axis=0)
    triangle = triangle / np.where(lengths > 0, lengths, 1)
    new = np.zeros(len(labels))
    new[: len(triangle)] = np.abs(np.diagonal(triangle))
    if len(dependent := np.flatnonzero(new < 1e-8)):
        k = dependent[0]
        weights = np.linalg.solve(triangle[:k, :k], triangle[:k, k])
        others = [label for label, weight in zip(labels, weights, strict=False) if abs(weight) > 1e-6]
        fault = f"collinear with {others}" if others else "always zero"
        raise FormulaError(
            f"In {where}, {labels[k]!r} is {fault}, so "
            "its effect cannot be estimated. Remove a term. For a natural spline, use `ns(t, df=3)`."
        )
