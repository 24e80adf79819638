"""How fine the hazard integral must be at some parameter values."""

from collections.abc import Sequence

import numpy as np
from scipy.special import logsumexp

from pymc_jm.errors import ConvergenceWarning, warn
from pymc_jm.model.specification import Specification
from pymc_jm.model.terms import event_data, event_terms
from pymc_jm.prediction.curves import Values
from pymc_jm.prediction.event_times import draw_prior_effects
from pymc_jm.prediction.histories import Histories

CHECKED_DRAWS, CHECKED_SUBJECTS = 20, 1000
TOLERANCE = 0.1  # at most about the shift of an estimate, in standard errors
FINEST = 16


def needed_refinement(spec: Specification, draws: Sequence[Values]) -> int:
    """The first multiple of the nodes that twice as many confirm.

    They are compared on each subject's likelihood of its outcome, averaged over the draws and over new
    effects. A relative error in the hazard adds up like the events, and an SE like their root.
    """
    fitted = Histories.fitted(spec)
    rng = np.random.default_rng(0)
    count = min(len(spec.ids), CHECKED_SUBJECTS)
    sample = fitted.take(np.arange(count) * len(spec.ids) // count)
    spells = {name: own.from_zero() if spec.from_origin else own for name, own in sample.spells.items()}
    checked = [draws[k * len(draws) // CHECKED_DRAWS] for k in range(CHECKED_DRAWS)]
    points = [(values, draw_prior_effects(values, count, rng)) for values in checked]
    events = sum(own.happened.sum() for own in fitted.spells.values())

    def log_likelihoods(refinement: int) -> np.ndarray:
        data = event_data(spec, sample.cohort, spells, refinement)
        terms = [sum(event_terms(spec, values, b, data).values()) for values, b in points]
        return logsumexp(np.fmax(terms, -1e300), axis=0)

    refinement = 1
    with np.errstate(all="ignore"):
        finer = log_likelihoods(1)
        while True:
            coarser, finer = finer, log_likelihoods(2 * refinement)
            # A subject whom no draw can explain has a hazard so large that its error means nothing.
            error = np.minimum(np.abs(finer - coarser), 1).mean() * len(spec.ids) / np.sqrt(events)
            if error < TOLERANCE or refinement == FINEST:
                break
            refinement *= 2
    if error >= TOLERANCE:
        warn(
            f"With {FINEST} times the nodes, the hazard integral can still shift an estimate by about "
            f"{error:.2g} standard errors. Look for a huge coefficient, or give the event more `knots`.",
            ConvergenceWarning,
        )
    return refinement
