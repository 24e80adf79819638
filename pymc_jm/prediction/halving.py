"""Choosing one of several draws of each subject's effects, so that the chosen keep the mean of all."""

from collections.abc import Iterable, Iterator

import numpy as np

type Array = np.ndarray

# Risks with an SD of 0.3 over 400 draws then have a mean with a standard error of 0.001.
MAX_COPIES = 256
MAX_ROWS = 2048  # subjects times copies, which bounds the extra time


def copies_of(subjects: int) -> int:
    """How many draws each of so many subjects gets at each posterior draw: a power of two."""
    return 2 ** int(np.log2(np.clip(MAX_ROWS // subjects, 1, MAX_COPIES)))


def balanced(draws: Iterable[tuple[Array, Array]], subjects: int) -> Iterator[Array]:
    """One candidate for each subject at each draw, from (candidates, features) with rows by subject.

    This is repeated halving by greedy vector balancing. Of each pair, the one is kept that brings the
    running sum of kept less dropped features towards zero, so that sum does not grow with the draws.
    Reversing the first choice would reverse all the later ones. So each candidate is as likely to be
    kept as its partner, and a kept one has the distribution of any.
    """
    surpluses: dict[int, Array] = {}
    for candidates, features in draws:
        features = np.nan_to_num(features.reshape(len(candidates), -1))
        kept = np.arange(len(candidates))
        while len(kept) > subjects:
            first, second = kept[::2], kept[1::2]
            difference = features[first] - features[second]
            surplus = surpluses.setdefault(len(kept), np.zeros(difference.shape))
            keeps_first = np.vecdot(surplus, difference) <= 0
            surplus += np.where(keeps_first[:, None], difference, -difference)
            kept = np.where(keeps_first, first, second)
        yield candidates[kept]
