"""A relative-risk submodel: its terms, their priors, and its log hazard at quadrature nodes."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_jm.data.breaks import Breaks, TimeTerms
from pymc_jm.data.cohort import Cohort, SubjectTimes
from pymc_jm.data.design import Design, refuse_collinear, splines_of, whitening
from pymc_jm.data.event_kinds import EventKind
from pymc_jm.data.follow_up import Spells
from pymc_jm.data.nodes import cut
from pymc_jm.data.tables import as_labels
from pymc_jm.errors import DataError, FormulaError
from pymc_jm.formulas.expressions import column_names
from pymc_jm.formulas.families import stable_mean
from pymc_jm.formulas.options import check_choice, check_kind, check_nodes
from pymc_jm.model.clusters import ClusterEffects
from pymc_jm.model.hazard.associations import Feature, Links
from pymc_jm.model.hazard.baselines import BASELINES
from pymc_jm.model.hazard.hazard_terms import Associations
from pymc_jm.model.hazard.panels import Panels, hazard_sums
from pymc_jm.model.priors import Named, Parameter, Priors, hyperparameter, listed, partly_centred
from pymc_jm.ops.columns import ONE, Column, prefixed

MAX_STRATA = 100


class EventModel:
    """log h = log h0(t) + (w - centre)'gamma + (f(t) - centre)'alpha + any frailty and cluster effects.

    The baseline spans time 0 too if `from_zero`. `chosen` is what a stored result holds of `choices`.
    """

    def __init__(
        self, kind: EventKind, spells: Spells, links: Links, from_zero: bool, chosen: Named
    ) -> None:
        name, options, formula, cohort = kind.name, kind.options, kind.formula, links.cohort
        check_choice("baseline", options.baseline, BASELINES)
        check_nodes(options.nodes)
        check_kind("centre", options.centre, Mapping, "{'age': 50}")
        for label, value in options.centre.items():
            if not (isinstance(value, Real) and np.isfinite(float(value))):
                raise FormulaError(f"{value!r} cannot be the centre of {label!r}.")
        self.name, self.options, self.formula = name, options, formula
        self.kind = kind
        self.links = links
        self.likelihood_name = f"{name}_likelihood"
        if not (spells.happened.any() or cohort.is_outline):
            status = formula.status or formula.stop
            seen = {c: spells.rows.frame[c].unique().tolist()[:8] for c in column_names(status)}
            raise DataError(f"There are no events: `{status}` is never true, with values {seen}.")
        self.spells = spells = kind.with_clock(spells)

        # One row for each stretch of constant covariates fixes levels, centring and priors.
        at, source = self._stretches(cohort, spells)
        self.rows = rows = spells.rows[source].with_frame(self._frame(at, spells, source))
        self.ends_in_event = spells.happened[source] & (at.time == spells.stop[source])
        reach = pd.concat(rows.frame[:1].assign(**{cohort.time: end}) for end in (0.0, cohort.last))
        splines = chosen.get("splines", {})
        self.design = Design(formula.terms.fixed, rows, splines, reach)
        self.clustered = ClusterEffects(name, formula.terms.clustered, rows, links.clusters, splines)
        self.designs = [self.design, *self.clustered.designs]
        self._time_terms = TimeTerms(self.designs, cohort.time, cohort.last)
        self.strata = pd.Index(
            chosen.get("strata") or sorted(as_labels(rows.frame, formula.strata).unique())
        )
        if (count := len(self.strata)) > MAX_STRATA:
            raise DataError(f"{name!r} has {count} strata; at most {MAX_STRATA} are supported.")
        chosen = {**chosen, "centre": {**chosen.get("centre", {}), **options.centre}}
        spanned = spells.from_zero() if from_zero else spells.on_clock
        if cohort.is_outline:  # the baseline needs only its span
            knots = np.array(chosen["knots"])
            spanned = Spells(rows, knots[:1], knots[-1:], np.ones(1, dtype=bool))
        strata = {f"{name}_stratum": self.strata} if formula.strata else {}
        self.baseline = BASELINES[options.baseline](name, spanned, options.knots, strata, chosen)
        self.nodes = options.nodes or self.baseline.default_nodes

        self.associations = Associations(formula, self.design, links, at, self.ends_in_event, chosen)
        self.covariates, self.terms = self.associations.covariates, self.associations.terms
        self.w = self.design.matrix[:, self.covariates]
        labels = [self.design.labels[j] for j in self.covariates]
        self.gamma = Parameter(f"{name}_gamma", {f"{name}_term": labels})
        self.alpha = Parameter(f"{name}_alpha", {f"{name}_association": [t.label for t in self.terms]})
        self.coefficients = [parameter for parameter in (self.gamma, self.alpha) if parameter.size]
        self._labels = [*self.gamma.labels, *self.alpha.labels]
        self.centre = chosen["centre"]
        if not cohort.is_outline:
            self.centre = self._choose_centre(self.centre)
            self._refuse_confounded()
        self._lay_out_terms()

    def _lay_out_terms(self) -> None:
        # Linear terms are sums of columns, which read the vector theta: 1, and then these parameters.
        self._linear = [term.features[0] for term in self.terms if term.is_linear]
        trajectories = [f.trajectory for f in self.associations.of_trajectories if f in self._linear]
        read = {p.name: p for trajectory in trajectories for p in trajectory.parameters}
        self._theta = [*read.values(), *self.coefficients, *self.clustered.parameters]
        *starts, self._theta_size = np.cumsum([1, *(p.size for p in self._theta)]).tolist()
        self._starts = {p.name: start for p, start in zip(self._theta, starts, strict=True)}
        # The others are functions of features, whose arrays are told apart by these prefixes.
        self._nonlinear = {k: term for k, term in enumerate(self.terms) if not term.is_linear}
        features = dict.fromkeys(f for term in self._nonlinear.values() for f in term.features)
        self._prefixes = {feature: f"feature{k}_" for k, feature in enumerate(features)}

    @property
    def parameters(self) -> list[Parameter]:
        """Its own, of those that the likelihood reads."""
        baseline = [*self.baseline.shapes, self.baseline.log_baseline]
        return [*self.coefficients, *self.clustered.parameters, *baseline]

    @property
    def choices(self) -> dict[str, Any]:
        own = {"knots": self.baseline.knots.tolist(), "centre": self.centre}
        return own | {"splines": splines_of(self.designs)} | self.associations.choices

    @property
    def cohort_columns(self) -> list[str]:
        return [column for column in self.formula.predictors if column not in self.spells.rows.frame]

    @property
    def status_columns(self) -> list[str]:
        """Those of the status that are not times, as `years` is in `dead & years < 10`."""
        times = column_names(self.formula.start, self.formula.stop)
        return [column for column in column_names(self.formula.status) if column not in times]

    def _stretches(self, cohort: Cohort, spells: Spells) -> tuple[SubjectTimes, np.ndarray]:
        """The end of each stretch of constant covariates, and its spell."""
        changes = cohort.changes(self.cohort_columns)
        source, start, stop = cut(spells.subject, spells.start, spells.stop, changes, [])
        return SubjectTimes(cohort, spells.subject[source], stop, held_at=(start + stop) / 2), source

    def _frame(self, at: SubjectTimes, spells: Spells, source: np.ndarray) -> pd.DataFrame:
        """The formula's columns at times that lie in the spells `source`, whose own values win."""
        frame = at.cohort.covariates(self.cohort_columns, at.subject, at.time, at.held_at)
        for column in self.formula.predictors:
            if column in spells.rows.frame and column != at.cohort.time:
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
        centre = dict(zip(self._labels, means, strict=True))
        if centre.keys() & self.baseline.centre.keys():
            kind = type(self.baseline).__name__
            raise FormulaError(f"With a {kind} baseline, no term may be named `time`. Rename it.")
        centre |= self.baseline.centre
        for label in given:
            check_choice(f"term in `centre` of {self.name!r}:", label, centre)
        return {label: float(given.get(label, value)) for label, value in centre.items()}

    def _refuse_confounded(self) -> None:
        """Terms that are collinear for arbitrary beta and b are collinear for all."""
        by_stratum = np.eye(len(self.strata))[self._stratum(self.rows.frame)]
        columns = np.hstack([by_stratum, self.w, self.associations.arbitrary_terms(self.rows.subject)])
        labels = ["the baseline hazard"] * len(self.strata) + self._labels
        refuse_collinear(columns, labels, f"the hazard of {self.name!r}")

    def add_parameters(self, priors: Priors) -> None:
        values = pm.modelcontext(None).named_vars
        if self.terms:
            self._add_alpha(priors)
        if self.covariates:
            self._add_gamma(priors, values)
        self.clustered.add_parameters(priors, self.ends_in_event, 1.0)
        event_strata = self._stratum(self.rows.frame)[self.ends_in_event]
        self.baseline.add_parameters(priors, self.spells, event_strata)
        self.baseline.add_derived(values, self.centring(values))

    def _add_alpha(self, priors: Priors) -> None:
        name = self.alpha.name
        covariance = self.associations.covariance
        if self.options.shrinkage is None:
            root = np.linalg.inv(np.linalg.cholesky(covariance)).T
            zeros = hyperparameter("zeros", np.zeros(len(root)))
            priors.normal(self.alpha, "Normal: 0, SD 2.5 per SD of each term", zeros, root, 2.5)
            return
        if name in priors.given:
            raise FormulaError(f"Give {name!r} a prior or `shrinkage`, not both.")
        variance = np.diagonal(covariance)
        events = self.spells.happened.sum()
        sd = self._shrinkage(priors, events) * hyperparameter(f"{name}_unit", variance**-0.5)
        text = f"Normal: 0, SD by {self.options.shrinkage}, per SD of each term"
        priors.add(self.alpha, text, partly_centred, sd, events * variance)
        priors.details[name] = f", which are {listed(np.sqrt(variance))}"

    def _shrinkage(self, priors: Priors, events: int) -> Any:
        """The horseshoe is Piironen and Vehtari's (2017), expecting half the terms to matter."""
        check_choice("`shrinkage`", self.options.shrinkage, ["ridge", "horseshoe"])
        overall = Parameter(f"{self.name}_shrinkage", positive=True)
        if self.options.shrinkage == "ridge":
            return priors.half_normal(overall, 1.0)
        local = Parameter(f"{self.name}_local_shrinkage", self.alpha.coords, positive=True)
        scale = hyperparameter(f"{overall.name}_scale", events**-0.5)
        sd = priors.add(overall, f"HalfStudentT(3, {events**-0.5:.3g})", pm.HalfStudentT, 3, scale)
        sd = sd * priors.add_dist(local, pm.HalfCauchy.dist(1))
        return (sd**-2 + 2.5**-2) ** -0.5

    def _add_gamma(self, priors: Priors, values: Named) -> None:
        w = self.w - self.w.mean(axis=0)
        root = whitening(w)
        mean = hyperparameter("zeros", np.zeros(len(root)))
        if any(np.ptp(self.design.matrix[:, term.column]) for term in self.terms):
            # Beside value(m):x, the effect of x is at m = 0. Centre its prior at a typical m instead.
            slopes = root @ (w @ root).T @ self.associations.term_levels / len(w)
            shift = hyperparameter(f"{self.gamma.name}_shift", slopes)
            mean = -(shift * values[self.alpha.name]).sum(-1)
        priors.normal(self.gamma, "Normal: 0, SD 2.5 per orthonormal term", mean, root, 2.5)

    def centring(self, values: Named) -> Any:
        """What the centres take from the log hazard: log_baseline less this is the usual intercept."""
        total = self.baseline.centring(values)
        for parameter in self.coefficients:
            centres = np.array([self.centre[label] for label in parameter.labels])
            total = total + (values[parameter.name] * centres).sum()
        return total

    def breaks(self, cohort: Cohort, spells: Spells) -> Breaks:
        """Where the hazard's terms jump or bend."""
        changes = cohort.changes(self.cohort_columns)
        last = spells.stop.max(initial=0)

        def rows() -> tuple[np.ndarray, pd.DataFrame]:
            at, spell = self._stretches(cohort, spells)
            return at.subject, self._frame(at, spells, spell)

        breaks = Breaks(changes) | self._time_terms.breaks(cohort, rows, last)
        for feature in self.associations.of_trajectories:
            breaks |= feature.breaks(cohort, last)
        return breaks

    def arrays(
        self, cohort: Cohort, spells: Spells, group: np.ndarray, groups: int, refinement: int
    ) -> dict[str, np.ndarray]:
        """The data of `sums` for any intervals at risk, to be summed by each interval's `group`."""

        def stratum(spell: np.ndarray, time: np.ndarray) -> np.ndarray:
            at = SubjectTimes(cohort, spells.subject[spell], time, time)
            return self._stratum(cohort.in_force(self._frame(at, spells, spell), at.subject, time))

        nodes = self.nodes * refinement
        breaks = self.breaks(cohort, spells)
        width = len(self.design.labels) + sum(d.shape[1] for d in self.associations.designs.values())
        panels = Panels(self.baseline, spells, nodes, breaks, stratum=stratum, columns=width)
        spell, held_at = np.tile(panels.spell, nodes), np.tile(panels.held_at, nodes)
        at = SubjectTimes(cohort, spells.subject[spell], panels.times.ravel(), held_at)
        frame = self._frame(at, spells, spell)

        def by_node(rows: np.ndarray) -> np.ndarray:
            return rows.T.reshape(rows.shape[1], *panels.times.shape)

        own = np.hstack([cohort.accrued(d, frame, at.subject, held_at) for d in self.designs])
        design, by_cluster = np.split(by_node(own), [len(self.design.labels)])
        designs = {feature: by_node(feature.design(at)) for feature in dict.fromkeys(self._linear)}
        members = self.links.clusters.membership(cohort, panels.stretch_subject)
        columns = self._columns(design, by_cluster, designs)
        arrays = panels.arrays(columns, self._theta_size, members, group, groups)
        if not self._nonlinear:
            return arrays
        for feature, prefix in self._prefixes.items():
            arrays |= prefixed(prefix, feature.arrays(at, nodes))
        return arrays | {"modifiers": design[[term.column for term in self._nonlinear.values()]]}

    def _columns(
        self, design: np.ndarray, by_cluster: np.ndarray, features: Mapping[Feature, np.ndarray]
    ) -> Iterator[Column]:
        ones = np.ones(design.shape[1:])
        starts = self._starts
        frailty = self.links.frailties.get(self.name)
        yield Column(0 * ones, ONE) if frailty is None else Column(ones, ONE, effect=frailty)
        for k, j in enumerate(self.covariates, start=starts.get(self.gamma.name, 0)):
            yield Column(design[j] - self.centre[self.design.labels[j]], k)
        for k, term in enumerate(self.terms, start=starts.get(self.alpha.name, 0)):
            yield Column(-self.centre[term.label] * ones, k)
            if term.is_linear:
                (feature,) = term.features
                yield from feature.columns(features[feature] * design[term.column], starts, k)
        yield from self.clustered.columns(by_cluster, starts.get(self.clustered.effects.name, 0), ONE)

    def sums(self, values: Named, b: Any, data: Named) -> Any:
        """For each group of `arrays`: the log hazards at its events, less its cumulative hazard."""
        features = {f: f(values, b, data, prefix) for f, prefix in self._prefixes.items()}
        parts = [
            values[self.alpha.name][k] * term(features) * data["modifiers"][j]
            for j, (k, term) in enumerate(self._nonlinear.items())
        ]
        curve = sum(parts) if parts else None
        return hazard_sums(self.baseline, values, [values[p.name] for p in self._theta], b, curve, data)
