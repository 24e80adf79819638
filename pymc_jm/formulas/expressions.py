"""The value of an expression in a formula. No text is ever run as code."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning

from pymc_jm.errors import DataError, FormulaError
from pymc_jm.formulas.functions import CONSTANTS, FUNCTIONS, OF_ALL_ROWS
from pymc_jm.formulas.grammar import Call, Literal, Name, Tree, is_call, parse, unparse, walk

type State = dict[str, dict[str, Any]]  # what each call such as `scale(x)` froze at the fit


def columns_of(tree: Tree) -> list[str]:
    names = (node for node in walk(tree) if isinstance(node, Name))
    return list(dict.fromkeys(n.name for n in names if n.is_quoted or n.name not in CONSTANTS))


def column_names(*expressions: str | None) -> list[str]:
    """The columns that the expressions read, in order."""
    return list(dict.fromkeys(c for text in expressions if text for c in columns_of(parse(text))))


def tested_for_missing(expressions: Iterable[str]) -> frozenset[str]:
    nodes = (node for text in expressions for node in walk(parse(text)))
    tests = (node for node in nodes if is_call(node, "is.na", ".isna", "np.isnan"))
    return frozenset(column for test in tests for column in columns_of(test))


def compared_labels(tree: Tree) -> Iterator[tuple[str, list[Any]]]:
    """Each column that is tested for equality, as in `status %in% c('dead', 'lost')`, and the values."""
    for node in walk(tree):
        if isinstance(node, Call) and is_call(node, "==", "!=", "%in%", ".isin", "np.isin"):
            columns = [side.name for side in node.arguments if isinstance(side, Name)]
            sides = [
                x.arguments if isinstance(x, Call) and is_call(x, "c", "[", "(") else [x]
                for x in node.arguments
            ]
            values = [x.value for side in sides for x in side if isinstance(x, Literal)]
            if len(columns) == 1 and values:
                yield columns[0], values


@contextmanager
def evaluating(text: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", DataMismatchWarning)
            yield
    except DataMismatchWarning as error:
        raise DataError(
            f"A factor of `{text}` has a level that the fitted rows lack. Merge it with another, or "
            f"remove those subjects. {str(error).split('They are')[0][:200]}"
        ) from None
    except (DataError, FormulaError):
        raise
    except Exception as error:  # a function that is given the wrong things can raise anything
        raise FormulaError(f"Cannot evaluate `{text}`: {error}") from error


def value_of(tree: Tree, names: Mapping[str, Any], state: State) -> Any:
    """`names` holds arrays or PyTensor variables of numbers, and Series of labels."""
    if isinstance(tree, Literal):
        return tree.value
    if isinstance(tree, Name):
        return names[tree.name] if tree.is_quoted or tree.name not in CONSTANTS else CONSTANTS[tree.name]
    function = _function(tree.function)
    arguments = [value_of(node, names, state) for node in tree.arguments]
    keywords = {name: value_of(node, names, state) for name, node in tree.keywords}
    if getattr(function, "__is_stateful_transform__", False):
        keywords["_state"] = state.setdefault(unparse(tree, _as_identifier), {})
    try:
        return function(*arguments, **keywords)
    except TypeError as error:
        if unknown := re.search(r"unexpected keyword argument ('.*?')", str(error)):
            raise TypeError(f"{tree.function}() has no option {unknown[1]}.") from None
        raise


def _as_identifier(column: Name) -> str:
    """As stored results name a column within the keys of a state."""
    return re.sub(r"\W|^(?=\d)", "_", column.name)


def _function(name: str) -> Any:
    if name.rpartition(".")[2] in OF_ALL_ROWS.split():
        raise ValueError(
            f"with {name.lstrip('.')}(), a row's value depends on the other rows, so new rows have "
            "none. Use `center(x)`, `scale(x)`, `pmax` or `pmin`, or add a column."
        )
    if name not in FUNCTIONS:
        names = [f for f in FUNCTIONS if f[0].isalpha() and not re.match(r"(np|contr)\.", f)]
        known = ", ".join(sorted(names))
        raise ValueError(f"there is no function {name}(). Add a column to the table, or use: {known}.")
    return FUNCTIONS[name]


def names_in(frame: pd.DataFrame, columns: list[str]) -> dict[str, Any]:
    """The columns, as `value_of` takes them."""
    series = {name: frame[name] for name in columns}
    return {
        name: x.to_numpy() if pd.api.types.is_numeric_dtype(x) else x.reset_index(drop=True)
        for name, x in series.items()
    }


def evaluate(expression: str, frame: pd.DataFrame, state: State | None = None) -> pd.Series:
    """One value for each row of the frame."""
    tree = parse(expression)
    with evaluating(expression):
        values = value_of(tree, names_in(frame, columns_of(tree)), {} if state is None else state)
        if isinstance(values, dict | list) or np.ndim(values) > 1:
            raise ValueError("it must give one value a row, not several columns.")
        return pd.Series(values.array if isinstance(values, pd.Series) else values, index=frame.index)
