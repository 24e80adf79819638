"""Martingale and Cox-Snell residuals."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from pymc_jm.data.cohort import keys
from pymc_jm.data.follow_up import Spells
from pymc_jm.model.hazard.windows import Windows, window_terms
from pymc_jm.model.specification import Specification
from pymc_jm.prediction.curves import Exposure, Values
from pymc_jm.prediction.histories import Histories
from pymc_jm.prediction.predictor import Predictor, Quantities

type Array = np.ndarray


def event_residuals(predictor: Predictor) -> pd.DataFrame:
    """A row for each gap: a subject's time at risk until the event, or since the last if it repeats."""
    spec = predictor.spec
    spec.require("events", "An event's residual")

    def prepare(batch: Histories, chosen: Array) -> Quantities:
        parts = [_gap_exposures(spec, batch, rivals) for rivals in spec.process.rivals]
        return lambda values, b: {name: x for part in parts for name, x in part(values, b).items()}

    exposures = predictor.averaged(Histories.fitted(spec), prepare)
    tables = {}
    for name, event in spec.events.items():
        spells = event.spells
        first, last = spells[spells.is_after_event], spells[np.roll(spells.is_after_event, -1)]
        columns = {spec.subject: spec.ids[first.subject], "start": first.start, "stop": last.stop}
        columns |= {"happened": last.happened, "cox_snell": exposures[name]}
        tables[name] = pd.DataFrame(columns | {"martingale": last.happened - exposures[name]})
    return pd.concat(tables, names=["event", None]).droplevel(1).reset_index()


def _gap_exposures(
    spec: Specification, batch: Histories, rivals: list[str]
) -> Callable[[Values, Array], dict[str, Array]]:
    """Each rival's cumulative hazard in each gap; in a window, its expectation up to the event."""
    count = len(batch.ids)
    windows = Windows([batch.spells[name] for name in rivals], count, spec.refinement)
    parts, groups, gaps = {}, {}, {}
    for name in rivals:
        pieces, groups[name] = windows.split(batch.spells[name])
        parts[name] = Exposure(spec.events[name], batch.cohort, pieces, spec.refinement)
        gaps[name] = _gap_of(pieces, batch.spells[name])
    sizes = {name: batch.spells[name].is_after_event.sum() for name in rivals}

    def exposures(values: Values, b: Array) -> dict[str, Array]:
        whole = {name: part(values, b) for name, part in parts.items()}
        sums = -np.array([np.bincount(groups[n], whole[n], windows.groups) for n in rivals])
        chances = window_terms(sums, *windows.arrays.values())[2]
        lived = np.r_[np.ones(count), _share_lived(-sums[:, count:].sum(axis=0), chances).ravel()]
        return {n: np.bincount(gaps[n], whole[n] * lived[groups[n]], sizes[n]) for n in rivals}

    return exposures


def _gap_of(pieces: Spells, spells: Spells) -> Array:
    firsts = spells[spells.is_after_event]
    middles = keys(pieces.subject, (pieces.start + pieces.stop) / 2)
    return np.searchsorted(keys(firsts.subject, firsts.start), middles) - 1


def _share_lived(exposures: Array, chances: Array) -> Array:
    """(window, part): the expected share of its exposure that comes before the event."""
    total = exposures.reshape(chances.shape).clip(1e-6, 700)
    return 1 - chances.cumsum(axis=1) + chances * (1 / total - 1 / np.expm1(total))
