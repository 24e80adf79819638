"""A trajectory that is linear in its coefficients: a marker, its log SD, or a parameter of its curve."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from pymc_jm.data.breaks import Breaks, TimeTerms
from pymc_jm.data.cohort import Cohort, SubjectTimes
from pymc_jm.data.design import Design, refuse_collinear, splines_of, whitening
from pymc_jm.data.tables import Table
from pymc_jm.formulas.syntax import Terms
from pymc_jm.model.clusters import ClusterEffects, Clusters
from pymc_jm.model.longitudinal.group_sds import GroupSDs
from pymc_jm.model.longitudinal.variation import Variation, rough_variation
from pymc_jm.model.priors import Named, Parameter, Priors, hyperparameter
from pymc_jm.ops.columns import ONE, Column, linear_sums, stacked


class Scale(NamedTuple):
    """A trajectory's rough size, for default priors and centring."""

    level: float
    spread: float
    working: np.ndarray  # the measurements, on roughly its scale


def breaks_of(terms: TimeTerms, columns: list[str], cohort: Cohort, last: float) -> Breaks:
    """Where some terms of these columns jump or bend."""
    changes = cohort.changes(columns)

    def rows() -> tuple[np.ndarray, pd.DataFrame]:
        subject = np.r_[cohort.subjects.subject, changes.real.astype(int)]
        time = np.r_[np.full(len(cohort.end), -1e300), changes.imag]
        return subject, cohort.covariates(columns, subject, time, time)

    return Breaks(changes) | terms.breaks(cohort, rows, last)


class LinearPredictor:
    """X beta + Z b + any cluster's effects, as a function of the parameters, the effects and time.

    Any trajectory is called on the `arrays` of some rows. A linear one also has a `design`, with the
    columns of all three side by side, from which Gaussian markers and hazards take a faster path.
    `stored` is what a result holds of `choices`, by submodel.
    """

    is_linear = True

    def __init__(
        self,
        rows: Table,
        cohort: Cohort,
        clusters: Clusters,
        stored: Named,
        name: str,
        terms: Terms,
        first_effect: int,
        scale: Scale,
    ) -> None:
        self.name, self.terms, self.clusters = name, terms, clusters
        self.subject = rows.subject
        self.level, self.spread, self._working = scale
        self.time = rows.frame[cohort.time].to_numpy()
        # The hazard follows the trajectory from time 0 to the last follow-up, past the last visit.
        self.span = cohort.last
        self.is_steady = set(terms.columns) <= set(cohort.subjects.frame) - {cohort.time}
        reach = pd.concat(rows.frame[:1].assign(**{cohort.time: end}) for end in (0.0, self.span))
        splines = stored.get(name, {}).get("splines", {})
        self.fixed = Design(terms.fixed, rows, splines, reach)
        self.random = [Design(term.terms, rows, splines, reach) for term in terms.random]
        self.clustered = ClusterEffects(name, terms.clustered, rows, clusters, splines)
        self.random_labels = [label for design in self.random for label in design.labels]
        self.effects = first_effect + np.arange(len(self.random_labels))  # its columns of b
        self.grouped = GroupSDs(name, terms.random, self.random, self.effects, rows, splines)
        self.designs = [self.fixed, *self.random, *self.clustered.designs, *self.grouped.designs]
        self._time_terms = TimeTerms(self.designs, cohort.time, self.span)
        self.ends = np.cumsum([len(self.fixed.labels), len(self.random_labels)])
        self.matrix = self._joined([design.matrix for design in self.designs])
        self.x, self.z, _ = np.split(self.matrix, self.ends, axis=1)
        refuse_collinear(self.x, self.fixed.labels, f"the fixed effects of {name!r}")
        refuse_collinear(self.z, self.random_labels, f"the random effects of {name!r}")
        refuse_collinear(
            self.clustered.matrix, self.clustered.labels, f"the cluster effects of {name!r}"
        )
        self.beta = Parameter(f"{name}_beta", {f"{name}_term": self.fixed.labels})
        self.parameters = [self.beta, *self.clustered.parameters, *self.grouped.parameters]

    @property
    def predictors(self) -> list["LinearPredictor"]:
        """The linear predictors that the trajectory is made of."""
        return [self]

    @property
    def reported(self) -> list[Parameter]:
        return [self.beta, self.clustered.sd, self.grouped.sd]

    @cached_property
    def _whitening(self) -> np.ndarray:
        return whitening(self.x)

    def flat_at(self, level: float) -> np.ndarray:
        """The coefficients that come nearest to one level in every row."""
        return self._whitening @ (self.x.mean(axis=0) @ self._whitening) * level

    @property
    def prior_unit(self) -> float:
        """A fifth of the SD of the coefficients' prior, per orthonormal term."""
        return self.spread

    def add_parameters(self, priors: Priors) -> None:
        flat = hyperparameter(f"{self.beta.name}_mean", self.flat_at(self.level))
        text = f"Normal: flat at {self.level:.3g}, SD {5 * self.prior_unit:.3g} per orthonormal term"
        priors.normal(self.beta, text, flat, self.prior_unit * self._whitening, 5)
        self.grouped.add_parameters(priors)
        # Each subject says about as much as one measurement of typical spread.
        weights = 1 / np.bincount(self.subject)[self.subject] / self.spread**2
        self.clustered.add_parameters(priors, weights, self.spread)

    def __call__(self, values: Named, b: Any, data: Named, prefix: str = "") -> Any:
        """The trajectory as (node, row): a graph for graphs, and an array for arrays."""
        return linear_sums([values[parameter.name] for parameter in self.parameters], b, data, prefix)

    def row_arrays(self, cohort: Cohort, rows: Table) -> dict[str, np.ndarray]:
        """For rows that hold their time and covariates, as one node."""
        time = rows.frame[cohort.time].to_numpy()
        design = cohort.accrued(self.rows_design, rows.frame, rows.subject, time)
        return self.arrays(design[None], cohort, rows.subject)

    @property
    def choices(self) -> dict[str, Any]:
        return {"splines": splines_of(self.designs)}

    def describe(self) -> dict[str, Any]:
        found = {"fixed": self.fixed.describe(), "random": [design.describe() for design in self.random]}
        others = {"clustered": self.clustered.designs, "grouped": self.grouped.designs}
        return found | {name: [d.describe() for d in own] for name, own in others.items() if own}

    @cached_property
    def variation(self) -> Variation:
        if not len(self.x):  # an outline has no priors to scale
            return Variation(np.zeros(self.x.shape[1]), np.eye(len(self.effects)), 1.0, np.zeros(0))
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
        is_first = np.diff(self.subject, prepend=-1) != 0
        is_anchor = is_first & (self.time == np.quantile(self.time[is_first], 0.5, method="lower"))
        blocks = [np.eye(0)]
        for term, design in zip(self.terms.random, self.random, strict=True):
            axes = np.eye(len(design.labels))
            if term.correlated and design.labels[0] == "Intercept" and len(axes) > 1:
                axes[0, 1:] = -design.matrix[is_anchor, 1:].mean(axis=0)
                orthogonal = whitening(design.matrix @ axes[:, 1:])
                axes[:, 1:] = axes[:, 1:] @ (orthogonal / np.diagonal(orthogonal))
            blocks.append(axes)
        return block_diag(*blocks)

    def breaks(self, cohort: Cohort, last: float) -> Breaks:
        """Where the trajectories jump or bend, up to `last` at least."""
        return breaks_of(self._time_terms, self.terms.columns, cohort, last)

    def design(self, at: SubjectTimes) -> np.ndarray:
        frame = at.cohort.covariates(self.terms.columns, at.subject, at.time, at.held_at)
        return at.cohort.accrued(self.rows_design, frame, at.subject, at.held_at)

    def rows_design(self, frame: pd.DataFrame) -> np.ndarray:
        return self._joined([design(frame) for design in self.designs])

    def _joined(self, matrices: list[np.ndarray]) -> np.ndarray:
        """The designs' columns. Last come those of the effects whose SDs differ, once for each group."""
        count = len(matrices) - len(self.grouped.designs)
        by_group = self.grouped.split(matrices[1 : 1 + len(self.random)], matrices[count:])
        return np.hstack([*matrices[:count], *by_group])

    def columns(self, design: np.ndarray, first: int, factor: int = ONE) -> Iterator[Column]:
        """For theta[factor] times the predictor, whose parameters start at theta[first]."""
        ends = [*self.ends, self.ends[1] + len(self.clustered.labels)]
        x, z, by_cluster, by_group = np.split(design, ends)
        for j, values in enumerate(x):
            yield Column(values, factor, first + j)
        for effect, values in zip(self.effects.tolist(), z, strict=True):
            if effect not in self.grouped.effects:
                yield Column(values, factor, effect=effect)
        yield from self.clustered.columns(by_cluster, first + len(x), factor)
        first_ratio = first + len(x) + self.clustered.effects.size
        yield from self.grouped.columns(by_group, first_ratio, factor)

    def arrays(self, design: np.ndarray, cohort: Cohort, subject: np.ndarray) -> dict[str, np.ndarray]:
        """For a (node, row, column) design, whose rows are these subjects'."""
        by_node = [self.columns(rows.T, first=1) for rows in design]
        return stacked(by_node, self.clusters.membership(cohort, subject))
