"""From simulated values of a formula's left side back to the user's own columns."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pymc_jm.errors import DataError
from pymc_jm.model.design import evaluate
from pymc_jm.model.syntax import column_names


def as_columns(
    expression: str, values: np.ndarray, examples: pd.DataFrame, state: dict[str, Any] | None = None
) -> dict[str, np.ndarray]:
    """Columns in which `expression` has the values, such as `bili` for `log(bili)`.

    A monotone function of one column is inverted by bisection. Where there is no inverse, as for
    a negative `sqrt(x)`, the column is missing, and the values are kept under the expression's name.
    """
    names = column_names(expression)
    if expression.strip("`") in names:
        return {names[0]: values}
    raw = np.full(len(values), np.nan)
    if len(names) == 1 and examples[names[0]].dtype.kind in "fb":
        raw = _bisect(expression, names[0], values, examples[names[0]].to_numpy(float), state)
    if lost := np.isnan(raw).sum():
        warnings.warn(
            f"{lost} simulated values of `{expression}` correspond to no value of {names}, which is "
            f"missing there. All values are in the column `{expression}`.",
            stacklevel=2,
        )
        return dict.fromkeys(names, raw) | {expression: values}
    return {names[0]: raw}


def _bisect(
    expression: str, column: str, values: np.ndarray, seen: np.ndarray, state: dict[str, Any] | None
) -> np.ndarray:
    def forward(x: np.ndarray) -> np.ndarray:
        return evaluate(expression, pd.DataFrame({column: x}), state).to_numpy(float)

    def number(position: np.ndarray) -> np.ndarray:
        """Spans every magnitude evenly, on the side of zero where the data are."""
        return np.exp(position) if seen.min() > 0 and is_open else 1e-100 * np.sinh(position * 2.3)

    ends = forward(np.array([seen.min(), seen.max()]))
    sign, is_open = np.sign(ends[1] - ends[0]), not np.isfinite(forward(np.zeros(1))[0])
    lower, upper = np.full(len(values), -200.0), np.full(len(values), 200.0)
    for _ in range(64):
        middle = (lower + upper) / 2
        gap = sign * (forward(x := number(middle)) - values)
        is_above = np.where(np.isnan(gap), x > seen.max(), gap > 0)
        lower, upper = np.where(is_above, lower, middle), np.where(is_above, middle, upper)
    return np.where(np.isclose(forward(x), values, rtol=1e-9, atol=1e-9 * np.ptp(ends)), x, np.nan)


def labels_for(
    conditions: Mapping[int, str], outcomes: np.ndarray, examples: pd.DataFrame
) -> pd.DataFrame:
    """Rows in which condition k, such as `status == 'dead'`, holds just where the outcome is k.

    Each is the commonest such row among the examples.
    """
    names = column_names(" + ".join(conditions.values()))
    # In case every example has an event, 0 or "censored" is the last choice.
    spare = {name: 0.0 if examples[name].dtype.kind in "fb" else "censored" for name in names}
    seen = examples[names].value_counts().index.to_frame(index=False)
    choices = pd.concat([seen, pd.DataFrame([spare])], ignore_index=True)
    holds = np.array([evaluate(condition, choices).to_numpy(bool) for condition in conditions.values()])
    picked = np.full(len(outcomes), (~holds.any(axis=0)).argmax())
    for outcome, own in zip(conditions, holds, strict=True):
        picked[outcomes == outcome] = own.argmax()
    if holds.any(axis=0).all() and not np.isin(outcomes, list(conditions)).all():
        raise DataError(f"No row shows how to write that none of {list(conditions.values())} happened.")
    source = seen if picked.max(initial=0) < len(seen) else choices
    return source.iloc[picked].reset_index(drop=True)
