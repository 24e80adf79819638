"""How the package's numba functions are compiled, and where their machine code is kept.

numba's own cache overlooks options and other modules' helpers, and needs a writable package or home
folder. So the code goes into PyTensor's cache, under a fingerprint of all that it is made from.
"""

import hashlib
import inspect
import logging
import pickle
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, Self

from numba.core import event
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


def _is_ours(function: FunctionType) -> bool:
    """Ours are in modules that import these options."""
    return function.__globals__.get("JIT") is JIT or function.__globals__.get("INNER") is INNER


class _Locator(NumbaPyTensorCacheLocator):
    @classmethod
    def from_function(cls, py_func: FunctionType, py_file: str) -> Self | None:
        """numba asks about every cached function."""
        return cls(py_func, py_file, fingerprint(py_func)) if _is_ours(py_func) else None


class _Announcer(event.Listener):
    """Says why the user is waiting. numba tells of no function that it finds in the cache."""

    has_spoken = False

    def on_start(self, compiling: event.Event) -> None:
        if not self.has_spoken and _is_ours(compiling.data["dispatcher"].py_func):
            self.has_spoken = True
            logging.getLogger("pymc").info(
                "Compiling pymc_jm's kernels. Later runs find them in a cache."
            )

    def on_end(self, compiling: event.Event) -> None:
        pass


CacheImpl._locator_classes.insert(0, _Locator)
ANNOUNCER = _Announcer()
event.register("numba:compile", ANNOUNCER)
