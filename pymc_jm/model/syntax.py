"""The parts of a formula that formulaic does not know: bars, Surv, strata and associations."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Self

from pymc_jm.errors import FormulaError
from pymc_jm.model.options import Marker, check_choice

QUOTED = r"""`[^`]*`|'[^']*'|"[^"]*\""""
RESERVED = {"np", "contr", "True", "False", "None", "Treatment", "Sum", "Helmert", "Diff", "Poly"}
R_SPELLINGS = {"^": "**", "Boundary.knots": "Boundary_knots"}
ASSOCIATION_OPTIONS = {
    "value": ("lag",),
    "slope": ("lag",),
    "acceleration": ("lag",),
    "change": ("lag", "window"),
    "area": ("lag", "window", "half_life"),
    "average": ("lag", "window"),
    "shared": (),
    "sd": ("lag",),
    "frailty": (),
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
    """Accept R's `^` for a power, and dotted or reserved column names without backticks."""
    if not isinstance(formula, str):
        raise FormulaError(f"A formula must be text, not {formula!r}.")
    awkward = {column for column in columns if "." in column or column in RESERVED}

    def replace(token: re.Match) -> str:
        return f"`{token[0]}`" if token[0] in awkward else R_SPELLINGS.get(token[0], token[0])

    return re.sub(rf"{QUOTED}|[^\W\d][\w.]*|\^", replace, formula)


def column_names(text: str) -> list[str]:
    """The names in an expression that are not functions, keywords or attributes."""
    tokens = re.finditer(rf"{QUOTED}|(?<![\w.])([^\W\d]\w*)\b(?!\s*(?:\(|=(?!=)))", text)
    names = (t[1] or t[0][1:-1] for t in tokens if t[0][0] == "`" or (t[1] and t[1] not in RESERVED))
    return list(dict.fromkeys(names))


def compared_labels(text: str) -> list[tuple[str, str]]:
    """The (column, label) of each comparison such as `status == 'dead'`."""
    found = re.findall(r"""(`[^`]*`|\w+)\s*[=!]=\s*('[^']*'|"[^"]*")""", text)
    return [(column.strip("`"), label[1:-1]) for column, label in found]


def _sides(formula: str) -> list[str]:
    sides = split(formula, "~")
    if len(sides) != 2 or not all(sides):
        raise FormulaError(f"{formula!r} needs one `~`, with the outcome before it and terms after.")
    return sides


def arguments(term: str, function: str) -> list[str] | None:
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
class Terms:
    """The right side of a formula. Bar terms are the subject's, or else their cluster's."""

    fixed: str
    random: tuple[RandomTerm, ...]
    clustered: tuple[RandomTerm, ...] = ()

    def of_subject(self, subject: str) -> Self:
        own = tuple(term for term in self.random if term.group == subject)
        return replace(self, random=own, clustered=tuple(t for t in self.random if t not in own))

    @property
    def columns(self) -> list[str]:
        texts = [self.fixed, *(term.terms for term in self.random + self.clustered)]
        return column_names(" + ".join(texts + [f"`{term.group}`" for term in self.clustered]))


def _parse_terms(right: str, special: str) -> tuple[Terms, list[str]]:
    """The terms, and apart from them the arguments of any calls of `special`."""
    fixed: list[str] = []
    random, found = [], []
    for summand in split(right, "+"):
        term, *removed = split(summand, "-")
        inside = arguments(term, "")
        pieces = split(",".join(inside), "|") if inside else []
        if is_bar := len(pieces) in (2, 3) and pieces[0] and not any(pieces[1:-1]):
            random.append(RandomTerm(pieces[0], pieces[-1].strip("`"), len(pieces) == 2))
        elif (own := arguments(term, special)) is not None:
            found += own
        elif re.search(rf"(?<![\w.]){special}\s*\(", summand):
            raise FormulaError(f"In {summand!r}, use the column itself, and add {special}() apart.")
        if is_bar or own is not None:
            term = fixed.pop() if fixed else "1" if removed else ""
        if term or removed:
            fixed.append(" - ".join([term, *removed]))
    return Terms(" + ".join(fixed) or "1", tuple(random)), found


@dataclass(frozen=True)
class MarkerFormula:
    text: str
    response: str
    mean: Terms
    sigma: Terms | None
    by_row: dict[str, str]  # the expression of any offset, trials, lower and upper

    def of_subject(self, subject: str) -> Self:
        mean = self.mean.of_subject(subject)
        if not mean.random:
            raise FormulaError(
                f"{self.text!r} has no random effects for the subject. Add them as `(1 | {subject})`."
            )
        return replace(self, mean=mean, sigma=self.sigma and self.sigma.of_subject(subject))

    @property
    def sides(self) -> list[Terms]:
        return [self.mean, *filter(None, [self.sigma])]

    @property
    def predictors(self) -> list[str]:
        names = [name for side in self.sides for name in side.columns]
        return list(dict.fromkeys(names + column_names(" + ".join(self.by_row.values()))))


def parse_marker(marker: Marker, columns: Collection[str]) -> MarkerFormula:
    formula = normalised(marker.formula, columns)
    response, right = _sides(formula)
    mean, offsets = _parse_terms(right, "offset")
    if not mean.random:
        raise FormulaError(f"{formula!r} has no random effects. Add them as `(1 | id)` or `(t | id)`.")
    by_row = {"offset": " + ".join(f"({offset})" for offset in offsets)} if offsets else {}
    for option in "trials", "lower", "upper":
        if (given := getattr(marker, option)) is not None:
            by_row[option] = normalised(str(given), columns)
    sigma = None
    if marker.sigma is not None:
        *left, right = split(normalised(marker.sigma, columns), "~")
        sigma, offsets = _parse_terms(right, "offset")
        if offsets or left not in ([], [""], ["sigma"]):
            raise FormulaError(f"`sigma` must be like '~ drug + (1 | id)', not {marker.sigma!r}.")
    return MarkerFormula(formula, response, mean, sigma, by_row)


@dataclass(frozen=True)
class Association:
    kind: str
    marker: str  # for a frailty, the event that has it
    lag: float = 0.0
    window: float = math.inf
    half_life: float = math.inf

    @property
    def label(self) -> str:
        options = {name: getattr(self, name) for name in ASSOCIATION_OPTIONS[self.kind]}
        given = "".join(f", {name}={x:g}" for name, x in options.items() if 0 < x < math.inf)
        return f"{self.kind}({self.marker}{given})"


def _parse_association(
    kind: str, inside: str, markers: Collection[str], events: Collection[str]
) -> Association:
    marker, *options = split(inside, ",")
    marker = marker.strip("`'\"")
    what, choices = ("event", events) if kind == "frailty" else ("marker", markers)
    check_choice(f"{what} in {kind}():", marker, choices)
    values = {}
    for option in options:
        name, _, text = (part.strip() for part in option.partition("="))
        check_choice(f"option of {kind}():", name, ASSOCIATION_OPTIONS[kind])
        if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d{1,2})?", text) or (
            name != "lag" and not float(text)
        ):
            raise FormulaError(f"`{name}` of {kind}({marker}) must be a positive number, not {text!r}.")
        values[name] = float(text)
    if kind == "change" and "window" not in values:
        raise FormulaError(f"Say over how long, as in `change({marker}, window=1)`.")
    return Association(kind, marker, **values)


@dataclass(frozen=True)
class EventFormula:
    text: str
    start: str | None
    earliest: str | None  # with interval censoring, the event lies between this and `stop`
    stop: str
    status: str
    terms: Terms  # with each association or transform as a backticked column, named by its label
    strata: tuple[str, ...]
    associations: dict[str, Association] = field(default_factory=dict)
    transforms: dict[str, str] = field(default_factory=dict)  # calls that hold associations

    def of_subject(self, subject: str) -> Self:
        terms = self.terms.of_subject(subject)
        if [term.terms for term in terms.random] not in ([], ["1"]):
            raise FormulaError(f"In {self.text!r}, a subject's frailty must be `(1 | {subject})`.")
        return replace(self, terms=terms)

    @property
    def sides(self) -> list[Terms]:
        return [self.terms]

    @property
    def placeholders(self) -> list[str]:
        return [*self.associations, *self.transforms]

    @property
    def outcome(self) -> list[str]:
        return column_names(
            " + ".join(filter(None, [self.start, self.earliest, self.stop, self.status]))
        )

    @property
    def may_be_missing(self) -> list[str]:
        return column_names(f"{self.earliest} + {self.stop}") if self.earliest else []

    @property
    def predictors(self) -> list[str]:
        names = [*self.terms.columns, *self.strata]
        return [name for name in dict.fromkeys(names) if name not in self.placeholders]


def _outcome(left: str) -> tuple[str | None, str | None, str, str]:
    """The start, earliest, stop and status."""
    surv = arguments(left, "Surv") or []
    if is_interval := bool(surv and re.fullmatch(r"""type\s*=\s*(['"])interval2\1""", surv[-1])):
        surv.pop()
    if len(surv) not in (2, 3) or not all(surv) or any(re.match(r"\w+\s*=(?!=)", part) for part in surv):
        raise FormulaError(
            f"{left!r}: an event formula must start with Surv(time, event), Surv(start, stop, event) or "
            "Surv(left, right, type='interval2')."
        )
    start = surv[0] if len(surv) == 3 else None
    return (start, surv[-2], surv[-1], "") if is_interval else (start, None, surv[-2], surv[-1])


def _name_transforms(text: str, associations: Collection[str]) -> tuple[str, dict[str, str]]:
    """Turn each outermost call that holds an association into a backticked column."""
    transforms, depth, start = {}, 0, 0
    for token in re.finditer(rf"{QUOTED}|[^\W\d][\w.]*\s*\(|[()]", text):
        if token[0].endswith("(") and (depth or len(token[0]) > 1):
            start, depth = start if depth else token.start(), depth + 1
        elif token[0] == ")" and depth and not (depth := depth - 1):
            call = text[start : token.end()]
            if set(column_names(call)) & set(associations):
                transforms[" ".join(call.replace("`", "").split())] = call
    for label, call in sorted(transforms.items(), key=lambda item: -len(item[1])):
        text = text.replace(call, f"`{label}`")
    return text, transforms


def parse_event(formula: str, markers: Collection[str], events: Collection[str]) -> EventFormula:
    left, right = _sides(formula)
    outcome, associations = _outcome(left), {}

    def name(call: re.Match) -> str:
        if not call[1]:
            return call[0]
        association = _parse_association(call[1], call[2], markers, events)
        associations[association.label] = association
        return f"`{association.label}`"

    terms, strata = _parse_terms(right, "strata")
    pattern = rf"{QUOTED}|(?<![\w.])({'|'.join(ASSOCIATION_OPTIONS)})\s*\(((?:[^()]|\([^()]*\))*)\)"
    # The intercept makes factors drop a level; the baseline hazard then takes its place.
    text, transforms = _name_transforms(re.sub(pattern, name, f"{terms.fixed} + 1"), associations)
    columns = tuple(column.strip("`") for column in strata)
    return EventFormula(formula, *outcome, replace(terms, fixed=text), columns, associations, transforms)
