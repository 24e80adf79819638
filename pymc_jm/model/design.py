"""Formulas evaluated by formulaic, frozen so that they give the same columns on new rows."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from formulaic import Formula, ModelSpec
from formulaic.errors import DataMismatchWarning
from formulaic.transforms import TRANSFORMS, C, basis_spline, stateful_transform
from formulaic.utils.stateful_transforms import stateful_eval
from scipy.linalg import qr

from pymc_jm.errors import DataError, FormulaError
from pymc_jm.model.natural_spline import natural_spline
from pymc_jm.model.syntax import column_names
from pymc_jm.model.tables import Table

MAX_COLUMNS = 500


def _factor(values: pd.Series, *args: Any, **kwargs: Any) -> Any:
    """`C`, with levels named 2 rather than 2.0."""
    if pd.api.types.is_float_dtype(values) and (values % 1 == 0).all():
        values = values.astype(int)
    return C(values, *args, **kwargs)


# Formulas see these and formulaic's own transforms, and none of the caller's variables.
FUNCTIONS = {
    "ns": natural_spline,
    "c": lambda *values: list(values),
    "bs": stateful_transform(partial(basis_spline.__wrapped__, extrapolation="extend")),
    "C": _factor,
    "factor": _factor,
    "sqrt": np.sqrt,
    "log1p": np.log1p,
    "abs": np.abs,
}


@contextmanager
def evaluating(text: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", DataMismatchWarning)
            yield
    except DataMismatchWarning as error:
        raise DataError(
            f"A factor of `{text}` has a level that the fitted rows lack. Merge it with another, or "
            f"remove those subjects. {str(error).split('They are')[0]}"
        ) from None
    except Exception as error:  # a formula is the user's code, and can raise anything
        raise FormulaError(f"Cannot evaluate `{text}`: {error}") from error


def evaluate(expression: str, frame: pd.DataFrame, state: dict | None = None) -> pd.Series:
    """A Python expression of the frame's columns. `state` freezes transforms such as `scale`."""
    names = TRANSFORMS | FUNCTIONS | dict(frame.items())
    with evaluating(expression):
        values = stateful_eval(expression, names, None, state, None)
        if isinstance(values, dict):
            raise ValueError("it must give one value a row, not several columns.")
        return pd.Series(values, index=frame.index)


def evaluate_by_row(expression: str, frame: pd.DataFrame, state: dict | None = None) -> pd.Series:
    """`evaluate`, if each row would have the same value alone, as it must for a new subject."""
    values = evaluate(expression, frame, state)

    def numbers(part: pd.Series) -> np.ndarray:
        if pd.api.types.is_numeric_dtype(values):
            return part.to_numpy(float, na_value=np.nan)
        return pd.Index(values.unique()).get_indexer(part)

    _refuse_row_dependence(
        expression, lambda rows: numbers(evaluate(expression, rows, state)), frame, numbers(values)
    )
    return values


def _refuse_row_dependence(
    text: str, compute: Callable[[pd.DataFrame], np.ndarray], frame: pd.DataFrame, whole: np.ndarray
) -> None:
    if len(frame) < 2:
        return
    # Half the rows can have the mean and the extremes of all, but two unlike single rows cannot.
    order = np.argsort(whole.reshape(len(frame), -1).sum(axis=1))
    for rows in np.s_[:0:-2], order[:1], order[-1:]:
        if not np.allclose(compute(frame.iloc[rows]), whole[rows], 1e-9, 1e-12, equal_nan=True):
            raise FormulaError(
                f"In `{text}`, a row's value depends on the other rows, so it cannot be evaluated for "
                "new subjects or times. Use `center(x)` or `scale(x)`, or add a column to the table."
            )


class Design:
    """The right side of a formula, with the levels, knots and scalings of the rows it first saw.

    `reach` holds further rows that B-splines' boundary knots must cover, and `splines` any
    natural splines' bases that are already chosen.
    """

    def __init__(
        self,
        terms: str,
        rows: Table,
        splines: Mapping[str, dict],
        reach: pd.DataFrame | None = None,
    ) -> None:
        self.terms = terms
        frame = rows.frame[column_names(terms)].copy()
        for name, column in frame.select_dtypes("category").items():
            frame[name] = column.cat.remove_unused_categories()
            if not 1 < (levels := column.nunique()) <= MAX_COLUMNS:
                raise DataError(
                    f"Factor {name!r} has {levels} level(s) in the rows that `{terms}` uses, but needs "
                    f"2 to {MAX_COLUMNS}. Remove it from the formula, or recode it."
                )
        with evaluating(terms):
            formula = Formula(terms)
            state = {}
            if reach is not None and "bs" in terms:
                wide = self._fit(
                    formula, pd.concat([frame, reach[frame.columns]], ignore_index=True), {}
                )
                state = {
                    call: {end: kept[end] for end in ("lower_bound", "upper_bound")}
                    for call, kept in wide.model_spec.transform_state.items()
                    if call.startswith("bs(")
                }
            fitted = self._fit(formula, frame, state | dict(splines))
            self.spec, matrix = fitted.model_spec, np.asarray(fitted, dtype=float)
            self.labels = [name.replace("`", "") for name in self.spec.column_names]
        if not 0 < len(self.labels) <= MAX_COLUMNS:
            raise FormulaError(f"`{terms}` gives {len(self.labels)} columns; 1 to {MAX_COLUMNS} work.")
        for label, column in zip(self.labels, matrix.T, strict=True):
            rows.numbers(column, label)
        _refuse_row_dependence(terms, self, frame, matrix)
        self.matrix = matrix

    @staticmethod
    def _fit(formula: Any, frame: pd.DataFrame, state: dict) -> Any:
        spec = ModelSpec(formula=formula, output="numpy", na_action="ignore", transform_state=state)
        return spec.get_model_matrix(frame, context=FUNCTIONS)

    def __call__(self, frame: pd.DataFrame) -> np.ndarray:
        if not len(frame):
            return np.zeros((0, len(self.labels)))
        with evaluating(self.terms):
            matrix = np.asarray(self.spec.get_model_matrix(frame, context=FUNCTIONS), dtype=float)
        if not np.isfinite(matrix).all():
            raise FormulaError(
                f"`{self.terms}` is infinite or undefined at some times from 0 to the end of follow-up, "
                "where the hazard needs it. Change the transformation, as in log(t + 1)."
            )
        return matrix

    def part(self, expression: str, frame: pd.DataFrame) -> np.ndarray:
        """The columns of an expression within the formula; for labels, one of their codes."""
        names = TRANSFORMS | FUNCTIONS | dict(frame.items())
        with evaluating(expression):
            values = stateful_eval(expression, names, None, dict(self.spec.transform_state), None)
        values = getattr(values, "__wrapped__", values)
        if isinstance(values, dict):
            return np.column_stack([column for key, column in values.items() if str(key)[:2] != "__"])
        if np.asarray(values).dtype.kind not in "biuf":
            values = pd.factorize(np.asarray(values))[0]
        return np.asarray(values, float).reshape(len(frame), -1)

    def describe(self) -> dict[str, Any]:
        levels = {name: s["categories"] for name, (_, s) in self.spec.encoder_state.items() if s}
        transforms = {c: kept for c, kept in self.spec.transform_state.items() if c[:3] != "ns("}
        return {"columns": self.labels, "levels": levels, "transforms": transforms}


def splines_of(designs: Sequence[Design]) -> dict[str, dict]:
    """The basis of each natural spline, by its call."""
    states = (state for design in designs for state in design.spec.transform_state.items())
    return {call: kept for call, kept in states if call[:3] == "ns("}


def refuse_collinear(matrix: np.ndarray, labels: Sequence[str], where: str) -> None:
    """Name the first column that earlier ones determine."""
    if not matrix.size:
        return
    lengths = np.linalg.norm(matrix, axis=0)
    triangle = qr(matrix / np.where(lengths > 0, lengths, 1), mode="r")[0][: matrix.shape[1]]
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
