"""Each subject's marginal log-likelihood at each posterior draw."""

import warnings

import numpy as np
import xarray as xr
from rich.progress import track

from pymc_jm.density.carry import temper_carry
from pymc_jm.density.integral import Integral
from pymc_jm.density.quadrature import Quadrature
from pymc_jm.errors import ConvergenceWarning, ModelError, ResultError
from pymc_jm.ml.parameters import Parameters

TOLERANCE = 0.02
CHECKED_DRAWS = 5


def pointwise(
    integral: Integral,
    parameters: Parameters,
    posterior: xr.Dataset,
    quadrature: Quadrature,
    progressbar: bool,
) -> np.ndarray:
    """Shape (chain, draw, subject). The nodes are adapted once a chain, and carried to each draw."""
    target, names = integral.target, [rv.name for rv in parameters.rvs]
    if missing := [name for name in names if name not in posterior]:
        raise ResultError(f"The posterior lacks {missing}, which the likelihood depends on.")
    draws = {name: posterior[name].transpose("chain", "draw", ...).to_numpy() for name in names}
    ladder, tolerance = quadrature.ladder(*target.shape), quadrature.tolerance or TOLERANCE
    chains, length = posterior.sizes["chain"], posterior.sizes["draw"]
    result, worst = np.empty((chains, length, target.shape[1])), 0.0

    def locate(chain: int, draw: int) -> np.ndarray:
        return target.locate(parameters.point({n: values[chain, draw] for n, values in draws.items()}))[
            0
        ]

    order = np.ndindex(chains, length)
    for chain, draw in track(order, "Integrating", chains * length, disable=not progressbar):
        if draw == 0:
            xs = np.array([locate(chain, k) for k in range(0, length, max(1, length // 200))])
            middle = np.median(xs, axis=0)
            integral.adapt(middle, ladder[0])
            temper_carry(target, xs)
            # The carry is least accurate at the draws furthest from where it was fitted.
            reach = np.nan_to_num(np.abs(xs - middle) / xs.std(axis=0)).max(axis=1)
            furthest = np.argsort(reach)[-CHECKED_DRAWS:] * max(1, length // 200)
            checks = [integral.refine(locate(chain, k), ladder, tolerance) for k in furthest]
            rule = ladder[0 if quadrature.nodes else max(rung for rung, _ in checks)]
            worst = max(worst, *(error for _, error in checks))
        result[chain, draw] = integral(locate(chain, draw), rule).by_subject
    if not np.isfinite(result).all():
        raise ModelError("The log-likelihood is not finite at some draws. Are they from this model?")
    if not worst < tolerance:
        warnings.warn(
            f"The integral over the random effects is accurate only to about {worst:.2g} a subject. "
            "Pass `quadrature=jm.Quadrature(nodes=...)` with more nodes.",
            ConvergenceWarning,
            stacklevel=4,
        )
    return result
