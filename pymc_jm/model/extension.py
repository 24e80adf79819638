"""Following what users add to a built model's `pm.Model`."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import pymc as pm
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from pymc_jm.errors import ModelError, ResultError
from pymc_jm.ml.classification import parameters_of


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


def copy_additions(source: pm.Model, own: Collection[str], target: pm.Model) -> None:
    """Add to the target what the source has beyond its `own` names, on the target's variables."""
    twins = {source[name]: target[name] for name in own if name in target.named_vars}
    for dim in source.coords.keys() - target.coords.keys():
        target.add_coord(dim, source.coords[dim], length=source.dim_lengths[dim])
    for name, variable in source.named_vars.items():
        if name in own:
            continue
        read = {v for v in ancestors([variable], blockers=twins) if v in source.named_vars.values()}
        if unlike := [v.name for v in read - {variable} if v not in twins or twins[v].type != v.type]:
            raise ResultError(
                f"You added {name!r}, which reads {unlike}. The result's have other shapes."
            )
        twin = graph_replace(variable, twins, strict=False) if variable.owner else variable
        dims = source.named_vars_to_dims.get(name)
        if variable in source.free_RVs:
            transform, start = source.rvs_to_transforms[variable], source.rvs_to_initial_values[variable]
            twin = target.register_rv(twin, name, dims=dims, default_transform=transform, initval=start)
        elif variable in source.observed_RVs:
            twin = target.register_rv(twin, name, dims=dims, observed=source.rvs_to_values[variable])
        elif variable in source.potentials:
            twin = pm.Potential(name, twin, target, dims)
        elif variable in source.deterministics:
            twin = pm.Deterministic(name, twin, target, dims)
        else:
            target.register_data_var(twin, dims)
        twins[variable] = twin


def refuse_extended(model: pm.Model, own: Collection[TensorVariable], task: str) -> None:
    """Tasks that build new data from the formulas cannot follow added terms of the random effects."""
    added = [v for v in model.basic_RVs + model.potentials if v not in own]
    effects = subject_variables(model)
    if names := [v.name for v in added if v in effects or set(parameters_of(model, [v])) & set(effects)]:
        raise ModelError(
            f"{task} uses the formulas, so it would ignore {names}, which you added to `model.pymc`, "
            "and which involve the random effects. Write them as a marker or an event instead."
        )
