"""What is possible in a table, but most likely a slip. Each gets one `DataWarning`."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import stats

from pymc_jm.data.tables import Table
from pymc_jm.errors import DataWarning, warn
from pymc_jm.formulas.expressions import compared_labels
from pymc_jm.formulas.functions import as_text
from pymc_jm.formulas.grammar import parse
from pymc_jm.model.hazard.events import EventModel
from pymc_jm.model.longitudinal.markers import MarkerModel
from pymc_jm.model.specification import Specification

type Array = np.ndarray

CHANCE = 1e-4  # a pattern that is likelier than this in a sound table is not reported
MISSING_CODE = re.compile(r"-?(9{2,}(\.9+)?|99+8|888+)")
MISSING_LABELS = {"unknown", "unk", "missing", "na", "n/a", "nan", "null", "not known", ".", "?", "-"}
CENSORING_NAME = re.compile(r"(.*[_.])?(cnsr|censored)([_.].*)?")  # in R, `cens` often marks events
UNIT_RATIO = 3  # the least between two units of time is 4.3, from weeks to months
MAX_CARRIED_BACK = 0.05  # of the time at risk


def warn_of_slips(spec: Specification) -> None:
    messages = [*_two_clocks(spec), *_missing_codes(spec), *_carried_back(spec)]
    messages += _lost_transitions(spec)
    for marker in spec.markers.values():
        messages += _repeated_visits(marker, spec)
    for event in spec.events.values():
        messages += [*_status_codes(event, spec), *_no_last_interval(event)]
    for message in dict.fromkeys(messages):
        warn(message, DataWarning)


def _rise_together(left: Array, right: Array) -> bool:
    if len(left) < 5 or not (np.ptp(left) and np.ptp(right)):
        return False
    found = stats.spearmanr(left, right, alternative="greater")
    return bool(found.statistic > 0.3 and found.pvalue < CHANCE)


def _two_clocks(spec: Specification) -> Iterator[str]:
    """Visits that stop far from the end of follow-up, and yet go on longer when it is later."""
    if not spec.events:
        return
    cohort = spec.cohort
    tables = [cohort.visits, spec.late_visits]
    times = pd.concat([pd.Series(t.frame[cohort.time].to_numpy(), t.subject) for t in tables])
    first, last = times.groupby(level=0).min(), times.groupby(level=0).max()
    entry, end = spec.entry[last.index], cohort.end[last.index]
    if not _rise_together((last - first).to_numpy(), end - entry):
        return
    stop = next(iter(spec.events.values())).formula.stop
    facts = (
        f"Visits in {cohort.time!r} run from {times.min():.4g} to {times.max():.4g}, and follow-up in "
        f"`{stop}` from {entry.min():.4g} to {end.max():.4g}"
    )
    shares = ((last - entry) / (end - entry))[end > entry]
    if (last < entry).mean() > 0.9:
        yield f"{facts}, so they seem to count from different origins. Put visits on the events' clock."
    elif shares.quantile(0.99) < 1 / UNIT_RATIO or shares[shares > 0].quantile(0.25) > UNIT_RATIO:
        yield f"{facts}, so they seem to be in different units. Convert one to the unit of the other."


def missing_codes(values: Array) -> Array:
    """Extreme values that are written like a code for a missing one, and lie apart from the rest."""
    distinct = np.unique(values[~np.isnan(values)])
    ends = np.unique(np.r_[distinct[:2], distinct[-2:]])
    is_coded = [MISSING_CODE.fullmatch(f"{x:.12g}") or x == -9 for x in ends]
    suspects = ends[np.array(is_coded, dtype=bool)]
    if len(distinct) == 3 and distinct[-1] == 9 and distinct[1] <= 2:
        suspects = np.r_[suspects, 9]
    if not len(rest := np.setdiff1d(distinct, suspects)):
        return suspects[:0]
    gap = np.maximum(rest[0] - suspects, suspects - rest[-1])
    return suspects[(len(rest) > 1) & (gap > np.ptp(rest)) | (suspects < 0) & (rest[0] >= 0)]


def _missing_codes(spec: Specification) -> Iterator[str]:
    statuses = {column for event in spec.events.values() for column in event.status_columns}
    tables = [spec.cohort.subjects, spec.cohort.visits, *(own.rows for own in spec.spells.values())]
    seen = set(statuses) | set(spec.clusters.columns) | spec.factor_columns
    for table in tables:
        for column, values in table.frame.select_dtypes(float).items():
            if column not in seen and len(codes := missing_codes(values.to_numpy())):
                seen.add(column)
                rest = values[~values.isin(codes)]
                yield (
                    f"Column {column!r} is {_listed(codes)} in {table.locate(values.isin(codes))}, and "
                    f"otherwise from {rest.min():.4g} to {rest.max():.4g}. If that stands for a missing "
                    "value, replace it with NaN."
                )


def _listed(values: Array) -> str:
    return " or ".join(repr(x) if isinstance(x, str) else as_text(x) for x in values)


def _status_codes(event: EventModel, spec: Specification) -> Iterator[str]:
    rows = event.spells.rows
    formulas = [other.formula for other in spec.events.values()]
    comparisons = [pair for f in formulas if f.status for pair in compared_labels(parse(f.status))]
    named = {as_text(value) for _, values in comparisons for value in values}
    for column in event.status_columns:
        values = rows.frame[column]
        codes = [x for x in _unknown_statuses(values) if as_text(x) not in named]
        if codes:
            yield (
                f"Column {column!r} is {_listed(np.array(codes, object))} in "
                f"{rows.locate(values.isin(codes))}. If that outcome is unknown, censor those subjects "
                "when they were last known to be event-free, and code them so."
            )
        is_flag = CENSORING_NAME.fullmatch(column.casefold()) and values.dtype.kind in "fb"
        if is_flag and values[event.spells.happened].all():
            yield (
                f"`{event.formula.status}` makes events of the rows where {column!r} is not 0, but that "
                f"name marks censoring, as in CDISC tables. Write `{column} == 0`, or rename the column."
            )


def _unknown_statuses(values: pd.Series) -> list:
    distinct = values.dropna().unique().tolist()
    numbers = pd.to_numeric(pd.Series(distinct), errors="coerce").to_numpy(float)
    usual = np.nanmax(np.where(numbers < 9, numbers, 0), initial=0)
    return [
        value
        for value, number in zip(distinct, numbers, strict=True)
        if str(value).strip().casefold() in MISSING_LABELS
        or MISSING_CODE.fullmatch(f"{number:.12g}")
        or (abs(number) == 9 and usual < 7)
        or (number < 0 and len(distinct) > 2)
    ]


def _repeated_visits(marker: MarkerModel, spec: Specification) -> Iterator[str]:
    """Rows that share a subject, a time and covariates should be replicates: alike, but not equal."""
    subject, time, y = marker.rows.subject, marker.time, marker.y
    is_same_subject = np.diff(subject) == 0
    is_repeat = is_same_subject & (np.diff(time) == 0)
    if not is_repeat.any():
        return
    covariates = [marker.rows.frame[column] for column in marker.formula.predictors]
    visits = pd.Series(y).groupby([subject, time, *covariates], observed=True)
    is_repeated = (visits.transform("size") > 1).to_numpy()
    table = visits.agg(["size", "mean", "var"]).query("size > 1")
    if table.empty:
        return
    where = f"Marker {marker.name!r} has several values at one {spec.cohort.time!r} in "
    where += marker.rows.locate(is_repeated)
    copies = (table["var"] == 0).sum()
    later = is_same_subject & ~is_repeat
    chance = ((np.diff(y)[later] == 0).sum() + 1) / (later.sum() + 2)
    if copies > 0.98 * len(table) and stats.binom.sf(copies - 1, len(table), chance) < CHANCE:
        yield f"{where}, and they are copies, as a merge can make. Keep one of each."
    # Replicates differ much less within a visit than between visits and subjects.
    is_usual = not marker.is_discrete and len(table) > max(30, visits.ngroups / 2)
    if is_usual and table["size"].mean() * table["mean"].var() < 1.25 * table["var"].mean():
        yield (
            f"{where}, which differ as much as subjects do. If {marker.response_columns[0]!r} pools "
            "several tests, give each a column, or pass `visits` as a dict of tables by marker."
        )


def _no_last_interval(event: EventModel) -> Iterator[str]:
    spells = event.spells
    last = spells[spells.is_last & np.isin(spells.subject, spells.subject[spells.happened])]
    if event.options.recurrent and len(last.stop) >= 5 and last.happened.mean() > 0.9:
        yield (
            f"The rows of {event.name!r} end in an event, at `{event.formula.stop}`, in "
            f"{last.rows.locate(last.happened)}, so the time at risk after it is lost. Add a censored "
            "row to the end of each subject's follow-up, also for subjects with no event."
        )


def _lost_transitions(spec: Specification) -> Iterator[str]:
    process, spells = spec.process, spec.spells
    for name in process.transitions:
        state, _ = process.moves[name]
        leaving = [own for n, own in spells.items() if process.moves[n][0] == state]
        stayed = [own.subject[own.stop > own.start] for own in leaving]
        entering = [own for n, own in spells.items() if process.moves[n][1] == state]
        arrived = [own.subject[own.happened] for own in entering]
        arrivals = np.unique(np.concatenate([np.zeros(0, dtype=int), *arrived]))
        lost = np.setdiff1d(np.concatenate(stayed), spells[name].subject)
        # A few may arrive on their last day.
        if len(unseen := np.setdiff1d(arrivals, spells[name].subject)) > 0.1 * len(arrivals):
            lost = np.union1d(lost, unseen)
        if len(lost):
            yield (
                f"The table of {name!r} has no row for {len(lost)} subjects who were in state "
                f"{process.states[state]!r}, such as {spec.ids[lost[:5]].tolist()}, so their time at "
                "risk is lost. Give each a row for its stay, censored unless it left this way."
            )


def _carried_back(spec: Specification) -> Iterator[str]:
    for column, (subjects, share) in spec.carried_back.items():
        if share > MAX_CARRIED_BACK:
            yield (
                f"Covariate {column!r} is first recorded after entry for {subjects} subjects, so a "
                f"later value stands for {share:.0%} of the time at risk. Add each one's value at entry."
            )


def warn_if_far_outside(new: Table, fitted: pd.DataFrame) -> None:
    """A prediction follows any number, so one that was mistyped would give a confident risk."""
    numeric = fitted.select_dtypes(float).columns
    for column in new.frame.select_dtypes(float).columns.intersection(numeric):
        low, high = fitted[column].min(), fitted[column].max()
        margin = 2 * (high - low) if fitted[column].nunique() > 2 else 0
        values = new.frame[column]
        codes = np.setdiff1d(missing_codes(np.r_[fitted[column], values]), fitted[column])
        if (is_far := (values < low - margin) | (values > high + margin) | values.isin(codes)).any():
            warn(
                f"Column {column!r} is {_listed(values[is_far].unique()[:3])} in "
                f"{new.locate(is_far)}, far outside the fitted {low:.4g} to {high:.4g}. Check its unit, "
                "and replace any code for a missing value with NaN.",
                DataWarning,
            )
