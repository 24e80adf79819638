"""The parts of a formula that formulaic does not know: bars, Surv, strata and associations."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from pymc_jm.errors import FormulaError
from pymc_jm.model.options import check_choice

QUOTED = r"""`[^`]*`|'[^']*'|"[^"]*\""""
ASSOCIATION_OPTIONS = {
    "value": ("lag",),
    "slope": ("lag",),
    "area": ("lag", "window"),
    "average": ("lag", "window"),
    "shared": (),
}


def split(text: str, separator: str) -> list[str]:
    """Split at a character, except inside brackets and quotes."""
    parts, start, depth = [], 0, 0
    for token in re.finditer(f"{QUOTED}|.", text, re.DOTALL):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth < 0 or token[0] in "`'\"":
            raise FormulaError(f"Unbalanced brackets or quotes in {text!r}.")
        if token[0] == separator and depth == 0:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    if depth:
        raise FormulaError(f"Unbalanced brackets in {text!r}.")
    return [*parts, text[start:].strip()]


def normalised(formula: object, columns: Iterable[str]) -> str:
    """Accept two habits from R: `^` for a power, and dotted column names without backticks."""
    if not isinstance(formula, str):
        raise FormulaError(f"A formula must be text, not {formula!r}.")
    dotted = {column for column in columns if "." in column}

    def replace(token: re.Match) -> str:
        return f"`{token[0]}`" if token[0] in dotted else {"^": "**"}.get(token[0], token[0])

    return re.sub(rf"{QUOTED}|[^\W\d][\w.]*|\^", replace, formula)


def column_names(text: str) -> list[str]:
    """The names in an expression that are not functions, keywords or attributes."""
    tokens = re.finditer(rf"{QUOTED}|(?<![\w.])([^\W\d]\w*)\b(?!\s*(?:\(|=(?!=)))", text)
    names = [token[1] or token[0][1:-1] for token in tokens if token[1] or token[0][0] == "`"]
    reserved = {"np", "contr", "True", "False", "None", "Treatment", "Sum", "Helmert", "Diff", "Poly"}
    return [name for name in dict.fromkeys(names) if name not in reserved]


def compared_labels(text: str) -> list[tuple[str, str]]:
    """The (column, label) of each comparison such as `status == 'dead'`."""
    found = re.findall(r"""(`[^`]*`|\w+)\s*[=!]=\s*('[^']*'|"[^"]*")""", text)
    return [(column.strip("`"), label[1:-1]) for column, label in found]


def _sides(formula: str) -> list[str]:
    sides = split(formula, "~")
    if len(sides) != 2 or not all(sides):
        raise FormulaError(f"{formula!r} needs one `~`, with the outcome before it and terms after.")
    return sides


def _arguments(term: str, function: str) -> list[str] | None:
    """The arguments, if the term is exactly one call of the function."""
    match = re.fullmatch(rf"{function}\s*\((.*)\)", term, re.DOTALL)
    try:
        return split(match[1], ",") if match else None
    except FormulaError:
        return None  # the brackets belong to two calls


@dataclass(frozen=True)
class RandomTerm:
    terms: str
    group: str
    correlated: bool


@dataclass(frozen=True)
class MarkerFormula:
    text: str
    response: str
    fixed: str
    random: tuple[RandomTerm, ...]

    @property
    def predictors(self) -> list[str]:
        return column_names(" + ".join([self.fixed, *(term.terms for term in self.random)]))


def parse_marker(formula: str) -> MarkerFormula:
    response, right = _sides(formula)
    fixed, random = [], []
    for summand in split(right, "+"):
        term, *removed = split(summand, "-")
        inside = _arguments(term, "")
        pieces = split(",".join(inside), "|") if inside else []
        if len(pieces) in (2, 3) and pieces[0] and not any(pieces[1:-1]):
            random.append(RandomTerm(pieces[0], pieces[-1].strip("`"), len(pieces) == 2))
            term = "1" if removed else ""
        fixed.append(" - ".join([term, *removed]))
    if not random:
        raise FormulaError(f"{formula!r} has no random effects. Add them as `(1 | id)` or `(t | id)`.")
    return MarkerFormula(formula, response, " + ".join(filter(None, fixed)) or "1", tuple(random))


@dataclass(frozen=True)
class Association:
    kind: str
    marker: str
    lag: float = 0.0
    window: float = math.inf

    @property
    def label(self) -> str:
        lag = f", lag={self.lag:g}" if self.lag else ""
        window = f", window={self.window:g}" if self.window < math.inf else ""
        return f"{self.kind}({self.marker}{lag}{window})"


def _parse_association(kind: str, arguments: str, markers: Collection[str]) -> Association:
    marker, *options = split(arguments, ",")
    marker = marker.strip("`'\"")
    check_choice(f"marker in {kind}():", marker, markers)
    values = {}
    for option in options:
        name, _, text = (part.strip() for part in option.partition("="))
        check_choice(f"option of {kind}():", name, ASSOCIATION_OPTIONS[kind])
        if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d{1,2})?", text) or (name, float(text)) == (
            "window",
            0,
        ):
            raise FormulaError(f"`{name}` of {kind}({marker}) must be a positive number, not {text!r}.")
        values[name] = float(text)
    return Association(kind, marker, **values)


@dataclass(frozen=True)
class EventFormula:
    text: str
    start: str | None
    stop: str
    status: str
    terms: str  # with each association as a backticked column, named by its label
    associations: dict[str, Association]
    strata: tuple[str, ...]

    @property
    def outcome(self) -> list[str]:
        return column_names(f"{self.start or ''} + {self.stop} + {self.status}")

    @property
    def predictors(self) -> list[str]:
        names = [*column_names(self.terms), *self.strata]
        return [name for name in dict.fromkeys(names) if name not in self.associations]


def parse_event(formula: str, markers: Collection[str]) -> EventFormula:
    left, right = _sides(formula)
    surv = _arguments(left, "Surv")
    if not surv or len(surv) not in (2, 3) or not all(surv):
        raise FormulaError(f"{formula!r} must start with Surv(time, event) or Surv(start, stop, event).")
    strata, terms = [], []
    for term in split(right, "+"):
        if (columns := _arguments(term, "strata")) is not None:
            strata += [column.strip("`") for column in columns]
        elif re.search(r"\bstrata\s*\(", term):
            raise FormulaError(f"In {term!r}, interact with the column itself, and add strata() apart.")
        else:
            terms.append(term)

    associations = {}

    def replace(call: re.Match) -> str:
        if not call[1]:
            return call[0]
        association = _parse_association(call[1], call[2], markers)
        associations[association.label] = association
        return f"`{association.label}`"

    pattern = rf"{QUOTED}|(?<![\w.])({'|'.join(ASSOCIATION_OPTIONS)})\s*\(((?:[^()]|\([^()]*\))*)\)"
    # The intercept makes factors drop a level; the baseline hazard then takes its place.
    text = re.sub(pattern, replace, " + ".join([*terms, "1"]))
    start = surv[0] if len(surv) == 3 else None
    return EventFormula(formula, start, surv[-2], surv[-1], text, associations, tuple(strata))
