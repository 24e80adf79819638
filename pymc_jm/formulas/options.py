"""What users say about each submodel."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from pymc_jm.errors import FormulaError
from pymc_jm.formulas.families import Family

MAX_NODES = 100


@dataclass(frozen=True)
class Marker:
    """A longitudinal submodel, such as `log(bili) ~ year * sex + (year | id)`.

    Parameters
    ----------
    formula
        The measurement and its terms, or a curve such as `sld ~ stein_fojo(year)`.
    family
        A name from the manual's table, or your own `Family`.
    parameters
        For a curve, the formula of each of its parameters. The right side of `formula` is then an
        expression of them and of columns. A named curve's default to "1 + (1 || id)".
    sigma
        A formula for the log of the residual SD, such as "~ drug + (1 | id)".
    trials
        For the binomial families: a number, or an expression of columns.
    lower, upper
        Detection limits of a marker with normal or log-normal noise, on the scale of the formula's left
        side: numbers, or expressions of columns. A value at or beyond a limit is censored there.

    Examples
    --------
    >>> by_arm = "0 + arm + (1 || id)"
    >>> jm.Marker("sld ~ stein_fojo(year)", "lognormal", parameters={"shrink": by_arm, "grow": by_arm})
    >>> jm.Marker("y ~ a * exp(-exp(k) * year)", parameters={"a": "1 + (1 | id)", "k": "arm"})
    """

    formula: str
    family: str | Family = "gaussian"
    _: KW_ONLY
    parameters: Mapping[str, str] | None = None
    sigma: str | None = None
    trials: int | str | None = None
    lower: float | str | None = None
    upper: float | str | None = None


@dataclass(frozen=True, eq=False)
class Event:
    """A relative-risk submodel, such as `Surv(years, status == 'dead') ~ sex + value(bili)`.

    Parameters
    ----------
    formula
        With `Surv(...)` on the left, and covariates and associations on the right.
    baseline
        "spline" or "piecewise"; or, parametric and so able to extrapolate, "weibull", "gompertz",
        "exponential", "loglogistic" or "lognormal".
    data
        A table with one row per interval at risk, for `Surv(start, stop, event)`.
    knots
        For a spline or piecewise baseline: the number of segments, or the times that bound them.
        The ends of follow-up are added if the times do not reach them.
    centre
        The value of each term, by its label, at which the baseline hazard applies; by default
        its mean. For a Weibull or Gompertz baseline, "time" sets the reference time.
    nodes
        Nodes in each panel of the hazard integral, before any refinement: by default 4, or 8 for a
        baseline without knots.
    ties
        "auto" takes times that fall on a few dates as rounded up to them. "exact" never does.
    transition
        In a multi-state model, the names of the states that the event leads (from, to).
    recurrent
        For an event that can repeat, the clock of its baseline: "gap" or "calendar".
    shrinkage
        "ridge" or "horseshoe", for the prior of the associations.

    Examples
    --------
    >>> jm.Event("Surv(years, status == 'dead') ~ age + value(bili) + slope(bili)", baseline="weibull")
    """

    formula: str
    _: KW_ONLY
    baseline: str = "spline"
    data: Any = None
    knots: int | Sequence[float] | None = None
    centre: Mapping[str, float] = field(default_factory=dict)
    nodes: int | None = None
    ties: str = "auto"
    transition: tuple[str, str] | None = None
    recurrent: str | None = None
    shrinkage: str | None = None


def check_nodes(nodes: object) -> None:
    if nodes is not None and not (isinstance(nodes, int) and 2 <= nodes <= MAX_NODES):
        raise FormulaError(f"`nodes` must be a whole number from 2 to {MAX_NODES}.")


def check_kind(what: str, given: object, kind: Any, example: str) -> None:
    if not isinstance(given, kind):
        raise FormulaError(f"`{what}` must be like {example}, not {given!r}.")


def check_choice(what: str, choice: object, choices: Collection[str]) -> None:
    if not isinstance(choice, str) or choice not in choices:
        raise FormulaError(f"Unknown {what} {choice!r}; choose from {list(choices)}.")
