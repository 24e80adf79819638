"""The validated description of a joint model, from which its graph and simulations follow."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import xarray as xr

from pymc_jm.data.design import Design
from pymc_jm.data.follow_up import ROUNDING
from pymc_jm.data.outline import Outline
from pymc_jm.data.process import entry_times, event_process
from pymc_jm.data.reading import Tables, check_labels, read_cohort
from pymc_jm.data.tables import joined_by_marker
from pymc_jm.data.ties import Grouping, find_grouping
from pymc_jm.density.target import MAX_EFFECTS
from pymc_jm.errors import DataError, FormulaError, ModelError
from pymc_jm.formulas.expressions import columns_of, tested_for_missing
from pymc_jm.formulas.functions import AS_FACTOR
from pymc_jm.formulas.grammar import is_call, walk
from pymc_jm.formulas.options import Event, Marker, check_choice, check_kind
from pymc_jm.formulas.syntax import Formula, normalised, parse_event, parse_marker
from pymc_jm.model.clusters import Clusters
from pymc_jm.model.hazard.associations import ASSOCIATIONS, Links
from pymc_jm.model.hazard.events import EventModel
from pymc_jm.model.longitudinal.markers import MarkerModel, choose_family
from pymc_jm.model.priors import Parameter


def _submodels[T](given: Any, kind: type[T], argument: str) -> dict[str, T]:
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise FormulaError(f"`{argument}` must be a dict from names to formulas or jm.{kind.__name__}.")
    for name in given:
        if not (isinstance(name, str) and name) or set(name) & set("/`'\"(),:"):
            raise FormulaError(
                f"{name!r} cannot name a submodel: use text without / : , quotes or brackets."
            )
    return {name: v if isinstance(v, kind) else kind(v) for name, v in given.items()}  # type: ignore[call-arg]


def _subject_column(formulas: Sequence[Formula], subject: str | None) -> str:
    terms = [term for formula in formulas for side in formula.sides for term in side.random]
    outer = {term.within for term in terms}
    if inside := [term.group for term in terms if subject and term.within == subject]:
        raise FormulaError(f"Groups within a subject, such as {inside[0]!r}, are not supported.")
    groups = sorted({term.group for term in terms} - outer)
    if subject is None and len(groups) != 1:
        raise FormulaError(f"The groupings are {groups}: say which is the subject, as `subject=`.")
    return subject or groups.pop()


class Specification:
    """`chosen` is a stored result's `choices`, which take the place of the defaults.

    An `outline` takes the place of the tables, and gives a specification that can only predict.

    Attributes
    ----------
    refinement
        It multiplies the nodes of every hazard integral.
    tables, seen
        The fitted tables, named as in an `Outline`; and their values, or else the outline's examples.
    time_zero
        The first time of which the model speaks.
    """

    def __init__(
        self,
        markers: Mapping[str, str | Marker] | None,
        events: Mapping[str, str | Event] | None,
        *,
        visits: Any,
        subjects: Any,
        time: str | None,
        subject: str | None,
        correlate_markers: bool,
        after_follow_up: str,
        effects_at: str,
        chosen: Mapping[str, Any],
        outline: Outline | None = None,
    ) -> None:
        self.refinement = 1
        submodels = chosen.get("submodels", {})
        marker_options = _submodels(markers, Marker, "markers")
        event_options = _submodels(events, Event, "events")
        if not (marker_options or event_options):
            raise FormulaError("`markers` or `events` must be a dict from names to formulas.")
        if both := marker_options.keys() & event_options.keys():
            raise FormulaError(f"{sorted(both)} names both a marker and an event. Rename one.")
        needs_visits = bool(marker_options) or visits is not None
        check_kind("time", time, str if needs_visits else str | None, "'year', a column's name")
        check_kind("subject", subject, str | None, "'id', a column's name")
        check_choice("`after_follow_up`", after_follow_up, ["error", "drop"])
        check_choice("`effects_at`", effects_at, ["entry", "origin"])

        intervals = {name: e.data for name, e in event_options.items() if e.data is not None}
        by_marker = visits.values() if isinstance(visits, Mapping) else [visits]
        every = outline.tables.values() if outline else [*by_marker, subjects, *intervals.values()]
        columns = [str(column) for table in every for column in getattr(table, "columns", [])]
        kinds = {name: kind.options for name, kind in ASSOCIATIONS.items()}
        marker_formulas = {name: parse_marker(m, columns) for name, m in marker_options.items()}
        event_formulas = {
            name: parse_event(normalised(event.formula, columns), kinds, marker_options, event_options)
            for name, event in event_options.items()
        }
        self.subject = _subject_column([*marker_formulas.values(), *event_formulas.values()], subject)
        marker_formulas = {name: f.of_subject(self.subject) for name, f in marker_formulas.items()}
        event_formulas = {name: f.of_subject(self.subject) for name, f in event_formulas.items()}
        formulas: list[Formula] = [*marker_formulas.values(), *event_formulas.values()]
        families = {n: choose_family(n, marker_options[n].family, f) for n, f in marker_formulas.items()}
        self.process = process = event_process(event_options, event_formulas)
        if effects_at == "origin" and any(kind.has_history for kind in process.kinds.values()):
            raise FormulaError(
                "`effects_at='origin'` needs each subject's path before entry, which recurrent events "
                "and transitions leave unknown."
            )

        if isinstance(visits, Mapping):
            visits = joined_by_marker(visits, marker_options, self.subject)
        elif visits is None and needs_visits and not outline:
            raise DataError("`visits` must be a pandas or Polars DataFrame, not None.")
        if time is None:  # then no term may take a column for it
            time = "time" if all("time" not in f.predictors for f in formulas) else "follow-up time"
        expressions = [text for formula in formulas for text in formula.expressions]
        optional = tested_for_missing(expressions)
        if outline:
            self.cohort = outline.cohort(time, optional)
            spells = {name: outline.spells(name, optional) for name in event_formulas}
        else:
            tables = Tables(visits, subjects, intervals, self.subject, optional)
            check_labels(expressions, tables.raw.values())
            self.cohort, spells, self.late_visits = read_cohort(
                marker_formulas.values(), process, tables, time, drop_late=after_follow_up == "drop"
            )
        self.tables = {"subjects": self.cohort.subjects, "visits": self.cohort.visits}
        self.tables |= {f"{name} data": own.rows for name, own in spells.items()}
        self.seen = outline.tables if outline else {name: t.frame for name, t in self.tables.items()}
        self.ids = self.cohort.subjects.ids
        self.entry = entry_times(spells, len(self.ids))
        if "grouping" in chosen:
            self.grouping = Grouping(**chosen["grouping"])
        else:
            candidates = [name for name, kind in process.kinds.items() if kind.may_be_grouped]
            self.grouping = find_grouping(spells, candidates, len(self.ids))
        spells = self.process.competing_throughout(spells, len(self.ids))
        spells = self.grouping.applied(spells, len(self.ids))

        is_delayed = bool(outline) or any(own.start[own.is_first].any() for own in spells.values())
        has_effects = any(side.random for formula in formulas for side in formula.sides)
        self.from_origin = effects_at == "origin" and is_delayed and has_effects
        first_entry = outline.time_zero if outline else float(self.entry.min())
        self.time_zero = 0.0 if self.from_origin else first_entry
        clustered = [term for formula in formulas for side in formula.sides for term in side.clustered]
        self.clusters = Clusters(clustered, self.cohort, chosen.get("clusters", ()))

        self.markers: dict[str, MarkerModel] = {}
        self.effect_labels: list[str] = []
        for position, (name, formula) in enumerate(marker_formulas.items()):
            first = len(self.effect_labels)
            self.markers[name] = marker = MarkerModel(
                name, formula, families[name], self.cohort, self.clusters, position, first, submodels
            )
            self.effect_labels += [f"{p.name}: {z}" for p in marker.predictors for z in p.random_labels]
        self.predictors = {p.name: p for marker in self.markers.values() for p in marker.predictors}
        frail = [name for name, formula in event_formulas.items() if formula.terms.random]
        self.frailties = {name: k for k, name in enumerate(frail, start=len(self.effect_labels))}
        self.effect_labels += [f"{name}: frailty" for name in frail]
        if len(labels := self.effect_labels) > MAX_EFFECTS:
            raise FormulaError(f"A subject can have {MAX_EFFECTS} random effects, not {len(labels)}.")
        self.blocks = self._correlation_blocks(correlate_markers)
        self.random_sd = Parameter("random_sd", {"effect": labels}, "sd({})", positive=True)
        self.random_corr = Parameter("random_corr", {"effect": labels, "other_effect": labels})
        links = Links(self.cohort, self.markers, self.frailties, self.clusters)
        self.events = {
            n: EventModel(kind, spells[n], links, self.from_origin, submodels.get(n, {}))
            for n, kind in process.kinds.items()
        }
        self.spells = {name: event.spells for name, event in self.events.items()}

    @property
    def choices(self) -> dict[str, Any]:
        """What the defaults made of the data, as plain data for a result to store."""
        parts: dict[str, Any] = {**self.predictors, **self.events}
        submodels = {name: part.choices for name, part in parts.items()}
        for log_sigma in filter(None, (marker.log_sigma for marker in self.markers.values())):
            submodels[log_sigma.name]["level"] = log_sigma.level
        return {"submodels": submodels, "grouping": asdict(self.grouping)}

    @property
    def designs(self) -> dict[str, list[Design]]:
        """All of them, by the name of the submodel whose `choices` they read."""
        parts = [part for marker in self.markers.values() for part in (marker.mean, *marker.predictors)]
        return {part.name: part.designs for part in (*parts, *self.events.values())}

    @property
    def factor_columns(self) -> set[str]:
        """Those whose numbers are only labels."""
        designs = [own.fixed for own in self.predictors.values()]
        designs += [event.design for event in self.events.values()]
        nodes = (node for design in designs for tree in design.factors.values() for node in walk(tree))
        found = {c for node in nodes if is_call(node, *AS_FACTOR) for c in columns_of(node)}
        return found.union(*(event.formula.strata for event in self.events.values()))

    @property
    def followed_covariates(self) -> list[str]:
        """The visit-level covariates that a hazard reads between visits."""
        columns = []
        for event in self.events.values():
            columns += event.cohort_columns
            for feature in event.associations.of_trajectories:
                columns += feature.trajectory.terms.columns
        constant = [self.cohort.time, *self.cohort.subjects.frame]
        return [column for column in dict.fromkeys(columns) if column not in constant]

    @property
    def carried_back(self) -> dict[str, tuple[int, float]]:
        """By covariate: how many subjects have no value at entry, and for what share of the time."""
        entry, end = self.entry, self.cohort.end
        found = {}
        for column in self.followed_covariates:
            history = self.cohort.history(column)
            unknown = history.time[np.searchsorted(history.subject, np.arange(len(end)))] - entry
            if (is_late := unknown > 0).any():
                found[column] = int(is_late.sum()), float(unknown[is_late].sum() / (end - entry).sum())
        return found

    def require(self, part: str, task: str) -> None:
        """Refuse a task that needs "markers" or "events", in a model that has only the other."""
        if not getattr(self, part):
            raise ModelError(f"{task} needs {part}, and this model has none. Add them as `{part}=`.")

    def has_windows(self, rivals: Iterable[str]) -> bool:
        """Whether any of these events is known only to lie in an interval."""
        return any(self.spells[name].earliest is not None for name in rivals)

    def _correlation_blocks(self, correlate_markers: bool) -> np.ndarray:
        """A number for each random effect, equal for those that may be correlated."""
        blocks = 1 + np.arange(len(self.effect_labels))
        for marker in self.markers.values():
            common = 0 if correlate_markers else -1 - marker.mean.effects[0]
            for predictor in marker.predictors:
                joins = True
                remaining = predictor.effects
                for term, design in zip(predictor.terms.random, predictor.random, strict=True):
                    own, remaining = np.split(remaining, [len(design.labels)])
                    if term.correlated:
                        blocks[own] = common if joins else blocks[own[0]]
                        joins = False
        return blocks

    @property
    def correlated_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows and columns, below the diagonal, of the correlations that are estimated."""
        return np.nonzero(np.tril(self.blocks[:, None] == self.blocks, -1))  # type: ignore[return-value]

    @property
    def covariates(self) -> list[str]:
        names = [c for marker in self.markers.values() for c in marker.formula.predictors]
        names += [c for event in self.events.values() for c in event.formula.predictors]
        return [c for c in dict.fromkeys(names) if c not in (self.cohort.time, *self.clusters.columns)]

    @property
    def parameters(self) -> list[Parameter]:
        """The posterior's variables that the likelihood reads."""
        found = [self.random_sd, self.random_corr] if self.effect_labels else []
        found += [p for marker in self.markers.values() for p in marker.parameters]
        return found + [p for event in self.events.values() for p in event.parameters]

    @property
    def parameter_names(self) -> list[str]:
        return [parameter.name for parameter in self.parameters]

    @property
    def cause(self) -> np.ndarray:
        return self.process.causes(self.spells, len(self.ids))

    def is_extrapolated(self, times: np.ndarray) -> np.ndarray:
        return times > self.cohort.last * (1 + ROUNDING)

    def within_follow_up(
        self, times: Any, what: str, extrapolate: bool = False, *, reads_hazards: bool = True
    ) -> np.ndarray:
        """The times as a vector. Past follow-up, only a parametric baseline goes on, and on request."""
        times = np.atleast_1d(times)
        last = self.cohort.last
        is_vector = times.dtype.kind in "iuf" and times.ndim == 1 and len(times)
        if not (is_vector and (np.isfinite(times) & (times >= 0)).all()):
            raise DataError(f"{what} must be numbers, from 0 to the last follow-up time, {last:g}.")
        if self.is_extrapolated(times).any():
            problem = f"{what} reaches {times.max():g}, past the last follow-up time, {last:g}."
            flexible = [name for name, event in self.events.items() if not event.baseline.is_parametric]
            if flexible and reads_hazards:
                raise DataError(
                    f"{problem} The data say nothing about later hazards, so the model does not "
                    f"extrapolate unless {flexible} have a parametric baseline, such as 'weibull'."
                )
            if not extrapolate:
                raise DataError(
                    f"{problem} The data say nothing about later times, so the model does not "
                    "extrapolate unless a prediction is given `extrapolate=True`."
                )
        return times.astype(float)

    def marked(self, result: xr.Dataset) -> xr.Dataset:
        """With a coordinate that says which of its times are past the last follow-up."""
        marks = self.is_extrapolated(result["time"].to_numpy())
        return result.assign_coords(extrapolated=("time", marks))
