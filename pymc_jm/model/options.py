"""What users say about each submodel."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from pymc_jm.errors import FormulaError

MAX_NODES = 100


@dataclass(frozen=True)
class Marker:
    """A longitudinal submodel, such as `log(bili) ~ year * sex + (year | id)`.

    `family` is "gaussian", "bernoulli" (logit link) or "poisson" (log link).
    """

    formula: str
    family: str = "gaussian"


@dataclass(frozen=True, eq=False)
class Event:
    """A relative-risk submodel, such as `Surv(years, status == 'dead') ~ sex + value(bili)`.

    Parameters
    ----------
    baseline
        "spline", "piecewise", "weibull" or "exponential".
    data
        A table with one row per interval at risk, for `Surv(start, stop, event)`.
    knots
        For a spline or piecewise baseline: the number of segments, or the times that bound them.
        The ends of follow-up are added if the times do not reach them.
    centre
        The value of each term, by its label, at which the baseline hazard applies; by default
        its mean. For a Weibull baseline, "time" sets the reference time.
    nodes
        Gauss-Legendre nodes in each panel of the hazard integral.
    """

    formula: str
    _: KW_ONLY
    baseline: str = "spline"
    data: Any = None
    knots: int | Sequence[float] | None = None
    centre: Mapping[str, float] = field(default_factory=dict)
    nodes: int = 7


def check_nodes(nodes: object) -> None:
    if not (isinstance(nodes, int) and 2 <= nodes <= MAX_NODES):
        raise FormulaError(f"`nodes` must be a whole number from 2 to {MAX_NODES}.")


def check_choice(what: str, choice: object, choices: Collection[str]) -> None:
    if not isinstance(choice, str) or choice not in choices:
        raise FormulaError(f"Unknown {what} {choice!r}; choose from {list(choices)}.")
