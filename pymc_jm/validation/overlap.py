"""Recognising fitted subjects in tables that are passed back, perhaps rounded or relabelled.

A subject's record is its first measurements, which outlast changes to ids and times. Agreement
counts only where chance does not explain it, since cohorts share ids, closing dates and scores.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import stats

from pymc_jm.data.tables import Table
from pymc_jm.formulas.expressions import column_names
from pymc_jm.model.specification import Specification

type Array = np.ndarray

MEASUREMENTS = 8  # of each marker, in a record
COINCIDENCE = 1e-4  # agreement that is less likely than this is not chance
ODDS = 20  # on being a fitted subject, at which one counts
PAIRINGS = 20  # random ones, which show how often strangers agree
MISSING = -1


def was_fitted(spec: Specification, subjects: Table, visits: Table | None, end: Array) -> Array:
    """Whether each subject, whose follow-up ends at `end`, is a fitted one.

    Records here are (subjects, fields) codes, with the fitted subjects first.
    """
    fitted = spec.cohort
    measured = [] if visits is None else list(_measurements(spec, visits, subjects.ids))
    covariates = [_codes(own, subjects.frame[c]) for c, own in fitted.subjects.frame.items()]
    ends = _codes(pd.Series(fitted.end), pd.Series(end))
    namesakes = _namesakes(spec.ids, subjects.ids)
    found, coincidences = np.zeros(len(end), dtype=bool), np.full(len(end), np.inf)
    for fields in filter(None, [measured, [*measured, ends]]):
        found |= _by_id(np.column_stack(fields), namesakes)
    for fields in filter(None, [measured, measured + covariates, [*measured, *covariates, ends]]):
        coincidences = np.minimum(coincidences, _coincidences(np.column_stack(fields), len(spec.ids)))
    found |= coincidences < COINCIDENCE
    # Among subjects who are mostly fitted ones, weaker evidence is enough.
    return found | (ODDS * coincidences < found.sum() / (1 + (~found).sum()))


def _decimals(values: Array) -> int:
    """How many the values have, but at most enough for a thousandth of their spread."""
    values = values[np.isfinite(values)]
    most = int(np.ceil(3 - np.log10(values.std()))) if len(np.unique(values)) > 1 else 6
    return next((d for d in range(most) if np.allclose(values.round(d), values, 2e-7, 0)), most)


def _codes(fitted: pd.Series, new: pd.Series) -> Array:
    """Codes for both columns, equal where values are equal at the coarser one's precision."""
    if not pd.api.types.is_numeric_dtype(fitted):
        return pd.factorize(np.r_[fitted.to_numpy(object), new.to_numpy(object)])[0]
    columns = [pd.to_numeric(column, errors="coerce").to_numpy(float) for column in (fitted, new)]
    return pd.factorize(np.concatenate(columns).round(min(map(_decimals, columns))))[0]


def _measured(visits: Table, column: str, time: str, ids: pd.Index) -> tuple[Array, pd.Series]:
    """A column's values in order of subject and time, and each one's position among the ids."""
    subject = ids.get_indexer(visits.ids)[visits.subject]
    times = pd.to_numeric(visits.frame[time], errors="coerce").to_numpy(float)
    order = np.lexsort((times, subject))
    order = order[(subject[order] >= 0) & visits.frame[column].notna().to_numpy()[order]]
    return subject[order], visits.frame[column].iloc[order]


def _measurements(spec: Specification, visits: Table, ids: pd.Index) -> Iterator[Array]:
    """For each measured column, every subject's first values."""
    fitted, time, count = spec.cohort.visits, spec.cohort.time, len(spec.ids)
    responses = [marker.formula.response for marker in spec.markers.values()]
    for column in fitted.frame.columns.intersection(column_names(*responses)):
        old_subject, old = _measured(fitted, column, time, spec.ids)
        new_subject, new = _measured(visits, column, time, ids)
        subject = np.r_[old_subject, count + new_subject]
        visit = np.arange(len(subject)) - np.searchsorted(subject, subject)
        kept = visit < MEASUREMENTS
        record = np.full((count + len(ids), MEASUREMENTS), MISSING)
        record[subject[kept], visit[kept]] = _codes(old, new)[kept]
        yield record


def _namesakes(fitted: pd.Index, new: pd.Index) -> Array:
    """The position of the fitted subject with each new id, if any. 7, 7.0 and "007" are one id."""

    def plain(ids: pd.Index) -> list[str]:
        return [str(label).strip().removesuffix(".0").lstrip("0") for label in ids]

    positions = {label: k for k, label in enumerate(plain(fitted))}
    return np.array([positions.get(label, MISSING) for label in plain(new)])


def _by_id(records: Array, namesakes: Array) -> Array:
    """Those who agree with their namesakes, if most do so beyond chance: else the ids are reused."""
    fitted, new = np.split(records, [-len(namesakes)])
    is_named = namesakes != MISSING

    def agrees(partners: Array) -> Array:
        other = fitted[partners]
        is_compared = (new != MISSING) & (other != MISSING)
        return is_named & is_compared.any(axis=1) & ~(is_compared & (new != other)).any(axis=1)

    strangers = np.random.default_rng(0).integers(max(1, len(fitted) - 1), size=(PAIRINGS, len(new)))
    strangers = (namesakes + 1 + strangers) % len(fitted)
    agreeing, named = agrees(namesakes), is_named.sum()
    chance = (sum(agrees(row).sum() for row in strangers) + 1) / (PAIRINGS * named + 1)
    is_most = agreeing.sum() > named * (1 + chance) / 2
    return agreeing & is_most & (stats.binom.sf(agreeing.sum() - 1, named, chance) < COINCIDENCE)


def _coincidences(records: Array, count: int) -> Array:
    """How many fitted subjects would have each new record by chance. Infinite unless just one has."""
    fitted, new = np.split(records, [count])
    expected = count * np.prod([_tie_chance(field, count) for field in records.T], axis=0)
    candidates = np.flatnonzero(expected < 1)
    patterns, pattern = np.unique(new[candidates] != MISSING, axis=0, return_inverse=True)
    is_matched = np.zeros(len(new), dtype=bool)
    for k, fields in enumerate(patterns):
        chosen = candidates[pattern == k]
        distinct = pd.MultiIndex.from_arrays(fitted[:, fields].T).drop_duplicates(keep=False)
        is_matched[chosen] = pd.MultiIndex.from_arrays(new[chosen][:, fields].T).isin(distinct)
    return np.where(is_matched, expected, np.inf)


def _tie_chance(field: Array, count: int) -> Array:
    """For each new subject, the chance that a stranger has its value of this field."""
    fitted, new = np.split(field, [count])
    tied = np.bincount(fitted[fitted != MISSING], minlength=max(1, field.max() + 1))
    total = max(1, int(tied.sum()))
    typical = (tied @ (tied - 1) + 1) / total**2
    return np.where(new == MISSING, 1.0, np.maximum((tied[new] - 1) / total, typical))
