"""Checkpoints: the chains' traces on disk, a stretch at a time."""

import io
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import filelock
import xarray as xr
from pymc.backends import NDArray

from pymc_jm.errors import ResultError, warn
from pymc_jm.fitting.recording import stretch
from pymc_jm.fitting.runs import length
from pymc_jm.interrupts import HeldInterrupts

SECONDS = 60


class Checkpoint:
    """A folder of netCDF files, each an ordinary result that holds a stretch of one chain.

    A file appears whole or not at all, and is never changed, so a kill cannot damage any, and
    reading needs no lock. Its name gives its chain and its first draw's position there.
    """

    def __init__(self, folder: str | PathLike, seconds: float | None) -> None:
        self.folder, self.seconds = Path(folder), SECONDS if seconds is None else seconds
        self._read: dict[Path, xr.DataTree | None] = {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Sole use for writing. The system holds the lock, and so frees it if the process dies."""
        with ExitStack() as stack:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self.folder).close()
                stack.enter_context(filelock.FileLock(self.folder / "fit.lock", blocking=False))
            except filelock.Timeout:
                raise ResultError(
                    f"Another fit is using the checkpoint folder {self.folder}. Wait for it, or give "
                    "each fit a folder of its own."
                ) from None
            except OSError as error:
                raise ResultError(
                    f"The checkpoint folder {self.folder} cannot be written to: {error.strerror}."
                ) from error
            yield

    def _files(self, chain: int) -> dict[int, Path]:
        """By position. The exact name leaves out copies, such as those of a syncing service."""
        return {
            int(match[1]): path
            for path in sorted(self.folder.glob(f"chain-{chain}-from-*.nc"))
            if (match := re.fullmatch(r"chain-\d+-from-(\d{9})\.nc", path.name)) and path.is_file()
        }

    def _usable(self, chain: int) -> Iterator[tuple[int, xr.DataTree]]:
        """Each stretch, and the position of its end. A gap does no more harm than thinning."""
        end = 0
        for start, path in self._files(chain).items():
            if path not in self._read:
                self._read[path] = _load(path, overlaps=start < end)
            if (found := self._read[path]) is not None:
                end = start + length(found)
                yield end, found

    def stretches(self, chain: int) -> list[xr.DataTree]:
        return [found for _, found in self._usable(chain)]

    def has(self, chains: int, draws: int) -> bool:
        return all(sum(map(length, self.stretches(chain))) >= draws for chain in range(chains))

    def example(self) -> xr.DataTree | None:
        """Any one stretch, which tells what model the folder is of."""
        chains = {path.name.split("-")[1] for path in self.folder.glob("chain-*-from-*.nc")}
        found = (
            own for chain in sorted(filter(str.isdigit, chains)) for _, own in self._usable(int(chain))
        )
        return next(found, None)

    def within(self, name: str) -> "Checkpoint":
        return Checkpoint(self.folder / name, self.seconds)

    def next_position(self, chain: int) -> int:
        """Past every file, usable or not."""
        ends = [end for end, _ in self._usable(chain)]
        return max([0, *ends, *(start + 1 for start in self._files(chain))])

    def add(self, chain: int, position: int, draws: xr.DataTree) -> None:
        partial = self.folder / f"chain-{chain}.partial"
        draws.to_netcdf(partial)
        with partial.open("r+b") as file:
            os.fsync(file.fileno())  # or a power cut could leave the name without the content
        partial.replace(self.folder / f"chain-{chain}-from-{position:09}.nc")


def _load(path: Path, overlaps: bool) -> xr.DataTree | None:
    if overlaps:
        warn(f"The checkpoint file {path} overlaps the one before, so it is left out. Delete it.")
        return None
    content = io.BytesIO(path.read_bytes())  # a file that cannot be opened is not a damaged one
    try:
        return xr.load_datatree(content, engine="h5netcdf")
    except (OSError, ValueError, KeyError, RuntimeError):
        warn(f"The checkpoint file {path} is damaged, so it is left out. Delete it.")
        return None


class Writer:
    """A callback that adds a run's draws to a checkpoint, as these chains and with these attributes."""

    def __init__(self, checkpoint: Checkpoint, chains: Sequence[int], attrs: dict[str, Any]) -> None:
        self._checkpoint, self._chains, self._attrs = checkpoint, chains, attrs
        self._positions = [checkpoint.next_position(chain) for chain in chains]
        self._unsaved: dict[int, tuple[NDArray, int, float]] = {}  # from which draw, and since when

    def __call__(self, trace: NDArray, draw: Any) -> None:
        if draw.tuning:
            return
        *_, since = self._unsaved.setdefault(draw.chain, (trace, draw.draw_idx, time.monotonic()))
        if time.monotonic() - since >= self._checkpoint.seconds or len(trace) == trace.draws:
            with HeldInterrupts() as held:
                held.start()
                self._write(draw.chain)
            if held.arrived:
                raise KeyboardInterrupt

    def finish(self) -> None:
        """Write what an interrupt has left over."""
        for k, (trace, start, _) in list(self._unsaved.items()):
            if start < len(trace):
                self._write(k)

    def _write(self, k: int) -> None:
        trace, start, _ = self._unsaved[k]
        draws = stretch(trace, start, self._attrs)
        self._checkpoint.add(self._chains[k], self._positions[k], draws)
        self._positions[k] += length(draws)
        self._unsaved[k] = trace, len(trace), time.monotonic()
