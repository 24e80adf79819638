"""Following what users add to a built model's `pm.Model`."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from pymc_jm.density.factors import factors_of
from pymc_jm.density.graphs import point_function
from pymc_jm.density.structure.subjects import random_probes
from pymc_jm.errors import ResultError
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


def added_to_effects(model: pm.Model, own: Collection[str]) -> list[TensorVariable]:
    """The variables and potentials beyond the model's `own` names that involve the random effects."""
    effects = set(subject_variables(model))
    added = [v for v in model.basic_RVs + model.potentials if v.name not in own]
    return [v for v in added if v in effects or effects.intersection(parameters_of(model, [v]))]


def named_inputs(model: pm.Model, own: Collection[str], added: Sequence[TensorVariable]) -> list[str]:
    """The names of some additions and of all that they read, as far back as the `own` variables."""
    read = set(ancestors(added, blockers=[model[name] for name in own]))
    return [name for name, variable in model.named_vars.items() if variable in read]


def treats_subjects_alike(model: pm.Model, own: Collection[str], addition: TensorVariable) -> bool:
    """Whether it is one function of each subject's effects, which then applies to any subject.

    If so, a change in the effects changes it by as much in two shuffled parts of the cohort as in the
    whole. Data of the fitted subjects' own either spoil that, or do not fit the parts' shapes.
    """
    if any(
        name in own and model[name] in model.potentials for name in named_inputs(model, own, [addition])
    ):
        return False
    rng, origin = np.random.default_rng(0), model.initial_point(random_seed=0)
    effects = [model.rvs_to_values[rv] for rv in subject_variables(model)]
    point, shifted = random_probes(model, effects, origin)[-1]
    graphs = [factor.terms for factor in factors_of(model, [addition])]
    as_many = {model.dim_lengths["subject"]: effects[0].shape[0]}  # as there are in a part
    terms = point_function(model, graph_replace(graphs, as_many, strict=False))

    def change(subjects: np.ndarray) -> float:
        ends = [point | {name: end[name][subjects] for name in shifted} for end in (point, shifted)]
        return terms(ends[1])[0].sum() - terms(ends[0])[0].sum()

    everyone = np.arange(len(model.coords["subject"]))
    try:
        parts = sum(map(change, np.array_split(rng.permutation(everyone), 2)))
    except (ValueError, IndexError, AssertionError):  # the last is PyTensor's, for a wrong shape
        return False
    return bool(np.isclose(parts, change(everyone), rtol=1e-9, atol=1e-12))


def copy_additions(source: pm.Model, names: Collection[str], target: pm.Model) -> None:
    """Add these variables of the source to the target, as functions of its own variables."""
    twins = {v: target[name] for name, v in source.named_vars.items() if name in target.named_vars}
    twins[source.dim_lengths["subject"]] = target.dim_lengths["subject"]
    for dim in source.coords.keys() - target.coords.keys():
        target.add_coord(dim, source.coords[dim], length=source.dim_lengths[dim])
    for name, variable in source.named_vars.items():
        if name not in names:
            continue
        read = {v for v in ancestors([variable], blockers=twins) if v in source.named_vars.values()}
        alike = {v for v, twin in twins.items() if v.type.is_super(twin.type)}
        if unlike := [v.name for v in read - alike - {variable}]:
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
