"""Every operator and function of formulas, with R's meaning. Nothing else can be called.

Each gives a row's value from that row alone, or from what it froze at the fit. Those of numbers take
NumPy arrays or PyTensor variables.
"""

import operator
from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import scipy.special
from formulaic.transforms import TRANSFORMS, C, ContrastsRegistry, basis_spline, stateful_transform
from pytensor.tensor import TensorVariable

from pymc_jm.formulas.natural_spline import natural_spline

MAX_RANGE = 10_000
SPLINE_OPTIONS = {"knots": "knots", "Boundary.knots": "boundary", "intercept": "include_intercept"}
AS_FACTOR = "C", "factor", "as.factor"
PAIRED_WITH_LIST = "it pairs a column with a list of values. Use `%in%`."


def is_labels(x: Any) -> bool:
    """Whether it is text or a factor. Columns of numbers are never a Series here."""
    return isinstance(x, str | pd.Series)


def as_text(value: Any) -> str:
    """As R's as.character, by which a number equals a label."""
    if isinstance(value, bool | np.bool_):
        return str(value).upper()
    return value if isinstance(value, str) else f"{value:.15g}"


def _number(x: Any) -> Any:
    if is_labels(x):
        raise TypeError("it does arithmetic on labels. Compare them instead, as in `arm == 'b'`.")
    if isinstance(x, TensorVariable):
        return x.astype("float64")
    return np.asarray(x, float)[()]


def _of_numbers(function: Callable) -> Callable:
    """TRUE counts as 1. A list of numbers, as for knots, is never recycled along a column."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        has_list = any(isinstance(x, list) for x in arguments)
        if has_list and any(np.ndim(x) and not isinstance(x, list) for x in arguments):
            raise TypeError(PAIRED_WITH_LIST)
        result = function(*map(_number, arguments), **keywords)
        return result.tolist() if has_list else result

    return call


def _either(name: str) -> Callable:
    """NumPy's function of that name for arrays, and PyTensor's for its variables."""
    return lambda *xs: getattr(pt if any(isinstance(x, TensorVariable) for x in xs) else np, name)(*xs)


def _unless_missing(result: Any, *operands: Any) -> Any:
    """NaN, which stands for R's NA, wherever an operand is missing. A graph's never are."""
    if any(isinstance(x, TensorVariable) for x in operands):
        return result
    is_missing = reduce(operator.or_, (np.asarray(pd.isna(x)) for x in operands))
    return np.where(is_missing, np.nan, result)[()] if is_missing.any() else result


def _is_true(x: Any) -> Any:
    return _either("abs")(_number(x)) > 0


def _not(x: Any) -> Any:
    return _unless_missing(~_is_true(x), x)


def _or(left: Any, right: Any) -> Any:
    """True if either is, even if the other is missing."""
    holds = _is_true(left) | _is_true(right)
    doubtful = _unless_missing(holds, left, right)
    return holds if doubtful is holds else np.where(holds, 1.0, doubtful)[()]


def _is_in(x: Any, values: Any) -> Any:
    values = values if isinstance(values, list) else [values]
    if any(np.ndim(value) for value in values):
        raise TypeError("the right side of `%in%` must list values, as in `c('a', 'b')`.")
    return reduce(operator.or_, (_is_true(_equal(x, value)) for value in values))


def _texts(x: Any) -> Any:
    if not np.ndim(x):
        return None if pd.isna(x) else as_text(x)
    codes, distinct = pd.factorize(x)
    return np.array([*map(as_text, distinct), None])[codes]


def _equal(left: Any, right: Any) -> Any:
    if not (is_labels(left) or is_labels(right)):
        is_graph = isinstance(left, TensorVariable) or isinstance(right, TensorVariable)
        return _unless_missing(_of_numbers(pt.eq if is_graph else np.equal)(left, right), left, right)
    if isinstance(left, list) or isinstance(right, list):
        raise TypeError(PAIRED_WITH_LIST)
    return _unless_missing(np.asarray(_texts(left) == _texts(right))[()], left, right)


def _ordering(compare: Callable) -> Callable:
    def call(left: Any, right: Any) -> Any:
        factor = next((x for x in (left, right) if isinstance(x, pd.Series)), None)
        if factor is not None and factor.dtype == "category" and factor.cat.ordered:
            levels = pd.Index(map(as_text, factor.cat.categories))
            left, right = (levels.get_indexer(np.atleast_1d(_texts(x))) for x in (left, right))
            if min(left.min(initial=0), right.min(initial=0)) < 0:
                raise ValueError(f"the ordered factor has only the levels {levels.tolist()}.")
            return compare(left, right)
        return _unless_missing(_of_numbers(compare)(left, right), left, right)

    return call


def _if_else(test: Any, yes: Any, no: Any) -> Any:
    if is_labels(yes) or is_labels(no):
        return pd.Series(np.where(_is_true(test), _texts(yes), _texts(no))).mask(pd.isna(test))
    return _unless_missing(_either("where")(_is_true(test), _number(yes), _number(no)), test)


def _between(x: Any, left: Any, right: Any) -> Any:
    return FUNCTIONS["&"](FUNCTIONS[">="](x, left), FUNCTIONS["<="](x, right))


def _extreme(name: str) -> Callable:
    def call(*xs: Any, **options: bool) -> Any:
        if options.keys() - {"na.rm"}:
            raise TypeError("the only option of `pmax` and `pmin` is `na.rm`.")
        return reduce(getattr(np, f"f{name}") if options.get("na.rm") else _either(f"{name}imum"), xs)

    return call


def _vector(*values: Any) -> list:
    return [x for value in values for x in (value if isinstance(value, list) else [value])]


def _range(first: float, last: float) -> list:
    if not abs(last - first) <= MAX_RANGE:
        raise ValueError(f"a range `a:b` may have {MAX_RANGE} values at most.")
    return (first + np.sign(last - first) * np.arange(int(abs(last - first)) + 1)).tolist()


def _factor(
    x: Any, levels: list | None = None, labels: list | None = None, ordered: bool = False
) -> pd.Series:
    """An `ordered` factor can be an ordinal response. As a term it has a reference level, like any."""
    values = pd.Series(x)
    if pd.api.types.is_float_dtype(values) and (values % 1 == 0).all():
        values = values.astype(int)  # so that a level is named 2 rather than 2.0
    if levels is None:
        if labels is not None:
            raise ValueError("`labels` needs `levels`, which says what value each stands for.")
        factor = values.astype("category").cat.remove_unused_categories()
        return factor.cat.as_ordered() if ordered else factor
    codes = pd.Index(map(as_text, levels)).get_indexer(_texts(values))
    if (codes < 0).any():
        raise ValueError(f"`levels` lacks {values[codes < 0].unique().tolist()[:5]}.")
    factor = pd.Categorical.from_codes(codes, labels or levels, ordered)
    return pd.Series(factor.remove_unused_categories())


def _with_contrasts(x: Any, contrasts: Any = None, levels: list | None = None) -> Any:
    return _factor(x, levels) if contrasts is None else C(_factor(x, levels), contrasts)


@stateful_transform
def _relevel(x: Any, ref: str | int, *, _state: dict[str, Any]) -> pd.Series:
    """A number is the position of the level, as in R."""
    if not is_labels(x):
        raise TypeError("`relevel` needs a factor, as in `relevel(factor(stage), ref='2')`.")
    if not _state:
        levels = _factor(x).cat.categories.tolist()
        texts = [as_text(level) for level in levels]
        if ref not in (texts if isinstance(ref, str) else range(1, len(levels) + 1)):
            raise ValueError(f"{ref!r} is not one of the levels {texts[:8]}.")
        first = levels.pop(texts.index(ref) if isinstance(ref, str) else ref - 1)
        _state["levels"] = [first, *levels]
    return _factor(x, _state["levels"])


def _cut(
    x: Any, breaks: list, labels: list | None = None, right: bool = True, **options: bool
) -> pd.Series:
    if not isinstance(breaks, list) or options.keys() - {"include.lowest"}:
        raise TypeError("`cut` takes a list of `breaks`, and `labels`, `right` and `include.lowest`.")
    x = _number(x)
    edges = np.sort(breaks)
    codes = np.searchsorted(edges, x, "left" if right else "right") - 1
    if options.get("include.lowest"):
        if right:
            codes += x == edges[0]
        else:
            codes -= x == edges[-1]
    if ((codes < 0) | (codes >= len(edges) - 1)).any():
        raise ValueError("some values lie outside its `breaks`. Use -Inf and Inf at the ends.")
    ends = "(]" if right else "[)"
    names = labels or [f"{ends[0]}{a:g},{b:g}{ends[1]}" for a, b in pairwise(edges)]
    return pd.Series(pd.Categorical.from_codes(codes, names)).cat.remove_unused_categories()


def _renamed(function: Callable, **own_names: str) -> Callable:
    """A transform that also takes R's names of its options, or as in R the start of one."""

    def own_name(name: str) -> str:
        matches = [own for full, own in own_names.items() if full.startswith(name)]
        return matches[0] if len(matches) == 1 else name

    @stateful_transform
    def call(x: Any, *arguments: Any, _state: dict[str, Any], **keywords: Any) -> Any:
        keywords = {own_name(name): value for name, value in keywords.items()}
        if "knots" in keywords:
            keywords["knots"] = _vector(keywords["knots"])
        return function(_number(x), *arguments, _state=_state, **keywords)

    return call


def _b_spline(x: Any, *arguments: Any, boundary: list | None = None, **keywords: Any) -> Any:
    if boundary:
        keywords["lower_bound"], keywords["upper_bound"] = boundary
    return basis_spline(x, *arguments, **{"extrapolation": "extend"} | keywords)


def _as_type(x: Any, kind: Any) -> Any:
    return FUNCTIONS[{"category": "factor", "int": "as.integer", "float": "as.numeric"}[kind]](x)


def _expit(x: Any) -> Any:
    return pt.sigmoid(x) if isinstance(x, TensorVariable) else scipy.special.expit(x)


_log = _either("log")
_maximum, _minimum = _extreme("max"), _extreme("min")
SAME_IN_NUMPY = "abs exp expm1 log2 log10 log1p sqrt sign floor trunc sin cos tan sinh cosh tanh"
OF_NUMBERS: dict[str, Callable] = {name: _either(name) for name in SAME_IN_NUMPY.split()} | {
    "+": lambda x, y=0.0: x + y,
    "-": lambda x, y=None: -x if y is None else x - y,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
    "%%": operator.mod,
    "%/%": operator.floordiv,
    "log": lambda x, base=None: _log(x) if base is None else _log(x) / _log(base),
    "exp2": lambda x: 2.0**x,
    "exp10": lambda x: 10.0**x,
    "expit": _expit,
    "logit": lambda p: _log(p / (1 - p)),
    "asin": _either("arcsin"),
    "atan": _either("arctan"),
    "asinh": _either("arcsinh"),
    "ceiling": _either("ceil"),
    "round": lambda x, digits=0: _either("round")(x * 10.0**digits) / 10.0**digits,
    "pmax": _maximum,
    "pmin": _minimum,
    "square": lambda x: x**2,
    "clip": lambda x, lower=-np.inf, upper=np.inf: _minimum(_maximum(x, lower), upper),
    "as.numeric": lambda x: x,
    "as.integer": _either("trunc"),
}
FUNCTIONS: dict[str, Callable] = {name: _of_numbers(f) for name, f in OF_NUMBERS.items()} | {
    "==": _equal,
    "!=": lambda left, right: _not(_equal(left, right)),
    "<": _ordering(operator.lt),
    ">": _ordering(operator.gt),
    "<=": _ordering(operator.le),
    ">=": _ordering(operator.ge),
    "&": lambda left, right: _not(_or(_not(left), _not(right))),
    "|": _or,
    "!": _not,
    "between": _between,
    "%in%": _is_in,
    ":": _range,
    "c": _vector,
    "I": lambda x: x,
    "ifelse": _if_else,
    "is.na": lambda x: np.asarray(pd.isna(x)),
    "factor": _factor,
    "C": _with_contrasts,
    "relevel": _relevel,
    "cut": _cut,
    "ns": _renamed(natural_spline, **SPLINE_OPTIONS),
    "bs": _renamed(_b_spline, **SPLINE_OPTIONS),
    ".astype": _as_type,
}
for name in "poly", "center", "scale", "standardize", "cr", "cs", "cc":
    FUNCTIONS[name] = _renamed(TRANSFORMS[name])
CONTRASTS = {name: TRANSFORMS[name] for name in ("Treatment", "Sum", "Helmert", "Diff", "Poly")}
for name in "treatment", "sum", "helmert", "diff", "poly", "SAS":
    CONTRASTS[f"contr.{name}"] = getattr(ContrastsRegistry, name)
FUNCTIONS |= CONTRASTS
SYNONYMS = {
    "&": "&&",
    "|": "||",
    "!": "~",
    "%%": "%",
    "%/%": "//",
    "**": "np.power",
    "c": "[ (",
    "%in%": ".isin np.isin",
    "factor": "as.factor",
    "ifelse": "np.where",
    "is.na": ".isna np.isnan",
    "pmax": "np.maximum",
    "pmin": "np.minimum",
    "expit": "plogis",
    "logit": "qlogis",
    "ceiling": "np.ceil",
    "asin": "np.arcsin",
    "atan": "np.arctan",
    "asinh": "np.arcsinh",
    "between": ".between",
    "clip": ".clip",
    "abs": ".abs",
}
FUNCTIONS |= {f"np.{name}": FUNCTIONS[name] for name in OF_NUMBERS if hasattr(np, name)}
FUNCTIONS |= {other: FUNCTIONS[name] for name, others in SYNONYMS.items() for other in others.split()}

CONSTANTS: dict[str, Any] = {"pi": np.pi, "np.pi": np.pi, "Inf": np.inf, "np.inf": np.inf, "NA": np.nan}
CONSTANTS |= CONTRASTS | {"int": "int", "float": "float"}
OF_ALL_ROWS = "mean median sd std var sum min max quantile rank cumsum lag"
