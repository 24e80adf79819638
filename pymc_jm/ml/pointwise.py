"""Each subject's marginal log-likelihood at each posterior draw."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import xarray as xr
from rich.progress import track

from pymc_jm.errors import ConvergenceWarning, ModelError, ResultError, warn
from pymc_jm.ml.integration.integral import Integral, discrepancy
from pymc_jm.ml.integration.quadrature import Quadrature, Rule
from pymc_jm.ml.parameters import Parameters

TOLERANCE = 0.02
CHECKED_DRAWS = 5


class Plan(NamedTuple):
    """How to integrate at the draws of one chain."""

    rule: Rule
    error: float
    adapts: bool  # whether modes move so much that each draw needs its own nodes


def _plan(
    integral: Integral,
    locate: Callable[[int], np.ndarray],
    length: int,
    quadrature: Quadrature,
    tolerance: float,
) -> Plan:
    """Adapt the nodes in the middle of a chain, and check them as carried to its furthest draws."""
    rules = quadrature.rules(*integral.target.shape)
    stride = max(1, length // 200)
    xs = np.array([locate(draw) for draw in range(0, length, stride)])
    middle = np.median(xs, axis=0)
    integral.adapt(middle, rules[0])
    reach = np.nan_to_num(np.abs(xs - middle) / xs.std(axis=0)).max(axis=1)
    furthest = np.argsort(reach)[-CHECKED_DRAWS:] * stride

    def plan(checks: list[tuple[int, float]], adapts: bool) -> Plan:
        levels, errors = zip(*checks, strict=True)
        return Plan(rules[0 if quadrature.nodes else max(levels)], max(errors), adapts)

    carried = plan([integral.refine(locate(draw), rules, tolerance) for draw in furthest], False)
    if carried.rule.kind == "prior":
        return carried
    # A finer rule cannot show a mode that lies far from its nodes. A fresh search can.
    checks, gap = [], 0.0
    for x in map(locate, furthest):
        if carried.error > tolerance or integral.mixture or integral.cover(x):
            with integral.adapted(x, rules[0]):
                checks.append(integral.refine(x, rules, tolerance))
                fresh = integral(x, rules[checks[-1][0]]).by_subject
            gap = max(gap, discrepancy(fresh, integral(x, carried.rule).by_subject))
    if checks and max(gap, carried.error) > tolerance + (adapting := plan(checks, True)).error:
        return adapting
    return carried


def pointwise(
    integral: Integral,
    parameters: Parameters,
    posterior: xr.Dataset,
    quadrature: Quadrature,
    progressbar: bool,
) -> np.ndarray:
    """Shape (chain, draw, subject)."""
    names = [rv.name for rv in parameters.rvs]
    if missing := [name for name in names if name not in posterior]:
        raise ResultError(f"The posterior lacks {missing}, which the likelihood depends on.")
    draws = {name: posterior[name].transpose("chain", "draw", ...).to_numpy() for name in names}
    chains, length = posterior.sizes["chain"], posterior.sizes["draw"]
    result = np.empty((chains, length, integral.target.shape[1]))
    worst = 0.0
    tolerance = quadrature.tolerance or TOLERANCE

    def locate(chain: int, draw: int) -> np.ndarray:
        point = parameters.point({name: values[chain, draw] for name, values in draws.items()})
        return integral.target.locate(point)[0]

    order = np.ndindex(chains, length)
    for chain, draw in track(order, "Integrating", chains * length, disable=not progressbar):
        if draw == 0:
            plan = _plan(integral, partial(locate, chain), length, quadrature, tolerance)
            worst = max(worst, plan.error)
        x = locate(chain, draw)
        if plan.adapts:
            integral.adapt(x, plan.rule)
        result[chain, draw] = integral(x, plan.rule).by_subject
    if not np.isfinite(result).all():
        raise ModelError("The log-likelihood is not finite at some draws. Are they from this model?")
    if not worst < tolerance:
        warn(
            f"The integral over the random effects is accurate only to about {worst:.2g} a subject. "
            "Pass `quadrature=jm.Quadrature(nodes=...)` with more nodes.",
            ConvergenceWarning,
        )
    return result
