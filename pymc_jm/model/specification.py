"""The validated description of a joint model, from which its graph and simulations follow."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pymc_jm.errors import DataError, FormulaError
from pymc_jm.model.events import EventModel
from pymc_jm.model.families import FAMILIES, GAUSSIAN
from pymc_jm.model.follow_up import ROUNDING, causes
from pymc_jm.model.markers import MarkerModel
from pymc_jm.model.options import Event, Marker, check_choice
from pymc_jm.model.reading import read_cohort
from pymc_jm.model.syntax import MarkerFormula, normalised, parse_event, parse_marker


def _submodels[T](given: Any, kind: type[T], argument: str) -> dict[str, T]:
    if not isinstance(given, Mapping) or not given:
        raise FormulaError(f"`{argument}` must be a dict from names to formulas or jm.{kind.__name__}.")
    for name in given:
        if not (isinstance(name, str) and name) or set(name) & set("/`'\"(),:"):
            raise FormulaError(
                f"{name!r} cannot name a submodel: use text without / : , quotes or brackets."
            )
    return {name: v if isinstance(v, kind) else kind(v) for name, v in given.items()}  # type: ignore[call-arg]


def _subject_column(formulas: Mapping[str, MarkerFormula], subject: str | None) -> str:
    groups = {term.group for formula in formulas.values() for term in formula.random}
    groups |= {subject} if subject else set()
    if len(groups) > 1:
        raise FormulaError(
            f"The random effects and `subject` name the groupings {sorted(groups)}. "
            "Only one grouping, the subject, is supported: use the others as covariates or strata."
        )
    return groups.pop()


class Specification:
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
    ) -> None:
        marker_options = _submodels(markers, Marker, "markers")
        event_options = _submodels(events, Event, "events")
        if both := marker_options.keys() & event_options.keys():
            raise FormulaError(f"{sorted(both)} names both a marker and an event. Rename one.")
        check_choice("`after_follow_up`", after_follow_up, ["error", "drop"])
        for marker in marker_options.values():
            check_choice("family", marker.family, FAMILIES)

        tables = {"visits": visits} | ({} if subjects is None else {"subjects": subjects})
        tables |= {f"{name} data": e.data for name, e in event_options.items() if e.data is not None}
        columns = [str(column) for table in tables.values() for column in getattr(table, "columns", [])]
        marker_formulas = {
            name: parse_marker(normalised(marker.formula, columns))
            for name, marker in marker_options.items()
        }
        event_formulas = {
            name: parse_event(normalised(event.formula, columns), marker_options)
            for name, event in event_options.items()
        }
        self.subject = _subject_column(marker_formulas, subject)
        self.cohort, spells, self.late_visits = read_cohort(
            marker_formulas,
            event_formulas,
            tables,
            time=time,
            subject=self.subject,
            drop_late=after_follow_up == "drop",
        )
        self.ids = self.cohort.subjects.ids

        self.markers: dict[str, MarkerModel] = {}
        self.effect_labels: list[str] = []
        for name, formula in marker_formulas.items():
            family = marker_options[name].family
            self.markers[name] = MarkerModel(name, formula, family, self.cohort, len(self.effect_labels))
            self.effect_labels += [f"{name}: {label}" for label in self.markers[name].random_labels]
        self.blocks = self._correlation_blocks(correlate_markers)
        self.events = {
            name: EventModel(name, event_options[name], formula, spells[name], self.markers, self.cohort)
            for name, formula in event_formulas.items()
        }

    def _correlation_blocks(self, correlate_markers: bool) -> np.ndarray:
        """A number for each random effect, equal for those that may be correlated."""
        blocks: list[int] = []
        for marker in self.markers.values():
            joins_others = correlate_markers
            for term, design in zip(marker.formula.random, marker.random, strict=True):
                own = len(blocks) + 1 + np.arange(len(design.labels))
                if term.correlated:
                    own[:], joins_others = 0 if joins_others else own[0], False
                blocks += own.tolist()
        return np.array(blocks)

    @property
    def correlated_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows and columns, below the diagonal, of the correlations that are estimated."""
        return np.nonzero(np.tril(self.blocks[:, None] == self.blocks, -1))  # type: ignore[return-value]

    @property
    def covariates(self) -> list[str]:
        names = [c for marker in self.markers.values() for c in marker.formula.predictors]
        names += [c for event in self.events.values() for c in event.formula.predictors]
        return [name for name in dict.fromkeys(names) if name != self.cohort.time]

    @property
    def parameter_names(self) -> list[str]:
        """The posterior's variables that the likelihood reads."""
        names = ["random_sd", "random_corr"]
        for name, marker in self.markers.items():
            names += [f"{name}_beta", *[f"{name}_sigma"] * (marker.family is GAUSSIAN)]
        for name, event in self.events.items():
            has = {
                "gamma": event.covariates,
                "alpha": event.terms,
                "shape": event.is_weibull,
                "log_baseline": True,
            }
            names += [f"{name}_{suffix}" for suffix, present in has.items() if present]
        return names

    @property
    def cause(self) -> np.ndarray:
        return causes({name: event.spells for name, event in self.events.items()}, len(self.ids))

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
