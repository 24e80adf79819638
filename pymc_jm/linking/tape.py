"""Recorded steps, given their memory and made ready to run."""

import threading
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, count, product
from typing import Any

import numpy as np

from pymc_jm.linking.interpreter import CHUNK, OPERANDS, WIDTH, Operation, run
from pymc_jm.linking.pointers import ARGUMENT_WORDS, RESULT_WORDS, array_address
from pymc_jm.linking.recorder import KernelCall, Loop, Recorder, Step, Value, shape_of
from pymc_jm.linking.strided import Slot, Strided, loops

UNUSED = 0, 0, 0, 1  # an operand that looks side by side, and so is never copied


class Outputs(Sequence[np.ndarray]):
    """Arrays that lie side by side in one block, and are cut out only when they are read."""

    __slots__ = "_block", "_parts"

    def __init__(self, block: np.ndarray, parts: list[tuple[tuple[int, ...], int]]) -> None:
        self._block, self._parts = block, parts

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, place: Any) -> Any:
        shape, offset = self._parts[place]
        return np.ndarray(shape, float, self._block, offset)

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter([np.ndarray(shape, float, self._block, offset) for shape, offset in self._parts])


class Tape:
    """A function of arrays of fixed shapes. It reads them in place, and returns new float64 arrays.

    The steps that read only `data` are run once, by `load`.
    """

    def __init__(
        self,
        recorder: Recorder,
        inputs: Mapping[Slot, np.ndarray],
        data: Sequence[Slot],
        outputs: Sequence[Value],
    ) -> None:
        """`inputs` holds an example of each."""
        shapes = list(map(shape_of, outputs))
        ends = list(accumulate((int(np.prod(shape)) for shape in shapes), initial=0))
        self._size = ends[-1]
        self._parts = [(shape, 8 * start) for shape, start in zip(shapes, ends, strict=False)]
        block = Slot(self._size)  # one allocation for all outputs
        for start, shape, output in zip(ends, shapes, outputs, strict=False):
            recorder.loop(Operation.COPY, Strided.packed(block, shape)._replace(start=start), output)

        # In the table of addresses. Each slot's next place is for its owner, if a kernel made it.
        self._places: dict[Slot, int] = defaultdict(count(2 * (len(inputs) + 1 + len(data)), 2).__next__)
        self._places.update((slot, 2 * k) for k, slot in enumerate([*inputs, block, *data]))
        self._memory: dict[Slot, np.ndarray] = {}
        self._words: list[np.ndarray] = []
        self._rows: list[list[int]] = []
        steps = _needed(recorder.steps, block)
        varying = _varying(steps, {*inputs, block})
        once = [step for step in steps if step.writes[0].slot not in varying]
        always = [step for step in steps if step.writes[0].slot in varying]
        self._loading = self._assemble(once, ())
        rows = len(self._rows)
        self._pauses = self._assemble(always, varying)

        self._code = np.array(self._rows, dtype=np.int64)
        self._addresses = np.zeros(2 * len(self._places), dtype=np.int64)
        for slot in self._places.keys() & self._memory.keys():
            self._addresses[self._places[slot]] = self._memory[slot].ctypes.data
        self._spare = np.zeros(RESULT_WORDS + 3 * CHUNK)
        self._context = self._addresses.ctypes.data, self._spare.ctypes.data
        self._start = self._code[rows].ctypes.data
        self._dtypes = [example.dtype for example in inputs.values()]
        self._bound: list[np.ndarray | None] = [None] * len(inputs)
        self._lock = threading.Lock()  # two threads in one tape would free each other's arrays

    def load(self, data: Sequence[np.ndarray]) -> None:
        with self._lock:
            self._data = [np.asarray(array, float, "C") for array in data]
            for k, array in enumerate(self._data, start=len(self._bound) + 1):
                self._addresses[2 * k] = array_address(array.ravel())
            self._execute(self._code.ctypes.data, self._loading)

    def run(self, arrays: Sequence[np.ndarray]) -> Outputs:
        addresses, bound, block = self._addresses, self._bound, np.empty(self._size)
        with self._lock:
            for k, array in enumerate(arrays):
                if array is not bound[k]:
                    bound[k] = array = np.asarray(array, self._dtypes[k], "C")
                    addresses[2 * k] = array_address(array.ravel())
            addresses[2 * len(arrays)] = array_address(block)
            self._execute(self._start, self._pauses)
        return Outputs(block, self._parts)

    def _execute(self, position: int, pauses: list[partial]) -> None:
        table, words = self._context
        position = run(position, table, words)
        if pauses:
            with np.errstate(all="ignore"):
                for pause in pauses:
                    pause()
                    position = run(position, table, words)

    def _assemble(self, steps: list[Step], passing: Container[Slot]) -> list[partial]:
        """Returns what Python does at each pause. `passing` memory is reused while in the cache."""
        pauses = []
        last_use = {x.slot: step for step in steps for x in step.writes + step.reads}
        free: dict[int, list[np.ndarray]] = defaultdict(list)
        made_by_kernels: set[Slot] = set()
        for step in steps:
            slots = dict.fromkeys(x.slot for x in step.writes + step.reads)
            for slot in slots:
                if slot.constant is not None:
                    self._memory[slot] = slot.constant
                elif slot.scratch and slot not in self._memory:
                    self._memory[slot] = (
                        free[slot.size].pop() if free[slot.size] else np.zeros(slot.size)
                    )
            if isinstance(step, Loop):
                self._add_loop(step)
            elif isinstance(step, KernelCall):
                self._add_call(step)
                made_by_kernels.update(x.slot for x in step.writes)
            else:
                arrays = [x.within(self._memory[x.slot]) for x in step.reads + step.writes]
                pauses.append(partial(step.function, *arrays))
                self._add(Operation.PAUSE)
            for slot in slots:
                if last_use[slot] is step and slot.scratch and slot in passing:
                    free[slot.size].append(self._memory[slot])
                elif last_use[slot] is step and slot in made_by_kernels:
                    self._add(Operation.RELEASE, 0, 0, self._places[slot])
        self._add(Operation.PAUSE)
        return pauses

    def _add(self, *numbers: int) -> None:
        self._rows.append([*numbers, *[0] * (WIDTH - len(numbers))])

    def _add_loop(self, loop: Loop) -> None:
        """An instruction has two loops, so any more are unrolled."""
        operands = loop.writes + loop.reads
        *others, (rows, row_strides), (length, strides) = loops(operands)
        for index in product(*(range(n) for n, _ in others)):
            columns: list[int] = []
            for k, x in enumerate(operands):
                start = x.start + sum(i * steps[k] for i, (_, steps) in zip(index, others, strict=True))
                columns += self._places[x.slot], start, row_strides[k], strides[k]
            self._add(loop.operation, rows, length, *columns, *UNUSED * (OPERANDS - len(operands)))

    def _add_call(self, call: KernelCall) -> None:
        words = np.zeros(ARGUMENT_WORDS, dtype=np.int64)
        self._words.append(words)
        first, place = words.ctypes.data, 0
        for x, own in zip(call.reads, call.arguments, strict=True):
            words[place : place + len(own)] = own
            self._add(Operation.ARGUMENT, first + 8 * place, 0, self._places[x.slot], x.start)
            place += len(own)
        self._add(Operation.CALL, first, call.address)
        for x, place in zip(call.writes, accumulate(map(len, call.results), initial=0), strict=False):
            self._add(Operation.RESULT, place, 0, self._places[x.slot])


def _varying(steps: list[Step], slots: set[Slot]) -> set[Slot]:
    """These, and all that follow from them. A kernel's results count too, as they are soon freed."""
    for step in steps:
        if isinstance(step, KernelCall) or any(x.slot in slots for x in step.reads):
            slots.update(x.slot for x in step.writes)
    return slots


def _needed(steps: list[Step], block: Slot) -> list[Step]:
    """Those that lead to the outputs."""
    wanted, kept = {block}, []
    for step in reversed(steps):
        if any(x.slot in wanted for x in step.writes):
            wanted.update(x.slot for x in step.reads)
            kept.append(step)
    return kept[::-1]
