"""Balanced choices keep the candidates' distribution and their mean."""

import numpy as np
from scipy import stats

from pymc_jm.prediction.halving import balanced


def test_kept_draws_have_the_distribution_of_any_and_the_mean_of_all():
    subjects, copies, count = 2000, 16, 100
    drawn = np.random.default_rng(0).exponential(size=(count, subjects * copies))
    kept = np.array(list(balanced(((x, x) for x in drawn), subjects)))
    for draw in 0, 1, count - 1:  # subjects are independent, so they replicate each draw
        assert stats.kstest(kept[draw], "expon").pvalue > 1e-4
    every = drawn.reshape(count, subjects, copies).mean(axis=(0, 2))
    assert (kept.mean(axis=0) - every).std() < 0.2 / np.sqrt(count)  # a blind choice gives 1, not 0.2
