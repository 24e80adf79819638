"""Users' ways to name arms and subgroups."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymc_jm.data.tables import as_frame, subject_ids
from pymc_jm.errors import DataError, FormulaError
from pymc_jm.formulas.options import check_choice
from pymc_jm.model.built import BuiltModel
from pymc_jm.prediction.histories import per_subject

type Grouping = str | pd.Series | Mapping[Any, Any] | None
type Levels = str | Mapping[str, Sequence[Any]]

MAX_GROUPS = 20


class Groups(NamedTuple):
    """The positions of each group's subjects. The one group of everybody has no `name`."""

    name: str | None
    members: dict[Any, np.ndarray]

    def title(self, label: Any) -> str:
        return "All subjects" if self.name is None else f"{self.name} = {label}"


def groups_of(built: BuiltModel, given: Grouping) -> Groups:
    """By any column of the user's tables, or by labels for each subject id."""
    ids = built.spec.ids
    if given is None:
        return Groups(None, {None: np.arange(len(ids))})
    name = given if isinstance(given, str) else str(getattr(given, "name", None) or "group")
    by_id = _column(built, given) if isinstance(given, str) else given
    labels = pd.Series(per_subject(by_id, ids, f"The grouping {name!r}"))
    if isinstance(by_id, pd.Series):
        labels = labels.astype(by_id.dtype)  # a factor keeps its order
    members = {label: own.index.to_numpy() for label, own in labels.groupby(labels, observed=True)}
    if len(members) > MAX_GROUPS:
        raise DataError(
            f"{name!r} has {len(members)} values, and at most {MAX_GROUPS} can be groups. List the "
            "values that you want of a covariate, or make subgroups with `pd.cut`."
        )
    return Groups(name, members)


def _column(built: BuiltModel, column: str) -> pd.Series:
    arguments, subject = built.arguments, built.spec.subject
    visits = arguments["visits"]
    tables = [arguments["subjects"], *(visits.values() if isinstance(visits, Mapping) else [visits])]
    tables += [event.options.data for event in built.spec.events.values()]
    frames = [as_frame(table, "table", subject) for table in tables if table is not None and len(table)]
    check_choice("column", column, list(dict.fromkeys(c for frame in frames for c in frame)))
    parts = [f[column].set_axis(subject_ids(f, "table", subject)) for f in frames if column in f]
    if arguments["subjects"] is not None and column in frames[0]:
        return parts[0]
    by_id = pd.concat(parts).groupby(level=0)
    if len(changed := by_id.nunique().loc[lambda count: count > 1].index):
        raise DataError(
            f"{column!r} changes after baseline in {len(changed)} subjects, such as "
            f"{changed.tolist()[:5]}, so it cannot divide them. Use its baseline value."
        )
    return by_id.first()


def levels_of(built: BuiltModel, given: Levels, what: str) -> tuple[str, list[Any]]:
    """A covariate and the values to give it: those listed, or else all that the subjects have."""
    if not (isinstance(given, str) or (isinstance(given, Mapping) and len(given) == 1)):
        raise FormulaError(f"{what} must name one column, as in 'arm' or {{'arm': ['a', 'b']}}.")
    (column,) = [given] if isinstance(given, str) else given
    check_choice(f"covariate in {what}:", column, built.spec.covariates)
    if isinstance(given, str):
        return column, list(groups_of(built, column).members)
    levels = given[column]
    if np.ndim(levels) != 1 or not len(levels) or not pd.Index(levels).is_unique:
        raise FormulaError(f"In {what}, {column!r} needs a list of different values, not {levels!r}.")
    return column, list(levels)
