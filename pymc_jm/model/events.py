"""A relative-risk submodel: its terms, and its log hazard at quadrature nodes."""

import itertools
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd

from pymc_jm.errors import DataError, FormulaError
from pymc_jm.model.associations import association_design, kinks, rough_size
from pymc_jm.model.baselines import BASELINES, Weibull
from pymc_jm.model.cohort import Cohort
from pymc_jm.model.columns import ONE, Column, LinearArrays, factorise, marker_columns
from pymc_jm.model.design import Design, refuse_collinear
from pymc_jm.model.follow_up import Spells
from pymc_jm.model.markers import MarkerModel, stable_mean
from pymc_jm.model.options import Event, check_choice, check_nodes
from pymc_jm.model.panels import Panels
from pymc_jm.model.quadrature import cut
from pymc_jm.model.syntax import Association, EventFormula, column_names

MAX_STRATA = 100


class Term(NamedTuple):
    """What one alpha multiplies: an association times a column of the event's design."""

    label: str
    association: Association
    column: int
    effect: int | None = None  # for shared(): which of the marker's random effects


class EventModel:
    """log h = log h0(t) + (w - centre)'gamma + (f(t) - centre)'alpha.

    Its kernels read the vector theta: 1, every marker's beta, gamma, alpha, and for a Weibull
    baseline each stratum's log(shape) and then shape - 1.
    """

    def __init__(
        self,
        name: str,
        options: Event,
        formula: EventFormula,
        spells: Spells,
        markers: Mapping[str, MarkerModel],
        cohort: Cohort,
    ) -> None:
        check_choice("baseline", options.baseline, BASELINES)
        check_nodes(options.nodes)
        self.name, self.options, self.formula = name, options, formula
        self.spells, self.markers = spells, markers
        if not spells.happened.any():
            seen = {c: spells.rows.frame[c].unique().tolist()[:8] for c in column_names(formula.status)}
            raise DataError(
                f"There are no events: `{formula.status}` is never true, with values {seen}."
            )
        self.baseline = BASELINES[options.baseline](spells, options.knots)

        # One row for each stretch of constant covariates fixes levels, centring and priors.
        changes = cohort.changes(self.cohort_columns)
        source, start, stop = cut(spells.subject, spells.start, spells.stop, changes, [])
        rows = spells.rows[source].with_frame(
            self._frame(cohort, spells, source, stop, (start + stop) / 2)
        )
        reach = rows.frame.iloc[[0, 0]].assign(**{cohort.time: [0.0, cohort.end.max()]})
        self.design = Design(formula.terms, rows, reach)
        self.strata = pd.Index(sorted(self._stratum_labels(rows.frame).unique()))
        if len(self.strata) > MAX_STRATA:
            raise DataError(
                f"{name!r} has {len(self.strata)} strata; at most {MAX_STRATA} are supported."
            )
        self.covariates, self.terms = self._sort_columns()
        self.gamma_labels = [self.design.labels[j] for j in self.covariates]
        self.alpha_labels = [term.label for term in self.terms]

        self.w = self.design.matrix[:, self.covariates]
        self.term_levels, self.term_spreads = self._rough_terms(stop)
        self.centre = self._choose_centre(options.centre)
        self.event_strata = self._stratum(rows.frame)[
            spells.happened[source] & (stop == spells.stop[source])
        ]
        self._refuse_confounded(cohort, rows.subject, start, stop, self._stratum(rows.frame))

    @property
    def cohort_columns(self) -> list[str]:
        return [column for column in self.formula.predictors if column not in self.spells.rows.frame]

    @property
    def is_weibull(self) -> bool:
        return isinstance(self.baseline, Weibull)

    def _frame(
        self, cohort: Cohort, spells: Spells, source: np.ndarray, time: np.ndarray, held_at: np.ndarray
    ) -> pd.DataFrame:
        frame = cohort.covariates(self.cohort_columns, spells.subject[source], time, held_at)
        for column in self.formula.predictors:
            if column not in frame:
                frame[column] = spells.rows.frame[column].array.take(source)
        return frame.assign(**dict.fromkeys(self.formula.associations, 1.0))

    def _stratum_labels(self, frame: pd.DataFrame) -> pd.Series:
        labels = pd.Series("", index=frame.index)
        for k, column in enumerate(self.formula.strata):
            labels += ", " * (k > 0) + frame[column].astype(str).str.removesuffix(".0")
        return labels

    def _stratum(self, frame: pd.DataFrame) -> np.ndarray:
        if not self.formula.strata:
            return np.zeros(len(frame), dtype=np.int64)
        labels = self._stratum_labels(frame)
        if (found := self.strata.get_indexer(labels)).min(initial=0) < 0:
            unseen = labels[found < 0].unique().tolist()
            raise DataError(f"The strata {unseen} were not fitted; those are {self.strata.tolist()}.")
        return found

    def _sort_columns(self) -> tuple[list[int], list[Term]]:
        """Tell the design's covariates from its associations."""
        covariates: list[int] = []
        terms, associations = [], self.formula.associations
        for term, columns in self.design.spec.term_indices.items():
            factors = [factor.expr for factor in term.factors]
            found = [associations[factor] for factor in factors if factor in associations]
            nested = [
                n for f in factors if f not in associations for n in column_names(f) if n in associations
            ]
            if nested or len(found) > 1:
                raise FormulaError(
                    f"In {self.name!r}, the term {str(term).replace('`', '')!r} transforms or "
                    "multiplies associations. One can stand alone, or interact with covariates."
                )
            if not found:
                covariates += columns if factors != ["1"] else []
                continue
            association = found[0]
            for j in columns:
                label = self.design.labels[j]
                if association.kind != "shared":
                    terms.append(Term(label, association, j))
                    continue
                for k, effect in enumerate(self.markers[association.marker].random_labels):
                    named = label.replace(association.label, f"{association.label}[{effect}]")
                    terms.append(Term(named, association, j, k))
        return covariates, terms

    def _rough_terms(self, time: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each term's typical value and spread at each row, with no fit."""
        levels, spreads = np.zeros((2, len(time), len(self.terms)))
        for k, term in enumerate(self.terms):
            marker, modifier = self.markers[term.association.marker], self.design.matrix[:, term.column]
            if term.effect is None:
                level, spread = rough_size(term.association, marker, time)
                levels[:, k], spreads[:, k] = level * modifier, spread * modifier
            else:
                spreads[:, k] = marker.effect_spreads[term.effect] * modifier
        return levels, spreads

    def _choose_centre(self, given: Mapping[str, float]) -> dict[str, float]:
        means = stable_mean(np.hstack([self.w, self.term_levels]))
        centre = dict(zip(self.gamma_labels + self.alpha_labels, means.tolist(), strict=True))
        if self.is_weibull:
            if "time" in centre:
                raise FormulaError("With a Weibull baseline, no term may be named `time`. Rename it.")
            centre["time"] = float(np.exp(np.log(self.spells.stop[self.spells.happened]).mean()))
        for label, value in given.items():
            check_choice(f"term in `centre` of {self.name!r}:", label, centre)
            if not (isinstance(value, Real) and np.isfinite(float(value))) or (
                label == "time" and value <= 0
            ):
                raise FormulaError(f"{value!r} cannot be the centre of {label!r}.")
        return centre | {label: float(value) for label, value in given.items()}

    def _refuse_confounded(
        self,
        cohort: Cohort,
        subject: np.ndarray,
        start: np.ndarray,
        stop: np.ndarray,
        stratum: np.ndarray,
    ) -> None:
        """Terms that are collinear for arbitrary beta and b are collinear for all."""
        rng = np.random.default_rng(0)
        drawn = {
            name: np.hstack(
                [
                    np.tile(rng.normal(size=m.x.shape[1]), (len(cohort.end), 1)),
                    rng.normal(size=(len(cohort.end), m.z.shape[1])),
                ]
            )[subject]
            / np.sqrt((m.matrix**2).mean(axis=0))
            for name, m in self.markers.items()
        }
        columns = [np.eye(len(self.strata))[stratum], self.w]
        for term in self.terms:
            marker = self.markers[term.association.marker]
            if term.effect is None:
                design = association_design(
                    term.association, marker, cohort, subject, stop, (start + stop) / 2
                )
                value = (design * drawn[marker.name]).sum(axis=1)
            else:
                value = drawn[marker.name][:, marker.x.shape[1] + term.effect]
            columns.append((value * self.design.matrix[:, term.column])[:, None])
        labels = ["the baseline hazard"] * len(self.strata) + self.gamma_labels + self.alpha_labels
        refuse_collinear(np.hstack(columns), labels, f"the hazard of {self.name!r}")

    def panels(
        self, cohort: Cohort, spells: Spells, order: int | None = None
    ) -> tuple[Panels, LinearArrays, list[np.ndarray]]:
        """For any intervals at risk: their panels, and the log hazard's trend with its bases."""
        breaks, times = cohort.changes(self.cohort_columns), np.zeros(0)
        for association in self.formula.associations.values():
            own, common = kinks(association, self.markers[association.marker], cohort)
            breaks, times = np.r_[breaks, own], np.r_[times, common]
        panels = Panels(
            self.baseline,
            spells,
            order or self.options.nodes,
            breaks,
            times,
            stratum=lambda spell, time: self._stratum(self._frame(cohort, spells, spell, time, time)),
            columns=self._first_indices[-1],
        )
        nodes = panels.times
        held_at = np.tile(panels.held_at, len(nodes))
        frame = self._frame(cohort, spells, np.tile(panels.spell, len(nodes)), nodes.ravel(), held_at)
        design = self.design(frame).T.reshape(-1, *nodes.shape)
        columns = itertools.chain(
            [Column(np.zeros(nodes.shape), ONE)],
            self._columns(cohort, design, panels.subject, nodes, held_at),
            self._weibull_columns(nodes, panels.stratum, panels.start > 0) if self.is_weibull else [],
        )
        return panels, *factorise(columns, panels.subject, len(nodes))

    @property
    def _first_indices(self) -> list[int]:
        """Where each marker's beta, then gamma, alpha and the Weibull's part start in theta."""
        sizes = [
            1,
            *(m.x.shape[1] for m in self.markers.values()),
            len(self.covariates),
            len(self.terms),
        ]
        return np.cumsum(sizes).tolist()

    def _columns(
        self,
        cohort: Cohort,
        design: np.ndarray,
        subject: np.ndarray,
        nodes: np.ndarray,
        held_at: np.ndarray,
    ) -> Iterator[Column]:
        *first_betas, first_gamma, first_alpha, _ = self._first_indices
        first_beta = dict(zip(self.markers, first_betas, strict=True))
        for k, j in enumerate(self.covariates):
            yield Column(design[j] - self.centre[self.design.labels[j]], first_gamma + k)
        designs = {
            label: association_design(
                a, self.markers[a.marker], cohort, np.tile(subject, len(nodes)), nodes.ravel(), held_at
            ).T.reshape(-1, *nodes.shape)
            for label, a in self.formula.associations.items()
            if a.kind != "shared"
        }
        for alpha, term in enumerate(self.terms, start=first_alpha):
            marker, modifier = self.markers[term.association.marker], design[term.column]
            yield Column(np.full(nodes.shape, -self.centre[term.label]), alpha)
            if term.effect is None:
                values = designs[term.association.label] * modifier
                yield from marker_columns(marker, values, first_beta[marker.name], alpha)
            else:
                yield Column(modifier, alpha, effect=marker.effects[term.effect])

    def _weibull_columns(
        self, nodes: np.ndarray, stratum: np.ndarray, has_shape_factor: np.ndarray
    ) -> Iterator[Column]:
        first, strata = self._first_indices[-1], len(self.strata)
        log_time = np.log(nodes / self.centre["time"])
        for k in range(strata):
            yield Column(np.ones(nodes.shape) * ((stratum == k) & has_shape_factor), first + k)
            yield Column(log_time * (stratum == k), first + strata + k)
