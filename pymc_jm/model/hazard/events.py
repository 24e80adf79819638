"""A relative-risk submodel: its terms, and its log hazard at quadrature nodes."""

import itertools
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymc_jm.data.breaks import Breaks, TimeTerms
from pymc_jm.data.cohort import Cohort
from pymc_jm.data.design import Design, refuse_collinear, splines_of
from pymc_jm.data.follow_up import Spells
from pymc_jm.data.nodes import cut
from pymc_jm.data.tables import as_labels
from pymc_jm.errors import DataError, FormulaError
from pymc_jm.formulas.expressions import column_names
from pymc_jm.formulas.families import stable_mean
from pymc_jm.formulas.options import Event, check_choice, check_kind, check_nodes
from pymc_jm.formulas.syntax import EventFormula
from pymc_jm.model.clusters import ClusterEffects, Clusters
from pymc_jm.model.hazard.associations import association_breaks, association_design
from pymc_jm.model.hazard.baselines import BASELINES, Weibull
from pymc_jm.model.hazard.hazard_terms import Associations, Atom
from pymc_jm.model.hazard.panels import Panels
from pymc_jm.model.longitudinal.predictors import LinearPredictor
from pymc_jm.ops.columns import ONE, Column, factorise, stacked

MAX_STRATA = 100


class Links(NamedTuple):
    """What a hazard can read of the rest of the model."""

    predictors: Mapping[str, LinearPredictor]
    frailties: Mapping[str, int]  # by event, a column of b
    clusters: Clusters


class EventModel:
    """log h = log h0(t) + (w - centre)'gamma + (f(t) - centre)'alpha + any frailty and cluster effects.

    Its kernels read the vector theta: 1, the parameters in `sizes`, and for a Weibull baseline each
    stratum's log(shape) and then shape - 1. The baseline spans time 0 too if `from_zero`. `chosen` is
    what a stored result holds of `choices`.
    """

    def __init__(
        self,
        name: str,
        options: Event,
        formula: EventFormula,
        spells: Spells,
        cohort: Cohort,
        links: Links,
        from_zero: bool,
        chosen: Mapping[str, Any],
    ) -> None:
        check_choice("baseline", options.baseline, BASELINES)
        check_nodes(options.nodes)
        check_kind("centre", options.centre, Mapping, "{'age': 50}")
        self.name, self.options, self.formula, self.links = name, options, formula, links
        if not spells.happened.any():
            status = formula.status or formula.stop
            seen = {c: spells.rows.frame[c].unique().tolist()[:8] for c in column_names(status)}
            raise DataError(f"There are no events: `{status}` is never true, with values {seen}.")
        self.spells = spells = spells.restarting() if options.recurrent == "gap" else spells
        self.event_times = spells.on_clock.event_times

        # One row for each stretch of constant covariates fixes levels, centring and priors.
        changes = cohort.changes(self.cohort_columns)
        source, start, stop = cut(spells.subject, spells.start, spells.stop, changes, [])
        held_at = (start + stop) / 2
        self.rows = rows = spells.rows[source].with_frame(
            self._frame(cohort, spells, source, stop, held_at)
        )
        self.ends_in_event = spells.happened[source] & (stop == spells.stop[source])
        reach = rows.frame.iloc[[0, 0]].assign(**{cohort.time: [0.0, cohort.end.max()]})
        splines = chosen.get("splines", {})
        self.design = Design(formula.terms.fixed, rows, splines, reach)
        self.clustered = ClusterEffects(formula.terms.clustered, rows, links.clusters, splines)
        self._own_designs = [self.design, *self.clustered.designs]
        self._time_terms = TimeTerms(self._own_designs, cohort.time, cohort.end.max())
        self.strata = pd.Index(sorted(as_labels(rows.frame, formula.strata).unique()))
        if len(self.strata) > MAX_STRATA:
            raise DataError(
                f"{name!r} has {len(self.strata)} strata; at most {MAX_STRATA} are supported."
            )
        self.event_strata = self._stratum(rows.frame)[self.ends_in_event]
        spanned = spells.from_zero() if from_zero else spells.on_clock
        kind, knots = BASELINES[options.baseline], options.knots
        self.baseline = kind(
            spanned, chosen.get("knots") if knots is None and kind.takes_knots else knots
        )
        self.nodes = options.nodes or self.baseline.default_nodes

        self.associations = Associations(
            formula,
            self.design,
            links.predictors,
            links.frailties,
            lambda term, source: association_design(term, source, cohort, rows.subject, stop, held_at),
            stop,
            self.ends_in_event,
            chosen,
        )
        self.covariates, self.terms = self.associations.covariates, self.associations.terms
        self.gamma_labels = [self.design.labels[j] for j in self.covariates]
        self.alpha_labels = [term.label for term in self.terms]
        self.nonlinear = {k: term for k, term in enumerate(self.terms) if not term.is_linear}
        self.curved_atoms = list(
            dict.fromkeys(a for term in self.nonlinear.values() for a in term.atoms)
        )
        self.w = self.design.matrix[:, self.covariates]
        self.centre = self._choose_centre({**chosen.get("centre", {}), **options.centre})
        self._refuse_confounded(len(cohort.end))

        own = {"gamma": len(self.covariates), "alpha": len(self.terms), "cluster": self.clustered.size}
        self.sizes = {
            n: size for source in self.associations.sources.values() for n, size in source.sizes.items()
        }
        self.sizes |= {f"{name}_{suffix}": size for suffix, size in own.items() if size}
        *starts, self._after_last = np.cumsum([1, *self.sizes.values()]).tolist()
        self._first = dict(zip(self.sizes, starts, strict=True))

    @property
    def choices(self) -> dict[str, Any]:
        own = {"knots": self.baseline.knots.tolist(), "centre": self.centre}
        return own | {"splines": splines_of(self._own_designs)} | self.associations.choices

    @property
    def cohort_columns(self) -> list[str]:
        return [column for column in self.formula.predictors if column not in self.spells.rows.frame]

    @property
    def status_columns(self) -> list[str]:
        """Those of the status that are not times, as `years` is in `dead & years < 10`."""
        times = column_names(self.formula.start, self.formula.stop)
        return [column for column in column_names(self.formula.status) if column not in times]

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
        return frame.assign(**dict.fromkeys(self.formula.placeholders, 1.0))

    def _stratum(self, frame: pd.DataFrame) -> np.ndarray:
        if not self.formula.strata:
            return np.zeros(len(frame), dtype=np.int64)
        labels = as_labels(frame, self.formula.strata)
        if (found := self.strata.get_indexer(labels)).min(initial=0) < 0:
            unseen = labels[found < 0].unique().tolist()
            raise DataError(f"The strata {unseen} were not fitted; those are {self.strata.tolist()}.")
        return found

    def _choose_centre(self, given: Mapping[str, float]) -> dict[str, float]:
        means = stable_mean(np.hstack([self.w, self.associations.term_levels]))
        centre = dict(zip(self.gamma_labels + self.alpha_labels, means.tolist(), strict=True))
        if self.is_weibull:
            if "time" in centre:
                raise FormulaError("With a Weibull baseline, no term may be named `time`. Rename it.")
            centre["time"] = float(np.exp(np.log(self.event_times).mean()))
        for label, value in given.items():
            check_choice(f"term in `centre` of {self.name!r}:", label, centre)
            if not (isinstance(value, Real) and np.isfinite(float(value))) or (
                label == "time" and value <= 0
            ):
                raise FormulaError(f"{value!r} cannot be the centre of {label!r}.")
        return centre | {label: float(value) for label, value in given.items()}

    def _refuse_confounded(self, count: int) -> None:
        """Terms that are collinear for arbitrary beta and b are collinear for all."""
        rng, subject, found = np.random.default_rng(0), self.rows.subject, self.associations
        atoms = {atom: rng.normal(size=count)[subject] for atom in found.sizes}
        drawn = {}
        for source in dict.fromkeys(found.sources.values()):
            fixed, unit = source.x.shape[1], np.sqrt((source.matrix**2).mean(axis=0))
            drawn[source] = rng.normal(size=(count, len(unit)))[subject] / unit
            drawn[source][:, :fixed] = drawn[source][0, :fixed]
            for j, effect in enumerate(source.effects.tolist(), start=fixed):
                atoms[Atom(effect=effect)] = drawn[source][:, j]
        for atom, design in found.designs.items():
            atoms[atom] = (design * drawn[found.sources[atom]]).sum(axis=1)
        plausible = {
            a: found.levels[a].mean()
            + found.sizes[a].spread * (atoms[a] - atoms[a].mean()) / (atoms[a].std() or 1)
            for a in self.curved_atoms
        }
        with np.errstate(all="ignore"):
            values = [
                t(atoms if t.is_linear else plausible) * self.design.matrix[:, t.column]
                for t in self.terms
            ]
        columns = [
            np.eye(len(self.strata))[self._stratum(self.rows.frame)],
            self.w,
            *np.nan_to_num(values),
        ]
        labels = ["the baseline hazard"] * len(self.strata) + self.gamma_labels + self.alpha_labels
        refuse_collinear(np.column_stack(columns), labels, f"the hazard of {self.name!r}")

    def breaks(self, cohort: Cohort, spells: Spells) -> Breaks:
        """Where the hazard's terms jump or bend."""
        changes, last = cohort.changes(self.cohort_columns), spells.stop.max(initial=0)

        def rows() -> tuple[np.ndarray, pd.DataFrame]:
            spell, start, stop = cut(spells.subject, spells.start, spells.stop, changes, [])
            return spells.subject[spell], self._frame(cohort, spells, spell, stop, (start + stop) / 2)

        breaks = Breaks(changes) | self._time_terms.breaks(cohort, rows, last)
        for atom, source in self.associations.sources.items():
            breaks |= association_breaks(atom.association, source, cohort, last)
        return breaks

    def arrays(
        self, cohort: Cohort, spells: Spells, group: np.ndarray, groups: int, refinement: int
    ) -> dict[str, np.ndarray]:
        """The kernels' data for any intervals at risk, to be summed by each interval's `group`."""
        sources = self.associations.sources

        def stratum(spell: np.ndarray, time: np.ndarray) -> np.ndarray:
            frame = self._frame(cohort, spells, spell, time, time)
            return self._stratum(cohort.in_force(frame, spells.subject[spell], time))

        panels = Panels(
            self.baseline,
            spells,
            self.nodes * refinement,
            self.breaks(cohort, spells),
            stratum=stratum,
            columns=len(self.design.labels) + sum(s.matrix.shape[1] for s in sources.values()),
        )
        shape, times = panels.times.shape, panels.times.ravel()
        owners = self.links.clusters.owners(cohort, panels.stretch_subject)
        spell, subject, held_at = (
            np.tile(a, shape[0]) for a in (panels.spell, panels.subject, panels.held_at)
        )
        frame = self._frame(cohort, spells, spell, times, held_at)

        def by_node(rows: np.ndarray) -> np.ndarray:
            return rows.T.reshape(rows.shape[1], *shape)

        design, *clustered = (
            by_node(cohort.accrued(own, frame, subject, held_at)) for own in self._own_designs
        )
        designs = {
            atom: by_node(association_design(atom.association, source, cohort, subject, times, held_at))
            for atom, source in sources.items()
        }
        by_cluster = itertools.chain.from_iterable(clustered)
        columns = itertools.chain(
            self._linear_columns(design, designs),
            self.clustered.columns(by_cluster, self._first.get(f"{self.name}_cluster", 0), ONE),
            self._weibull_columns(panels) if self.is_weibull else [],
        )
        linear, bases = factorise(columns, owners, panels.stretch, shape[0])
        arrays = linear._asdict() | panels.arrays(bases, group, groups)._asdict()
        if not self.nonlinear:
            return arrays | {"curve": np.zeros((0, 0))}
        sums = [self._atom_columns(atom, designs, np.ones(shape), ONE) for atom in self.curved_atoms]
        curved = stacked(sums, np.tile(owners[:, panels.stretch], shape[0]))._asdict()
        modifiers = np.array([design[term.column].ravel() for term in self.nonlinear.values()])
        return (
            arrays
            | {f"atom_{field}": array for field, array in curved.items()}
            | {"modifiers": modifiers}
        )

    def _atom_columns(
        self, atom: Atom, designs: Mapping[Atom, np.ndarray], modifier: np.ndarray, factor: int
    ) -> Iterator[Column]:
        if source := self.associations.sources.get(atom):
            yield from source.columns(
                designs[atom] * modifier, self._first[f"{source.name}_beta"], factor
            )
        else:
            yield Column(modifier, factor, effect=atom.effect)

    def _linear_columns(
        self, design: np.ndarray, designs: Mapping[Atom, np.ndarray]
    ) -> Iterator[Column]:
        ones = np.ones(design.shape[1:])
        frailty = self.links.frailties.get(self.name)
        yield Column(0 * ones, ONE) if frailty is None else Column(ones, ONE, effect=frailty)
        for k, j in enumerate(self.covariates, start=self._first.get(f"{self.name}_gamma", 0)):
            yield Column(design[j] - self.centre[self.design.labels[j]], k)
        for k, term in enumerate(self.terms, start=self._first.get(f"{self.name}_alpha", 0)):
            yield Column(-self.centre[term.label] * ones, k)
            if term.is_linear:
                yield from self._atom_columns(term.atoms[0], designs, design[term.column], k)

    def _weibull_columns(self, panels: Panels) -> Iterator[Column]:
        log_time = np.log(panels.clock / self.centre["time"])
        for k in range(len(self.strata)):
            is_own = np.broadcast_to(panels.stratum == k, log_time.shape)
            yield Column(1.0 * (is_own & panels.after_zero), self._after_last + k)
            yield Column(log_time * is_own, self._after_last + len(self.strata) + k)
