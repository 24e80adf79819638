"""From simulated values of a formula's left side back to the user's own columns."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pymc_jm.errors import DataError
from pymc_jm.formulas.expressions import column_names, evaluate


def as_columns(
    expression: str,
    values: np.ndarray,
    examples: pd.DataFrame,
    state: dict[str, Any] | None = None,
    held: pd.DataFrame | None = None,
) -> dict[str, np.ndarray]:
    """Columns in which `expression` has the values, such as `bili` for `log(bili)`.

    A monotone function of one column, beside any that are `held`, is inverted by bisection. Where there
    is no inverse, as for a negative `sqrt(x)`, the values are kept under the expression's name.
    """
    held = pd.DataFrame(index=range(len(values))) if held is None else held
    names = [name for name in column_names(expression) if name not in held]
    if not names:
        return {}
    if expression.strip("`") in names:
        return {names[0]: values}

    def forward(x: np.ndarray | float) -> np.ndarray:
        return evaluate(expression, held.assign(**{names[0]: x}), state).to_numpy(float)

    raw = np.full(len(values), np.nan)
    if len(names) == 1 and examples[names[0]].dtype.kind in "fb":
        raw = _bisect(forward, values, examples[names[0]].to_numpy(float))
    if lost := np.isnan(raw).sum():
        warnings.warn(
            f"{lost} simulated values of `{expression}` correspond to no value of {names}, which is "
            f"missing there. All values are in the column `{expression}`.",
            stacklevel=2,
        )
        return dict.fromkeys(names, raw) | {expression: values}
    return {names[0]: raw}


def _bisect(forward: Callable[[Any], np.ndarray], values: np.ndarray, seen: np.ndarray) -> np.ndarray:
    def number(position: np.ndarray) -> np.ndarray:
        """Spans every magnitude evenly, on the side of zero where the data are."""
        return np.exp(position) if seen.min() > 0 and is_open else 1e-100 * np.sinh(position * 2.3)

    rise = forward(seen.max()) - forward(seen.min())
    is_open = not np.isfinite(forward(0.0)).all()
    lower, upper = np.full(len(values), -200.0), np.full(len(values), 200.0)
    for _ in range(64):
        middle = (lower + upper) / 2
        gap = np.sign(rise) * (forward(x := number(middle)) - values)
        # Out of range, or on a plateau as of `pmin(years, 10)`, it heads for the data.
        is_above = np.where(np.isnan(gap) | (gap == 0), x > np.nanmin(seen), gap > 0)
        lower, upper = np.where(is_above, lower, middle), np.where(is_above, middle, upper)
    return np.where(np.isclose(forward(x), values, rtol=1e-9, atol=1e-9 * np.abs(rise)), x, np.nan)


def labels_for(
    conditions: Mapping[int, str], outcomes: np.ndarray, examples: pd.DataFrame, held: pd.DataFrame
) -> pd.DataFrame:
    """Rows in which condition k, such as `status == 'dead'`, holds just where the outcome is k.

    Each is the commonest such row among the examples, beside the columns that are `held`.
    """
    names = [name for name in column_names(*conditions.values()) if name not in held]
    # In case every example has an event, 0 or "censored" is the last choice.
    spare = {name: {"f": 0.0, "b": False}.get(examples[name].dtype.kind, "censored") for name in names}
    seen = examples[names].value_counts().index.to_frame(index=False)
    choices = pd.concat([seen, pd.DataFrame([spare])], ignore_index=True)
    picked = np.full(len(outcomes), -1)
    for k in range(len(choices)):
        if not len(rows := np.flatnonzero(picked < 0)):
            break
        labels = {name: choices[name].array.take(np.full(len(rows), k)) for name in names}
        trial = held.iloc[rows].assign(**labels)
        wanted = outcomes[rows]
        agrees = [evaluate(c, trial).astype(bool) == (wanted == j) for j, c in conditions.items()]
        picked[rows[np.all(agrees, axis=0)]] = k
    for outcome in np.unique(outcomes[picked < 0]):
        # An event past the limit in `dead & years < 10` is written like the rest, and so censored.
        if not (alike := picked[(outcomes == outcome) & (picked >= 0)]).size:
            raise DataError(f"No row shows how to write each outcome of {list(conditions.values())}.")
        picked[(outcomes == outcome) & (picked < 0)] = alike.min()
    source = seen if picked.max(initial=0) < len(seen) else choices
    return source.iloc[picked].reset_index(drop=True)
