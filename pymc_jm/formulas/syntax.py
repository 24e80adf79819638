"""The parts of a formula: its outcome, terms, bars, strata and associations."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from pymc_jm.errors import FormulaError
from pymc_jm.formulas import functions, grammar
from pymc_jm.formulas.expressions import column_names, columns_of, evaluating, value_of
from pymc_jm.formulas.grammar import Call, Literal, Name, Tree, is_call, parse, unparse, walk
from pymc_jm.formulas.named_curves import named_in, substituted, written_out
from pymc_jm.formulas.options import Marker, check_choice, check_kind

type Names = Collection[str]
type Formula = MarkerFormula | EventFormula

RESERVED = {*grammar.CONSTANTS, *functions.CONSTANTS}
RESPELT = {"^": "**", "splines::": "", "survival::": "", "stats::": "", "base::": ""}
ALGEBRA = "+", "-", "*", ":", "/", "**", "%in%"


def normalised(formula: object, columns: Iterable[str]) -> str:
    """With one spelling of a power, and backticks around a column that is named like a constant."""
    if not isinstance(formula, str):
        raise FormulaError(f"A formula must be text, not {formula!r}.")
    awkward = RESERVED.intersection(columns)

    def respelt(token: re.Match) -> str:
        return f"`{token[0]}`" if token[0] in awkward else RESPELT.get(token[0], token[0])

    quoted = r"""`[^`]*`|'[^']*'|"[^"]*\""""
    package = "(splines|survival|stats|base)::"
    return re.sub(rf"{quoted}|{package}|[^\W\d][\w.]*(\s*\()?|\^", respelt, formula)


def summands(tree: Tree) -> list[tuple[str, Tree]]:
    """Each term of a sum, with its sign."""
    found: list[tuple[str, Tree]] = []
    while isinstance(tree, Call) and tree.function in ("+", "-") and len(tree.arguments) == 2:
        right = tree.arguments[1]
        found[:0] = summands(right) if tree.function == "+" else [("-", right)]
        tree = tree.arguments[0]
    if isinstance(tree, Call) and tree.function in ("+", "-"):
        return [(tree.function, tree.arguments[0]), *found]
    return [("+", tree), *found]


def added(terms: Iterable[tuple[str, Tree]]) -> str:
    """The text of signed terms."""
    texts = (f"{sign} {_as_summand(term)}" for sign, term in terms)
    return " ".join(texts).removeprefix("+ ") or "1"


def _as_summand(term: Tree) -> str:
    return unparse(Call("+", (Literal(0), term))).removeprefix("0 + ")


def is_algebra(tree: Tree) -> bool:
    """Whether it combines terms, as `a * b` does, and is not itself one, as `log(a)` and `a > 2` are."""
    if isinstance(tree, Call) and tree.function == "%in%":
        return bool(columns_of(tree.arguments[1]))
    return is_call(tree, *ALGEBRA)


def factors_in(tree: Tree) -> Iterator[Tree]:
    for _, term in summands(tree):
        if isinstance(term, Call) and is_algebra(term):
            for operand in term.arguments:
                yield from factors_in(operand)
        elif not isinstance(term, Literal):
            yield term


@dataclass(frozen=True)
class RandomTerm:
    terms: str
    group: str
    correlated: bool
    within: str | None = None  # the outer grouping, if it was written as `outer/group`
    by: str | None = None  # a column whose groups have SDs of their own


@dataclass(frozen=True)
class Terms:
    """The right side of a formula. Bar terms are the subject's, or else their cluster's."""

    fixed: str
    random: tuple[RandomTerm, ...]
    clustered: tuple[RandomTerm, ...] = ()

    def of_subject(self, subject: str) -> Self:
        own = tuple(term for term in self.random if term.group == subject)
        clustered = tuple(term for term in self.random if term not in own)
        if grouped := [term.group for term in clustered if term.by]:
            raise FormulaError(f"Only subjects' SDs can differ by group, not those of {grouped[0]!r}.")
        return replace(self, random=own, clustered=clustered)

    @property
    def columns(self) -> list[str]:
        texts = [self.fixed, *(term.terms for term in self.random + self.clustered)]
        groups = [term.group for term in self.clustered] + [term.by for term in self.random if term.by]
        return column_names(*texts, *(f"`{group}`" for group in groups))

    @property
    def sides(self) -> list["Terms"]:
        return [self]


@dataclass(frozen=True)
class CurveTerms:
    """The right side of a nonlinear formula: an expression, and the terms of each of its parameters."""

    expression: Tree
    parameters: dict[str, Terms]
    defaulted: tuple[str, ...]  # the parameters that were given no formula
    derived: dict[str, Tree]  # expressions of the parameters that have names

    def of_subject(self, subject: str) -> Self:
        default = Terms("1", (RandomTerm("1", subject, correlated=False),))
        parameters = {
            name: default if name in self.defaulted else terms.of_subject(subject)
            for name, terms in self.parameters.items()
        }
        return replace(self, parameters=parameters)

    @property
    def columns(self) -> list[str]:
        own = [name for name in columns_of(self.expression) if name not in self.parameters]
        return list(dict.fromkeys(own + [name for terms in self.sides for name in terms.columns]))

    @property
    def sides(self) -> list[Terms]:
        return list(self.parameters.values())


def _bar(tree: Tree) -> list[RandomTerm]:
    """The terms of `(t | id)` or `(1 | centre/id)`, or none if it is no bar, like `(a > 1 | b > 2)`."""
    if not (isinstance(tree, Call) and tree.function in ("|", "||")):
        return []
    left, right = tree.arguments
    term = partial(RandomTerm, added(summands(left)), correlated=tree.function == "|")
    match right:
        case Name(group):
            return [term(group)]
        case Call("/", (Name(outer), Name(inner))):
            return [term(outer), term(inner, within=outer)]
        case Call(":", (Name(outer), Name(inner))):
            return [term(inner, within=outer)]
        case Call("gr", (Name(group),), (("by", Name(by)),)):
            return [term(group, by=by)]
        case Call("gr"):
            raise FormulaError(f"In ({unparse(tree)}), name two columns, as in `gr(id, by=arm)`.")
    if is_algebra(right) or is_call(right, *functions.AS_FACTOR):
        raise FormulaError(f"In ({unparse(tree)}), the grouping must be a column, or `centre/id`.")
    return []


def _parse_terms(
    right: Tree, *apart: str, change: Callable[[Tree], Tree] = lambda term: term
) -> tuple[Terms, dict[str, list[Tree]]]:
    """The terms, each fixed one after a `change`, and apart the arguments of calls of some functions."""
    fixed, random = [], []
    found: dict[str, list[Tree]] = {name: [] for name in apart}
    for sign, term in summands(right):
        if sign == "+" and (bar := _bar(term)):
            random += bar
        elif sign == "+" and isinstance(term, Call) and term.function in apart:
            found[term.function] += term.children
        else:
            _refuse_inside(term, apart)
            fixed.append((sign, change(term)))
    return Terms(added(fixed), tuple(random)), found


def _refuse_inside(term: Tree, apart: Collection[str]) -> None:
    text = unparse(term)
    for node in walk(term):
        if isinstance(node, Call) and node.function in apart:
            raise FormulaError(f"In {text!r}, use the column itself, and add {node.function}() apart.")
    if any(map(_bar, factors_in(term))):
        raise FormulaError(f"In {text!r}, add the random effects apart. For `or`, use I(a | b).")


@dataclass(frozen=True)
class MarkerFormula:
    text: str
    response: str
    mean: Terms | CurveTerms
    sigma: Terms | None
    by_row: dict[str, str]  # the expression of any offset, trials, lower and upper
    failures: str | None = None  # the second argument of `cbind`

    def of_subject(self, subject: str) -> Self:
        mean = self.mean.of_subject(subject)
        if not any(side.random for side in mean.sides):
            raise FormulaError(
                f"{self.text!r} has no random effects for the subject. Add them as `(1 | {subject})`."
            )
        return replace(self, mean=mean, sigma=self.sigma and self.sigma.of_subject(subject))

    @property
    def sides(self) -> list[Terms]:
        return [*self.mean.sides, *filter(None, [self.sigma])]

    @property
    def expressions(self) -> list[str]:
        curve = [unparse(self.mean.expression)] if isinstance(self.mean, CurveTerms) else []
        return [self.response, *curve, *self.by_row.values(), *(side.fixed for side in self.sides)]

    @property
    def predictors(self) -> list[str]:
        names = self.mean.columns + (self.sigma.columns if self.sigma else [])
        return list(dict.fromkeys(names + column_names(*self.by_row.values())))


def parse_marker(marker: Marker, columns: Collection[str]) -> MarkerFormula:
    formula = normalised(marker.formula, columns)
    response, right = grammar.parse_formula(formula)
    mean: Terms | CurveTerms
    if marker.parameters is not None or named_in(right):
        mean, found = _parse_curve(right, marker.parameters, columns)
    else:
        mean, found = _parse_terms(right, "offset")
    has_defaults = isinstance(mean, CurveTerms) and mean.defaulted
    if not (has_defaults or any(side.random for side in mean.sides)):
        raise FormulaError(f"{formula!r} has no random effects. Add them as `(1 | id)` or `(t | id)`.")
    offset = " + ".join(f"({unparse(x)})" for x in found["offset"])
    by_row = {"offset": offset} if offset else {}
    for option in "trials", "lower", "upper":
        if (given := getattr(marker, option)) is not None:
            by_row[option] = unparse(parse(normalised(str(given), columns)))
    failures = None
    if isinstance(response, Call) and response.function == "cbind":
        if len(response.arguments) != 2 or "trials" in by_row:
            raise FormulaError(f"In {formula!r}, give `cbind(successes, failures)` or `trials`.")
        successes, others = response.arguments
        response, failures = successes, unparse(others)
        by_row["trials"] = unparse(_total(successes, others))
    sigma = None if marker.sigma is None else _parse_side("sigma", marker.sigma, columns)
    return MarkerFormula(formula, unparse(response), mean, sigma, by_row, failures)


def _total(successes: Tree, failures: Tree) -> Tree:
    match failures:
        case Call("-", (trials, subtracted)) if subtracted == successes:
            return trials
    return Call("+", (successes, failures))


def _parse_curve(
    right: Tree, given: Mapping[str, str] | None, columns: Collection[str]
) -> tuple[CurveTerms, dict[str, list[Tree]]]:
    """The curve, and apart any offsets."""
    check_kind("parameters", given, Mapping | None, "{'grow': 'arm + (1 | id)'}")
    given = given or {}
    terms = summands(right)
    offsets = [t for sign, t in terms if sign == "+" and isinstance(t, Call) and t.function == "offset"]
    curve = parse(added(term for term in terms if term[1] not in offsets)) if offsets else right
    if any(_bar(term) for _, term in terms):
        raise FormulaError(
            f"In the curve {unparse(right)!r}, random effects belong in the formulas of its parameters, "
            "as in `parameters={'first': '1 + (1 | id)'}`."
        )
    expression = written_out(curve)
    named = named_in(curve)
    own = [name for one in named for name in one.parameters]
    if len(named) > 1:
        raise FormulaError(f"The curves of {unparse(right)!r} would share names. Write one of them out.")
    names = columns_of(expression)
    for name in given:
        if name in columns and name not in own:
            raise FormulaError(f"{name!r} is both a column and a parameter of the curve. Rename one.")
        check_choice("parameter of the curve:", name, [n for n in names if n in own or n not in columns])
        if not name.replace(".", "_").isidentifier():
            raise FormulaError(f"{name!r} cannot name a parameter: use letters, digits, dots and _.")
    parameters = {n: _parse_side(n, given.get(n, "1"), columns) for n in names if n in (*own, *given)}
    defaulted = tuple(name for name in own if name not in given)
    derived = {"regrowth": parse(named[0].regrowth)} if named and named[0].regrowth else {}
    curve_terms = CurveTerms(expression, parameters, defaulted, derived)
    return curve_terms, {"offset": [x for offset in offsets for x in offset.children]}


def _parse_side(name: str, formula: str, columns: Collection[str]) -> Terms:
    right = re.sub(rf"^\s*({re.escape(name)})?\s*~", "", normalised(formula, columns))
    if "~" not in right:
        terms, found = _parse_terms(parse(right), "offset")
        if not found["offset"]:
            return terms
    raise FormulaError(f"`{name}` must be like '~ drug + (1 | id)', not {formula!r}.")


@dataclass(frozen=True)
class Association:
    kind: str
    marker: str  # for a frailty, the event that has it
    lag: float = 0.0
    window: float = math.inf
    half_life: float = math.inf
    parameter: str | None = None  # of the marker's curve

    @property
    def label(self) -> str:
        options = {"lag": self.lag, "window": self.window, "half_life": self.half_life}
        given = "".join(f", {name}={x:g}" for name, x in options.items() if 0 < x < math.inf)
        names = ", ".join(filter(None, [self.marker, self.parameter]))
        return f"{self.kind}({names}{given})"


def _parse_association(call: Call, options: Names, markers: Names, events: Names) -> Association:
    kind = call.function
    names = [grammar.label(argument).strip("'\"") for argument in call.arguments]
    parameter = names.pop() if kind == "parameter" else None
    marker = ", ".join(names)
    what, choices = ("event", events) if kind == "frailty" else ("marker", markers)
    check_choice(f"{what} in {kind}():", marker, choices)
    values = {}
    for name, tree in call.keywords:
        check_choice(f"option of {kind}():", name, options)
        with evaluating(unparse(call)):
            value = None if columns_of(tree) else value_of(tree, {}, {})
        if not (isinstance(value, int | float) and 0 <= value < 1e100 and (value or name == "lag")):
            raise FormulaError(
                f"`{name}` of {kind}({marker}) must be a positive number, not {unparse(tree)!r}."
            )
        values[name] = float(value)
    return Association(kind, marker, parameter=parameter, **values)


def _of_single_parameters(call: Call, markers: Mapping[str, Marker]) -> Tree:
    """`parameter(m, a / b)` as `parameter(m, a) / parameter(m, b)`."""
    if len(call.arguments) != 2:
        raise FormulaError(f"Write {unparse(call)!r} as `parameter(marker, name)`.")
    marker, wanted = (Name(str(x.value)) if isinstance(x, Literal) else x for x in call.arguments)
    check_choice("marker in parameter():", name := grammar.label(marker), markers)
    if not isinstance(curve := parse_marker(markers[name], ()).mean, CurveTerms):
        raise FormulaError(f"{name!r} has no curve, and so no parameters. Use shared({name}).")
    for column in columns_of(wanted) or [grammar.label(wanted)]:
        check_choice(f"parameter of {name!r}:", column, curve.parameters | curve.derived)
    singles = {own: Call("parameter", (marker, Name(own)), call.keywords) for own in curve.parameters}
    derived = {own: substituted(tree, singles) for own, tree in curve.derived.items()}
    return substituted(wanted, derived | singles)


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
    transforms: dict[str, Tree] = field(default_factory=dict)  # factors that hold associations
    cluster: tuple[str, ...] = ()  # R's way to name the subject

    def of_subject(self, subject: str) -> Self:
        terms = self.terms.of_subject(subject)
        if [(term.terms, term.by) for term in terms.random] not in ([], [("1", None)]):
            raise FormulaError(f"In {self.text!r}, a subject's frailty must be `(1 | {subject})`.")
        if others := [column for column in self.cluster if column != subject]:
            raise FormulaError(
                f"cluster() may only name the subject, {subject!r}. For groups of subjects, add "
                f"`(1 | {others[0]})`."
            )
        return replace(self, terms=terms)

    @property
    def sides(self) -> list[Terms]:
        return [self.terms]

    @property
    def expressions(self) -> list[str]:
        return list(filter(None, [self.start, self.earliest, self.stop, self.status, self.terms.fixed]))

    @property
    def placeholders(self) -> list[str]:
        return [*self.associations, *self.transforms]

    @property
    def outcome(self) -> list[str]:
        return column_names(self.start, self.earliest, self.stop, self.status)

    @property
    def known_at_entry(self) -> list[str]:
        """The outcome's columns that say where the clock starts, as `age` does in `exit - age`."""
        times = (parse(text) for text in (self.earliest, self.stop) if text)
        nodes = (node for tree in times for node in walk(tree) if isinstance(node, Call))
        subtracted = [unparse(node.arguments[-1]) for node in nodes if node.function == "-"]
        known = column_names(self.start, *subtracted)
        return known if set(column_names(self.stop)) - set(known) else column_names(self.start)

    @property
    def may_be_missing(self) -> list[str]:
        ends = column_names(self.earliest, self.stop) if self.earliest else []
        return [column for column in ends if column not in self.known_at_entry]

    @property
    def predictors(self) -> list[str]:
        names = [*self.terms.columns, *self.strata]
        return [name for name in dict.fromkeys(names) if name not in self.placeholders]


def _outcome(left: Tree) -> tuple[str | None, str | None, str, str]:
    """The start, earliest, stop and status. Arguments are matched to R's names as R matches them."""
    surv = left if isinstance(left, Call) and left.function == "Surv" else Call("", ())
    named, positional = dict(surv.keywords), list(surv.arguments)
    kind = named.pop("type", Literal("right"))
    given = []
    for name in "time", "time2", "event":
        if name in named or positional:
            given.append(unparse(named.pop(name) if name in named else positional.pop(0)))
    kinds = [Literal(name) for name in ("right", "counting", "interval2")]
    if named or positional or len(given) < 2 or kind not in kinds:
        raise FormulaError(
            f"{unparse(left)!r}: an event formula must start with Surv(time, event), Surv(start, stop, "
            "event) or Surv(left, right, type='interval2')."
        )
    start = given[0] if len(given) == 3 else None
    if kind == Literal("interval2"):
        return start, given[-2], given[-1], ""
    return start, None, given[-2], given[-1]


def parse_event(
    formula: str, kinds: Mapping[str, Names], markers: Mapping[str, Marker], events: Names
) -> EventFormula:
    """`kinds` holds the options of each kind of association."""
    source = _with_quoted_names(formula, kinds, [*markers, *events])
    left, right = grammar.parse_formula(source)
    outcome = _outcome(left)
    associations: dict[str, Association] = {}
    transforms: dict[str, Tree] = {}
    written: dict[str, str] = {}  # each association's label, by its text

    def with_labels(tree: Tree) -> Tree:
        if not isinstance(tree, Call):
            return tree
        if tree.function not in kinds:
            return tree.mapped(with_labels)
        if tree.function == "parameter":
            single = _of_single_parameters(tree, markers)
            if not (isinstance(single, Call) and single.function == "parameter"):
                return with_labels(single)
        association = _parse_association(tree, kinds[tree.function], markers, events)
        associations[association.label] = association
        if text := source[slice(*tree.span)]:
            written[text] = association.label
        return Name(association.label, is_quoted=True)

    def with_placeholders(tree: Tree) -> Tree:
        if isinstance(tree, Call) and is_algebra(tree):
            return tree.mapped(with_placeholders)
        factor = with_labels(tree)
        if not (isinstance(factor, Call) and associations.keys() & set(columns_of(factor))):
            return factor
        label = source[slice(*tree.span)] if isinstance(tree, Call) else ""
        label = label or grammar.label(factor)
        for text, own in written.items():
            label = label.replace(text, own)
        transforms[label := " ".join(label.replace("`", "").split())] = factor
        return Name(label, is_quoted=True)

    terms, found = _parse_terms(right, "strata", "cluster", change=with_placeholders)
    if others := [unparse(x) for x in found["strata"] + found["cluster"] if not isinstance(x, Name)]:
        raise FormulaError(f"strata() and cluster() take columns. Add {others[0]} to the table as one.")
    strata, cluster = (tuple(map(grammar.label, found[name])) for name in ("strata", "cluster"))
    # The intercept makes factors drop a level; the baseline hazard then takes its place.
    terms = replace(terms, fixed=f"{terms.fixed} + 1")
    return EventFormula(formula, *outcome, terms, strata, associations, transforms, cluster)


def _with_quoted_names(formula: str, kinds: Names, names: Names) -> str:
    """A submodel's name needs no backticks in an association, even as `value(serum bili)`."""
    calls, known = "|".join(kinds), "|".join(map(re.escape, names))
    return re.sub(rf"(?<![\w.])({calls})\s*\(\s*({known})\s*(?=[,)])", r"\1(`\2`", formula)
