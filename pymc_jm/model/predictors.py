"""A linear predictor as a function of time: a marker's own, or that of its log residual SD."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from pymc_jm.model.clusters import ClusterEffects, Clusters
from pymc_jm.model.cohort import Cohort
from pymc_jm.model.columns import ONE, Column, LinearArrays, stacked
from pymc_jm.model.design import Design, refuse_collinear
from pymc_jm.model.syntax import Terms
from pymc_jm.model.tables import Table


def coefficient_spreads(design: np.ndarray, spread: float) -> np.ndarray:
    """The SD of each coefficient, if each orthonormal term has an SD of `spread`."""
    return spread * np.sqrt((whitening(design) ** 2).sum(axis=1))


class LinearPredictor:
    """X beta + Z b + any cluster's effects. A design holds their columns side by side.

    `level` and `spread` are its rough size, for default priors and centring.
    """

    def __init__(
        self,
        name: str,
        terms: Terms,
        rows: Table,
        cohort: Cohort,
        clusters: Clusters,
        *,
        first_effect: int,
        level: float,
        spread: float,
    ) -> None:
        self.name, self.terms, self.level, self.spread = name, terms, level, spread
        self.clusters, self.subject = clusters, rows.subject
        # The hazard follows the trajectory from time 0 to the last follow-up, past the last visit.
        self.time, self.span = rows.frame[cohort.time].to_numpy(), cohort.end.max()
        reach = rows.frame.iloc[[0, 0]].assign(**{cohort.time: [0.0, self.span]})
        self.fixed = Design(terms.fixed, rows, reach)
        self.random = [Design(term.terms, rows, reach) for term in terms.random]
        self.clustered = ClusterEffects(terms.clustered, rows, clusters)
        self.random_labels = [label for design in self.random for label in design.labels]
        self.effects = first_effect + np.arange(len(self.random_labels))  # its columns of b
        self._designs = [self.fixed, *self.random, *self.clustered.designs]
        self._ends = np.cumsum([len(self.fixed.labels), len(self.random_labels)])
        self.matrix = np.hstack([design.matrix for design in self._designs])
        self.x, z, by_cluster = np.split(self.matrix, self._ends, axis=1)
        refuse_collinear(self.x, self.fixed.labels, f"the fixed effects of {name!r}")
        refuse_collinear(z, self.random_labels, f"the random effects of {name!r}")
        refuse_collinear(by_cluster, self.clustered.labels, f"the cluster effects of {name!r}")
        self.effect_spreads = coefficient_spreads(z, spread)
        self.sizes = {f"{name}_beta": self.x.shape[1]}  # of its parameters, as theta holds them
        if terms.clustered:
            self.sizes[f"{name}_cluster"] = self.clustered.size

    def design(
        self, cohort: Cohort, subject: np.ndarray, time: np.ndarray, held_at: np.ndarray
    ) -> np.ndarray:
        return self.rows_design(cohort.covariates(self.terms.columns, subject, time, held_at))

    def rows_design(self, frame: pd.DataFrame) -> np.ndarray:
        return np.hstack([design(frame) for design in self._designs])

    def columns(self, design: np.ndarray, first: int, factor: int = ONE) -> Iterator[Column]:
        """For theta[factor] times the predictor, whose parameters start at theta[first]."""
        x, z, by_cluster = np.split(design, self._ends)
        yield from (Column(values, factor, first + j) for j, values in enumerate(x))
        yield from (
            Column(values, factor, effect=k) for k, values in zip(self.effects.tolist(), z, strict=True)
        )
        yield from self.clustered.columns(by_cluster, first + len(x), factor)

    def arrays(self, design: np.ndarray, cohort: Cohort, subject: np.ndarray) -> LinearArrays:
        """For the predictor at rows of a design, where theta is 1 and then its parameters."""
        return stacked([self.columns(design.T, first=1)], self.clusters.owners(cohort, subject))


def whitening(matrix: np.ndarray) -> np.ndarray:
    """W such that the columns of matrix @ W are orthogonal, each with a mean square of one."""
    triangle = np.linalg.qr(matrix, mode="r")
    return np.linalg.inv(triangle * np.sign(np.diagonal(triangle))[:, None] / np.sqrt(len(matrix)))
