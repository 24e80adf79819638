"""A numba function as a node of a PyTensor graph."""

import inspect
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import register_funcify_default_op_cache_key

# Lets loops be vectorised, and keeps the meaning of NaN and infinity.
JIT: dict[str, Any] = {
    "cache": True,
    "error_model": "numpy",
    "fastmath": {"arcp", "contract", "reassoc", "nsz"},
}


type Variables = Sequence[Variable]


class Kernel(Op):
    """Subclasses give a jitted function that returns new float64 arrays, and perhaps its gradient."""

    __props__ = ()
    function: Any
    output_ndims: tuple[int, ...]
    differentiable: tuple[int, int]  # how many leading inputs, and outputs, have gradients

    def gradients(self, bars: Variables, inputs: Variables, outputs: Variables) -> Variables:
        """Gradients with respect to the leading inputs, given those of the leading outputs."""
        raise NotImplementedError(f"{self} has no gradient.")

    def make_node(self, *inputs: Any) -> Apply:
        outputs = [pt.tensor(dtype="float64", shape=(None,) * n) for n in self.output_ndims]
        return Apply(self, [pt.as_tensor(x) for x in inputs], outputs)

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: list[list[Any]]) -> None:
        results = self.function(*inputs)
        for storage, result in zip(output_storage, results if node.nout > 1 else [results], strict=True):
            storage[0] = result

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        inputs, outputs = self.differentiable
        return [[k < inputs and j < outputs for j in range(node.nout)] for k in range(node.nin)]

    def pullback(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> list[Variable]:
        bars = [
            output.zeros_like() if isinstance(bar.type, DisconnectedType) else bar
            for output, bar in zip(outputs[: self.differentiable[1]], cotangents, strict=False)
        ]
        gradients = self.gradients(bars, inputs, outputs)
        shaped = [pt.specify_shape(g, x.type.shape) for g, x in zip(gradients, inputs, strict=False)]
        return shaped + [disconnected_type() for _ in inputs[len(shaped) :]]


@register_funcify_default_op_cache_key(Kernel)
def _jitted(op: Kernel, **_: Any) -> tuple[Callable, int]:
    # PyTensor's cache key ignores the function's body, so the source file stands in for it.
    source = Path(inspect.getfile(op.function.py_func)).read_bytes()
    return op.function, zlib.crc32(source)
