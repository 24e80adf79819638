"""Refusing the PyTensor settings that the numba kernels cannot serve."""

from typing import Any

import pytensor
from pytensor.compile.mode import get_mode
from pytensor.link.basic import JITLinker
from pytensor.link.numba.linker import NumbaLinker

from pymc_jm.errors import ModelError


def refuse_other_backends(compile_kwargs: dict[str, Any] | None, sampler: str | None = None) -> None:
    options = compile_kwargs or {}
    linker = get_mode(options.get("mode")).linker
    is_foreign = isinstance(linker, JITLinker) and not isinstance(linker, NumbaLinker)
    # nutpie has a `backend` of its own.
    if is_foreign or options.get("backend") == "jax" or sampler in ("numpyro", "blackjax"):
        raise ModelError(
            "pymc_jm's kernels are numba code, which JAX, PyTorch and MLX cannot run, so neither can "
            "NumPyro or BlackJAX. Use the default back end, with the default sampler or nutpie."
        )


def refuse_single_precision() -> None:
    if pytensor.config.floatX != "float64":
        raise ModelError(
            f"A JointModel needs float64, and PyTensor's `floatX` is {pytensor.config.floatX}. Set "
            "`pytensor.config.floatX = 'float64'`, then build the model."
        )
