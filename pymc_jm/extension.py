"""Following what users add to a built model's `pm.Model`."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import pymc as pm
from pytensor.tensor import TensorVariable

from pymc_jm.errors import ModelError
from pymc_jm.ml.factors import parameters_of


class Compiled:
    """Keeps what was compiled from a model, until a variable is added to the model."""

    def __init__(self, model: pm.Model) -> None:
        self._model, self._size = model, 0
        self._kept: dict[Hashable, Any] = {}

    def __call__[T](self, key: Hashable, build: Callable[[], T]) -> T:
        if self._size != len(self._model.named_vars):
            self._kept, self._size = {}, len(self._model.named_vars)
        if key not in self._kept:
            self._kept[key] = build()
        return self._kept[key]


def subject_variables(model: pm.Model) -> list[TensorVariable]:
    """The random effects: `b`, and any continuous variable added with "subject" as its first dim."""
    return [
        rv
        for rv in model.free_RVs
        if rv.dtype.startswith("float")
        and (model.named_vars_to_dims.get(rv.name) or [""])[0] == "subject"
    ]


def refuse_extended(model: pm.Model, own: Collection[TensorVariable], task: str) -> None:
    """Tasks that build new data from the formulas cannot follow added terms of the random effects."""
    added = [v for v in model.basic_RVs + model.potentials if v not in own]
    effects = subject_variables(model)
    if names := [v.name for v in added if v in effects or set(parameters_of(model, [v])) & set(effects)]:
        raise ModelError(
            f"{task} uses the formulas, so it would ignore {names}, which you added to `model.pymc`, "
            "and which involve the random effects. Write them as a marker or an event instead."
        )
