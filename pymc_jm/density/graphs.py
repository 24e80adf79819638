"""Searching, packing and evaluating PyTensor graphs."""

import gc
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import MergeOptimizer
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from pymc_jm.linking.program import Program

type Point = dict[str, np.ndarray]


def depends_on(graph: TensorVariable, variables: Iterable[TensorVariable]) -> bool:
    return not set(variables).isdisjoint(ancestors([graph]))


def plain(variable: Any) -> TensorVariable:
    """Drop the dimension labels that `pymc.dims` variables carry."""
    return pt.as_tensor(variable, allow_xtensor_conversion=True)


def merged(graphs: Sequence[TensorVariable]) -> list[TensorVariable]:
    """The same graphs in plain tensor operations, with identical parts made one."""
    return rewrite_graph(
        list(graphs), include=("lower_xtensor",), custom_rewrite=MergeOptimizer(), clone=True
    )


def substitute(
    graphs: Sequence[TensorVariable], replacements: Mapping[TensorVariable, TensorVariable]
) -> list[TensorVariable]:
    """Replace variables, giving each replacement the dtype and static shape of its original."""
    typed = {
        old: old.type.filter_variable(pt.specify_shape(new.astype(old.dtype), old.type.shape))
        for old, new in replacements.items()
    }
    return graph_replace(list(graphs), typed, strict=False)


@contextmanager
def uncollected() -> Iterator[None]:
    """Rewriting leaves so many cycles that Python would search all its objects for them, in 0.3 s."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def interruptible[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """numba wraps an interrupt in SystemErrors, and PyMC keeps its draws only for the bare one."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except SystemError as error:
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__:
                cause = cause.__cause__
            if isinstance(cause, KeyboardInterrupt):
                raise cause from None
            raise

    return call


def point_function(
    model: pm.Model, outputs: Sequence[TensorVariable]
) -> Callable[[Point], list[np.ndarray]]:
    """Graphs as a function of a point, for a few calls."""
    program = Program(model, model.value_vars, outputs)
    return lambda point: list(program(*(np.asarray(point[v.name]) for v in model.value_vars)))


class Layout:
    """Where each of several value variables lies in one flat float64 vector."""

    def __init__(self, values: Sequence[TensorVariable], point: Point) -> None:
        self.values = list(values)
        self.slots: dict[str, tuple[slice, tuple[int, ...], str]] = {}
        self.size = 0
        for value in self.values:
            shape = point[value.name].shape
            end = self.size + math.prod(shape)
            self.slots[value.name] = slice(self.size, end), shape, value.dtype
            self.size = end

    def pack(self, point: Point) -> np.ndarray:
        flat = np.empty(self.size)
        for name, (slot, _, _) in self.slots.items():
            flat[slot] = point[name].ravel()
        return flat

    def unpack(self, flat: np.ndarray) -> Point:
        flat = flat.copy()
        return {
            name: flat[slot].reshape(shape).astype(dtype, copy=False)
            for name, (slot, shape, dtype) in self.slots.items()
        }

    def split(self, flat: TensorVariable) -> dict[TensorVariable, TensorVariable]:
        """The symbolic `unpack`."""
        return {
            value: flat[slot].reshape(shape) if shape else flat[slot.start]
            for value, (slot, shape, _) in zip(self.values, self.slots.values(), strict=True)
        }

    def repeat(self, flags: Sequence[bool]) -> np.ndarray:
        """Spread one flag per variable over the variable's elements."""
        sizes = [slot.stop - slot.start for slot, _, _ in self.slots.values()]
        return np.repeat(np.array(flags, dtype=bool), np.array(sizes, dtype=int))


def join(graphs: Iterable[TensorVariable]) -> TensorVariable:
    """The symbolic `Layout.pack`."""
    pieces = [plain(graph).astype("float64").ravel() for graph in graphs]
    return pt.concatenate(pieces) if pieces else pt.zeros(0, dtype="float64")
