"""The one compiled loop that runs any graph's instructions.

An instruction is a row of integers: its operation, the lengths of an outer and an inner loop, and then
four operands, of which the first is written. An operand is a slot in the table of addresses, an offset,
and a stride for each loop. Offsets and strides count float64s, which also hold integers and flags.
"""

import math
from enum import IntEnum, auto
from typing import Any

import numpy as np
from numba import njit

from pymc_jm.linking.pointers import DATA, OWNER, RESULT_WORDS, call, pointer, release
from pymc_jm.ops.machine_code import INNER, JIT

type Array = np.ndarray

OPERANDS = 4
FIRST, SECOND, THIRD, FOURTH = range(3, 19, 4)  # the columns at which the operands start
WIDTH = FOURTH + 4
CHUNK = 512  # elements, so that operands that are copied side by side stay in the first cache


class Operation(IntEnum):
    PAUSE = auto()  # for Python to take a step, or to return
    ARGUMENT = auto()  # put an operand's address among the words
    CALL = auto()  # a kernel, with the words from some place on
    RESULT = auto()  # give a slot one of the arrays that it returned
    RELEASE = auto()
    GATHER = auto()
    SCATTER = auto()
    SCATTER_ADD = auto()
    COPY = auto()
    MULTIPLY_ADD = auto()  # to what is there, so a stride of 0 makes a sum
    # The rest write side by side, and have NumPy's names.
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    WHERE = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    EQUAL = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    ABSOLUTE = auto()
    SQRT = auto()
    # NumPy runs these faster on long arrays.
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    POWER = auto()
    TANH = auto()
    SINH = auto()
    COSH = auto()


@njit(**INNER)
def _slowly(operation: int, a: float, b: float) -> float:
    if operation == Operation.EXP:
        return math.exp(a)
    if operation == Operation.EXPM1:
        return math.expm1(a)
    if operation == Operation.LOG:
        return math.log(a)
    if operation == Operation.LOG1P:
        return math.log1p(a)
    if operation == Operation.POWER:
        return a**b
    if operation == Operation.TANH:
        return math.tanh(a)
    return math.sinh(a) if operation == Operation.SINH else math.cosh(a)


@njit(**INNER)
def _arithmetic(operation: int, size: int, out: Any, a: Any, b: Any, c: Any) -> None:
    if operation == Operation.MULTIPLY:
        for i in range(size):
            out[i] = a[i] * b[i]
    elif operation == Operation.ADD:
        for i in range(size):
            out[i] = a[i] + b[i]
    elif operation == Operation.SUBTRACT:
        for i in range(size):
            out[i] = a[i] - b[i]
    elif operation == Operation.DIVIDE:
        for i in range(size):
            out[i] = a[i] / b[i]
    elif operation == Operation.WHERE:
        for i in range(size):
            chosen, other = b[i], c[i]
            out[i] = chosen if a[i] != 0 else other
    elif operation == Operation.LESS:
        for i in range(size):
            out[i] = a[i] < b[i]
    elif operation == Operation.LESS_EQUAL:
        for i in range(size):
            out[i] = a[i] <= b[i]
    elif operation == Operation.EQUAL:
        for i in range(size):
            out[i] = a[i] == b[i]
    elif operation == Operation.MAXIMUM:
        for i in range(size):
            out[i] = np.maximum(a[i], b[i])
    elif operation == Operation.MINIMUM:
        for i in range(size):
            out[i] = np.minimum(a[i], b[i])
    elif operation == Operation.ABSOLUTE:
        for i in range(size):
            out[i] = abs(a[i])
    elif operation == Operation.SQRT:
        for i in range(size):
            out[i] = np.sqrt(a[i])
    else:
        for i in range(size):
            out[i] = _slowly(operation, a[i], b[i])


@njit(**INNER)
def _store(operation: int, size: int, out: Any, stride: int, a: Any, b: Any) -> None:
    """The two operations whose output may have any stride."""
    if operation == Operation.COPY:
        for i in range(size):
            out[i * stride] = a[i]
    elif stride == 0:
        total = 0.0
        for i in range(size):
            total += a[i] * b[i]
        out[0] += total
    else:
        for i in range(size):
            out[i * stride] += a[i] * b[i]


@njit(**INNER, forceinline=True)
def _address(row: Any, operand: int, addresses: Any, outer: int, inner: int) -> int:
    offset = row[operand + 1] + outer * row[operand + 2] + inner * row[operand + 3]
    return addresses[row[operand]] + 8 * offset


@njit(**INNER, forceinline=True)
def _side_by_side(address: int, stride: int, size: int, spare: int, is_first: bool) -> Any:
    """An operand's next elements. Unless they lie together they are copied, so loops are vectorised."""
    source, copy = pointer(address, np.float64), pointer(spare, np.float64)
    if stride == 1:
        return source
    if stride != 0:
        for i in range(size):
            copy[i] = source[i * stride]
    elif is_first:
        value = source[0]
        for i in range(size):
            copy[i] = value
    return copy


@njit(**INNER)
def _elementwise(row: Any, addresses: Any, spare: int) -> None:
    operation, length = row[0], row[2]
    for outer in range(row[1]):
        for start in range(0, length, CHUNK):
            size, is_first = min(CHUNK, length - start), start == 0
            out = pointer(_address(row, FIRST, addresses, outer, start), np.float64)
            at = _address(row, SECOND, addresses, outer, start)
            a = _side_by_side(at, row[SECOND + 3], size, spare, is_first)
            at = _address(row, THIRD, addresses, outer, start)
            b = _side_by_side(at, row[THIRD + 3], size, spare + 8 * CHUNK, is_first)
            at = _address(row, FOURTH, addresses, outer, start)
            c = _side_by_side(at, row[FOURTH + 3], size, spare + 16 * CHUNK, is_first)
            if operation <= Operation.MULTIPLY_ADD:
                _store(operation, size, out, row[FIRST + 3], a, b)
            else:
                _arithmetic(operation, size, out, a, b, c)


@njit(**INNER)
def _indexed(row: Any, addresses: Any) -> None:
    """The third operand holds int64 offsets: into the second for a gather, and else into the first."""
    operation, length = row[0], row[2]
    out_stride, stride, index_stride = row[FIRST + 3], row[SECOND + 3], row[THIRD + 3]
    for outer in range(row[1]):
        out = pointer(_address(row, FIRST, addresses, outer, 0), np.float64)
        source = pointer(_address(row, SECOND, addresses, outer, 0), np.float64)
        index = pointer(_address(row, THIRD, addresses, outer, 0), np.int64)
        if operation == Operation.GATHER:
            for i in range(length):
                out[i * out_stride] = source[index[i * index_stride]]
        elif operation == Operation.SCATTER:
            for i in range(length):
                out[index[i * index_stride]] = source[i * stride]
        else:
            for i in range(length):
                out[index[i * index_stride]] += source[i * stride]


@njit(**JIT, nogil=True)
def run(code: int, table: int, words: int) -> int:
    """Run the instructions from this address to the next pause, and return the address after it.

    The table holds each slot's address. `words` has room for a kernel's results, then for three chunks.
    """
    addresses, word = pointer(table, np.int64), pointer(words, np.int64)
    while True:
        row = pointer(code, np.int64)
        operation, code = row[0], code + 8 * WIDTH
        if operation >= Operation.COPY:
            _elementwise(row, addresses, words + 8 * RESULT_WORDS)
        elif operation >= Operation.GATHER:
            _indexed(row, addresses)
        elif operation == Operation.ARGUMENT:
            pointer(row[1], np.int64)[DATA] = _address(row, FIRST, addresses, 0, 0)
        elif operation == Operation.CALL:
            call(row[2], pointer(row[1], np.int64), word)
        elif operation == Operation.RESULT:
            addresses[row[FIRST]] = word[row[1] + DATA]
            addresses[row[FIRST] + 1] = word[row[1] + OWNER]
        elif operation == Operation.RELEASE:
            release(addresses[row[FIRST] + 1])
        else:
            return code
