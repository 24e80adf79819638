"""A numba function and its gradient as nodes of a PyTensor graph.

A kernel takes arrays alone and returns new float64 arrays, so that `linking` can call it by its address.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import register_funcify_default_op_cache_key

from pymc_jm.ops.machine_code import INNER, JIT, fingerprint

__all__ = ["INNER", "JIT", "Kernel", "Shapes", "Variables"]

type Variables = Sequence[Variable]
type Shapes = Sequence[tuple[int | None, ...]]


class Jitted(Op):
    function: Any  # returns new float64 arrays

    def shapes(self, *inputs: Any) -> Shapes:
        """The static shape of each output."""
        raise NotImplementedError

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [pt.as_tensor(x) for x in inputs]
        return Apply(self, tensors, [pt.tensor(dtype="float64", shape=s) for s in self.shapes(*tensors)])

    def run(self, inputs: Sequence[Any]) -> Any:
        # numba would compile again for each other layout.
        return self.function(*(np.require(x, requirements=["C", "W"]) for x in inputs))

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: list[list[Any]]) -> None:
        results = self.run(inputs)
        for storage, result in zip(output_storage, results if node.nout > 1 else [results], strict=True):
            storage[0] = result


class Kernel(Jitted):
    """Its `gradient` takes the leading outputs' cotangents, the leading inputs, and the `context`."""

    __props__ = ()
    gradient: Any
    differentiable: tuple[int, int]  # how many leading inputs, and outputs, have gradients

    def apply(self, *inputs: Any) -> Any:
        """The first output: a graph if any input is one, and otherwise an array."""
        if any(isinstance(x, Variable) for x in inputs):
            return self.make_node(*inputs).outputs[0]
        results = self.run(inputs)
        return results[0] if isinstance(results, tuple) else results

    def context(self, inputs: Variables, outputs: Variables) -> Variables:
        return inputs[self.differentiable[0] :]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        inputs, outputs = self.differentiable
        return [[k < inputs and j < outputs for j in range(node.nout)] for k in range(node.nin)]

    def pullback(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> list[Variable]:
        count = self.differentiable[0]
        bars = [
            output.zeros_like() if isinstance(bar.type, DisconnectedType) else bar
            for output, bar in zip(outputs[: self.differentiable[1]], cotangents, strict=False)
        ]
        node = Gradient(self).make_node(*bars, *inputs[:count], *self.context(inputs, outputs))
        return node.outputs + [disconnected_type() for _ in inputs[count:]]


class Gradient(Jitted):
    __props__ = ("kernel",)

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    @property
    def function(self) -> Any:
        return self.kernel.gradient

    def shapes(self, *inputs: Any) -> Shapes:
        count, bars = self.kernel.differentiable
        return [x.type.shape for x in inputs[bars : bars + count]]


@register_funcify_default_op_cache_key(Jitted)
def _jitted(op: Jitted, **_: Any) -> tuple[Callable, int]:
    # PyTensor's cache key ignores the function's body.
    return op.function, int(fingerprint(op.function.py_func), 16)
