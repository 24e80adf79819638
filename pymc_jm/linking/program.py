"""A graph as a function of arrays, with next to no compiling."""

import threading
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np
import pymc as pm
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.scalar import Cast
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

    It is linked again, in milliseconds, when a shape or a shared variable of integers changes. PyTensor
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
        self._are_floats = all(output.dtype == "float64" for output in outputs)
        self._shared = [v for v in graph_inputs(outputs, inputs) if isinstance(v, SharedVariable)]
        self._checks_bounds, self._options = model.check_bounds, compile_kwargs or {}
        is_random = any(not isinstance(v.type, TensorType) for v in self._shared)
        self.is_linked = not (compile_kwargs or is_random)
        self._cells = [variable.container.storage for variable in self._shared]
        # Integers are built in, since most are indices. Floats can be replaced without linking again.
        casts = filter(_is_cast_to_integers, ancestors(outputs, inputs))
        integers = set(ancestors(list(casts), inputs))
        floats = {x for x in self._shared if getattr(x, "dtype", None) == "float64"} - integers
        self._is_loaded = [x in floats for x in self._shared]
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
        self._tapes: dict[tuple, Tape] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Addresses mean nothing in another process."""
        return {k: x for k, x in vars(self).items() if k not in ("_graph", "_whole")} | {"_tapes": {}}

    def __call__(self, *arrays: np.ndarray) -> Arrays:
        try:  # Lists compare their items by identity first, where a loop took a tenth of a fit.
            is_current = self._cells == self._linked_cells
        except ValueError:
            is_current = False
        if not is_current:
            self._follow_data()
        shapes = tuple([array.shape for array in arrays])
        if (tape := self._tapes.get(shapes) or self._link(shapes, arrays)) is None:
            return self._whole(*arrays)
        outputs = tape.run(arrays)
        return outputs if self._are_floats else self._cast(outputs)

    def _cast(self, outputs: Arrays) -> Arrays:
        return [x.astype(v.dtype, copy=False) for x, v in zip(outputs, self._outputs, strict=True)]

    def _follow_data(self) -> None:
        changes = zip(self._cells, self._linked_cells, self._is_loaded, strict=True)
        if not all(
            new is old or (is_loaded and new.shape == old.shape) for (new,), (old,), is_loaded in changes
        ):
            self._tapes = {}
        for tape in self._tapes.values():
            tape.load(self._loaded())
        self._linked_cells = list(map(list, self._cells))

    def _loaded(self) -> Arrays:
        return [data for (data,) in compress(self._cells, self._is_loaded)]

    @cached_property
    def _graph(self) -> FunctionGraph:
        graph = FunctionGraph(self._inputs + self._shared, self._outputs, clone=True)
        prepare(graph, self._checks_bounds)
        return graph

    @cached_property
    def _whole(self) -> Callable[..., Arrays]:
        inputs = self._graph.inputs[: len(self._inputs)]
        return compiled_exactly(inputs, self._graph.outputs, **self._options)

    def _link(self, shapes: tuple, arrays: Arrays) -> Tape | None:
        while self.is_linked:
            data = [array for (array,) in self._cells]
            try:
                with _ONE_AT_A_TIME, np.errstate(all="ignore"):
                    tape = _linked(self._graph, arrays, data, self._is_loaded)
            except VaryingShape:  # perhaps only with the data, as under a mask
                self.is_linked, self._tapes = any(self._is_loaded), {}
                self._is_loaded = [False] * len(self._shared)
                continue
            tape.load(self._loaded())
            self._tapes = dict([*self._tapes.items(), (shapes, tape)][-KEPT_TAPES:])
            return tape
        return None


def _linked(graph: FunctionGraph, arrays: Arrays, data: Arrays, is_loaded: list[bool]) -> Tape:
    inputs, shared = graph.inputs[: len(arrays)], graph.inputs[len(arrays) :]
    values: dict[Variable, Any] = dict(zip(shared, data, strict=True))
    examples, loaded = {}, []
    for variable, array in zip(inputs, arrays, strict=True):
        values[variable] = Strided.packed(slot := Slot(array.size), array.shape)
        examples[slot] = np.asarray(array, variable.dtype if _is_for_kernels(graph, variable) else float)
    lower = Lowering(examples)
    for variable, array in compress(zip(shared, data, strict=True), is_loaded):
        loaded.append(slot := Slot(array.size))
        values[variable] = given = Strided.packed(slot, array.shape)
        if array.ndim > 1 and not _is_for_kernels(graph, variable):
            values[variable] = lower.recorder.copy(given)  # with its longest axis last

    def value(variable: Variable) -> Any:
        return variable.data if isinstance(variable, Constant) else values[variable]

    for node in graph.toposort():
        values.update(zip(node.outputs, lower(node, list(map(value, node.inputs))), strict=True))
    return Tape(lower.recorder, examples, loaded, list(map(value, graph.outputs)))


def _is_cast_to_integers(variable: Variable) -> bool:
    is_cast = variable.owner and isinstance(getattr(variable.owner.op, "scalar_op", None), Cast)
    return bool(is_cast) and variable.dtype.startswith("int")


def _is_for_kernels(graph: FunctionGraph, variable: Variable) -> bool:
    return all(isinstance(node.op, Jitted | Shape | Shape_i) for node, _ in graph.clients[variable])
