"""Running a function of the parameters and effects over posterior draws and batches of subjects."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from rich.progress import track

from pymc_jm.errors import DataError, ModelError
from pymc_jm.memory import refuse_beyond_memory
from pymc_jm.model.built import BuiltModel
from pymc_jm.model.extension import treats_subjects_alike
from pymc_jm.model.specification import Specification
from pymc_jm.prediction.halving import balanced, copies_of
from pymc_jm.prediction.histories import Histories, NewTables, landmarks
from pymc_jm.prediction.history_model import HistoryModel, parameter_names
from pymc_jm.prediction.random_effects import Values, as_values, thinned
from pymc_jm.prediction.refinement import CHECKED_DRAWS, needed_refinement

type Quantities = Callable[[Values, np.ndarray], Mapping[str, np.ndarray]]
type Prepare = Callable[[Histories, np.ndarray], Quantities]
type Features = Callable[[Histories], Callable[[Values, np.ndarray], np.ndarray]]

USUAL_DRAWS = 400
BATCH = 1000  # subjects, which bounds the working memory


def refine_for(built: BuiltModel, idata: xr.DataTree) -> bool:
    """Make the hazard integral accurate at the result's draws. Says whether it had to be finer."""
    posterior, names = idata["posterior"].to_dataset(), built.spec.parameter_names
    if not set(names) <= set(posterior):  # `var_names` left some out
        return False
    return refine_at(built, as_values(thinned(posterior, names, CHECKED_DRAWS)))


def refine_at(built: BuiltModel, draws: Sequence[Values]) -> bool:
    if not built.spec.events:
        return False
    key = b"".join(np.asarray(draw[name]).tobytes() for draw in draws for name in sorted(draw))
    needed = built.compiled(hash(key), partial(needed_refinement, built.spec, draws))
    is_finer = needed > built.spec.refinement
    built.rule.use(needed)
    return is_finer


def positions(ids: pd.Index, wanted: Any) -> np.ndarray:
    wanted = pd.Index(np.atleast_1d(wanted)).unique()
    if (found := ids.get_indexer(wanted)).min() < 0:
        raise DataError(f"There are no subjects {wanted[found < 0].tolist()[:5]}.")
    return found


def in_batches(histories: Histories) -> Iterator[tuple[Histories, np.ndarray]]:
    """Each batch of subjects, with their positions."""
    everyone = np.arange(len(histories.ids))
    for first in everyone[::BATCH]:
        chosen = everyone[first : first + BATCH]
        yield histories.take(chosen), chosen


class Predictor:
    """Posterior draws, ready to be combined with any subjects' histories.

    If it may `extrapolate`, it takes times past the last follow-up, and its datasets mark them.
    """

    def __init__(
        self,
        built: BuiltModel,
        idata: xr.DataTree,
        draws: int | None,
        random_seed: Any,
        progressbar: bool,
        extrapolate: bool = False,
    ) -> None:
        self.built = built = built.for_result(idata)
        posterior = thinned(idata["posterior"].to_dataset(), parameter_names(built), draws)
        self._start(built.spec, posterior, random_seed, progressbar, extrapolate)
        refine_for(built, idata)

    def _start(
        self,
        spec: Specification,
        posterior: xr.Dataset,
        random_seed: Any,
        progressbar: bool,
        extrapolate: bool,
    ) -> None:
        self.spec, self.posterior, self.extrapolate = spec, posterior, extrapolate
        self.draws = as_values(posterior)
        self.rng = np.random.default_rng(random_seed)
        self.progressbar = progressbar

    def _history_model(self, first: Histories) -> HistoryModel:
        build = partial(HistoryModel, self.spec, self.draws[0], first, self.built)
        return self.built.compiled("histories", build)

    @property
    def _tied_additions(self) -> list[str]:
        """The user's additions that hold the fitted subjects' own data."""
        built = self.built
        is_alike = partial(treats_subjects_alike, built.pymc, built.own_names)
        return built.compiled(
            "tied", lambda: [v.name for v in built.added_to_effects if not is_alike(v)]
        )

    def tables(self, visits: Any, subjects: Any, intervals: Any) -> NewTables | None:
        """None stands for the fitted subjects."""
        if visits is None and subjects is None and intervals is None:
            return None
        return NewTables(self.spec, visits, subjects, intervals)

    def known(
        self, tables: NewTables | None, landmark: Any, only: np.ndarray | None = None
    ) -> Histories:
        """Histories up to the landmark, of all subjects or only of those at some positions."""
        if self._tied_additions:
            raise ModelError(
                f"A prediction from a landmark would have to ignore {self._tied_additions}, which you "
                "added to `model.pymc`. They do not treat all subjects alike, so they rest on data of "
                "the fitted ones, which new subjects lack and a landmark cannot cut short. Write them "
                "as a marker or an event instead."
            )
        ids = tables.ids if tables else self.spec.ids
        chosen = np.arange(len(ids)) if only is None else only
        times = np.full(len(ids), -np.inf)
        times[chosen] = landmarks(landmark, ids[chosen], self.spec, self.extrapolate)
        known = tables.until(times) if tables else Histories.fitted(self.spec)
        return known.take(chosen).at(times[chosen])

    def _effects(self, batch: Histories, with_markers: bool) -> Iterator[np.ndarray]:
        if not self.spec.effect_labels:
            return (np.zeros((len(batch.ids), 0)) for _ in self.draws)
        rows: Any = slice(None)
        if self._tied_additions:  # their data have rows for the whole cohort, so all must be drawn
            rows = positions(self.spec.ids, batch.ids)
            batch = Histories.fitted(self.spec)
        model = self._history_model(batch)
        return (b[rows] for b in model.draw_effects(batch, self.draws, self.rng, with_markers))

    def _steady_effects(self, batch: Histories, copies: int, steady: Features) -> Iterator[np.ndarray]:
        """Each subject's effects are drawn for all its copies, and one draw is kept."""
        for marker in self.spec.markers.values():  # so that an error counts each bad row once
            marker.measurements(batch.cohort)
        copied = batch.take(np.arange(len(batch.ids)).repeat(copies))
        features = steady(copied)
        drawn = zip(self.draws, self._effects(copied, with_markers=True), strict=True)
        return balanced(((b, features(values, b)) for values, b in drawn), len(batch.ids))

    def batches(
        self,
        histories: Histories,
        prepare: Prepare,
        with_markers: bool = True,
        steady: Features | None = None,
    ) -> Iterator[Iterator[Mapping[str, np.ndarray]]]:
        """For each batch, its quantities at each draw. `prepare` gets the batch and its positions.

        `steady` gives features of each subject whose means over the draws should vary little by seed.
        """
        # More draws steady a mean as more copies do, so they need fewer.
        copies = copies_of(len(histories.ids)) >> int(np.log2(max(len(self.draws) / USUAL_DRAWS, 1)))
        count = math.ceil(len(histories.ids) / BATCH)
        quiet = not self.progressbar or count == 1
        for batch, chosen in track(in_batches(histories), "Predicting", count, disable=quiet):
            quantities = prepare(batch, chosen)
            if steady and copies > 1:
                yield map(quantities, self.draws, self._steady_effects(batch, copies, steady))
            else:
                yield map(quantities, self.draws, self._effects(batch, with_markers))

    def stacked(
        self,
        histories: Histories,
        prepare: Prepare,
        rows: int | None = None,
        with_markers: bool = True,
        steady: Features | None = None,
    ) -> dict[str, np.ndarray]:
        """Each quantity as (chain, draw, row, ...), with a row per subject unless `rows` is given."""
        results: dict[str, np.ndarray] = {}
        shape = self.posterior.sizes["chain"], self.posterior.sizes["draw"], rows or len(histories.ids)
        first = 0
        with np.errstate(all="ignore"):
            for batch in self.batches(histories, prepare, with_markers, steady):
                for index, quantities in zip(np.ndindex(shape[:2]), batch, strict=True):
                    for name, value in quantities.items():
                        if name not in results:
                            results[name] = _allocate(shape + value.shape[1:])
                        results[name][index][first : first + len(value)] = value
                first += len(value)
        return results

    def averaged(self, histories: Histories, prepare: Prepare) -> dict[str, np.ndarray]:
        """Each quantity's posterior mean, with the batches' rows one after another."""
        means = []
        with np.errstate(all="ignore"):
            for batch in self.batches(histories, prepare):
                totals: dict[str, Any] = {}
                for quantities in batch:
                    totals = {name: totals.get(name, 0) + value for name, value in quantities.items()}
                means.append({name: total / len(self.draws) for name, total in totals.items()})
        return {name: np.concatenate([mean[name] for mean in means]) for name in means[0]}

    def dataset(
        self, arrays: Mapping[str, tuple[tuple[str, ...], np.ndarray]], **coords: Any
    ) -> xr.Dataset:
        variables = {name: (("chain", "draw", *dims), array) for name, (dims, array) in arrays.items()}
        result = xr.Dataset(variables, {dim: self.posterior[dim] for dim in ("chain", "draw")} | coords)
        return self.spec.marked(result) if self.extrapolate and "time" in coords else result


def _allocate(shape: tuple[int, ...]) -> np.ndarray:
    refuse_beyond_memory(
        8 * np.prod(shape, dtype=float), "The result", "Ask for fewer `draws` or times."
    )
    return np.empty(shape)
