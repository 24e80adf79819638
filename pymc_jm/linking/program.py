"""A graph as a function of arrays, with next to no compiling."""

import threading
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pymc as pm
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorType
from pytensor.tensor.shape import Shape, Shape_i

from pymc_jm.linking.lowering import Lowering
from pymc_jm.linking.rewriting import prepare
from pymc_jm.linking.single_nodes import VaryingShape, compiled_exactly
from pymc_jm.linking.strided import Slot, Strided
from pymc_jm.linking.tape import Tape
from pymc_jm.ops.kernel import Jitted

type Arrays = Sequence[np.ndarray]

KEPT_TAPES = 4  # a target is read with no carry and with its own, whose shape may change at a refit
_ONE_AT_A_TIME = threading.RLock()  # PyTensor's graphs and Ops are not safe in threads


class Program:
    """The outputs as a function of the inputs, which must be arrays of their variables' ranks.

    It is linked again, in milliseconds, when an input's shape or a shared variable changes. PyTensor
    compiles the whole graph instead if `compile_kwargs` ask for that, or if its shapes depend on values.
    """

    def __init__(
        self,
        model: pm.Model,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        compile_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self._inputs, self._outputs = list(inputs), list(outputs)
        self._shared = [v for v in graph_inputs(outputs, inputs) if isinstance(v, SharedVariable)]
        self._checks_bounds, self._options = model.check_bounds, compile_kwargs or {}
        is_random = any(not isinstance(v.type, TensorType) for v in self._shared)
        self.is_linked = not (compile_kwargs or is_random)
        self._cells = [variable.container.storage for variable in self._shared]
        self.forget()

    def on(self, data: Mapping[Variable, np.ndarray]) -> Self:
        """A twin for which some shared variables hold other data. It may run in another thread."""
        twin = copy(self)
        twin._graph = self._graph
        twin._cells = [
            [data[x]] if x in data else cell for x, cell in zip(self._shared, self._cells, strict=True)
        ]
        twin.forget()
        return twin

    def forget(self) -> None:
        """Needed only after changing a shared variable's array in place."""
        self._linked_cells = list(map(list, self._cells))
        self._tapes: dict[tuple, Callable[[Arrays], Arrays]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Addresses mean nothing in another process."""
        return {k: x for k, x in vars(self).items() if k not in ("_graph", "_whole")} | {"_tapes": {}}

    def __call__(self, *arrays: np.ndarray) -> Arrays:
        try:  # Lists compare their items by identity first, which is five times faster than a loop.
            is_current = self._cells == self._linked_cells
        except ValueError:
            is_current = False
        if not is_current:
            self.forget()
        shapes = tuple([array.shape for array in arrays])
        if (tape := self._tapes.get(shapes)) is None:
            if len(self._tapes) == KEPT_TAPES:
                del self._tapes[next(iter(self._tapes))]
            tape = self._tapes[shapes] = self._link(arrays)
        return tape(arrays)

    @cached_property
    def _graph(self) -> FunctionGraph:
        graph = FunctionGraph(self._inputs + self._shared, self._outputs, clone=True)
        prepare(graph, self._checks_bounds)
        return graph

    @cached_property
    def _whole(self) -> Callable[..., Arrays]:
        inputs = self._graph.inputs[: len(self._inputs)]
        return compiled_exactly(inputs, self._graph.outputs, **self._options)

    def _link(self, arrays: Arrays) -> Callable[[Arrays], Arrays]:
        if self.is_linked:
            try:
                with _ONE_AT_A_TIME, np.errstate(all="ignore"):
                    return _linked(self._graph, arrays, [data for (data,) in self._cells])
            except VaryingShape:
                self.is_linked = False
        return lambda arrays: self._whole(*arrays)


def _linked(graph: FunctionGraph, arrays: Arrays, data: Arrays) -> Callable[[Arrays], Arrays]:
    inputs = graph.inputs[: len(arrays)]
    dtypes = [x.dtype if _is_for_kernels(graph, x) else "float64" for x in inputs]
    samples = {Slot(x.size): np.asarray(x, dtype) for x, dtype in zip(arrays, dtypes, strict=True)}
    given = [Strided.packed(slot, sample.shape) for slot, sample in samples.items()]
    values: dict[Variable, Any] = dict(zip(graph.inputs, [*given, *data], strict=True))

    def value(variable: Variable) -> Any:
        return variable.data if isinstance(variable, Constant) else values[variable]

    lower = Lowering(samples)
    for node in graph.toposort():
        values.update(zip(node.outputs, lower(node, list(map(value, node.inputs))), strict=True))
    tape = Tape(lower.recorder, list(samples), dtypes, list(map(value, graph.outputs)))
    kinds = [output.dtype for output in graph.outputs]
    return tape.run if set(kinds) <= {"float64"} else partial(_cast, tape, kinds)


def _cast(tape: Tape, dtypes: list[str], arrays: Arrays) -> Arrays:
    return [x.astype(dtype, copy=False) for x, dtype in zip(tape.run(arrays), dtypes, strict=True)]


def _is_for_kernels(graph: FunctionGraph, variable: Variable) -> bool:
    return all(isinstance(node.op, Jitted | Shape | Shape_i) for node, _ in graph.clients[variable])
