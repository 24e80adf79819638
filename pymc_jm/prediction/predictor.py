"""Running a function of the parameters and effects over posterior draws and batches of subjects."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr
from rich.progress import track

from pymc_jm.errors import DataError, ResultError
from pymc_jm.memory import refuse_beyond_memory
from pymc_jm.model.specification import Specification
from pymc_jm.prediction.curves import Values
from pymc_jm.prediction.histories import Histories
from pymc_jm.prediction.new_effects import HistoryLikelihood

type Quantities = Callable[[Values, np.ndarray], Mapping[str, np.ndarray]]
type Prepare = Callable[[Histories, np.ndarray], Quantities]

BATCH = 1000  # subjects, which bounds the working memory


def thinned(spec: Specification, posterior: xr.Dataset, draws: int | None) -> xr.Dataset:
    """The parameters of the likelihood, at about `draws` evenly spaced draws in all."""
    if missing := [name for name in spec.parameter_names if name not in posterior]:
        raise ResultError(f"The posterior lacks {missing}.")
    if draws is not None and draws < 1:
        raise DataError("`draws` must be positive, or None for all.")
    length = posterior.sizes["draw"]
    kept = min(length, -(-draws // posterior.sizes["chain"])) if draws else length
    return posterior[spec.parameter_names].isel(draw=np.arange(kept) * length // kept)


def as_values(posterior: xr.Dataset) -> list[Values]:
    arrays = {str(name): v.transpose("chain", "draw", ...).to_numpy() for name, v in posterior.items()}
    order = np.ndindex(posterior.sizes["chain"], posterior.sizes["draw"])
    return [{name: np.array(array[index], float) for name, array in arrays.items()} for index in order]


def in_batches(histories: Histories) -> Iterator[tuple[Histories, np.ndarray]]:
    """Each batch of subjects, with their positions."""
    everyone = np.arange(len(histories.ids))
    for first in everyone[::BATCH]:
        chosen = everyone[first : first + BATCH]
        yield histories.take(chosen), chosen


class Predictor:
    """Posterior draws, ready to be combined with any subjects' histories."""

    def __init__(
        self, likelihood: HistoryLikelihood, posterior: xr.Dataset, random_seed: Any, progressbar: bool
    ) -> None:
        self.likelihood, self.spec, self.posterior = likelihood, likelihood.spec, posterior
        self.draws, self.rng = as_values(posterior), np.random.default_rng(random_seed)
        self._progressbar = progressbar

    def batches(
        self, histories: Histories, prepare: Prepare, with_markers: bool = True
    ) -> Iterator[Iterator[Mapping[str, np.ndarray]]]:
        """For each batch, its quantities at each draw. `prepare` gets the batch and its positions."""
        count = -(-len(histories.ids) // BATCH)
        quiet = not self._progressbar or count == 1
        for batch, chosen in track(in_batches(histories), "Predicting", count, disable=quiet):
            effects = self.likelihood.draw_effects(batch, self.draws, self.rng, with_markers)
            yield map(prepare(batch, chosen), self.draws, effects)

    def stacked(
        self, histories: Histories, prepare: Prepare, rows: int | None = None, with_markers: bool = True
    ) -> dict[str, np.ndarray]:
        """Each quantity as (chain, draw, row, ...), with a row per subject unless `rows` is given."""
        results: dict[str, np.ndarray] = {}
        shape = self.posterior.sizes["chain"], self.posterior.sizes["draw"]
        first = 0
        with np.errstate(all="ignore"):
            for batch in self.batches(histories, prepare, with_markers):
                for index, quantities in zip(np.ndindex(shape), batch, strict=True):
                    for name, value in quantities.items():
                        if name not in results:
                            results[name] = _allocate(
                                (*shape, rows or len(histories.ids), *value.shape[1:])
                            )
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
        return xr.Dataset(variables, {dim: self.posterior[dim] for dim in ("chain", "draw")} | coords)


def _allocate(shape: tuple[int, ...]) -> np.ndarray:
    refuse_beyond_memory(
        8 * np.prod(shape, dtype=float), "The result", "Ask for fewer `draws` or times."
    )
    return np.empty(shape)
