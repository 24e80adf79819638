"""Users' tables, brought to one form and checked column by column."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api import types

from pymc_jm.errors import DataError

MARKER = "/marker"  # no formula can read a column of this name by accident
LOOKS_NUMERIC = r"\s*[<>≤≥=~'$€£(]*\s*[-+\u2212]?\s*[.,]?\d[\d.,\s'_]*([eE][-+]?\d+)?[%)]?\s*"
LOOKS_LIKE_A_DATE = r"\s*\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].*)?"
INVISIBLE = r"\x1b\[[\d;]*m|</?[a-z]+>|[\s\x00-\x1f]"  # colour codes, HTML tags, spaces and controls


def _few(values: Iterable[Any]) -> str:
    distinct = pd.unique(pd.Series(list(values), dtype=object)).tolist()
    return ", ".join(map(repr, distinct[:5])) + (", ..." if len(distinct) > 5 else "")


def as_labels(frame: pd.DataFrame, columns: Iterable[str]) -> pd.Series:
    """Each row's values as one text, with 2 for 2.0."""
    labels = pd.Series("", index=frame.index)
    for k, column in enumerate(columns):
        labels += (", " if k else "") + frame[column].astype(str).str.removesuffix(".0")
    return labels


def joined_by_marker(tables: Mapping[str, Any], markers: Collection[str], subject: str) -> pd.DataFrame:
    """One table of visits from one for each marker. Its column `MARKER` says whose each row is."""
    if set(tables) != set(markers):
        raise DataError(
            f"As a dict, `visits` needs a table for each of {list(markers)}, not {list(tables)}."
        )
    frames = [
        as_frame(table, f"visits[{name!r}]", subject).assign(**{MARKER: list(markers).index(name)})
        for name, table in tables.items()
        if not hasattr(table, "columns") or len(table)
    ]
    joined = pd.concat(frames or [pd.DataFrame(columns=[subject])], ignore_index=True)
    for column in joined:  # concat keeps a factor only if every table has the same levels
        parts = [frame[column] for frame in frames if column in frame]
        if parts and all(part.dtype == "category" for part in parts):
            levels = pd.unique(np.concatenate([part.cat.categories for part in parts]))
            joined[column] = pd.Categorical(joined[column], levels, parts[0].cat.ordered)
    return joined


def as_frame(table: Any, name: str, subject: str) -> pd.DataFrame:
    """A pandas copy with a plain index, blank text as missing, and no wholly empty rows."""
    if type(table).__module__.startswith("polars") and hasattr(table, "iter_columns"):
        table = pd.DataFrame({column.name: _from_polars(column) for column in table.iter_columns()})
    if not isinstance(table, pd.DataFrame):
        raise DataError(f"`{name}` must be a pandas or Polars DataFrame, not {type(table).__name__}.")
    named = [level for level in table.index.names if level is not None and level not in table.columns]
    frame = (table.reset_index(named) if named else table).reset_index(drop=True).rename(columns=str)
    if frame.columns.has_duplicates:
        repeated = _few(frame.columns[frame.columns.duplicated()])
        raise DataError(f"`{name}` has more than one column named {repeated}. Keep one.")
    if subject not in frame:
        raise DataError(
            f"`{name}` has no subject column {subject!r}; it has {list(frame.columns)}. The "
            "subject is the innermost grouping of the formulas."
        )
    for column, values in frame.items():
        if isinstance(values.dtype, pd.ArrowDtype):
            frame[column] = values = _from_arrow(values)
        if types.is_string_dtype(values.dtype) or isinstance(values.dtype, pd.CategoricalDtype):
            blanks = [v for v in values.dropna().unique() if isinstance(v, str) and not v.strip()]
            frame[column] = values.mask(values.isin(blanks))
    frame = frame[frame.drop(columns=[n for n in named if n != subject]).notna().any(axis=1)]
    if frame.empty:
        raise DataError(f"`{name}` has no rows.")
    return frame.reset_index(drop=True).infer_objects()


def _from_arrow(column: pd.Series) -> pd.Series:
    """Arrow's own conversion makes a factor of a dictionary, which pandas has few methods for."""
    return column.array.__arrow_array__().to_pandas().set_axis(column.index)


def _from_polars(column: Any) -> Any:
    # Only an Enum fixes its levels' order; a Polars Categorical's depends on the order of the rows.
    if type(column.dtype).__name__ == "Enum":
        return pd.Categorical(column.to_list(), list(column.dtype.categories), ordered=True)
    if type(column.dtype).__name__ == "Categorical":
        return pd.Categorical(column.to_list())
    return column.to_numpy()


def subject_ids(frame: pd.DataFrame, name: str, subject: str) -> pd.Index:
    """The id of each row, as text or as numbers."""
    ids = frame[subject]
    if ids.isna().any():
        raise DataError(
            f"Column {subject!r} of `{name}` is missing in {ids.isna().sum()} rows. Give them their "
            "subject's id, or remove them."
        )
    index = pd.Index(ids.to_numpy(object)).infer_objects()
    if types.is_float_dtype(index) and (index.to_numpy() % 1 == 0).all():
        return index.astype("int64")
    if types.is_numeric_dtype(index):
        return index
    if types.infer_dtype(index) != "string":
        raise DataError(f"Column {subject!r} of `{name}` must hold only text or only numbers.")
    refuse_lookalikes(ids.astype(str), f"Column {subject!r} of `{name}`", is_factor=False)
    return index


def refuse_lookalikes(labels: pd.Series, where: str, is_factor: bool) -> None:
    """Ids, unlike a factor's labels, are often told apart by case."""
    distinct = pd.Series(labels.dropna().unique(), dtype=object)
    plain = distinct.astype(str).str.normalize("NFKC")
    plain = plain.str.casefold() if is_factor else plain
    plain = plain.str.replace(INVISIBLE, "", regex=True).str.strip(".,;*_`'\"")
    if (alike := plain.duplicated(keep=False)).any():
        remedy = ', or keep them apart with `.astype("category")`' if is_factor else ""
        raise DataError(
            f"{where} has labels that differ only by case, spaces or stray marks: "
            f"{_few(distinct[plain[alike].sort_values().index])}. Spell each in one way{remedy}."
        )


@dataclass(frozen=True)
class Table:
    """Rows of a user's table, each with the position of its subject among the sorted ids."""

    name: str
    frame: pd.DataFrame
    subject: np.ndarray
    ids: pd.Index
    optional: frozenset[str] = frozenset()  # columns that may be missing, as a formula tests for that

    def __getitem__(self, rows: np.ndarray) -> Self:
        frame = self.frame.iloc[rows].reset_index(drop=True)
        return replace(self, frame=frame, subject=self.subject[rows])

    def with_frame(self, frame: pd.DataFrame) -> Self:
        return replace(self, frame=frame)

    def locate(self, chosen: Any) -> str:
        """How many rows are chosen, and a few of their subjects."""
        chosen = np.asarray(chosen, dtype=bool)
        rows = "1 row" if chosen.sum() == 1 else f"{chosen.sum()} rows"
        who = _few(self.ids[np.unique(self.subject[chosen])[:6]].tolist())
        return f"{rows} of `{self.name}` (subjects {who})"

    def refuse(self, bad: Any, problem: str, remedy: str) -> None:
        """Raise an error that locates the bad rows, if there are any."""
        if np.asarray(bad, dtype=bool).any():
            raise DataError(f"{problem} in {self.locate(bad)}. {remedy}")

    def require(self, columns: Iterable[str]) -> None:
        for column in columns:
            missing = self.frame[column].isna() & (column not in self.optional)
            self.refuse(missing, f"Column {column!r} is missing", "Fill it in, or remove them.")

    def cleaned(self, columns: Iterable[str]) -> Self:
        """Only those of the columns that the table has, each as floats, booleans or a factor."""
        kept = {name: self._cleaned(name) for name in dict.fromkeys(columns) if name in self.frame}
        return self.with_frame(pd.DataFrame(kept, index=self.frame.index))

    def _cleaned(self, name: str) -> pd.Series:
        column = self.frame[name]
        kind = types.infer_dtype(column, skipna=True)
        if kind.startswith(("date", "time", "period")):
            self._refuse_dates(name, column.notna())
        if kind == "boolean" and column.notna().all():
            return column.astype(bool)
        if kind in ("boolean", "integer", "floating", "mixed-integer-float", "decimal", "empty"):
            column = column.astype(object).where(column.notna()) if kind == "boolean" else column
            numbers = column.astype("Float64" if kind == "boolean" else float).astype(float)
            self.refuse(np.isinf(numbers), f"Column {name!r} is infinite", "Correct or remove them.")
            return numbers
        if kind != "categorical":
            column = column.map(str, na_action="ignore").astype("category")
            self._refuse_disguised(name, column)
            refuse_lookalikes(column, f"Column {name!r} of `{self.name}`", is_factor=True)
        if isinstance(column.cat.categories, pd.IntervalIndex | pd.DatetimeIndex | pd.PeriodIndex):
            column = column.cat.rename_categories(str)  # as from `pd.cut`; a result stores them as text
        return column.cat.remove_unused_categories()

    def _refuse_dates(self, name: str, bad: Any) -> None:
        remedy = "Convert it to a number, such as `(date - entry_date).dt.days / 365.25`."
        self.refuse(bad, f"Column {name!r} holds dates or durations", remedy)

    def _refuse_disguised(self, name: str, column: pd.Series) -> None:
        labels = column.cat.categories
        self._refuse_dates(name, column.isin(labels[labels.str.fullmatch(LOOKS_LIKE_A_DATE)]))
        numeric = labels.str.fullmatch(LOOKS_NUMERIC)
        if numeric.mean() >= 0.5:
            unreadable = labels[pd.to_numeric(labels, errors="coerce").isna()]
            culprits = unreadable if len(unreadable) else labels
            self.refuse(
                column.isin(culprits),
                f"Column {name!r} holds numbers as text, such as {_few(culprits[:6])},",
                "Make it numeric (see `decimal` and `na_values` of `pandas.read_csv`), or, if it is "
                'a factor, say so with `.astype("category")`.',
            )

    def numbers(self, values: Any, what: str) -> np.ndarray:
        """Finite floats, one per row, from a column or an evaluated expression."""
        values = pd.Series(values, index=self.frame.index)
        if not types.is_numeric_dtype(values):
            self.refuse(values.notna(), f"`{what}` is not numeric ({_few(values[:20])})", "Convert it.")
        numbers = values.to_numpy(float)
        remedy = "Correct those values, or change the transformation."
        self.refuse(~np.isfinite(numbers), f"`{what}` is infinite or undefined", remedy)
        return numbers
