"""Centres or studies: a grouping above the subject, whose effects are population parameters."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from pymc_jm.data.cohort import Cohort
from pymc_jm.data.design import Design, coefficient_spreads
from pymc_jm.data.tables import Table, as_labels
from pymc_jm.errors import DataError, FormulaError
from pymc_jm.formulas.syntax import RandomTerm
from pymc_jm.model.priors import Named, Parameter, Priors, partly_centred
from pymc_jm.ops.columns import Column
from pymc_jm.ops.likelihood_kernels import BY_CLUSTER

MAX_CLUSTERS = 500


class Clusters:
    """The levels of the one column that groups subjects, if there is one. An outline's are `stored`."""

    def __init__(self, terms: Iterable[RandomTerm], cohort: Cohort, stored: Sequence[str] = ()) -> None:
        self.cohort = cohort
        self.labels = pd.Index([])
        self.columns = sorted({term.group for term in terms})
        if len(self.columns) > 1:
            raise FormulaError(f"Only one grouping above the subject is supported, not {self.columns}.")
        for column in self.columns:
            if column not in cohort.subjects.frame:
                raise DataError(f"Column {column!r} groups subjects, so it needs one value for each.")
            self.labels = pd.Index(
                stored or sorted(as_labels(cohort.subjects.frame, self.columns).unique())
            )
            if not 2 <= (count := len(self.labels)) <= MAX_CLUSTERS:
                raise DataError(f"Column {column!r} has {count} groups; 2 to {MAX_CLUSTERS} work.")

    def membership(self, cohort: Cohort, subject: np.ndarray) -> np.ndarray:
        """A row of subjects, and then one of their clusters if there are any."""
        if not self.columns:
            return subject[None]
        found = self.labels.get_indexer(as_labels(cohort.subjects.frame, self.columns))
        problem = f"Column {self.columns[0]!r} has a group that was not fitted"
        cohort.subjects.refuse(found < 0, problem, "Refit with it.")
        return np.array([subject, found[subject]])


class ClusterEffects:
    """One submodel's independent normal effects for each cluster, as a (term, cluster) parameter."""

    def __init__(
        self, name: str, terms: Sequence[RandomTerm], rows: Table, clusters: Clusters, splines: Named
    ) -> None:
        self.designs = [Design(term.terms, rows, splines) for term in terms]
        self._clusters, self._subject = clusters, rows.subject
        for term, design in zip(terms, self.designs, strict=True):
            if term.correlated and len(design.labels) > 1:
                remedy = f"write `({term.terms} || {term.group})`"
                raise FormulaError(f"The effects of a {term.group!r} are independent, so {remedy}.")
        self.labels = [label for design in self.designs for label in design.labels]
        self.matrix = np.hstack([np.zeros((len(rows.subject), 0)), *(d.matrix for d in self.designs)])
        by_term = {f"{name}_cluster_term": self.labels}
        self.sd = Parameter(f"{name}_cluster_sd", by_term, "cluster sd({})", positive=True)
        self.effects = Parameter(f"{name}_cluster", by_term | {"cluster": clusters.labels.tolist()})
        self.parameters = [self.effects] if terms else []

    def columns(self, design: Iterable[np.ndarray], first: int, factor: int) -> Iterator[Column]:
        for j, values in enumerate(design):
            yield Column(values, factor, first + j * len(self._clusters.labels), BY_CLUSTER)

    def add_parameters(self, priors: Priors, weights: np.ndarray, spread: float) -> None:
        """`weights` are roughly the rows' precisions, and `spread` the size of the linear predictor."""
        if not self.parameters:
            return
        sd = priors.half_normal(self.sd, coefficient_spreads(self.matrix, spread))
        _, cluster = self._clusters.membership(self._clusters.cohort, self._subject)
        sums = [np.bincount(cluster, weights * x**2, len(self._clusters.labels)) for x in self.matrix.T]
        self.effects.random(partly_centred, sd[:, None], sums)
