"""A trial's tables at a later date: the observed rows, and those of one future."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pymc_jm.data.tables import MARKER
from pymc_jm.model.specification import Specification
from pymc_jm.prediction.curves import Values
from pymc_jm.simulation.futures import Future
from pymc_jm.simulation.new_tables import (
    Followed,
    Simulation,
    effects_table,
    outcome_tables,
    written_columns,
)
from pymc_jm.simulation.next_events import replayed
from pymc_jm.simulation.trial_plan import ENROLLED, TrialPlan


def completed(
    spec: Specification,
    plan: TrialPlan,
    futures: Sequence[Future],
    values: Values,
    date: float,
    rng: np.random.Generator,
) -> Simulation:
    observed = _observed(spec, plan)
    parts = [_added(spec, plan, future, values, date, rng) for future in futures]
    changed = spec.ids[:0].append([part.random_effects.index for part in parts])

    def merged(old: pd.DataFrame, new: list[pd.DataFrame], replaces_last: bool = False) -> pd.DataFrame:
        if replaces_last:
            old = old[old[spec.subject].duplicated(keep="last") | ~old[spec.subject].isin(changed)]
        whole = pd.concat([old, *(table for table in new if len(table))], ignore_index=True)
        return whole.sort_values(spec.subject, kind="stable", ignore_index=True)

    if isinstance(observed.visits, Mapping):
        visits: Any = {n: merged(t, [p.visits[n] for p in parts]) for n, t in observed.visits.items()}
    else:
        visits = merged(observed.visits, [part.visits for part in parts])
    subjects = merged(observed.subjects, [part.subjects for part in parts], replaces_last=True)
    # A row without history is written with its own start, so it takes the place of the row it extends.
    intervals = {
        name: merged(
            rows, [part.intervals[name] for part in parts], not spec.events[name].kind.has_history
        )
        for name, rows in observed.intervals.items()
    }
    effects = pd.concat([observed.random_effects, *(part.random_effects for part in parts)])
    return Simulation(visits, subjects, intervals, effects)


def _observed(spec: Specification, plan: TrialPlan) -> Simulation:
    rows = {name: written_columns(event, event.spells.rows) for name, event in spec.events.items()}
    subjects, intervals = outcome_tables(spec, spec.cohort, rows)
    own = spec.cohort.visits
    table = pd.concat([pd.DataFrame({spec.subject: spec.ids[own.subject]}), own.frame], axis=1)
    visits: Any = table
    if MARKER in table:
        visits = {name: table[m.is_own(own)].drop(columns=MARKER) for name, m in spec.markers.items()}
    effects = effects_table(spec, spec.ids[:0], np.zeros((0, len(spec.effect_labels))))
    return Simulation(visits, _dated(subjects, plan.enrolled), intervals, effects)


def _dated(subjects: pd.DataFrame, enrolled: np.ndarray) -> pd.DataFrame:
    return subjects if ENROLLED in subjects else subjects.assign(**{ENROLLED: enrolled})


def _added(
    spec: Specification,
    plan: TrialPlan,
    future: Future,
    values: Values,
    date: float,
    rng: np.random.Generator,
) -> Simulation:
    """The rows that are new by the date. Visits are drawn to the end, so that any two dates agree."""
    at_risk, ids = future.at_risk, future.at_risk.histories.ids
    next_times = replayed(future.events, len(ids))
    end = np.clip(date - future.origin, at_risk.since, future.censoring)
    for name, events in future.events.items():  # rounding must not lose an event on the very date
        counted = events[future.dates(name) <= date]
        np.maximum.at(end, counted.real.astype(int), counted.imag)
    whole = Followed(spec, at_risk, future.censoring, next_times, plan.visit_times)
    visits = whole.visits(values, future.b, rng)
    subjects, intervals = Followed(spec, at_risk, end, next_times, plan.visit_times).outcomes()
    has_time = end > at_risk.since

    def kept(table: pd.DataFrame) -> pd.DataFrame:
        return table[has_time[ids.get_indexer(table[spec.subject])]]

    def new_visits(table: pd.DataFrame) -> pd.DataFrame:
        subject, time = ids.get_indexer(table[spec.subject]), table[spec.cohort.time]
        return kept(
            table[(time <= end[subject]) & (future.is_recruited | (time > at_risk.since[subject]))]
        )

    if isinstance(visits, Mapping):
        visits = {name: new_visits(table) for name, table in visits.items()}
    else:
        visits = new_visits(visits)
    subjects = kept(_dated(subjects, future.origin + at_risk.histories.entry))
    intervals = {name: kept(table) for name, table in intervals.items()}
    return Simulation(visits, subjects, intervals, effects_table(spec, ids, future.b)[has_time])
