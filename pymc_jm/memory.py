"""Refusing work that would not fit in memory, before it starts."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from pymc_jm.errors import MemoryLimitError

MEMBERSHIP, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which version 2 leaves blank: the files of the limit and the use, and the prefix of
# the statistics that include subgroups.
LAYOUTS = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def refuse_beyond_memory(size: float, work: str, remedy: str) -> None:
    """`size` is an estimate, in bytes."""
    if size > (available := min([psutil.virtual_memory().available, *_room_in_groups()])):
        raise MemoryLimitError(
            f"{work} would need about {size / 1e9:.3g} GB of memory, and {available / 1e9:.3g} GB is "
            f"available. {remedy}"
        )


def _room_in_groups() -> Iterator[int]:
    """Containers and job schedulers limit a Linux control group, while psutil sees the whole host."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controller, path = line.split(":", 2)
        if controller in LAYOUTS:
            own = Path(path.lstrip("/"))
            for group in own, *own.parents:
                yield from _room(GROUPS / controller / group, *LAYOUTS[controller])


def _room(group: Path, limit_file: str, use_file: str, prefix: str) -> Iterator[int]:
    """Nothing, if the group has no limit or is hidden from this container."""
    try:
        limit, used = (int((group / name).read_text()) for name in (limit_file, use_file))
        statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # no limit is written "max"
        return
    # Cached files count as used, but give way.
    cached = sum(int(statistics.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    yield max(0, limit - used + cached)
