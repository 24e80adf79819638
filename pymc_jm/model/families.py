"""The distributions of markers given their linear predictor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit, logit


@dataclass(frozen=True)
class Family:
    distribution: type[pm.Distribution]
    arguments: Callable[..., dict[str, Any]]  # of the distribution, given the predictor and any sigma
    allows: Callable[[np.ndarray], np.ndarray]
    support: str
    link: Callable[[float], float]
    spread: Callable[[np.ndarray], float]  # of the linear predictor, which scales the default priors
    mean: Callable[[np.ndarray], np.ndarray]  # given the predictor
    sd: Callable[..., Any]  # given the mean and any sigma
    draw: Callable[..., np.ndarray]  # given a generator, the mean and any sigma


GAUSSIAN = Family(
    pm.Normal,
    lambda predictor, sigma: {"mu": predictor, "sigma": sigma},
    np.isfinite,
    "a number",
    float,
    lambda y: float(np.std(y)),
    lambda predictor: predictor,
    lambda mean, sigma: sigma,
    lambda rng, mean, sigma: rng.normal(mean, sigma),
)
FAMILIES = {
    "gaussian": GAUSSIAN,
    "bernoulli": Family(
        pm.Bernoulli,
        lambda predictor: {"logit_p": predictor},
        lambda y: np.isin(y, (0, 1)),
        "0 or 1",
        logit,
        lambda y: 2.0,
        expit,
        lambda mean: np.sqrt(mean * (1 - mean)),
        lambda rng, mean: rng.binomial(1, mean),
    ),
    "poisson": Family(
        pm.Poisson,
        lambda predictor: {"mu": pt.exp(predictor)},
        lambda y: (y >= 0) & (y % 1 == 0),
        "a count",
        np.log,
        lambda y: 1.0,
        np.exp,
        np.sqrt,
        lambda rng, mean: rng.poisson(mean),
    ),
}
