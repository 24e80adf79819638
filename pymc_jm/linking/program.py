"""A graph as a function of arrays, with next to no compiling."""

from collections.abc import Callable, Sequence
from operator import is_, itemgetter
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pymc.logprob.utils import local_check_parameter_to_ninf_switch, local_remove_check_parameter
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorType
from pytensor.tensor.rewriting.blockwise import local_useless_unbatched_blockwise
from pytensor.tensor.shape import Shape, Shape_i

from pymc_jm.linking.lowering import Lowering
from pymc_jm.linking.single_nodes import VaryingShape, compiled_exactly
from pymc_jm.linking.strided import Slot, Strided
from pymc_jm.linking.tape import Tape
from pymc_jm.ops.kernel import Jitted

type Arrays = Sequence[np.ndarray]

KEPT_TAPES = 4  # a target is read with no carry and with its own, whose shape may change at a refit
_content = itemgetter(0)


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
        simplifies: bool = True,
    ) -> None:
        self._shared = [v for v in graph_inputs(outputs, inputs) if isinstance(v, SharedVariable)]
        self._graph = FunctionGraph([*inputs, *self._shared], list(outputs), clone=True)
        _rewrite(self._graph, model.check_bounds, simplifies)
        self._options = compile_kwargs or {}
        self._whole: Any = None
        is_random = any(not isinstance(v.type, TensorType) for v in self._shared)
        self._is_linked = not (compile_kwargs or is_random)
        self.forget()

    def forget(self) -> None:
        """Needed only after changing a shared variable's array in place."""
        self._cells = [variable.container.storage for variable in self._shared]
        self._data = list(map(_content, self._cells))
        self._tapes: dict[tuple, Callable[[Arrays], list[np.ndarray]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Addresses mean nothing in another process."""
        return self.__dict__ | {"_tapes": {}, "_whole": None}

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        if not all(map(is_, map(_content, self._cells), self._data)):
            self.forget()
        shapes = tuple([array.shape for array in arrays])
        if (tape := self._tapes.get(shapes)) is None:
            if len(self._tapes) == KEPT_TAPES:
                del self._tapes[next(iter(self._tapes))]
            tape = self._tapes[shapes] = self._link(arrays)
        return tape(arrays)

    def _link(self, arrays: Arrays) -> Callable[[Arrays], list[np.ndarray]]:
        if self._is_linked:
            try:
                with np.errstate(all="ignore"):
                    return _linked(self._graph, arrays, self._data)
            except VaryingShape:
                self._is_linked = False
        if self._whole is None:
            inputs = self._graph.inputs[: len(arrays)]
            self._whole = compiled_exactly(inputs, self._graph.outputs, **self._options)
        return lambda arrays: self._whole(*arrays)


def _rewrite(graph: FunctionGraph, checks_bounds: bool, simplifies: bool) -> None:
    """Simplifying takes most of a program's start, but keeps NaN out of a switch's gradient."""
    check = local_check_parameter_to_ninf_switch if checks_bounds else local_remove_check_parameter
    dfs_rewriter(check).rewrite(graph)
    included = ["canonicalize", "stabilize", "merge"] if simplifies else []
    pytensor.compile.optdb.query(RewriteDatabaseQuery(["lower_xtensor", *included])).rewrite(graph)
    dfs_rewriter(local_useless_unbatched_blockwise).rewrite(graph)


def _linked(graph: FunctionGraph, arrays: Arrays, data: Arrays) -> Callable[[Arrays], list[np.ndarray]]:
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
    if set(kinds) <= {"float64"}:
        return tape
    return lambda arrays: [
        x.astype(kind, copy=False) for x, kind in zip(tape(arrays), kinds, strict=True)
    ]


def _is_for_kernels(graph: FunctionGraph, variable: Variable) -> bool:
    return all(isinstance(node.op, Jitted | Shape | Shape_i) for node, _ in graph.clients[variable])
