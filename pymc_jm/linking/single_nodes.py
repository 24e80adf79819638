"""PyTensor's own code for one node, where the interpreter has none."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import compile as compile_graph
from pytensor.graph.basic import Apply, Variable
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise

from pymc_jm.linking.recorder import Recorder, shape_of
from pymc_jm.linking.strided import Strided


class VaryingShape(Exception):
    """A node's result is not an array whose shape follows from its inputs' shapes."""


def in_python(recorder: Recorder, node: Apply, inputs: list[Any]) -> list[Strided]:
    """Record a pause in which the node is run."""
    # A single number stays a constant, as it may be a length or an axis.
    is_array = [isinstance(x, Strided) or np.ndim(x) > 0 for x in inputs]
    arrays = list(compress(inputs, is_array))
    sized = node.op.make_node(*map(_sized, node.inputs, inputs, is_array))
    if any(not isinstance(x.type, pt.TensorType) or None in x.type.shape for x in sized.outputs):
        raise VaryingShape(node)
    variables = list(compress(sized.inputs, is_array))
    function = _compiled(sized, variables) if _loops_in_python(sized) else _thunk(sized, variables)
    writes = [recorder.empty(x.type.shape) for x in sized.outputs]
    recorder.python(partial(_fill, function, [x.dtype for x in variables]), writes, arrays)
    return writes


def _sized(variable: Variable, value: Any, is_array: bool) -> Variable:
    if is_array and isinstance(variable.type, pt.TensorType):
        return pt.tensor(dtype=variable.dtype, shape=shape_of(value))
    return variable.type() if is_array else variable.type.make_constant(value)


def _loops_in_python(node: Apply) -> bool:
    """Whether PyTensor's own Python for it would take one element, or one matrix, at a time."""
    return isinstance(node.op, Elemwise | Blockwise | Scan)


def _compiled(node: Apply, variables: list[Variable]) -> Callable[..., list[Any]]:
    """Without its sizes, so that PyTensor's cache has it for other data."""
    unsized = {
        x: pt.tensor(dtype=x.dtype, shape=[1 if b else None for b in x.broadcastable]) for x in variables
    }
    outputs = node.op.make_node(*(unsized.get(x, x) for x in node.inputs)).outputs
    return compiled_exactly(list(unsized.values()), outputs)


def _thunk(node: Apply, variables: Sequence[Variable]) -> Callable[..., list[Any]]:
    """PyTensor's Python for the node, as a function of some inputs. The others are constants."""
    storage = {x: [getattr(x, "data", None)] for x in node.inputs + node.outputs}
    is_computed = {x: [x in node.inputs] for x in storage}
    thunk = node.op.make_thunk(node, storage, is_computed, [], impl="py")

    def call(*arrays: Any) -> list[Any]:
        for variable, array in zip(variables, arrays, strict=True):
            storage[variable][0] = array
        thunk()
        return [storage[output][0] for output in node.outputs]

    return call


def performed(node: Apply, inputs: Sequence[Any]) -> list[Any]:
    return _thunk(node, node.inputs)(*inputs)


def _fill(function: Callable[..., list[Any]], dtypes: list[str], *arrays: np.ndarray) -> None:
    results = function(*(np.asarray(x, dtype, "C") for x, dtype in zip(arrays, dtypes, strict=False)))
    for out, result in zip(arrays[len(dtypes) :], results, strict=True):
        out[...] = result


def compiled_exactly(
    inputs: Sequence[Variable], outputs: Sequence[Variable], **options: Any
) -> Callable[..., list[Any]]:
    """With fast-math, fresh and cached machine code round differently, so workers would diverge."""
    options = {"on_unused_input": "ignore", "trust_input": True} | options
    with pytensor.config.change_flags(numba__fastmath=False):
        return compile_graph(list(inputs), list(outputs), **options)
