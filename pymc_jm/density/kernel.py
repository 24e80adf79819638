"""A numba function as a node of a PyTensor graph."""

import inspect
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import register_funcify_default_op_cache_key

# Lets loops be vectorised, and keeps the meaning of NaN and infinity.
JIT: dict[str, Any] = {
    "cache": True,
    "error_model": "numpy",
    "fastmath": {"arcp", "contract", "reassoc", "nsz"},
}


class Kernel(Op):
    """Subclasses give a jitted function that returns a tuple of new float64 arrays."""

    __props__ = ()
    function: Any
    output_ndims: tuple[int, ...]

    def make_node(self, *inputs: Any) -> Apply:
        outputs = [pt.tensor(dtype="float64", shape=(None,) * n) for n in self.output_ndims]
        return Apply(self, [pt.as_tensor(x) for x in inputs], outputs)

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: list[list[Any]]) -> None:
        for storage, result in zip(output_storage, self.function(*inputs), strict=True):
            storage[0] = np.asarray(result)

    def do_constant_folding(self, fgraph: Any, node: Apply) -> bool:
        return False


def shaped_like(gradient: Variable, variable: Variable) -> Variable:
    """A kernel's gradient, with the static shape that PyTensor expects of it."""
    return pt.specify_shape(gradient, variable.type.shape)


@register_funcify_default_op_cache_key(Kernel)
def _jitted(op: Kernel, **_: Any) -> tuple[Callable, int]:
    # PyTensor's cache key ignores the function's body, so the source file stands in for it.
    source = Path(inspect.getfile(op.function.py_func)).read_bytes()
    return op.function, zlib.crc32(source)
