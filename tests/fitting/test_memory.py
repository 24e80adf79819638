"""The memory guard under Linux's control groups, laid out in a folder of the test's own."""

import pytest

import pymc_jm as jm
from pymc_jm import memory

LAYOUTS = {
    "container, version 2": (
        "0::/",
        {
            "memory.max": 100_000_000,
            "memory.current": 70_000_000,
            "memory.stat": "inactive_file 20000000",
        },
    ),
    "container, version 1": (
        "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/",
        {
            "memory/memory.limit_in_bytes": 100_000_000,
            "memory/memory.usage_in_bytes": 70_000_000,
            "memory/memory.stat": "inactive_file 0\ntotal_inactive_file 20000000",
        },
    ),
    "task in a limited job": (
        "0::/job/task",
        {
            "job/memory.max": 100_000_000,
            "job/memory.current": 50_000_000,
            "job/memory.stat": "",
            "job/task/memory.max": "max",
        },
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_groups_limit_counts(layout, tmp_path, monkeypatch):
    membership, files = LAYOUTS[layout]
    for name, content in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "GROUPS", tmp_path)
    memory.refuse_beyond_memory(49e6, "This", "")
    with pytest.raises(jm.ModelError, match=r"0\.05 GB is available"):
        memory.refuse_beyond_memory(51e6, "This", "")
