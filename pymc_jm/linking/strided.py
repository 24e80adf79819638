"""Arrays that will exist only at run time, described by where their elements will lie."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

type Shape = tuple[int, ...]


@dataclass(eq=False)
class Slot:
    """A block of memory: `scratch`, `constant`, or else provided by the caller or by a kernel."""

    size: int
    scratch: bool = False
    constant: np.ndarray | None = None


class Strided(NamedTuple):
    """As NumPy describes a view, but counting elements."""

    slot: Slot
    start: int
    shape: Shape
    strides: Shape

    @classmethod
    def packed(cls, slot: Slot, shape: Shape, order: list[int] | None = None) -> Self:
        """Filling the slot. `order` lists the axes from the slowest, and is C's by default."""
        order = order or list(range(len(shape)))
        strides = {axis: math.prod(shape[k] for k in order[j + 1 :]) for j, axis in enumerate(order)}
        return cls(slot, 0, shape, tuple(strides[axis] for axis in range(len(shape))))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_packed(self) -> bool:
        """In C's order, as kernels need."""
        wanted = self.packed(self.slot, self.shape).strides
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted, strict=True))

    def offsets(self) -> np.ndarray:
        """Of each element in the slot."""
        offsets = np.array(self.start)
        for length, stride in zip(self.shape, self.strides, strict=True):
            offsets = offsets[..., None] + stride * np.arange(length)
        return offsets

    def at(self, offsets: np.ndarray) -> Self | None:
        """The view of the slot's elements at these offsets, if they are evenly spaced."""
        if not offsets.size:
            return self.packed(self.slot, offsets.shape)
        start = int(offsets.flat[0])
        steps = self.packed(self.slot, offsets.shape).strides
        strides = [
            int(offsets.flat[step]) - start if n > 1 else 0
            for n, step in zip(offsets.shape, steps, strict=True)
        ]
        view = self._replace(start=start, shape=offsets.shape, strides=tuple(strides))
        return view if offsets.size <= 2 or (view.offsets() == offsets).all() else None

    def broadcast(self, shape: Shape) -> Self:
        if shape == self.shape:
            return self
        if np.broadcast_shapes(self.shape, shape) != shape:  # or it would be read past its end
            raise ValueError(f"An array of shape {self.shape} cannot be broadcast to {shape}.")
        own = (0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + tuple(own))

    def shuffled(self, axes: list[int | str]) -> Self:
        """With its axes in this order, and a new one for each "x"."""
        pairs = [(1, 0) if isinstance(k, str) else (self.shape[k], self.strides[k]) for k in axes]
        return self._replace(shape=tuple(n for n, _ in pairs), strides=tuple(s for _, s in pairs))

    def within(self, memory: np.ndarray) -> np.ndarray:
        strides = [8 * stride for stride in self.strides]
        return np.ndarray(self.shape, float, memory, 8 * self.start, strides)


def longest_last(shape: Shape) -> list[int]:
    """The order of axes that gives the longest inner loops."""
    return sorted(range(len(shape)), key=shape.__getitem__)


def distinct(array: np.ndarray) -> np.ndarray:
    """Cut to length 1 along each axis on which it only repeats itself."""
    for axis in range(array.ndim):
        if array.shape[axis] > 1 and (array == (first := array.take([0], axis))).all():
            array = first
    return array


def loops(operands: list[Strided]) -> list[tuple[int, list[int]]]:
    """At least two (length, strides) loops over operands of one shape, as few as can be, inner last."""
    merged: list[tuple[int, list[int]]] = []
    for axis in longest_last(shape := operands[0].shape):
        length, strides = shape[axis], [operand.strides[axis] for operand in operands]
        if merged and merged[-1][1] == [length * stride for stride in strides]:
            length *= merged.pop()[0]
        if length != 1:
            merged.append((length, strides))
    return [(1, [1] * len(operands))] * (2 - len(merged)) + merged
