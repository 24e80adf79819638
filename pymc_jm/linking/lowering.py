"""From a graph's nodes to recorded steps, once the shapes of its inputs are known.

Whatever depends only on shapes and data is computed now. Operations that only move elements are run on
the elements' offsets, and mostly become views. Kernels are called by address. Any other node is left
to PyTensor.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from pymc_jm.linking.arithmetic import Arithmetic
from pymc_jm.linking.interpreter import Operation
from pymc_jm.linking.pointers import ARGUMENT_WORDS, RESULT_WORDS, function_address, words
from pymc_jm.linking.recorder import KernelCall, Recorder, Value, shape_of
from pymc_jm.linking.single_nodes import in_python, performed
from pymc_jm.linking.strided import Slot, Strided
from pymc_jm.ops.kernel import Jitted

UNCHANGED = ViewOp, basic.ScalarFromTensor, basic.TensorFromScalar
CHECKS = CheckAndRaise, SpecifyShape
MOVES = subtensor.Subtensor, subtensor.AdvancedSubtensor, Reshape, basic.ExtractDiag, basic.Split
UPDATES = subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor
THIN = 8  # a product of matrices with no side this short is left to BLAS


class Lowering:
    def __init__(self, samples: dict[Slot, np.ndarray]) -> None:
        """`samples` are the inputs of one call."""
        self.recorder, self._samples = Recorder(), samples
        self._arithmetic = Arithmetic(self.recorder)

    def __call__(self, node: Apply, inputs: list[Any]) -> Sequence[Any]:
        op = node.op
        if not any(isinstance(x, Strided) for x in inputs):
            return performed(node, inputs)
        if isinstance(op, Shape | Shape_i):
            return performed(node, [_stand_in(inputs[0])])
        if isinstance(op, UNCHANGED):
            return inputs
        if isinstance(op, DimShuffle):
            return [inputs[0].shuffled(op.new_order)]
        if isinstance(op, Jitted):
            return self._kernel(node, inputs) or in_python(self.recorder, node, inputs)
        if not any(isinstance(x, Strided) for x in inputs[1:]):
            if isinstance(op, CHECKS):
                performed(node, [_stand_in(inputs[0]), *inputs[1:]])
                return inputs[:1]
            if isinstance(op, basic.Alloc):
                return [inputs[0].broadcast(tuple(map(int, inputs[1:])))]
            if isinstance(op, MOVES):
                moved = performed(node, [inputs[0].offsets(), *inputs[1:]])
                return [self.recorder.taken(inputs[0], np.asarray(offsets)) for offsets in moved]
        result = self._computed(node, inputs)
        return in_python(self.recorder, node, inputs) if result is None else [result]

    def _computed(self, node: Apply, inputs: list[Any]) -> Value | None:
        op = node.op
        if isinstance(op, Elemwise | ps.ScalarOp) and node.nout == 1:
            return self._elementwise(node, inputs)
        if isinstance(op, CAReduce):
            return self._reduced(op, inputs[0])
        if isinstance(op.core_op if isinstance(op, Blockwise) else op, Dot):
            return self._product(*map(self.recorder.placed, inputs))
        if isinstance(op, basic.MakeVector):
            return self._joined([self.recorder.placed(x).shuffled(["x"]) for x in inputs], 0)
        if isinstance(op, basic.Join):
            return self._joined(inputs, op.axis)
        if isinstance(op, UPDATES) and not any(isinstance(x, Strided) for x in inputs[2:]):
            return self._updated(op, *inputs)
        return None

    def _elementwise(self, node: Apply, inputs: list[Any]) -> Value | None:
        if isinstance(
            node.op, Elemwise
        ):  # the gradient would miss a broadcast that the graph does not know
            Elemwise._check_runtime_broadcast(node, list(map(_stand_in, inputs)))
        op = getattr(node.op, "scalar_op", node.op)
        rule = self._arithmetic.rule(op, [x.dtype for x in node.inputs], node.out.dtype)
        if rule is None:
            return None
        result, whole = rule(*inputs), np.broadcast_shapes(*map(shape_of, inputs))
        if isinstance(result, Strided):
            return result.broadcast(whole)
        return np.broadcast_to(np.asarray(result, node.out.dtype), whole)

    def _reduced(self, op: CAReduce, x: Strided) -> Value | None:
        recorder = self.recorder
        axes = range(len(x.shape)) if op.axis is None else op.axis
        if isinstance(op.scalar_op, ps.Add):
            return recorder.summed(x, 1.0, axes)
        if not isinstance(op.scalar_op, ps.AND | ps.OR):
            return None
        zeros = recorder.summed(recorder.elementwise(Operation.EQUAL, x, 0.0), 1.0, axes)
        allowed = 1 if isinstance(op.scalar_op, ps.AND) else np.prod([x.shape[k] for k in axes])
        return recorder.elementwise(Operation.LESS, zeros, allowed)

    def _product(self, left: Strided, right: Strided) -> Value:
        if left.shape[-1] != right.shape[-2]:
            raise ValueError(f"Matrices of shapes {left.shape} and {right.shape} have no product.")
        *batch, rows, inner = range(len(left.shape))
        if min(*left.shape[-2:], right.shape[-1]) <= THIN:
            pairs = left.shuffled([*batch, rows, inner, "x"]), right.shuffled([*batch, "x", rows, inner])
            return self.recorder.summed(*pairs, [inner])
        batches = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        out = self.recorder.empty((*batches, left.shape[-2], right.shape[-1]))
        self.recorder.python(np.matmul, [out], [left, right])
        return out

    def _joined(self, pieces: list[Any], axis: int) -> Value:
        shapes = list(map(shape_of, pieces))
        if len({own[:axis] + own[axis + 1 :] for own in shapes}) > 1:
            raise ValueError(f"Arrays of shapes {shapes} cannot be joined along axis {axis}.")
        whole = list(shapes[0])
        whole[axis] = sum(own[axis] for own in shapes)
        out, start = self.recorder.empty(tuple(whole)), 0
        for piece, own in zip(pieces, shapes, strict=True):
            self.recorder.loop(Operation.COPY, out._replace(start=start, shape=own), piece)
            start += own[axis] * out.strides[axis]
        return out

    def _updated(self, op: Any, x: Value, y: Value, *indices: Any) -> Value | None:
        if getattr(op, "ignore_duplicates", False) and not op.set_instead_of_inc:
            return None
        out = self.recorder.copy(x)
        offsets = out.offsets()[subtensor.unflatten_index_variables(indices, op.idx_list)]
        self.recorder.put(out, np.asarray(offsets), y, adds=not op.set_instead_of_inc)
        return out

    def _kernel(self, node: Apply, inputs: list[Any]) -> list[Strided] | None:
        """It is run once, mostly on zeros, for the shapes of its results."""
        reads, arrays = [], []
        for x, variable in zip(inputs, node.inputs, strict=True):
            if not isinstance(x, Strided):
                array = np.require(x, variable.dtype, ["C", "W"])
                x = Strided.packed(Slot(array.size, constant=array), array.shape)
            elif variable.dtype == "float64":
                array = np.zeros(x.shape)
                x = x if x.is_packed else self.recorder.copy(x, list(range(array.ndim)))
            elif variable.owner is None and self._samples[x.slot].dtype == variable.dtype:
                array = np.require(self._samples[x.slot], requirements=["C", "W"])
            else:
                return None
            reads.append(x)
            arrays.append(array)
        results = node.op.function(*arrays)
        results = results if node.nout > 1 else [results]
        taken, given = list(map(words, arrays)), list(map(words, results))
        if sum(map(len, taken)) > ARGUMENT_WORDS or sum(map(len, given)) > RESULT_WORDS:
            return None
        writes = [Strided(Slot(x.size), 0, x.shape, tuple(s // 8 for s in x.strides)) for x in results]
        address = function_address(node.op.function, arrays)
        self.recorder.steps.append(KernelCall(address, writes, reads, taken, given))
        return writes


def _stand_in(value: Value) -> np.ndarray:
    """An array of its shape, in the memory of one number."""
    shape = shape_of(value)
    return np.ndarray(shape, float, bytes(8), strides=(0,) * len(shape))
