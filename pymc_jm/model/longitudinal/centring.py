"""The fitted subjects' curve parameters, stated once in the graph as mean + ratio * b.

The likelihood is the same. But the sampler can then read from the graph how a parameter's mean and SD
move each subject, where it would otherwise estimate that from a few draws.
"""

from collections.abc import Collection, Iterable

import numpy as np
from pytensor.tensor import TensorVariable

from pymc_jm.data.cohort import Cohort, SubjectTimes
from pymc_jm.model.longitudinal.nonlinear import CurveParameter
from pymc_jm.model.longitudinal.predictors import LinearPredictor
from pymc_jm.model.priors import Named, Parameter, shared
from pymc_jm.ops.columns import ONE, Column, linear_sums, stacked
from pymc_jm.ops.likelihood_kernels import NO_EFFECT


def centred(
    predictors: Iterable[LinearPredictor],
    cohort: Cohort,
    values: Named,
    b: TensorVariable,
    width: int,
    kept: Collection[int],
) -> tuple[Named, TensorVariable]:
    """Values and effects that give the same predictors, with what they can take moved into the effects.

    The columns of b that are `kept` are read as they are, as by `shared`.
    """
    chosen = [
        own
        for own in predictors
        if isinstance(own, CurveParameter)
        and own.is_steady
        and own.random_labels == ["Intercept"]
        and own.effects[0] not in kept
    ]
    if not chosen:
        return values, b
    subject, zeros = cohort.subjects.subject, np.zeros(len(cohort.end))
    means = [[Column(zeros, ONE)] for _ in range(width)]
    ratios = [[Column(zeros + 1, ONE)] for _ in range(width)]
    parameters: list[Parameter] = []
    for own in chosen:
        design = own.design(SubjectTimes(cohort, subject, zeros, zeros))
        columns = list(own.columns(design.T, 1 + sum(parameter.size for parameter in parameters)))
        (effect,) = own.effects
        means[effect] = [column for column in columns if column.effect != effect]
        ratios[effect] = [c._replace(effect=NO_EFFECT) for c in columns if c.effect == effect]
        parameters += own.parameters
    members = chosen[0].clusters.membership(cohort, subject)

    def by_subject(name: str, columns: list[list[Column]], is_ratio: bool) -> TensorVariable:
        theta = [values[p.name] if p.positive == is_ratio else np.zeros(p.size) for p in parameters]
        return linear_sums(theta, np.zeros((0, 0)), shared(name, stacked(columns, members)))

    effects = b.T
    if any(own.grouped.effects for own in chosen):
        effects = effects * by_subject("effect_ratio", ratios, True)
    effects = effects + by_subject("effect_mean", means, False)
    neutral = {p.name: np.full(p.shape, float(p.positive)) for p in parameters}
    return {**values, **neutral}, effects.T
