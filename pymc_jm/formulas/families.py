"""The distributions of markers given their linear predictor m."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit, logit

from pymc_jm.errors import DataError

type Array = np.ndarray

RESIDUAL_SD = "residual SD"  # stands for a prior that scales with the data
MAX_LEVELS = 50
TINY = 1e-300  # stands for a curve that is not positive, where its log is needed


def stable_mean(columns: Array) -> Array:
    """Exactly 0 for centred data, whose rounding error would differ with the order of the rows."""
    mean = columns.mean(axis=0)
    return np.where(np.abs(mean) < 1e-7 * columns.std(axis=0), 0.0, mean)


def _mean_and_sd(y: Array) -> tuple[float, float]:
    return float(stable_mean(y)), float(y.std())


@dataclass(frozen=True, eq=False)
class Family:
    """A marker's distribution. Its functions take m, and the parameters by name.

    Parameters
    ----------
    distribution
        Gives a PyMC distribution, as in `lambda m, s: pm.Logistic.dist(m, s)`. Its log-density
        must be smooth in m.
    parameters
        The prior of each scalar parameter, as in `{"s": pm.HalfNormal.dist(1)}`.
    mean, variance
        Of a measurement, for NumPy arrays. Without a variance, Pearson residuals are missing.
    allows, support
        Which measurements are possible, as a test of an array and in words.
    rough
        A typical m and its spread, from the measurements, to scale the default priors.
    working
        The measurements on roughly the scale of m, to scale the priors of associations. By default
        they are given the mean and spread of `rough`.
    name
        For `print(model)` and messages.
    """

    distribution: Callable[..., Any]
    parameters: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    mean: Callable[..., Array]
    variance: Callable[..., Any] = lambda m, **_: np.nan
    allows: Callable[[Array], Array] = np.isfinite
    support: str = "a number"
    rough: Callable[[Array], tuple[float, float]] = _mean_and_sd
    working: Callable[[Array], Array] | None = None
    name: str = "custom"
    point_masses: ClassVar[tuple[float, ...]] = ()  # values with a probability, beside a density
    largest_drawn: ClassVar[float] = np.inf  # of m, when measurements are simulated
    takes_limits: ClassVar[bool] = False

    @property
    def takes_trials(self) -> bool:
        arguments = inspect.signature(self.distribution).parameters
        return "trials" in arguments and "trials" not in self.parameters

    def on_scale_of_sigma(self, working: Array) -> Array:
        return working

    def levels(self, measured: pd.Series, response: str) -> list[Any]:
        """The labels that the codes 0, 1, ... stand for, if the measurements are a factor."""
        return []

    def coords(self, marker: str, levels: list[Any]) -> dict[str, list[Any]]:
        """Of its parameters, if those are vectors."""
        return {}


class Gaussian(Family):
    """It has a fast path."""

    takes_limits = True


class CurveNoise(Family):
    """Noise that grows with a curve m, which is on the scale of the measurements."""

    takes_limits = True


class Relative(CurveNoise):
    """Its sigma is a share of m."""

    def on_scale_of_sigma(self, working: Array) -> Array:
        return np.log(np.abs(working))


class Count(Family):
    largest_drawn = 30.0  # a wide prior can give means for which NumPy cannot draw a count


class Hurdle(Family):
    point_masses = (0.0,)


class Bernoulli(Family):
    def levels(self, measured: pd.Series, response: str) -> list[Any]:
        return _levels(measured) if measured.dtype == "category" and measured.nunique() == 2 else []


class Ordinal(Family):
    def levels(self, measured: pd.Series, response: str) -> list[Any]:
        if measured.dtype == "category" and not measured.cat.ordered:
            raise DataError(
                f"The order of the labels of `{response}` is unknown. Use numbers, or "
                "`pd.Categorical(..., categories=[...], ordered=True)`."
            )
        if not 3 <= measured.nunique() <= MAX_LEVELS:
            raise DataError(f"`{response}` has {measured.nunique()} levels; 3 to {MAX_LEVELS} work.")
        return _levels(measured)

    def coords(self, marker: str, levels: list[Any]) -> dict[str, list[Any]]:
        return {f"{marker}_level": levels[1:-1]}


def _levels(measured: pd.Series) -> list[Any]:
    return measured.astype("category").cat.remove_unused_categories().cat.categories.tolist()


def _is_count(y: Array) -> Array:
    return (y >= 0) & (y % 1 == 0)


def _logistic(y: Array) -> tuple[float, float]:
    return logit(y.mean()), 2.0


def _linearised_logit(y: Array) -> Array:
    return logit(y.mean()) + (y - y.mean()) / (y.mean() * (1 - y.mean()))


def _log_of_positive(y: Array) -> Array:
    """A zero says nothing of m in a hurdle model, so it stands at the mean."""
    logs = np.log(np.where(y > 0, y, 1))
    return np.where(y > 0, logs, logs[y > 0].mean())


def _binary_variance(m: Array) -> Array:
    return expit(m) * expit(-m)


def _continuous() -> list[Family]:
    return [
        Gaussian(
            lambda m, sigma: pm.Normal.dist(m, sigma),
            {"sigma": RESIDUAL_SD},
            mean=lambda m, sigma: m,
            variance=lambda m, sigma: sigma**2,
            name="gaussian",
        ),
        Family(
            lambda m, sigma, nu: pm.StudentT.dist(nu, mu=m, sigma=sigma),
            {"sigma": RESIDUAL_SD, "nu": pm.Gamma.dist(2, 0.1)},  # Juarez and Steel (2010)
            mean=lambda m, **_: m,
            variance=lambda m, sigma, nu: sigma**2 * nu / (nu - 2) if nu > 2 else np.inf,
            name="student_t",
        ),
        Family(
            lambda m, shape: pm.Gamma.dist(shape, shape * pt.exp(-m)),
            {"shape": pm.LogNormal.dist(2, 2)},
            mean=lambda m, shape: np.exp(m),
            variance=lambda m, shape: np.exp(2 * m) / shape,
            allows=lambda y: y > 0,
            support="positive",
            rough=lambda y: (np.log(y.mean()), np.log(y).std()),
            working=np.log,
            name="gamma",
        ),
        Family(
            lambda m, precision: pm.Beta.dist(precision * pt.sigmoid(m), precision * pt.sigmoid(-m)),
            {"precision": pm.LogNormal.dist(2, 2)},
            mean=lambda m, precision: expit(m),
            variance=lambda m, precision: _binary_variance(m) / (1 + precision),
            allows=lambda y: (y > 0) & (y < 1),
            support="strictly between 0 and 1",
            rough=lambda y: (logit(y.mean()), logit(y).std()),
            working=logit,
            name="beta",
        ),
        Hurdle(
            lambda m, sigma, zero: pm.HurdleLogNormal.dist(1 - zero, m, sigma),
            {"sigma": RESIDUAL_SD, "zero": pm.Beta.dist(1, 1)},
            mean=lambda m, sigma, zero: (1 - zero) * np.exp(m + sigma**2 / 2),
            variance=lambda m, sigma, zero: (
                (1 - zero) * np.exp(2 * m + sigma**2) * (np.exp(sigma**2) - 1 + zero)
            ),
            allows=lambda y: y >= 0,
            support="zero or positive",
            rough=lambda y: _mean_and_sd(np.log(y[y > 0])),
            working=_log_of_positive,
            name="hurdle_lognormal",
        ),
    ]


def _about_curves() -> list[Family]:
    return [
        Relative(
            lambda m, sigma: pm.LogNormal.dist(pt.log(pt.maximum(m, TINY)), sigma),
            {"sigma": RESIDUAL_SD},
            mean=lambda m, sigma: m * np.exp(sigma**2 / 2),
            variance=lambda m, sigma: m**2 * np.exp(sigma**2) * np.expm1(sigma**2),
            allows=lambda y: y > 0,
            support="positive, or censored by `lower`",
            name="lognormal",
        ),
        Relative(
            lambda m, sigma: pm.Normal.dist(m, sigma * abs(m)),
            {"sigma": RESIDUAL_SD},
            mean=lambda m, sigma: m,
            variance=lambda m, sigma: (sigma * m) ** 2,
            allows=lambda y: y != 0,  # a curve that falls to 0 would have an infinite likelihood there
            support="other than 0, or censored by `lower`",
            name="proportional",
        ),
        CurveNoise(
            lambda m, sigma, cv: pm.Normal.dist(m, pt.sqrt(sigma**2 + (cv * m) ** 2)),
            {"sigma": RESIDUAL_SD, "cv": pm.HalfNormal.dist(0.5)},
            mean=lambda m, **_: m,
            variance=lambda m, sigma, cv: sigma**2 + (cv * m) ** 2,
            name="additive_proportional",
        ),
    ]


def _counts() -> list[Family]:
    def mean(m: Array, shape: float = np.inf, zero: float = 0.0) -> Array:
        return (1 - zero) * np.exp(m)

    def variance(m: Array, shape: float = np.inf, zero: float = 0.0) -> Array:
        return (1 - zero) * np.exp(m) * (1 + np.exp(m) * (zero + 1 / shape))

    shape, zero = {"shape": pm.LogNormal.dist(1, 2)}, {"zero": pm.Beta.dist(1, 1)}
    members: dict[str, tuple[Callable, dict]] = {
        "poisson": (lambda m: pm.Poisson.dist(pt.exp(m)), {}),
        "negative_binomial": (lambda m, shape: pm.NegativeBinomial.dist(pt.exp(m), shape), shape),
        "zero_inflated_poisson": (
            lambda m, zero: pm.ZeroInflatedPoisson.dist(1 - zero, pt.exp(m)),
            zero,
        ),
        "zero_inflated_negative_binomial": (
            lambda m, shape, zero: pm.ZeroInflatedNegativeBinomial.dist(1 - zero, pt.exp(m), shape),
            shape | zero,
        ),
    }
    return [
        Count(
            *member,
            mean=mean,
            variance=variance,
            allows=_is_count,
            support="a count",
            rough=lambda y: (np.log(y.mean()), 1.0),
            working=lambda y: np.log(y + 0.5),
            name=name,
        )
        for name, member in members.items()
    ]


def _exceedances(m: Array, gaps: Array) -> Array:
    """P(Y > k) for each level k but the last. The first cutpoint is 0, as m has an intercept."""
    return expit(m[:, None] - np.cumsum(np.r_[0, gaps]))


def _categorical() -> list[Family]:
    binomial = partial(
        Family, allows=_is_count, support="a count", rough=_logistic, working=_linearised_logit
    )
    return [
        Bernoulli(
            lambda m: pm.Bernoulli.dist(logit_p=m),
            mean=expit,
            variance=_binary_variance,
            allows=lambda y: np.isin(y, (0, 1)),
            support="0 or 1",
            rough=_logistic,
            working=_linearised_logit,
            name="bernoulli",
        ),
        binomial(
            lambda m, trials: pm.Binomial.dist(trials, logit_p=m),
            mean=lambda m, trials: trials * expit(m),
            variance=lambda m, trials: trials * _binary_variance(m),
            name="binomial",
        ),
        binomial(
            lambda m, trials, precision: pm.BetaBinomial.dist(
                precision * pt.sigmoid(m), precision * pt.sigmoid(-m), trials
            ),
            {"precision": pm.LogNormal.dist(2, 2)},
            mean=lambda m, trials, precision: trials * expit(m),
            variance=lambda m, trials, precision: (
                trials * _binary_variance(m) * (trials + precision) / (1 + precision)
            ),
            name="beta_binomial",
        ),
        Ordinal(
            lambda m, gaps: pm.OrderedLogistic.dist(m, pt.concatenate([[0.0], gaps.cumsum()])),
            {"gaps": pm.HalfNormal.dist(5)},
            mean=lambda m, gaps: _exceedances(m, gaps).sum(axis=1),
            variance=lambda m, gaps: (
                (above := _exceedances(m, gaps)) @ (2 * np.arange(len(gaps) + 1) + 1)
                - above.sum(axis=1) ** 2
            ),
            allows=_is_count,
            rough=lambda y: _logistic(y > 0),
            name="ordinal",
        ),
    ]


@cache
def families() -> dict[str, Family]:
    every = *_continuous(), *_about_curves(), *_counts(), *_categorical()
    return {family.name: family for family in every}
