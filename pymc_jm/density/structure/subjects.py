"""Which subject each term of a model's density belongs to, found by probing the graph."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pymc as pm
from pytensor.tensor import TensorVariable

from pymc_jm.density.factors import Factor
from pymc_jm.density.graphs import Point
from pymc_jm.errors import ModelError

NOBODY = -1  # the subject index of a term that no subject's effects change


class Probe(NamedTuple):
    point: Point
    shifted: Point  # other values of the random effects


def halves(count: int) -> Iterator[np.ndarray]:
    """Those with a 1, then a 0, in each binary digit of their index. Some half parts any two."""
    for digit in range(max(1, (count - 1).bit_length())):
        yield (is_one := (np.arange(count) >> digit) & 1 == 1)
        yield ~is_one


def find_subject_indices(
    evaluate: Callable[[Point], list[np.ndarray]],
    factors: Sequence[Factor],
    effects: Sequence[TensorVariable],
    probes: Sequence[Probe],
    known: Sequence[np.ndarray] = (),
) -> list[np.ndarray]:
    """For each factor, the subject that each of its terms depends on in any of the probes.

    Subjects are shifted in the patterns of their index's binary digits. A term of one subject
    changes under a pattern or its complement, which spells out the index. A term that changes
    under both couples subjects.
    """
    count = len(probes[0].point[effects[0].name])
    ones: list = [np.where(index == NOBODY, 0, index) for index in known] or [0] * len(factors)
    zeros: list = [np.where(index == NOBODY, 0, ~index) for index in known] or [0] * len(factors)
    for point, shifted in probes:
        before = evaluate(point)
        for half, chosen in enumerate(halves(count)):
            digit, seen = half // 2, zeros if half % 2 else ones
            moved = {
                name: np.where(chosen, value.T, point[name].T).T.astype(point[name].dtype)
                for name, value in shifted.items()
            }
            for k, (old, new) in enumerate(zip(before, evaluate(point | moved), strict=True)):
                changed = (old != new) & ~(np.isnan(old) & np.isnan(new))
                seen[k] = seen[k] | (changed.astype(np.int64) << digit)

    for factor, one, zero in zip(factors, ones, zeros, strict=True):
        if (one & zero).any():
            raise ModelError(
                f"The factor {factor.source.name!r} couples subjects: one of its terms depends on "
                "the random effects of several, so they cannot be updated independently. Write it "
                "as a sum of one-subject terms, and put subjects on the first axis of every random "
                "effect. If the subjects really are dependent, leave these effects to NUTS."
            )
    return [np.where(one | zero, one, NOBODY) for one, zero in zip(ones, zeros, strict=True)]


def random_probes(model: pm.Model, effects: Sequence[TensorVariable], point: Point) -> list[Probe]:
    """Near and far from `point`: at a special one, such as alpha = 0, terms stand still."""
    rng = np.random.default_rng(0)

    def moved(start: Point, values: Sequence[TensorVariable], low: float, high: float) -> Point:
        return {
            v.name: np.asarray(start[v.name] + rng.uniform(low, high, start[v.name].shape), v.dtype)
            for v in values
        }

    points = [
        point | moved(point, model.continuous_value_vars, -spread, spread) for spread in (1e-4, 0.5)
    ]
    return [Probe(start, moved(start, effects, 0.01, 0.1)) for start in points]
