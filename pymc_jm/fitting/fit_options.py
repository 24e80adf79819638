"""How a fit samples."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
from pymc.pytensorf import resolve_backend_compile_kwargs
from pymc.util import get_random_generator

from pymc_jm.errors import ResultError
from pymc_jm.ops.backends import refuse_other_backends

CHAINS = 4
SEED_BITS = 63  # as many as a netCDF attribute holds


@dataclass(frozen=True)
class FitOptions:
    """Arguments of `pm.sample` and `jm.steps`, in which None means the default."""

    random_seed: int  # the one that a result records
    rng: np.random.Generator | None = None  # used in its place by chains that follow others
    chains: int | None = None
    cores: int | None = None
    tune: int | None = None
    var_names: Sequence[str] | None = None
    initvals: Any = None
    step: Any = None
    nuts_sampler: str | None = None
    trace: Any = None
    callback: Callable[..., None] | None = None
    quiet: bool | None = None
    target_accept: float | None = None
    sweeps: int | None = None
    executor: Executor | None = None
    others: Mapping[str, Any] = field(default_factory=dict)  # for `pm.sample` alone

    @classmethod
    def of(cls, random_seed: Any, **given: Any) -> Self:
        """From the arguments of `JointModel.fit`."""
        names = {own.name for own in fields(cls)} - {"rng", "others"}
        others = {name: x for name, x in given.items() if name not in names and x is not None}
        own = {name: x for name, x in given.items() if name in names}
        options = cls(_recordable(random_seed), others=others, **own)
        refuse_other_backends(options.compile_kwargs, options.nuts_sampler)
        if options.executor and (options.callback or options.trace is not None):
            raise ResultError("Chains on an `executor` cannot reach a `callback` or a `trace` here.")
        return options

    @property
    def chain_count(self) -> int:
        return CHAINS if self.chains is None else self.chains

    @property
    def compile_kwargs(self) -> dict[str, Any]:
        return resolve_backend_compile_kwargs(
            self.others.get("backend"), self.others.get("compile_kwargs")
        )

    @property
    def has_own_sampler(self) -> bool:
        return self.step is not None or self.nuts_sampler is not None

    def for_pymc(self) -> dict[str, Any]:
        given = {name: x for name, x in vars(self).items() if x is not None}
        given["random_seed"] = given.pop("rng", self.random_seed)
        others = given.pop("others")
        return given | others


def _recordable(seed: Any) -> int:
    """A generator or a sequence cannot be an attribute, so it only chooses the seed."""
    if seed is None:
        return secrets.randbits(SEED_BITS)
    if isinstance(seed, int | np.integer) and 0 <= seed < 2**SEED_BITS:
        return int(seed)
    return int(get_random_generator(seed).integers(2**SEED_BITS))
