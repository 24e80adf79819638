"""PyTensor's scalar operations, in terms of the interpreter's few."""

import math
from collections.abc import Callable
from functools import partial, reduce
from pkgutil import resolve_name
from typing import Any

import numpy as np
import pytensor.scalar as ps

from pymc_jm.linking.interpreter import Operation
from pymc_jm.linking.recorder import Recorder, Value, extent, is_always
from pymc_jm.linking.strided import Strided

type Rule = Callable[..., Value]


class Arithmetic:
    """Each rule takes at least one value that is not yet known."""

    def __init__(self, recorder: Recorder) -> None:
        self._of = of = recorder.elementwise
        equal, less, less_equal = (partial(of, Operation[x]) for x in ("EQUAL", "LESS", "LESS_EQUAL"))
        self._rules: dict[type, Rule] = {
            ps.Add: partial(self._combine, Operation.ADD, 0),
            ps.Mul: partial(self._combine, Operation.MULTIPLY, 1),
            ps.Sub: partial(of, Operation.SUBTRACT),
            ps.TrueDiv: self._divide,
            ps.Pow: self._power,
            ps.Neg: lambda x: of(Operation.MULTIPLY, x, -1.0),
            ps.Sqr: lambda x: self._power(x, 2.0),
            ps.Reciprocal: lambda x: self._power(x, -1.0),
            ps.Identity: lambda x: x,
            ps.Second: lambda _, x: x,
            ps.Switch: self._switch,
            ps.LT: less,
            ps.LE: less_equal,
            ps.GT: lambda x, y: less(y, x),
            ps.GE: lambda x, y: less_equal(y, x),
            ps.EQ: equal,
            ps.NEQ: lambda x, y: equal(equal(x, y), 0.0),
            ps.IsNan: lambda x: equal(equal(x, x), 0.0),
            ps.IsInf: lambda x: equal(of(Operation.ABSOLUTE, x), np.inf),
            ps.Abs: partial(of, Operation.ABSOLUTE),
            ps.Clip: lambda x, low, high: of(Operation.MINIMUM, of(Operation.MAXIMUM, x, low), high),
            ps.Sigmoid: self._sigmoid,
            ps.Softplus: self._softplus,
        }
        for kind in (
            ps.Maximum,
            ps.Minimum,
            ps.Sqrt,
            ps.Exp,
            ps.Expm1,
            ps.Log,
            ps.Log1p,
            ps.Tanh,
            ps.Sinh,
            ps.Cosh,
        ):
            self._rules[kind] = partial(of, Operation[kind.__name__.upper()])
        self._logic: dict[type, Rule] = {
            ps.AND: self._rules[ps.Mul],
            ps.OR: self._rules[ps.Maximum],
            ps.Invert: lambda x: equal(x, 0.0),
        }

    def rule(self, op: ps.ScalarOp, taken: list[str], given: str) -> Rule | None:
        """For an operation with these input and output dtypes, if there is one."""
        if any(dtype.startswith("complex") for dtype in [*taken, given]):
            return None
        if isinstance(op, ps.Cast) and np.can_cast(taken[0], given, "same_kind"):
            return self._rules[ps.Identity]
        if isinstance(op, ps.Cast) and given.startswith("int"):
            return partial(self._of, np.trunc)
        if given == "bool" and type(op) in self._logic:
            return self._logic[type(op)]
        if given == "bool" and isinstance(op, ps.Add):
            return None
        if type(op) in self._rules:
            return self._rules[type(op)]
        ufunc = _ufunc(op)
        return partial(self._of, ufunc) if ufunc and given.startswith("float") else None

    def _combine(self, operation: Operation, neutral: float, *values: Value) -> Value:
        """The smallest first, so that few of the steps pass over long arrays."""
        kept = sorted(
            (x for x in values if not is_always(x, neutral)), key=lambda x: math.prod(extent(x))
        )
        return reduce(partial(self._of, operation), kept)

    def _divide(self, x: Value, y: Value) -> Value:
        return x if is_always(y, 1) else self._of(Operation.DIVIDE, x, y)

    def _power(self, x: Value, exponent: Value) -> Value:
        if not isinstance(exponent, Strided):
            if is_always(exponent, 1):
                return x
            if is_always(exponent, 0.5):
                return self._of(Operation.SQRT, x)
            if np.all(np.less(exponent, 0)):
                return self._divide(1.0, self._power(x, -exponent))
            if any(is_always(exponent, small) for small in (2, 3, 4)):
                return self._of(Operation.MULTIPLY, x, self._power(x, exponent - 1))
        return self._of(Operation.POWER, x, exponent)

    def _switch(self, condition: Value, chosen: Value, other: Value) -> Value:
        if not isinstance(condition, Strided) and np.all(condition) == np.any(condition):
            return chosen if np.all(condition) else other
        return self._of(Operation.WHERE, condition, chosen, other)

    def _sigmoid(self, x: Value) -> Value:
        odds_against = self._of(Operation.EXP, self._rules[ps.Neg](x))
        return self._divide(1.0, self._of(Operation.ADD, odds_against, 1.0))

    def _softplus(self, x: Value) -> Value:
        small = self._of(Operation.EXP, self._rules[ps.Neg](self._of(Operation.ABSOLUTE, x)))
        return self._of(
            Operation.ADD, self._of(Operation.MAXIMUM, x, 0.0), self._of(Operation.LOG1P, small)
        )


def _ufunc(op: ps.ScalarOp) -> Any:
    """The function of NumPy or SciPy by which PyTensor itself evaluates an operation."""
    name, *_ = getattr(op, "nfunc_spec", None) or [None]
    function = name and resolve_name(name if "." in name else f"numpy.{name}")
    return function if isinstance(function, np.ufunc) and function.nout == 1 else None
