"""A linear predictor as a function of time: a marker's own, or that of its log residual SD."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from pymc_jm.data.breaks import Breaks, TimeTerms
from pymc_jm.data.cohort import Cohort
from pymc_jm.data.design import Design, refuse_collinear, splines_of
from pymc_jm.data.tables import Table
from pymc_jm.formulas.syntax import Terms
from pymc_jm.model.clusters import ClusterEffects, Clusters
from pymc_jm.model.longitudinal.variation import Variation, rough_variation, whitening
from pymc_jm.ops.columns import ONE, Column, LinearArrays, stacked


def coefficient_spreads(design: np.ndarray, spread: float) -> np.ndarray:
    """The SD of each coefficient, if each orthonormal term has an SD of `spread`."""
    return spread * np.sqrt((whitening(design) ** 2).sum(axis=1))


class LinearPredictor:
    """X beta + Z b + any cluster's effects. A design holds their columns side by side.

    `level` and `spread` are its rough size, for default priors and centring, and `working` the
    measurements on roughly its scale. `chosen` is what a stored result holds of `choices`.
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
        working: np.ndarray,
        chosen: Mapping[str, Any],
    ) -> None:
        self.name, self.terms, self.level, self.spread = name, terms, level, spread
        self.clusters, self.subject, self._working = clusters, rows.subject, working
        # The hazard follows the trajectory from time 0 to the last follow-up, past the last visit.
        self.time, self.span = rows.frame[cohort.time].to_numpy(), cohort.end.max()
        reach = rows.frame.iloc[[0, 0]].assign(**{cohort.time: [0.0, self.span]})
        splines = chosen.get("splines", {})
        self.fixed = Design(terms.fixed, rows, splines, reach)
        self.random = [Design(term.terms, rows, splines, reach) for term in terms.random]
        self.clustered = ClusterEffects(terms.clustered, rows, clusters, splines)
        self.random_labels = [label for design in self.random for label in design.labels]
        self.effects = first_effect + np.arange(len(self.random_labels))  # its columns of b
        self._designs = [self.fixed, *self.random, *self.clustered.designs]
        self._time_terms = TimeTerms(self._designs, cohort.time, self.span)
        self._ends = np.cumsum([len(self.fixed.labels), len(self.random_labels)])
        self.matrix = np.hstack([design.matrix for design in self._designs])
        self.x, self.z, by_cluster = np.split(self.matrix, self._ends, axis=1)
        refuse_collinear(self.x, self.fixed.labels, f"the fixed effects of {name!r}")
        refuse_collinear(self.z, self.random_labels, f"the random effects of {name!r}")
        refuse_collinear(by_cluster, self.clustered.labels, f"the cluster effects of {name!r}")
        self.sizes = {f"{name}_beta": self.x.shape[1]}  # of its parameters, as theta holds them
        if terms.clustered:
            self.sizes[f"{name}_cluster"] = self.clustered.size

    @property
    def choices(self) -> dict[str, Any]:
        return {"splines": splines_of(self._designs)}

    @cached_property
    def variation(self) -> Variation:
        # A column of zeros cannot be whitened, so a predictor with no effects borrows an intercept.
        z = self.z if len(self.effects) else np.ones((len(self.z), 1))
        rough = rough_variation(self.x, z, self.subject, self._working)
        return rough._replace(covariance=rough.covariance[: len(self.effects), : len(self.effects)])

    @property
    def effect_axes(self) -> np.ndarray:
        """W in b = W c, where the effects c are the same whatever the origin of a covariate.

        In a correlated term, the intercept of c is at the median of subjects' first visits, and each
        later column has what the earlier ones explain taken out.
        """
        is_first, blocks = np.diff(self.subject, prepend=-1) != 0, [np.eye(0)]
        is_anchor = is_first & (self.time == np.quantile(self.time[is_first], 0.5, method="lower"))
        for term, design in zip(self.terms.random, self.random, strict=True):
            blocks.append(axes := np.eye(len(design.labels)))
            if term.correlated and design.labels[0] == "Intercept" and len(axes) > 1:
                axes[0, 1:] = -design.matrix[is_anchor, 1:].mean(axis=0)
                orthogonal = whitening(design.matrix @ axes[:, 1:])
                axes[:, 1:] = axes[:, 1:] @ (orthogonal / np.diagonal(orthogonal))
        return block_diag(*blocks)

    def breaks(self, cohort: Cohort, last: float) -> Breaks:
        """Where the trajectories jump or bend, up to `last` at least."""
        changes = cohort.changes(self.terms.columns)

        def rows() -> tuple[np.ndarray, pd.DataFrame]:
            subject = np.r_[cohort.subjects.subject, changes.real.astype(int)]
            time = np.r_[np.full(len(cohort.end), -1e300), changes.imag]
            return subject, cohort.covariates(self.terms.columns, subject, time, time)

        return Breaks(changes) | self._time_terms.breaks(cohort, rows, last)

    def design(
        self, cohort: Cohort, subject: np.ndarray, time: np.ndarray, held_at: np.ndarray
    ) -> np.ndarray:
        frame = cohort.covariates(self.terms.columns, subject, time, held_at)
        return cohort.accrued(self.rows_design, frame, subject, held_at)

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
