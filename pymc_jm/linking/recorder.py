"""Array operations that write down instructions, where NumPy's would compute."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pymc_jm.linking.interpreter import Operation
from pymc_jm.linking.strided import Shape, Slot, Strided, distinct, longest_last

type Value = Strided | np.ndarray | float  # an array or a number is already known

LONG = 256  # elements, from which NumPy's vectorised exp and log repay a pause


class Loop(NamedTuple):
    operation: Operation
    writes: list[Strided]
    reads: list[Strided]


class KernelCall(NamedTuple):
    address: int
    writes: list[Strided]
    reads: list[Strided]
    arguments: list[list[int]]  # each one's words
    results: list[list[int]]


class PythonStep(NamedTuple):
    function: Callable[..., Any]  # of the arrays that it reads, then those that it writes
    writes: list[Strided]
    reads: list[Strided]


type Step = Loop | KernelCall | PythonStep


def shape_of(value: Value) -> Shape:
    return value.shape if isinstance(value, Strided) else np.shape(value)


def extent(value: Value) -> Shape:
    """Its shape, with 1 on the axes along which it is known to repeat."""
    if not isinstance(value, Strided):
        return distinct(np.asarray(value)).shape
    return tuple(
        n if stride else min(n, 1) for n, stride in zip(value.shape, value.strides, strict=True)
    )


def is_always(value: Value, number: float) -> bool:
    return not isinstance(value, Strided) and bool(np.all(value == number))


class Recorder:
    def __init__(self) -> None:
        self.steps: list[Step] = []

    def empty(self, shape: Shape, order: list[int] | None = None) -> Strided:
        return Strided.packed(Slot(math.prod(shape), scratch=True), shape, order or longest_last(shape))

    def placed(self, value: Value, dtype: type = float) -> Strided:
        if isinstance(value, Strided):
            return value
        array = distinct(np.asarray(value))
        order = longest_last(array.shape)
        slot = Slot(array.size, constant=np.asarray(array.transpose(order), dtype, order="C"))
        return Strided.packed(slot, array.shape, order).broadcast(np.shape(value))

    def loop(self, operation: Operation, out: Strided, *operands: Value) -> Strided:
        """`out` and the operands are broadcast to each other."""
        reads = list(map(self.placed, operands))
        shape = np.broadcast_shapes(out.shape, *(read.shape for read in reads))
        if math.prod(shape):
            self.steps.append(
                Loop(operation, [out.broadcast(shape)], [x.broadcast(shape) for x in reads])
            )
        return out

    def copy(self, value: Value, order: list[int] | None = None) -> Strided:
        return self.loop(Operation.COPY, self.empty(shape_of(value), order), value)

    def elementwise(self, operation: Operation | np.ufunc, *operands: Value) -> Strided:
        """Computed only once along the axes on which every operand repeats."""
        placed = list(map(self.placed, operands))
        shape = np.broadcast_shapes(*(x.shape for x in placed))
        reads = [x._replace(shape=extent(x)) for x in placed]
        out = self.empty(np.broadcast_shapes(*(x.shape for x in reads)))
        if isinstance(operation, np.ufunc):
            self.python(operation, [out], reads)
        elif operation >= Operation.EXP and out.size >= LONG:
            self.python(getattr(np, operation.name.lower()), [out], reads)
        else:
            self.loop(operation, out, *reads)
        return out.broadcast(shape)

    def summed(self, left: Value, right: Value, axes: Sequence[int]) -> Strided:
        """The sum of their products over some axes."""
        shape = np.broadcast_shapes(shape_of(left), shape_of(right))
        out = self.copy(np.zeros([1 if k in axes else n for k, n in enumerate(shape)]))
        self.loop(Operation.MULTIPLY_ADD, out, left, right)
        return out.shuffled([k for k in range(len(shape)) if k not in axes])

    def taken(self, value: Strided, offsets: np.ndarray) -> Strided:
        """The elements at these offsets in its slot."""
        if view := value.at(offsets):
            return view
        origin = Strided(value.slot, 0, (), ())
        return self.loop(
            Operation.GATHER, self.empty(offsets.shape), origin, self.placed(offsets, np.int64)
        )

    def put(self, out: Strided, offsets: np.ndarray, value: Value, adds: bool) -> None:
        """Set, or add to, the elements at these offsets in its slot."""
        view, value = out.at(offsets), self.placed(value).broadcast(offsets.shape)
        if view and adds:
            self.loop(Operation.MULTIPLY_ADD, view, value, 1.0)
        elif view:
            self.loop(Operation.COPY, view, value)
        else:
            operation = Operation.SCATTER_ADD if adds else Operation.SCATTER
            self.loop(operation, Strided(out.slot, 0, (), ()), value, self.placed(offsets, np.int64))

    def python(
        self, function: Callable[..., Any], writes: list[Strided], reads: Sequence[Value]
    ) -> None:
        """Python can see only the memory that never moves."""
        placed = map(self.placed, reads)
        fixed = [x if x.slot.scratch or x.slot.constant is not None else self.copy(x) for x in placed]
        self.steps.append(PythonStep(function, writes, fixed))
