"""The curves that a marker's formula can call by name. Each stands for an expression."""

from collections.abc import Mapping
from typing import NamedTuple

from pymc_jm.errors import FormulaError
from pymc_jm.formulas.expressions import columns_of
from pymc_jm.formulas.grammar import Call, Name, Tree, parse, unparse, walk


class NamedCurve(NamedTuple):
    expression: str  # of its parameters and t
    regrowth: str | None = None  # the time at which its slope is zero

    @property
    def parameters(self) -> list[str]:
        return [name for name in columns_of(parse(self.expression)) if name != "t"]


# Treatment starts at time 0, so before it a tumour only grows.
NAMED_CURVES = {
    "stein_fojo": NamedCurve(
        "exp(first) * (exp(exp(shrink) * -pmax(t, 0)) + exp(exp(grow) * t) - 1)",
        "(shrink - grow) / (exp(shrink) + exp(grow))",
    ),
    "generalised_stein_fojo": NamedCurve(
        "exp(first) * (expit(share) * exp((exp(shrink) + exp(grow)) * -pmax(t, 0)) + expit(-share))"
        " * exp(exp(grow) * t)",
        "(share + shrink - grow) / (exp(shrink) + exp(grow))",
    ),
    "claret_bruno": NamedCurve(
        "exp(first) * exp(exp(shrink - resist) * expm1(exp(resist) * -pmax(t, 0)) + exp(grow) * t)",
        "(shrink - grow) / exp(resist)",
    ),
    "emax": NamedCurve("first + effect * pmax(t, 0) / (exp(half) + pmax(t, 0))"),
    "logistic": NamedCurve("exp(limit) * expit(exp(rate) * (t - middle))"),
}
NAMED_CURVES["generalized_stein_fojo"] = NAMED_CURVES["generalised_stein_fojo"]


def named_in(tree: Tree) -> list[NamedCurve]:
    calls = (node.function for node in walk(tree) if isinstance(node, Call))
    return [NAMED_CURVES[function] for function in calls if function in NAMED_CURVES]


def substituted(tree: Tree, replacements: Mapping[str, Tree]) -> Tree:
    if isinstance(tree, Call):
        return tree.mapped(lambda child: substituted(child, replacements))
    return replacements.get(tree.name, tree) if isinstance(tree, Name) else tree


def written_out(tree: Tree) -> Tree:
    """With each named curve's expression in place of its call."""
    if not isinstance(tree, Call):
        return tree
    if tree.function not in NAMED_CURVES:
        return tree.mapped(written_out)
    curve = NAMED_CURVES[tree.function]
    if len(tree.arguments) != 1 or tree.keywords:
        raise FormulaError(
            f"In {unparse(tree)!r}, give only the time, as in `{tree.function}(year)`. The formulas of "
            f"{curve.parameters} go in `jm.Marker(..., parameters={{...}})`."
        )
    return substituted(parse(curve.expression), {"t": written_out(tree.arguments[0])})
