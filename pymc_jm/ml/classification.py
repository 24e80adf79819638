"""Which factors of a model are its likelihood, and which variables that likelihood has."""

from collections.abc import Sequence

import pymc as pm
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from pymc_jm.density.effects import Variables
from pymc_jm.errors import ModelError


def named(
    model: pm.Model, variables: Variables, allowed: Sequence[TensorVariable]
) -> list[TensorVariable]:
    listed = variables if isinstance(variables, list | tuple) else [variables]
    found = [model.named_vars.get(v) if isinstance(v, str) else v for v in listed]
    for given, variable in zip(listed, found, strict=True):
        if variable not in allowed:
            raise ModelError(f"'{given}' is not one of {[v.name for v in allowed]}.")
    return found


def likelihood_factors(
    model: pm.Model, likelihood: Variables, priors: Variables, penalties: Sequence[TensorVariable]
) -> list[TensorVariable]:
    """The observed variables, and the potentials that the user calls likelihood."""
    chosen = named(model, likelihood, model.potentials + model.observed_RVs)
    others = [*named(model, priors, model.potentials), *penalties]
    if unclassified := [p.name for p in model.potentials if p not in chosen + others]:
        raise ModelError(
            f"A Potential can be likelihood or prior, and {unclassified} are not classified. List each "
            "in `likelihood=[...]`, in `priors=[...]` to leave it out, or in `penalties=[...]`."
        )
    if both := [p.name for p in chosen if p in others]:
        raise ModelError(f"{both} cannot be both likelihood and prior.")
    return [f for f in model.observed_RVs + model.potentials if f in model.observed_RVs or f in chosen]


def parameters_of(model: pm.Model, graphs: Sequence[TensorVariable]) -> list[TensorVariable]:
    """The free variables that the graphs read directly, rather than through another's prior."""
    inputs = [x for g in graphs for x in (g.owner.inputs if g in model.basic_RVs else [g])]
    found = set(ancestors(inputs, blockers=model.free_RVs))
    return [rv for rv in model.free_RVs if rv in found]
