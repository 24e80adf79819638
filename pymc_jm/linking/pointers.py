"""What numba's own language lacks: memory, and compiled functions, reached by their addresses."""

from typing import Any

import numba
import numba.extending
import numpy as np
from numba import njit, types

from pymc_jm.ops.machine_code import JIT

intrinsic: Any = numba.extending.intrinsic  # whose own annotation counts the typing context

ARGUMENT_WORDS, RESULT_WORDS = 192, 128  # the carry has the most: 153 and 94
OWNER, DATA = 0, 4  # places among an array's `words`


def words(array: np.ndarray) -> list[int]:
    """The fields in which numba passes and returns an array (`_arraystruct.h`), with no addresses."""
    return [0, 0, array.size, array.itemsize, 0, *array.shape, *array.strides]


def function_address(function: Any, arguments: list[np.ndarray]) -> int:
    """Of the machine code that a call with these arguments has run."""
    compiled = function.overloads[tuple(map(numba.typeof, arguments))]
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


@njit(**JIT)
def array_address(flat: np.ndarray) -> int:
    """NumPy's own `ctypes.data` takes a microsecond."""
    return flat.ctypes.data


@intrinsic
def pointer(_: Any, address: Any, kind: Any) -> Any:
    """To the numbers of this kind at an address."""
    result = types.CPointer(kind.instance_type)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, kind), generate


@intrinsic
def call(_: Any, address: Any, arguments: Any, results: Any) -> Any:
    """Call a numba function of arrays, given pointers to its arguments' words and to its results'.

    Every field is one word, and a function ignores surplus arguments, so this serves any signature.
    """
    taken, given = (types.int64,) * ARGUMENT_WORDS, types.UniTuple(types.int64, RESULT_WORDS)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        address, arguments, results = values
        convention = context.call_conv
        function = builder.inttoptr(address, convention.get_function_type(given, taken).as_pointer())
        places = [context.get_constant(types.int64, k) for k in range(ARGUMENT_WORDS)]
        loaded = [builder.load(builder.gep(arguments, [place])) for place in places]
        status, returned = convention.call_function(builder, function, given, taken, loaded)
        with builder.if_then(status.is_error):
            convention.return_status_propagate(builder, status)
        builder.store(returned, builder.bitcast(results, returned.type.as_pointer()))

    return types.void(types.int64, arguments, results), generate


@intrinsic
def release(_: Any, owner: Any) -> Any:
    """Free an array that `call` returned."""
    kind = types.MemInfoPointer(types.voidptr)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        context.nrt.decref(builder, kind, builder.inttoptr(values[0], context.get_value_type(kind)))

    return types.void(types.int64), generate
