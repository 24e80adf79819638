"""Drawing new subjects' random effects and censoring times."""

import numpy as np
from scipy import stats

from pymc_jm.errors import FormulaError
from pymc_jm.model.specification import Specification
from pymc_jm.model.terms import exposure_data, log_survival
from pymc_jm.prediction.curves import Values
from pymc_jm.prediction.histories import Histories

MAX_REDRAWS = 10_000


def draw_prior_effects(values: Values, count: int, rng: np.random.Generator) -> np.ndarray:
    if "random_sd" not in values:  # a model of events alone
        return np.zeros((count, 0))
    sd = values["random_sd"]
    return sd * rng.multivariate_normal(np.zeros(len(sd)), values["random_corr"], count)


class NewEffects:
    """Random effects for new subjects like some others."""

    def __init__(self, spec: Specification, batch: Histories) -> None:
        self._spec = spec
        self._count = len(batch.ids)
        early = {name: own.before_entry() for name, own in batch.spells.items() if spec.from_origin}
        self._before_entry = exposure_data(spec, batch.cohort, early, spec.refinement)

    def at_entry(self, values: Values, rng: np.random.Generator) -> np.ndarray:
        """If the effects are defined at the origin, those of subjects who survive until they enter."""
        b = np.empty((self._count, len(self._spec.effect_labels)))
        is_lost = np.ones(self._count, dtype=bool)
        for _ in range(MAX_REDRAWS):
            b[is_lost] = draw_prior_effects(values, self._count, rng)[is_lost]
            exposure = -log_survival(self._spec, values, b, self._before_entry)
            is_lost &= exposure > rng.exponential(size=self._count)
            if not is_lost.any():
                return b
        raise FormulaError("At these values, almost nobody survives until entry. Lower the hazard.")


def draw_censoring(spec: Specification, chosen: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Chosen subjects' censoring times: their own, or a later one from the reverse Kaplan-Meier."""
    entry, end = spec.entry, spec.cohort.end
    had_event = spec.cause >= 0
    length = end - entry
    curve = stats.ecdf(stats.CensoredData(uncensored=length[~had_event], right=length[had_event])).sf
    level = curve.evaluate(length[chosen]) * rng.random(len(chosen))
    later = np.append(curve.quantiles, np.inf)[np.searchsorted(-curve.probabilities, -level)]
    later = np.clip(entry[chosen] + later, end[chosen], end.max())
    return np.where(had_event[chosen], later, end[chosen])
