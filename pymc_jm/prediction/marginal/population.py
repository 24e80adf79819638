"""The fitted subjects' baseline covariates with new random effects, over which a draw is averaged."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype
from rich.progress import track
from scipy.special import ndtri
from scipy.stats import qmc

from pymc_jm.data.cohort import Cohort
from pymc_jm.data.tables import Table
from pymc_jm.errors import DataError
from pymc_jm.formulas.options import check_choice, check_kind
from pymc_jm.model.specification import Specification
from pymc_jm.prediction.curves import Values
from pymc_jm.prediction.histories import Histories, per_subject
from pymc_jm.prediction.predictor import BATCH, Predictor

type Array = np.ndarray
type Sums = Callable[[Values, Array], Mapping[str, Array]]
type Summand = Callable[[Histories, Array], Sums]  # from a batch and its subjects' weights

# The integral over the effects must be far more precise than the posterior, which narrows with size.
MIN_PAIRS, SUBJECTS_PER_PAIR = 256, 50


class Population:
    """Some of the fitted subjects, with every covariate held at its first value or the `scenario`'s.

    Subjects with the same covariates are merged. Each such pattern then gets pairs of effects, b and
    -b, in proportion to its size. They are Sobol points, shifted at random for each draw, so a mean
    is unbiased, and exact for whatever is linear in the effects.
    """

    def __init__(self, predictor: Predictor, members: Array, scenario: Mapping[str, Any]) -> None:
        predictor.built.refuse_added_effects("A population's mean")
        check_kind("scenario", scenario, Mapping, "{'dose': 0}")
        self.predictor = predictor
        self.spec = spec = predictor.spec
        for column in scenario:
            check_choice("covariate in `scenario`:", column, spec.covariates)
        self._subjects = assigned(_as_at_first(Histories.fitted(spec).take(members)), scenario)
        first, sizes = _patterns(spec, self._subjects)
        wanted = max(MIN_PAIRS, len(members) // SUBJECTS_PER_PAIR) if spec.effect_labels else 1
        pairs = -(-sizes * wanted // len(members))
        self._rows = first.repeat(pairs)
        self._weights = (sizes / pairs / len(members)).repeat(pairs)

    def _batches(self) -> Iterator[tuple[Histories, Array]]:
        """Interleaved, so that each is like the whole. Its second half repeats its first."""
        count = math.ceil(2 * len(self._rows) / BATCH)
        quiet = not self.predictor.progressbar or count == 1
        for k in track(range(count), "Averaging", disable=quiet):
            rows, weights = np.tile(self._rows[k::count], 2), np.tile(self._weights[k::count], 2)
            yield self._subjects.take(rows), weights / 2

    def _effects(self, pairs: int) -> Iterator[Array]:
        size, rng = len(self.spec.effect_labels), self.predictor.rng
        if not size:
            yield from (np.zeros((2 * pairs, 0)) for _ in self.predictor.draws)
            return
        points = qmc.Sobol(size, rng=rng).random_base2(math.ceil(math.log2(pairs)))[:pairs]
        for values in self.predictor.draws:
            variances, axes = np.linalg.eigh(values["random_corr"])
            root = values["random_sd"][:, None] * axes * np.sqrt(variances.clip(0))
            b = ndtri((points + rng.random(size)) % 1) @ root.T
            yield np.vstack([b, -b])

    def sums[K](self, summands: Mapping[K, Summand]) -> dict[K, dict[str, Array]]:
        """Each one's sums over the batches, as (chain, draw, ...). All share the same effects."""
        totals: dict[K, dict[str, Array]] = {key: {} for key in summands}
        shape = self.predictor.posterior.sizes["chain"], self.predictor.posterior.sizes["draw"]
        for batch, weights in self._batches():
            functions = {key: summand(batch, weights) for key, summand in summands.items()}
            effects = self._effects(len(weights) // 2)
            with np.errstate(all="ignore"):
                for index, values, b in zip(
                    np.ndindex(shape), self.predictor.draws, effects, strict=True
                ):
                    for key, function in functions.items():
                        _add(totals[key], function(values, b), shape, index)
        return totals


def _add(totals: dict[str, Array], sums: Mapping[str, Array], shape: tuple, index: tuple) -> None:
    for name, value in sums.items():
        if name not in totals:
            totals[name] = np.zeros(shape + value.shape)
        totals[name][index] += value


def _as_at_first(batch: Histories) -> Histories:
    """With every time-varying covariate held at its first value."""
    cohort = batch.cohort
    firsts = cohort.visits.frame.groupby(cohort.visits.subject).first().reindex(range(len(batch.ids)))
    visits = cohort.subjects.with_frame(firsts.assign(**{cohort.time: 0.0}))
    spells = {name: own[own.is_first] for name, own in batch.spells.items()}
    return replace(batch, cohort=Cohort(cohort.subjects, visits, cohort.time, cohort.end), spells=spells)


def _patterns(spec: Specification, subjects: Histories) -> tuple[Array, Array]:
    """The first subject of each kind that the model can tell apart, and how many there are of it."""
    read = [*spec.covariates, *spec.clusters.columns]
    columns = [pd.Series(subjects.entry)]
    if spec.process.transitions:
        columns.append(pd.Series(subjects.state(subjects.entry)))
    columns += [
        pd.Series(own.start, own.subject)
        for name, own in subjects.spells.items()
        if name not in spec.process.transitions  # whose starts are outcomes
    ]
    for table in tables_of(subjects):
        columns += [table.frame[c].set_axis(table.subject) for c in read if c in table.frame]
    frame = pd.concat(columns, axis=1, ignore_index=True)
    pattern = frame.groupby(list(frame), observed=True, dropna=False).ngroup()
    return np.unique(pattern, return_index=True, return_counts=True)[1:]


def tables_of(subjects: Histories) -> list[Table]:
    """All that can hold a covariate."""
    cohort = subjects.cohort
    return [cohort.subjects, cohort.visits, *(own.rows for own in subjects.spells.values())]


def assigned(subjects: Histories, scenario: Mapping[str, Any]) -> Histories:
    """With covariates set throughout, each to one value or to one for each id."""
    values = {c: per_subject(v, subjects.ids, f"The value of {c!r}") for c, v in scenario.items()}

    def changed(table: Table) -> Table:
        frame = table.frame
        new = {c: like(frame[c], own[table.subject]) for c, own in values.items() if c in frame}
        return table.with_frame(frame.assign(**new))

    old = subjects.cohort
    cohort = Cohort(changed(old.subjects), changed(old.visits), old.time, old.end)
    spells = {name: replace(own, rows=changed(own.rows)) for name, own in subjects.spells.items()}
    return replace(subjects, cohort=cohort, spells=spells)


def like(column: pd.Series, values: Array) -> Any:
    """The values as the column holds them, if it can."""
    if column.dtype == "category":
        levels = column.cat.categories
        if (codes := levels.get_indexer(values)).min(initial=0) < 0:
            unseen = values[codes < 0].tolist()[0]
            raise DataError(f"{column.name!r} cannot be {unseen!r}: its levels are {levels.tolist()}.")
        return pd.Categorical.from_codes(codes, dtype=column.dtype)
    is_flag = pd.api.types.infer_dtype(column) == "boolean"
    is_number = is_numeric_dtype(values) and np.isfinite(values).all()
    if not is_number or (is_flag and not np.isin(values, (0, 1)).all()):
        wanted = "true or false" if is_flag else "a finite number"
        raise DataError(f"{column.name!r} must be {wanted}, not {values.tolist()[0]!r}.")
    return values.astype(bool if is_flag else float)
