"""A large cohort's density as a sum over blocks of subjects, which threads can evaluate side by side.

Every block runs the same graph on its own data. The blocks and the order of the sum depend on the cohort
alone, so the draws do not depend on the number of threads.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from pytensor.tensor import TensorVariable

from pymc_jm.density.structure.subjects import NOBODY
from pymc_jm.linking.program import Arrays, Program

type Array = np.ndarray
type Join = Callable[[list[Array]], Array]


class Block(NamedTuple):
    """`data` is what some shared variables would hold for these subjects alone."""

    subjects: slice
    data: Mapping[TensorVariable, Array]


def _densities(parts: list[Array]) -> Array:
    return np.concatenate([*(part[:-1] for part in parts), [sum(part[-1] for part in parts)]])


_same, _by_subject = itemgetter(0), partial(np.concatenate, axis=-1)
# How the blocks' outputs make up a `State`'s, in order. The effects have subjects first.
OF_STATE: list[Any] = [sum, sum, _same, sum, _by_subject, _densities, *[_by_subject] * 3]
OF_STATE += [_same, _same, _by_subject, _by_subject, np.concatenate]
OF_SUBJECTS: list[Any] = [_densities, _by_subject, _by_subject]


class Joined(Sequence[Array]):
    """The blocks' outputs, each put together when it is read."""

    def __init__(self, parts: list[Arrays], joins: Sequence[Join]) -> None:
        self._parts, self._joins = parts, joins

    def __len__(self) -> int:
        return len(self._parts[0])

    def __getitem__(self, place: Any) -> Any:
        return self._joins[place]([part[place] for part in self._parts])


class Blocks:
    """Runs a target's programs, whose inputs are x, u, rest, an approximation, and any carry held."""

    def __init__(self, blocks: Sequence[Block], threads: int, indices: Sequence[TensorVariable]) -> None:
        """`indices` are the target's, of each factor's subjects."""
        self.blocks, self.threads, self._indices = blocks, threads, indices
        self.forget()

    def forget(self) -> None:
        self._programs: dict[Program, list[Program]] = {}
        self._approximations: list[tuple[Any, list[Any]]] = []

    def _data(self, block: Block) -> dict[TensorVariable, Array]:
        indices = {x: x.get_value(borrow=True)[block.subjects] for x in self._indices}
        own = {x: np.where(i == NOBODY, NOBODY, i - block.subjects.start) for x, i in indices.items()}
        return {**block.data, **own}

    def __call__(
        self,
        program: Program,
        joins: Sequence[Join],
        x: Array,
        u: Array,
        rest: Array,
        approximation: Any,
        *held: Array,
    ) -> Arrays:
        if program not in self._programs:
            self._programs[program] = [program.on(self._data(block)) for block in self.blocks]
        jobs = list(zip(self.blocks, self._programs[program], self._divided(approximation), strict=True))

        def run(share: list[tuple]) -> list[Arrays]:
            return [
                own(x, u[:, subjects], rest, *fitted, *(array[..., subjects] for array in held))
                for (subjects, _), own, fitted in share
            ]

        size = -(-len(jobs) // self.threads)
        first, *others = (jobs[start : start + size] for start in range(0, len(jobs), size))
        futures = [_pool(os.getpid(), len(others)).submit(run, share) for share in others]
        parts = run(first) + [part for future in futures for part in future.result()]
        return Joined(parts, joins)

    def _divided(self, approximation: Any) -> list[Any]:
        """Kept for the last two, as a refit alternates between them."""
        for whole, parts in self._approximations:
            if whole is approximation:
                return parts
        parts = [approximation.of(block.subjects) for block in self.blocks]
        self._approximations = [*self._approximations[-1:], (approximation, parts)]
        return parts


@cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """A forked worker has none of its parent's threads."""
    return ThreadPoolExecutor(threads)
