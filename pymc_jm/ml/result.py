"""A maximum-likelihood fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from pymc_jm.errors import ResultError
from pymc_jm.ml.information import Information
from pymc_jm.ml.parameters import Free, Parameters


class LikelihoodRatio(NamedTuple):
    statistic: float
    df: float
    p_value: float


class Laplace(NamedTuple):
    """The likelihood with the penalised directions integrated out, and the parameters left in it."""

    log_likelihood: float
    df: float


@dataclass(frozen=True, repr=False)
class MLFit:
    """Estimates by maximum likelihood, with the random effects integrated out.

    Attributes
    ----------
    estimates
        `estimate`, `se`, and the 95% interval `lower`, `upper`, by ArviZ's labels.
    values, derived
        The estimates by name: of the free variables, as `start=` takes them, and of deterministics.
    log_likelihood
        With all constants, and without any penalty.
    df
        The number of free parameters; under a penalty, the effective number.
    random_effects
        Empirical Bayes: each variable's posterior mean, and its SD as `<name>_sd`.
    problems
        Why the fit is not clean, in plain words.
    history
        The log-likelihood, with any penalty, at each iteration.
    integration_error
        How much a finer rule than `quadrature` changes the log-likelihood, over sqrt(subjects).
    laplace
        With `smoothing`, the `log_likelihood` that it maximises, and that one's `df`.
    """

    estimates: pd.DataFrame
    values: dict[str, np.ndarray]
    derived: dict[str, np.ndarray]
    log_likelihood: float
    df: float
    subjects: int
    random_effects: xr.Dataset
    problems: list[str]
    history: np.ndarray
    quadrature: str
    integration_error: float
    laplace: Laplace | None = None

    @property
    def converged(self) -> bool:
        """Whether this is an interior maximum, accurately integrated, with a regular information."""
        return not self.problems

    @property
    def aic(self) -> float:
        return -2 * self.log_likelihood + 2 * self.df

    @property
    def bic(self) -> float:
        return -2 * self.log_likelihood + np.log(self.subjects) * self.df

    def likelihood_ratio_test(self, null: "MLFit") -> LikelihoodRatio:
        """Test this fit against a nested one of the same data, by the chi-squared distribution.

        Smoothed coefficients are integrated out, so the two fits may differ in their smoothing.

        Parameters
        ----------
        null
            The fit of the smaller model.

        Returns
        -------
        LikelihoodRatio
            The `statistic`, its `df` and the `p_value`.

        Raises
        ------
        ResultError
            If a fit is not clean, or `null` cannot be a special case of this one.
        """
        if problems := self.problems + null.problems:
            raise ResultError(f"The test needs two clean fits. {' '.join(problems)}")
        full, nested = self.laplace or self, null.laplace or null
        statistic, df = 2 * (full.log_likelihood - nested.log_likelihood), full.df - nested.df
        if self.subjects != null.subjects or df < 0.5 or statistic < -0.5:
            raise ResultError(
                "The null must be a special case of this model, on the same data, but it has "
                f"{null.subjects} subjects, {nested.df:.1f} degrees of freedom and log-likelihood "
                f"{nested.log_likelihood:.2f}, against {self.subjects}, {full.df:.1f} and "
                f"{full.log_likelihood:.2f}."
            )
        return LikelihoodRatio(max(statistic, 0.0), df, float(stats.chi2.sf(statistic, df)))

    def __repr__(self) -> str:
        heading = (
            f"Log-likelihood {self.log_likelihood:.3f} ({self.quadrature}), {self.df:.4g} degrees of "
            f"freedom, AIC {self.aic:.1f}, BIC {self.bic:.1f}"
        )
        problems = [f"Not a clean fit: {problem}" for problem in self.problems]
        return "\n".join([heading, *problems, self.estimates.to_string()])


def tabulate(
    parameters: Parameters, free: Free, y: np.ndarray, information: Information
) -> tuple[pd.DataFrame, Sequence[str], Sequence[str]]:
    """The table of estimates, and the labels that are at a boundary, and unidentified."""

    def reported(y: np.ndarray) -> np.ndarray:
        return parameters.flat(free.x(y))

    estimate = reported(y)
    labels = pd.Index([label for v in parameters.reported for label in parameters.labels[v.name]])
    changes = np.array([reported(y + s) - reported(y - s) for s in np.diag(information.steps)]).T
    moves = np.abs(changes) > 1e-12 * np.abs(estimate)[:, None]
    slopes = changes * moves / (2 * information.steps)
    pulls = slopes @ information.covariance
    se = np.sqrt((pulls * slopes).sum(axis=1))
    at_boundary, unidentified = (
        moves[:, bad].any(axis=1) for bad in (information.at_boundary, information.unidentified)
    )
    se[at_boundary | unidentified | free.is_fixed | (se == 0)] = np.nan
    # Wald limits are taken in the unconstrained coordinates, so they stay inside each range.
    limits = np.full((len(se), 2), np.nan)
    for k in np.flatnonzero(se > 0):
        limits[k] = [reported(y + z * pulls[k] / se[k])[k] for z in stats.norm.interval(0.95)]
    table = pd.DataFrame(np.c_[estimate, se, limits], labels, ["estimate", "se", "lower", "upper"])
    varies = moves.any(axis=1) | free.is_fixed | at_boundary.any() | unidentified.any()
    return table[varies], labels[at_boundary].tolist(), labels[unidentified].tolist()
