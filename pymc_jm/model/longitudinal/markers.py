"""A longitudinal submodel: its measurements, their linear predictors, and their distribution."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.continuous import PositiveContinuous, UnitContinuous
from pymc.printing import str_for_dist
from pymc.pytensorf import compile as compile_graph
from pymc.pytensorf import reseed_rngs

from pymc_jm.data.cohort import Cohort
from pymc_jm.data.tables import MARKER, Table
from pymc_jm.errors import DataError, FormulaError
from pymc_jm.formulas.expressions import column_names, evaluate
from pymc_jm.formulas.families import RESIDUAL_SD, CurveNoise, Family, Gaussian, Relative, families
from pymc_jm.formulas.options import check_choice
from pymc_jm.formulas.syntax import CurveTerms, MarkerFormula
from pymc_jm.model.clusters import Clusters
from pymc_jm.model.longitudinal.nonlinear import Curve
from pymc_jm.model.longitudinal.predictors import LinearPredictor, Scale
from pymc_jm.model.longitudinal.variation import about_lines
from pymc_jm.model.priors import Parameter, Priors, allows, check_distribution, hyperparameter

LIMITS = "lower", "upper"


class Measurements(NamedTuple):
    rows: Table
    time: np.ndarray
    y: np.ndarray


def choose_family(name: str, given: str | Family, formula: MarkerFormula) -> Family:
    """The family, if it goes with the marker's other options."""
    if formula.failures and given == "gaussian":  # the default gives way to `cbind`
        given = "binomial"
    if not isinstance(given, Family):
        check_choice("family", given, families())
        given = families()[given]
    if ("trials" in formula.by_row) != given.takes_trials:
        raise FormulaError(f"For {name!r}: the binomial families need `trials`, and no other takes it.")
    if formula.by_row.keys() & LIMITS and not given.takes_limits:
        raise FormulaError(
            f"For {name!r}: only the Gaussian family takes detection limits, and the noise of a curve."
        )
    if isinstance(given, CurveNoise) and not isinstance(formula.mean, CurveTerms):
        raise FormulaError(
            f"For {name!r}: family {given.name!r} is for a curve with `parameters`, which can stay "
            f"positive. For terms, write `log({formula.response}) ~ ...`."
        )
    if formula.sigma and given.parameters.get("sigma") is not RESIDUAL_SD:
        raise FormulaError(f"For {name!r}: family {given.name!r} has no residual SD to give a formula.")
    return given


class MarkerModel:
    def __init__(
        self,
        name: str,
        formula: MarkerFormula,
        family: Family,
        cohort: Cohort,
        clusters: Clusters,
        position: int,
        first_effect: int,
        choices: Mapping[str, Mapping[str, Any]],
    ) -> None:
        self.name, self.formula, self.family, self._position = name, formula, family, position
        self.likelihood_name, self.jacobian_name = f"{name}_likelihood", f"{name}_jacobian"
        self.response_columns = column_names(formula.response)
        self._sampler: Any = None
        rows = self._measured_rows(cohort)
        # What it takes to read new measurements as the fitted ones were read. An export stores it.
        self.coding = choices[name]["coding"] if cohort.is_outline else self._coding(rows)
        self.response_state, self.response_levels = self.coding["response"], self.coding["levels"]
        self._by_row_state = self.coding["by row"]
        self.rows, self.time, self.y = self.measurements(cohort)

        common = rows, cohort, clusters, choices
        scale = Scale(0.0, 1.0, self.y) if cohort.is_outline else self._scale()
        self.mean: LinearPredictor | Curve
        if isinstance(formula.mean, CurveTerms):
            is_relative = isinstance(family, CurveNoise)
            self.mean = Curve(*common, name, formula.mean, first_effect, scale, is_relative)
        else:
            self.mean = LinearPredictor(*common, name, formula.mean, first_effect, scale)
        self._noisy = family.on_scale_of_sigma(scale.working)
        self.log_sigma = None
        if formula.sigma:
            if isinstance(self.mean, Curve):
                rough = about_lines(self.time, rows.subject, self._noisy)
            else:
                rough = self.mean.variation
            sigma_name = f"{name}_log_sigma"
            level = choices.get(sigma_name, {}).get("level", np.log(rough.sigma))
            scale = Scale(level, 0.5, np.log(np.abs(rough.residuals) + rough.sigma / 100))
            first = self.mean.effects[-1] + 1
            self.log_sigma = LinearPredictor(*common, sigma_name, formula.sigma, first, scale)
        self.predictors = [*self.mean.predictors, *filter(None, [self.log_sigma])]
        arguments = [p for p in family.parameters if p != "sigma" or not formula.sigma]
        self.family_parameters = {argument: self._parameter(argument) for argument in arguments}
        self.parameters = [p for own in self.predictors for p in own.parameters]
        self.parameters += self.family_parameters.values()
        # Then each subject's rows reduce to a few, whatever the number of visits.
        is_plain = self.mean.is_linear and not (formula.sigma or formula.by_row)
        self.is_plain_gaussian = isinstance(family, Gaussian) and is_plain

    def _coding(self, rows: Table) -> dict[str, Any]:
        if not len(rows.subject):
            columns = self.response_columns
            raise DataError(f"Marker {self.name!r} has no measurements: {columns} are empty.")
        state: dict[str, Any] = {}
        measured = evaluate(self.formula.response, rows.frame, state)
        return {
            "response": state,
            "levels": self.family.levels(measured, self.formula.response),
            "by row": {},
        }

    def _scale(self) -> Scale:
        family, by_row = self.family, self.by_row(self.rows)
        shares = self.y / np.maximum(by_row.get("trials", 1), 1)
        level, spread = family.rough(shares) if np.ptp(shares) else (0.0, 0.0)
        if not (np.isfinite(level) and spread > 0):
            response = self.formula.response
            raise DataError(f"`{response}` is always the same, or zero. Remove marker {self.name!r}.")
        standardised = (shares - shares.mean()) / shares.std()
        working = family.working(shares) if family.working else level + spread * standardised
        offset = by_row.get("offset", 0.0)
        return Scale(level - np.mean(offset), spread, working - offset)

    def _parameter(self, argument: str) -> Parameter:
        name = f"{self.name}_{argument}"
        prior = self.family.parameters[argument]
        positive = prior is RESIDUAL_SD
        if not positive:
            check_distribution(name, prior)
            positive = isinstance(prior.owner.op, PositiveContinuous | UnitContinuous)
        coords = self.family.coords(self.name, self.response_levels)
        return Parameter(name, coords, f"{argument}[{{}}]", positive)

    def add_parameters(self, priors: Priors) -> None:
        for predictor in self.predictors:
            predictor.add_parameters(priors)
        for argument, parameter in self.family_parameters.items():
            name = parameter.name
            default = self.family.parameters[argument]
            if default is RESIDUAL_SD:
                # With one visit each, the data cannot tell noise from level, so this keeps it off zero.
                rate = 1 / (self._noisy.std() if isinstance(self.family, Relative) else self.mean.spread)
                beta = hyperparameter(f"{name}_rate", rate)
                priors.add(parameter, f"Gamma(2, {rate:.3g})", pm.Gamma, 2, beta)
                continue
            edges = (-1e-9, 1 + 1e-9) if name in priors.given else ()
            if any(allows(priors.given[name], x) and not allows(default, x) for x in edges):
                text = str_for_dist(default)
                raise FormulaError(f"The prior of {name!r} must keep to the range of {text}.")
            priors.add_dist(parameter, default)

    def is_own(self, visits: Table) -> np.ndarray:
        """All rows, unless each marker came with a table of its own."""
        if MARKER not in visits.frame:
            return np.ones(len(visits.subject), dtype=bool)
        return (visits.frame[MARKER] == self._position).to_numpy()

    def is_measured(self, visits: Table) -> np.ndarray:
        needed = [column for column in self.response_columns if column not in visits.optional]
        return self.is_own(visits) & visits.frame[needed].notna().all(axis=1).to_numpy()

    def _measured_rows(self, cohort: Cohort) -> Table:
        rows = cohort.with_subject_columns(cohort.visits[self.is_measured(cohort.visits)])
        rows.require(self.formula.predictors)
        return rows

    def by_row(self, rows: Table) -> dict[str, np.ndarray]:
        """Any offset, trials and detection limits."""
        found = {
            option: rows.numbers(evaluate(expression, rows.frame, self._by_row_state), expression)
            for option, expression in self.formula.by_row.items()
        }
        if "trials" in found:
            is_wrong = (found["trials"] < 0) | (found["trials"] % 1 != 0)
            rows.refuse(is_wrong, f"The `trials` of {self.name!r} are not a count", "Correct them.")
            found["trials"] = found["trials"].astype(np.int64)
        if found.keys() >= set(LIMITS):
            is_wrong = found["lower"] >= found["upper"]
            rows.refuse(is_wrong, "`lower` is not below `upper`", "Correct them.")
        return found

    def measurements(self, cohort: Cohort) -> Measurements:
        """Those of any cohort, coded as the fitted one's."""
        rows = self._measured_rows(cohort)
        response = self.formula.response
        time = rows.frame[cohort.time].to_numpy()
        if not len(time):
            return Measurements(rows, time, np.zeros(0))
        values = evaluate(response, rows.frame, self.response_state)
        if self.response_levels:
            values = pd.Index(self.response_levels).get_indexer(values)
        y = rows.numbers(values, response)
        by_row = self.by_row(rows)
        for side, sign in zip(LIMITS, (-1, 1), strict=True):
            if (limit := by_row.get(side)) is not None:  # a value within rounding of its limit is at it
                y = np.where(sign * (y - limit) > -1e-9 * np.abs(limit) - 1e-12, limit, y)
        support = self.response_levels or self.family.support
        rows.refuse(
            ~self.family.allows(y),
            f"`{response}` is not {support}, as family {self.family.name!r} needs,",
            "Recode it, or choose another family.",
        )
        rows.refuse(y > by_row.get("trials", np.inf), f"`{response}` exceeds `trials`", "Correct them.")
        return Measurements(rows, time, y)

    @cached_property
    def is_discrete(self) -> bool:
        arguments: dict[str, Any] = {"trials": 1} if self.family.takes_trials else {}
        arguments |= {argument: np.ones(p.shape) for argument, p in self.family_parameters.items()}
        arguments |= {"sigma": 1.0} if self.log_sigma else {}
        return not self.family.distribution(pt.dscalar(), **arguments).dtype.startswith("float")

    def distribution(self, m: Any, arguments: Mapping[str, Any]) -> Any:
        latent = self.family.distribution(m, **without_limits(arguments))
        if not arguments.keys() & LIMITS:
            return latent
        return pm.Censored.dist(latent, *map(arguments.get, LIMITS))

    def draw(self, m: np.ndarray, arguments: Mapping[str, Any], rng: np.random.Generator) -> np.ndarray:
        if self._sampler is None:
            inputs = {
                name: pt.tensor(dtype=np.asarray(x).dtype, shape=(None,) * np.ndim(x))
                for name, x in arguments.items()
            }
            mean = pt.dvector()
            graph = [mean, *inputs.values()], self.distribution(mean, inputs)
            self._sampler = compile_graph(*graph, mode="FAST_COMPILE", return_updates=True)
        function, generators = self._sampler
        reseed_rngs(list(generators), int(rng.integers(2**63)))
        return function(np.minimum(m, self.family.largest_drawn), *arguments.values())


def without_limits(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in LIMITS}
