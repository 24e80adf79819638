"""The validated description of a joint model, from which its graph and simulations follow."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from pymc_jm.data.course import Course, entry_times
from pymc_jm.data.follow_up import ROUNDING
from pymc_jm.data.reading import read_cohort
from pymc_jm.data.tables import joined_by_marker
from pymc_jm.data.ties import Grouping, find_grouping
from pymc_jm.density.target import MAX_EFFECTS
from pymc_jm.errors import DataError, FormulaError
from pymc_jm.formulas.expressions import columns_of
from pymc_jm.formulas.functions import AS_FACTOR
from pymc_jm.formulas.grammar import is_call, walk
from pymc_jm.formulas.options import Event, Marker, check_choice, check_kind
from pymc_jm.formulas.syntax import EventFormula, MarkerFormula, normalised, parse_event, parse_marker
from pymc_jm.model.clusters import Clusters
from pymc_jm.model.hazard.events import EventModel, Links
from pymc_jm.model.longitudinal.markers import MarkerModel, choose_family


def _submodels[T](given: Any, kind: type[T], argument: str) -> dict[str, T]:
    if not isinstance(given, Mapping) or not given:
        raise FormulaError(f"`{argument}` must be a dict from names to formulas or jm.{kind.__name__}.")
    for name in given:
        if not (isinstance(name, str) and name) or set(name) & set("/`'\"(),:"):
            raise FormulaError(
                f"{name!r} cannot name a submodel: use text without / : , quotes or brackets."
            )
    return {name: v if isinstance(v, kind) else kind(v) for name, v in given.items()}  # type: ignore[call-arg]


def _subject_column(formulas: Sequence[MarkerFormula | EventFormula], subject: str | None) -> str:
    terms = [term for formula in formulas for side in formula.sides for term in side.random]
    outer = {term.within for term in terms}
    if inside := [term.group for term in terms if subject and term.within == subject]:
        raise FormulaError(f"Groups within a subject, such as {inside[0]!r}, are not supported.")
    groups = {term.group for term in terms} - outer
    if subject is None and len(groups) != 1:
        raise FormulaError(
            f"The groupings are {sorted(groups)}: say which is the subject, as `subject=`."
        )
    return subject or groups.pop()


class Specification:
    """`chosen` is a stored result's `choices`, which take the place of the defaults.

    `refinement` multiplies the nodes of every hazard integral.
    """

    def __init__(
        self,
        markers: Mapping[str, str | Marker],
        events: Mapping[str, str | Event],
        *,
        visits: Any,
        subjects: Any,
        time: str,
        subject: str | None,
        correlate_markers: bool,
        after_follow_up: str,
        effects_at: str,
        chosen: Mapping[str, Any],
    ) -> None:
        self.refinement, submodels = 1, chosen.get("submodels", {})
        marker_options = _submodels(markers, Marker, "markers")
        event_options = _submodels(events, Event, "events")
        if both := marker_options.keys() & event_options.keys():
            raise FormulaError(f"{sorted(both)} names both a marker and an event. Rename one.")
        check_kind("time", time, str, "'year', a column's name")
        check_kind("subject", subject, str | None, "'id', a column's name")
        check_choice("`after_follow_up`", after_follow_up, ["error", "drop"])
        check_choice("`effects_at`", effects_at, ["entry", "origin"])

        tables = {"visits": visits} | ({} if subjects is None else {"subjects": subjects})
        tables |= {f"{name} data": e.data for name, e in event_options.items() if e.data is not None}
        every = [*tables.values(), *(visits.values() if isinstance(visits, Mapping) else [])]
        columns = [str(column) for table in every for column in getattr(table, "columns", [])]
        marker_formulas = {
            name: parse_marker(marker, columns) for name, marker in marker_options.items()
        }
        event_formulas = {
            name: parse_event(normalised(event.formula, columns), marker_options, event_options)
            for name, event in event_options.items()
        }
        self.subject = _subject_column([*marker_formulas.values(), *event_formulas.values()], subject)
        marker_formulas = {name: f.of_subject(self.subject) for name, f in marker_formulas.items()}
        event_formulas = {name: f.of_subject(self.subject) for name, f in event_formulas.items()}
        families = {
            name: choose_family(name, marker_options[name].family, f)
            for name, f in marker_formulas.items()
        }
        if isinstance(visits, Mapping):
            tables["visits"] = joined_by_marker(visits, marker_options, self.subject)
        self.course = Course(event_options, event_formulas)
        if effects_at == "origin" and any(map(self.course.has_history, event_options)):
            raise FormulaError(
                "`effects_at='origin'` needs each subject's course before entry, which recurrent events "
                "and transitions leave unknown."
            )
        self.cohort, spells, self.late_visits = read_cohort(
            marker_formulas,
            event_formulas,
            self.course,
            tables,
            time=time,
            subject=self.subject,
            drop_late=after_follow_up == "drop",
        )
        self.ids = self.cohort.subjects.ids
        self.entry = entry_times(spells, len(self.ids))
        if "grouping" in chosen:
            self.grouping = Grouping(**chosen["grouping"])
        else:
            exact = [
                n for n, f in event_formulas.items() if f.earliest or event_options[n].ties == "exact"
            ]
            self.grouping = find_grouping(spells, spells.keys() - exact, len(self.ids))
        spells = self.course.competing_throughout(spells, len(self.ids))
        spells = self.grouping.applied(spells, len(self.ids))

        self.from_origin = effects_at == "origin" and any(
            s.start[s.is_first].any() for s in spells.values()
        )
        sides = [side for f in [*marker_formulas.values(), *event_formulas.values()] for side in f.sides]  # type: ignore[attr-defined]
        self.clusters = Clusters([term for side in sides for term in side.clustered], self.cohort)

        self.markers: dict[str, MarkerModel] = {}
        self.effect_labels: list[str] = []
        for position, (name, formula) in enumerate(marker_formulas.items()):
            first = len(self.effect_labels)
            self.markers[name] = marker = MarkerModel(
                name, formula, families[name], self.cohort, self.clusters, position, first, submodels
            )
            self.effect_labels += [
                f"{p.name}: {label}" for p in marker.predictors for label in p.random_labels
            ]
        self.predictors = {p.name: p for marker in self.markers.values() for p in marker.predictors}
        frail = [name for name, formula in event_formulas.items() if formula.terms.random]
        self.frailties = {name: k for k, name in enumerate(frail, start=len(self.effect_labels))}
        self.effect_labels += [f"{name}: frailty" for name in frail]
        if len(self.effect_labels) > MAX_EFFECTS:
            raise FormulaError(
                f"A subject can have {MAX_EFFECTS} random effects, not {len(self.effect_labels)}."
            )
        self.blocks = self._correlation_blocks(correlate_markers)
        links = Links(self.predictors, self.frailties, self.clusters)
        self.events = {
            name: EventModel(
                name,
                event_options[name],
                formula,
                spells[name],
                self.cohort,
                links,
                self.from_origin,
                submodels.get(name, {}),
            )
            for name, formula in event_formulas.items()
        }

    @property
    def choices(self) -> dict[str, Any]:
        """What the defaults made of the data, as plain data for a result to store."""
        parts: dict[str, Any] = {**self.predictors, **self.events}
        submodels = {name: part.choices for name, part in parts.items()}
        for log_sigma in filter(None, (marker.log_sigma for marker in self.markers.values())):
            submodels[log_sigma.name]["level"] = log_sigma.level
        return {"submodels": submodels, "grouping": asdict(self.grouping)}

    @property
    def time_zero(self) -> float:
        """The first time of which the model speaks."""
        return 0.0 if self.from_origin else float(self.entry.min())

    @property
    def factor_columns(self) -> set[str]:
        """Those whose numbers are only labels."""
        designs = [own.fixed for own in self.predictors.values()] + [
            e.design for e in self.events.values()
        ]
        nodes = (
            node for design in designs for factor in design.factors.values() for node in walk(factor)
        )
        found = {c for node in nodes if is_call(node, *AS_FACTOR) for c in columns_of(node)}
        return found.union(*(event.formula.strata for event in self.events.values()))

    @property
    def followed_covariates(self) -> list[str]:
        """The visit-level covariates that a hazard reads between visits."""
        columns = []
        for event in self.events.values():
            columns += event.cohort_columns
            columns += [
                c for source in event.associations.sources.values() for c in source.terms.columns
            ]
        constant = [self.cohort.time, *self.cohort.subjects.frame]
        return [column for column in dict.fromkeys(columns) if column not in constant]

    @property
    def carried_back(self) -> dict[str, tuple[int, float]]:
        """By covariate: how many subjects have no value at entry, and for what share of the time."""
        entry, end, found = self.entry, self.cohort.end, {}
        for column in self.followed_covariates:
            history = self.cohort.history(column)
            unknown = history.time[np.searchsorted(history.subject, np.arange(len(end)))] - entry
            if (is_late := unknown > 0).any():
                found[column] = int(is_late.sum()), float(unknown[is_late].sum() / (end - entry).sum())
        return found

    def has_windows(self, rivals: Iterable[str]) -> bool:
        """Whether any of these events is known only to lie in an interval."""
        return any(self.events[name].spells.earliest is not None for name in rivals)

    def _correlation_blocks(self, correlate_markers: bool) -> np.ndarray:
        """A number for each random effect, equal for those that may be correlated."""
        blocks = 1 + np.arange(len(self.effect_labels))
        for marker in self.markers.values():
            common = 0 if correlate_markers else -1 - marker.mean.effects[0]
            for predictor in marker.predictors:
                joins, remaining = True, predictor.effects
                for term, design in zip(predictor.terms.random, predictor.random, strict=True):
                    own, remaining = np.split(remaining, [len(design.labels)])
                    if term.correlated:
                        blocks[own], joins = common if joins else blocks[own[0]], False
        return blocks

    @property
    def correlated_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows and columns, below the diagonal, of the correlations that are estimated."""
        return np.nonzero(np.tril(self.blocks[:, None] == self.blocks, -1))  # type: ignore[return-value]

    @property
    def covariates(self) -> list[str]:
        names = [c for marker in self.markers.values() for c in marker.formula.predictors]
        names += [c for event in self.events.values() for c in event.formula.predictors]
        return [
            name
            for name in dict.fromkeys(names)
            if name not in (self.cohort.time, *self.clusters.columns)
        ]

    @property
    def parameter_names(self) -> list[str]:
        """The posterior's variables that the likelihood reads."""
        names = ["random_sd", "random_corr"]
        for name, marker in self.markers.items():
            names += [own for predictor in marker.predictors for own in predictor.sizes]
            names += [f"{name}_{parameter}" for parameter in marker.parameters]
        for name, event in self.events.items():
            names += [*event.sizes, *[f"{name}_shape"] * event.is_weibull, f"{name}_log_baseline"]
        return list(dict.fromkeys(names))

    @property
    def cause(self) -> np.ndarray:
        return self.course.causes(
            {name: event.spells for name, event in self.events.items()}, len(self.ids)
        )

    def within_follow_up(self, times: Any, what: str) -> np.ndarray:
        """The times as a vector, unless they lie where the data say nothing about the hazard."""
        times, last = np.atleast_1d(np.asarray(times)), self.cohort.end.max()
        if times.dtype.kind not in "iuf" or times.ndim > 1 or not len(times) or not (times >= 0).all():
            raise DataError(f"{what} must be numbers, from 0 to the last follow-up time, {last:g}.")
        if times.max() > last * (1 + ROUNDING):
            raise DataError(
                f"{what} reaches {times.max():g}, past the last follow-up time, {last:g}. The data say "
                "nothing about later hazards, so the model does not extrapolate."
            )
        return times.astype(float)
