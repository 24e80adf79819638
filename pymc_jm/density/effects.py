"""A model's random effects, written in terms of standardised ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.basic import MvNormalRV, NormalRV

from pymc_jm.density.graphs import Point, depends_on, plain
from pymc_jm.errors import ModelError

type Variables = TensorVariable | str | Sequence[TensorVariable | str]


def free_variables(model: pm.Model, variables: Variables) -> list[TensorVariable]:
    """The model's continuous free variables that the user means, in the model's order."""
    listed = variables if isinstance(variables, list | tuple) else [variables]
    found = set()
    for variable in listed:
        rv = model.named_vars.get(variable) if isinstance(variable, str) else variable
        rv = model.values_to_rvs.get(rv, rv)
        if rv not in model.free_RVs:
            raise ModelError(
                f"'{variable}' is not a free variable of the model; those are "
                f"{[free.name for free in model.free_RVs]}. For non-centred effects, pass the "
                "standardised variable, and for an LKJCholeskyCov, its name."
            )
        if not rv.dtype.startswith("float"):
            raise ModelError(f"{rv.name!r} is discrete. Leave it out, and PyMC gives it a step.")
        found.add(rv)
    return [rv for rv in model.free_RVs if rv in found]


@dataclass(frozen=True)
class Standardised:
    """One random-effects variable as mean + scale * z, where z is (effects, subjects)."""

    value: TensorVariable  # the variable's value, given z
    z: TensorVariable  # z, given the variable's value
    log_scale: TensorVariable | None  # sum of log det scale; None where the prior is not normal


class RandomEffects:
    """Variables with subjects on their first axis, seen as one (effects, subjects) matrix z.

    Where a variable's prior is normal, `standardise` makes its rows of z standard normal whatever
    the other parameters are. Otherwise they are the variable's value as PyMC stores it.
    """

    def __init__(self, model: pm.Model, variables: Variables, point: Point, standardise: bool) -> None:
        self._standardises = standardise
        self.rvs = free_variables(model, variables)
        self.values = [model.rvs_to_values[rv] for rv in self.rvs]
        shapes = [point[value.name].shape for value in self.values]
        if not shapes or any(len(s) not in (1, 2) or s[0] != shapes[0][0] for s in shapes):
            found = {rv.name: shape for rv, shape in zip(self.rvs, shapes, strict=True)}
            raise ModelError(
                "Random effects must have shape (subjects,) or (subjects, effects), all with the "
                f"same subjects, but the shapes are {found}."
            )
        widths = [shape[1] if len(shape) == 2 else 1 for shape in shapes]
        self.width = sum(widths)
        self.z = pt.matrix("z", dtype="float64")
        self.parts = [
            self._standardise(model, rv, self.z[end - width : end])
            for rv, width, end in zip(self.rvs, widths, np.cumsum(widths), strict=True)
        ]
        is_normal = [part.log_scale is not None for part in self.parts]
        self.normal_rvs = [rv for rv, normal in zip(self.rvs, is_normal, strict=True) if normal]
        self.prior_precision = np.repeat(is_normal, widths).astype(float)

    def _standardise(self, model: pm.Model, rv: TensorVariable, z: TensorVariable) -> Standardised:
        value = plain(model.rvs_to_values[rv])
        draws = z.T if value.ndim == 2 else z[0]
        op = rv.owner.op
        if (
            self._standardises
            and isinstance(op, NormalRV | MvNormalRV)
            and model.rvs_to_transforms[rv] is None
        ):
            mean, spread = model.replace_rvs_by_values(list(op.dist_params(rv.owner)))
            if not depends_on(mean, self.values) and not depends_on(spread, self.values):
                if isinstance(op, NormalRV):
                    log_scale = (pt.log(spread) * pt.ones_like(draws)).sum()
                    residual = pt.atleast_2d(((value - mean) / spread).T)
                    return Standardised(mean + spread * draws, residual, log_scale)
                if value.ndim == 2 and all(spread.broadcastable[:-2]):
                    root = pt.linalg.cholesky(spread)
                    root = root.squeeze(tuple(range(root.ndim - 2)))
                    log_scale = z.shape[1] * pt.log(pt.diagonal(root)).sum()
                    residual = pt.linalg.solve_triangular(root, (value - mean).T, lower=True)
                    return Standardised(mean + pt.dot(root, z).T, residual, log_scale)
        return Standardised(draws, pt.atleast_2d(value.T), None)
