"""Cached machine code belongs to the code that was imported."""

import importlib
import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numba.core import caching

from pymc_jm.ops import machine_code
from pymc_jm.ops.kernel import JIT

HELPER = """
from numba import njit
from pymc_jm.ops.kernel import INNER

SHIFT = 0.0

@njit(**INNER)
def factor():
    return 2.0
"""
KERNEL = """
from numba import njit
from pymc_jm.ops.kernel import JIT, Kernel
from trial_helper import SHIFT, factor

@njit(**JIT)
def scaled(x):
    result = x.copy()
    result[0] = factor() * 3.0 / x[0] + SHIFT
    return result

class Scaled(Kernel):
    function = staticmethod(scaled)

    def shapes(self, x):
        return [x.type.shape]
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A folder with the two modules, and an empty cache."""
    (tmp_path / "trial_helper.py").write_text(HELPER)
    (tmp_path / "trial_kernel.py").write_text(KERNEL)
    (tmp_path / "cache").mkdir()
    monkeypatch.setattr("pytensor.link.numba.cache.NUMBA_CACHE_PATH", tmp_path / "cache")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def fresh_import():
    """As a new process would."""
    for name in "trial_helper", "trial_kernel":
        sys.modules.pop(name, None)
    return importlib.import_module("trial_kernel")


def value(module):
    x = pt.vector()
    return pytensor.function([x], module.Scaled()(x), mode="NUMBA")(np.ones(1))[0]


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [("kernel", "3.0", "4.0", 8), ("helper", "2.0", "5.0", 15), ("helper", "0.0", "1.0", 7)],
)
def test_upgrade_under_a_live_process(source, file, old, new, expected):
    live, path = fresh_import(), source / f"trial_{file}.py"
    path.write_text(path.read_text().replace(old, new))
    assert value(live) == 6
    assert value(fresh_import()) == expected


def test_changed_options_are_not_served_old_code(source, monkeypatch):
    assert fresh_import().scaled(np.zeros(1))[0] == np.inf
    monkeypatch.setitem(JIT, "error_model", "python")
    with pytest.raises(ZeroDivisionError):
        fresh_import().scaled(np.zeros(1))


def test_caching_needs_none_of_numbas_folders(source, monkeypatch):
    def refuse(self):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    fresh_import().scaled(np.ones(1))
    (again := fresh_import().scaled)(np.ones(1))
    assert again.stats.cache_hits


def test_compiling_is_announced_once_and_loading_never(source, caplog, monkeypatch):
    caplog.set_level("INFO", "pymc")

    def announcements():
        caplog.clear()
        monkeypatch.setattr(machine_code.ANNOUNCER, "has_spoken", False)
        scaled = fresh_import().scaled
        scaled(np.ones(1))
        scaled(np.ones(1, np.float32))
        return caplog.text.count("Compiling")

    assert announcements() == 1
    assert announcements() == 0
