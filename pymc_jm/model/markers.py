"""A longitudinal submodel: its measurements, and its design as a function of time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymc_jm.errors import DataError
from pymc_jm.model.cohort import Cohort
from pymc_jm.model.design import Design, evaluate, refuse_collinear
from pymc_jm.model.families import FAMILIES, GAUSSIAN
from pymc_jm.model.syntax import MarkerFormula, column_names
from pymc_jm.model.tables import Table


class Measurements(NamedTuple):
    subject: np.ndarray
    time: np.ndarray
    y: np.ndarray
    design: np.ndarray


class MarkerModel:
    """The linear predictor is X beta + Z b. `design` gives X and Z side by side."""

    def __init__(
        self, name: str, formula: MarkerFormula, family: str, cohort: Cohort, first_effect: int
    ) -> None:
        self.name, self.formula, self.family_name, self.family = name, formula, family, FAMILIES[family]
        self.response_columns = column_names(formula.response)
        self.response_state: dict[str, Any] = {}
        self.response_levels: list[Any] = []
        self.rows = rows = self._measured_rows(cohort)
        if not len(rows.subject):
            raise DataError(f"Marker {name!r} has no measurements: {self.response_columns} are empty.")
        examples = evaluate(formula.response, rows.frame, self.response_state)
        if family == "bernoulli" and examples.dtype == "category" and examples.nunique() == 2:
            self.response_levels = examples.cat.remove_unused_categories().cat.categories.tolist()
        self.y, self.time, frame = self._response(rows), rows.frame[cohort.time].to_numpy(), rows.frame
        if np.ptp(self.y) == 0:
            raise DataError(f"`{formula.response}` is always {self.y[0]:g}. Remove marker {name!r}.")
        # The hazard follows the trajectory from time 0 to the last follow-up, past the last visit.
        self.span = cohort.end.max()
        reach = frame.iloc[[0, 0]].assign(**{cohort.time: [0.0, self.span]})
        self.fixed = Design(formula.fixed, rows, reach)
        self.random = [Design(term.terms, rows, reach) for term in formula.random]
        self.random_labels = [label for design in self.random for label in design.labels]
        self.effects = first_effect + np.arange(len(self.random_labels))  # its columns of b
        self.matrix = np.hstack([design.matrix for design in [self.fixed, *self.random]])
        self.x, self.z = np.split(self.matrix, [len(self.fixed.labels)], axis=1)
        refuse_collinear(self.x, self.fixed.labels, f"the fixed effects of {name!r}")
        refuse_collinear(self.z, self.random_labels, f"the random effects of {name!r}")

        # Rough sizes on the scale of the linear predictor, for default priors and centring.
        self.level, self.spread = (
            self.family.link(float(stable_mean(self.y))),
            self.family.spread(self.y),
        )
        self.effect_spreads = self.spread * np.sqrt((whitening(self.z) ** 2).sum(axis=1))

    def is_measured(self, visits: Table) -> np.ndarray:
        return visits.frame[self.response_columns].notna().all(axis=1).to_numpy()

    def _measured_rows(self, cohort: Cohort) -> Table:
        rows = cohort.with_subject_columns(cohort.visits[self.is_measured(cohort.visits)])
        rows.require(self.formula.predictors)
        return rows

    def _response(self, rows: Table) -> np.ndarray:
        response = self.formula.response
        values = evaluate(response, rows.frame, self.response_state)
        if self.response_levels:
            values = pd.Index(self.response_levels).get_indexer(values)
        y = rows.numbers(values, response)
        support = self.response_levels or self.family.support
        rows.refuse(
            ~self.family.allows(y),
            f"`{response}` is not {support}, as family {self.family_name!r} needs,",
            "Recode it, or choose another family.",
        )
        return y

    def measurements(self, cohort: Cohort) -> Measurements:
        """Those of any cohort, with the design that was frozen on the fitted one."""
        rows = self._measured_rows(cohort)
        y = self._response(rows) if len(rows.subject) else np.zeros(0)
        return Measurements(
            rows.subject, rows.frame[cohort.time].to_numpy(), y, self.rows_design(rows.frame)
        )

    def sigma(self, values: Mapping[str, Any]) -> list[Any]:
        """The residual SD if the family has one, as the rest of its functions' arguments."""
        return [values[f"{self.name}_sigma"]] if self.family is GAUSSIAN else []

    def design(
        self, cohort: Cohort, subject: np.ndarray, time: np.ndarray, held_at: np.ndarray
    ) -> np.ndarray:
        return self.rows_design(cohort.covariates(self.formula.predictors, subject, time, held_at))

    def rows_design(self, frame: pd.DataFrame) -> np.ndarray:
        return np.hstack([design(frame) for design in [self.fixed, *self.random]])


def stable_mean(columns: np.ndarray) -> np.ndarray:
    """Exactly 0 for centred data, whose rounding error would differ with the order of the rows."""
    mean = columns.mean(axis=0)
    return np.where(np.abs(mean) < 1e-7 * columns.std(axis=0), 0.0, mean)


def whitening(matrix: np.ndarray) -> np.ndarray:
    """W such that the columns of matrix @ W are orthogonal, each with a mean square of one."""
    triangle = np.linalg.qr(matrix, mode="r")
    return np.linalg.inv(triangle * np.sign(np.diagonal(triangle))[:, None] / np.sqrt(len(matrix)))
