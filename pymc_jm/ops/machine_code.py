"""How the package's numba functions are compiled, and where their machine code is kept.

numba's own cache overlooks options and other modules' helpers, and needs a writable package or home
folder. So the code goes into PyTensor's cache, under a fingerprint of all that it is made from.
"""

import hashlib
import inspect
import pickle
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, Self

from numba.core.caching import CacheImpl
from numba.extending import is_jitted
from pytensor.link.numba.cache import NumbaPyTensorCacheLocator

# Lets loops be vectorised, and keeps the meaning of NaN and infinity.
JIT: dict[str, Any] = {
    "cache": True,
    "error_model": "numpy",
    "fastmath": {"arcp", "contract", "reassoc", "nsz"},
    "no_cfunc_wrapper": True,
}
INNER: dict[str, Any] = JIT | {"no_cpython_wrapper": True}  # for functions that only kernels call


@cache
def fingerprint(function: FunctionType) -> str:
    """Taken as the function is decorated and then remembered, so a later upgrade cannot change it."""
    parts = [
        Path(inspect.getfile(function)).read_bytes(),  # has its decorator, and helpers further down
        [_in_order(options) for options in (JIT, INNER)],
        *_instructions(function.__code__),
        *_globals_used(function),
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _in_order(options: dict[str, Any]) -> dict[str, Any]:
    """A set's order differs between processes."""
    return {name: sorted(x) if isinstance(x, set) else x for name, x in options.items()}


def _instructions(code: CodeType) -> Iterator[Any]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        yield from _instructions(constant) if isinstance(constant, CodeType) else [constant]


def _globals_used(function: FunctionType) -> Iterator[str | bytes]:
    """numba builds helpers and constants into the machine code."""
    for _, value in sorted(inspect.getclosurevars(function).globals.items()):
        if is_jitted(value):
            yield fingerprint(value.py_func)
        elif not (callable(value) or inspect.ismodule(value)):
            yield pickle.dumps(value)


class _Locator(NumbaPyTensorCacheLocator):
    @classmethod
    def from_function(cls, py_func: FunctionType, py_file: str) -> Self | None:
        """numba asks about every cached function. Ours are in modules that import these options."""
        is_ours = py_func.__globals__.get("JIT") is JIT or py_func.__globals__.get("INNER") is INNER
        return cls(py_func, py_file, fingerprint(py_func)) if is_ours else None


CacheImpl._locator_classes.insert(0, _Locator)
