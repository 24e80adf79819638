"""The grammar of formulas, which is R's, and the trees that it gives.

Python's spellings are read too: `**`, `True`, `[1, 2]`, `~x` for not, and methods as in `x.isin(...)`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedInput, v_args

from pymc_jm.errors import FormulaError

# From the loosest operator to the tightest, as in R's ?Syntax.
GRAMMAR = r"""
formula: either "~" either
?either: both | either EITHER both -> binary
?both: comparison | both BOTH comparison -> binary
?comparison: sum | sum COMPARE sum -> binary
?sum: product | sum SIGN product -> binary
?product: special | product TIMES special -> binary
?special: range | special SPECIAL range -> binary
?range: unary | range COLON unary -> binary
?unary: power | SIGN unary -> prefix | "~" unary -> tilde | NOT comparison -> prefix
?power: atom | atom POWER unary -> binary
?atom: NUMBER -> number | STRING -> string | NAME -> name | QUOTED -> quoted | "(" either ")"
    | NAME "(" arguments CLOSE -> call | atom METHOD "(" arguments CLOSE -> method
    | "[" arguments "]" -> listed | "(" either "," arguments ")" -> paired
arguments: [argument ("," argument)* ","?]
?argument: either | NAME "=" either -> keyword

EITHER: "||" | "|"
BOTH: "&&" | "&"
COMPARE.2: "==" | "!=" | "<=" | ">=" | "<" | ">"
SIGN: "+" | "-"
POWER.2: "^" | "**"
SPECIAL.2: "%in%" | "%%" | "%/%"
TIMES: "*" | "//" | "/" | "%"
COLON: ":"
NOT: "!"
CLOSE: ")"
NUMBER.2: /(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?L?/
STRING: /'[^']*'|"[^"]*"/
NAME: /\.?[^\W\d][\w.]*/
METHOD: /\.[^\W\d]\w*/
QUOTED: /`[^`]+`/
%ignore /\s+/
"""
LEVELS = ["| ||", "& &&", "!", "== != < > <= >=", "+ -", "* / // %", "%in% %% %/%", ":", "u-", "**"]
PRECEDENCE = {operator: k for k, level in enumerate(LEVELS) for operator in level.split()}
CONSTANTS = {"TRUE": True, "True": True, "T": True, "FALSE": False, "False": False, "F": False}


@dataclass(frozen=True)
class Literal:
    value: bool | float | str


@dataclass(frozen=True)
class Name:
    """A column or, unless it `is_quoted` in backticks, perhaps a constant such as `pi`."""

    name: str
    is_quoted: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Call:
    """Of a function, an operator, "[" for a list, or a ".method". `span` is its place in the text."""

    function: str
    arguments: tuple["Tree", ...]
    keywords: tuple[tuple[str, "Tree"], ...] = ()
    span: tuple[int, int] = field(default=(0, 0), compare=False)

    @property
    def children(self) -> list["Tree"]:
        return [*self.arguments, *(value for _, value in self.keywords)]

    def mapped(self, change: Callable[["Tree"], "Tree"]) -> "Call":
        keywords = tuple((name, change(value)) for name, value in self.keywords)
        return Call(self.function, tuple(map(change, self.arguments)), keywords, self.span)


type Tree = Literal | Name | Call
type Arguments = tuple[tuple[Tree, ...], tuple[tuple[str, Tree], ...]]


@v_args(inline=True)
class _Builder(Transformer):
    def formula(self, left: Tree, right: Tree) -> tuple[Tree, Tree]:
        return left, right

    def binary(self, left: Tree, operator: Token, right: Tree) -> Tree:
        return Call("**" if operator == "^" else str(operator), (left, right))

    def prefix(self, operator: Token, operand: Tree) -> Tree:
        return Call(str(operator), (operand,))

    def tilde(self, operand: Tree) -> Tree:
        return Call("~", (operand,))

    def number(self, token: Token) -> Tree:
        digits = token.removesuffix("L")
        return Literal(int(digits) if digits.isdigit() and len(digits) < 19 else float(digits))

    def string(self, token: Token) -> Tree:
        return Literal(token[1:-1])

    def name(self, token: Token) -> Tree:
        return Literal(CONSTANTS[token]) if token in CONSTANTS else Name(str(token))

    def quoted(self, token: Token) -> Tree:
        return Name(token[1:-1], is_quoted=True)

    def keyword(self, name: Token, value: Tree) -> tuple[str, Tree]:
        return str(name), value

    def arguments(self, *given: Any) -> Arguments:
        positional = tuple(x for x in given if isinstance(x, Literal | Name | Call))
        return positional, tuple(x for x in given if isinstance(x, tuple))

    def call(self, name: Any, given: Arguments, close: Any) -> Tree:
        column, _, method = name.rpartition(".")
        if column and column not in ("np", "contr", "as", "is"):  # R's names may hold dots
            return self.method(Name(column), f".{method}", given, close)
        return Call(str(name), *given, (name.start_pos, close.end_pos))

    def method(self, receiver: Tree, name: str, given: Arguments, close: Token) -> Tree:
        return Call(str(name), (receiver, *given[0]), given[1])

    def listed(self, given: Arguments) -> Tree:
        return Call("[", *given)

    def paired(self, first: Tree, given: Arguments) -> Tree:
        return Call("(", (first, *given[0]), given[1])


@cache
def _parser() -> Lark:
    return Lark(GRAMMAR, parser="lalr", start=["either", "formula"], transformer=_Builder())


def _parsed(text: str, start: str) -> Any:
    try:
        return _parser().parse(text, start)
    except UnexpectedInput as error:
        if text.count("(") != text.count(")") or any(text.count(mark) % 2 for mark in "`'\""):
            raise FormulaError(f"Unbalanced brackets or quotes in {text!r}.") from None
        if start == "formula" and (text.count("~") != 1 or "~" in (text.strip()[:1], text.strip()[-1:])):
            raise FormulaError(f"{text!r} needs one `~`, between the outcome and the terms.") from None
        raise FormulaError(f"Cannot read {text!r} from {text[error.pos_in_stream :]!r} on.") from None


@lru_cache(4096)
def parse(expression: str) -> Tree:
    return _parsed(expression, "either")


def parse_formula(formula: str) -> tuple[Tree, Tree]:
    return _parsed(formula, "formula")


def walk(tree: Tree) -> Iterator[Tree]:
    """Every node, each before its children, from left to right."""
    waiting = [tree]
    while waiting:
        yield (node := waiting.pop())
        if isinstance(node, Call):
            waiting += node.children[::-1]


def is_call(tree: Tree, *functions: str) -> bool:
    return isinstance(tree, Call) and tree.function in functions


def in_backticks(name: Name) -> str:
    return f"`{name.name}`" if name.is_quoted else name.name


def label(tree: Tree) -> str:
    """For people, as in a coefficient's name."""
    return unparse(tree, lambda name: name.name)


def unparse(tree: Tree, write: Callable[[Name], str] = in_backticks) -> str:
    """In one spacing, with the brackets that R needs, and those that Python would."""
    if isinstance(tree, Literal):
        return repr(tree.value) if not isinstance(tree.value, str) else _quoted(tree.value)
    if isinstance(tree, Name):
        return write(tree)

    def operand(node: Tree, least: int) -> str:
        is_compared = tree.function[0] in "&|" and _precedence(node) == PRECEDENCE["=="]
        text = unparse(node, write)
        return f"({text})" if _precedence(node) < least or is_compared else text

    function = tree.function
    own = _precedence(tree)
    if own < len(LEVELS) and len(tree.arguments) == 1:
        return function + operand(tree.arguments[0], PRECEDENCE["u-"])
    if own < len(LEVELS):
        left = operand(tree.arguments[0], own + (own in (PRECEDENCE["**"], PRECEDENCE["=="])))
        right = operand(tree.arguments[1], own + (function != "**"))
        return f"{left}:{right}" if function == ":" else f"{left} {function} {right}"
    given = [unparse(node, write) for node in tree.arguments]
    given += [f"{name}={unparse(node, write)}" for name, node in tree.keywords]
    if function[0] == ".":
        return f"{operand(tree.arguments[0], own)}{function}({', '.join(given[1:])})"
    inside = ", ".join(given)
    if function == "(":
        return f"({inside},)" if len(given) == 1 else f"({inside})"
    return f"[{inside}]" if function == "[" else f"{function}({inside})"


def _quoted(text: str) -> str:
    return f'"{text}"' if "'" in text else f"'{text}'"


def _precedence(tree: Tree) -> int:
    if not isinstance(tree, Call):
        return len(LEVELS)
    is_sign = tree.function in ("+", "-", "~") and len(tree.arguments) == 1
    return PRECEDENCE.get("u-" if is_sign else tree.function, len(LEVELS))
