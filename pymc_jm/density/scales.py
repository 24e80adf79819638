"""The coordinates in which a step moves a variable, each with its Jacobian."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.multivariate import _LKJCholeskyCovRV
from pymc.distributions.transforms import CholeskyCovPacked, _default_transform
from pymc.logprob.transforms import LogTransform, Transform
from pytensor.tensor import TensorVariable

from pymc_jm.density.factors import transform_inputs
from pymc_jm.density.graphs import plain
from pymc_jm.errors import ModelError
from pymc_jm.ops.whitened import Whitening

SCALES = ("natural", "log", "unconstrained")


class SeparatedCholesky(Transform):
    """A packed Cholesky factor as log SDs and the Fisher z of partial correlations.

    The factor's own entries form a funnel as an SD nears zero; these coordinates do not.
    """

    name = "separated"
    ndim_supp = 1

    def __init__(self, n: int) -> None:
        rows, columns = np.tril_indices(n)
        self.is_diagonal = rows == columns
        self.diagonal_of_row = np.flatnonzero(self.is_diagonal)[rows]
        same_row = rows[:, None] == rows
        self.earlier = (same_row & (columns[:, None] > columns)).astype(float)
        self.later = self.earlier.T

    def _log_remaining(self, value: TensorVariable) -> TensorVariable:
        """For each entry, the log length of the row from that entry on."""
        return value[self.diagonal_of_row] - (self.earlier * pt.log(pt.cosh(value))).sum(-1)

    def backward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return pt.exp(self._log_remaining(value)) * pt.where(self.is_diagonal, 1.0, pt.tanh(value))

    def forward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        after = (self.later * value**2).sum(-1)
        log_sd = pt.log((self.earlier * value**2).sum(-1) + value**2) / 2
        return pt.where(self.is_diagonal, log_sd, pt.arcsinh(value / pt.sqrt(after)))

    def log_jac_det(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        # A row of k entries has volume element sd^k dlog(sd), times that of its direction.
        sech_power = np.where(self.is_diagonal, 0.0, self.later.sum(-1))
        return (value[self.diagonal_of_row] - sech_power * pt.log(pt.cosh(value))).sum()


@dataclass(frozen=True)
class Coordinates:
    """One variable on the scale of a step. The graphs hold other variables' value variables."""

    value: TensorVariable  # what PyMC stores, given the step's coordinates
    log_jacobian: TensorVariable  # log |d natural / d coordinates|, given the coordinates
    located: TensorVariable  # the coordinates, given what PyMC stores
    is_logarithmic: bool  # as are log, logit and Fisher z


def is_cholesky(rv: TensorVariable) -> bool:
    return isinstance(rv.owner.op, _LKJCholeskyCovRV)


def _transform(model: pm.Model, rv: TensorVariable, scale: str, positive: bool) -> Transform | None:
    stored = model.rvs_to_transforms[rv]
    if scale not in SCALES:
        raise ModelError(f"Unknown scale {scale!r}; choose from {SCALES}.")
    if is_cholesky(rv) and scale != "natural":
        n = int(rv.owner.inputs[1].eval(mode="FAST_COMPILE"))
        return stored or CholeskyCovPacked(n) if scale == "log" else SeparatedCholesky(n)
    if scale == "unconstrained":
        default = stored or _default_transform(rv.owner.op, rv)
        return default or (LogTransform() if positive else None)
    if (
        stored is not None
        and stored.ndim_supp
        and not (is_cholesky(rv) or isinstance(stored, Whitening))
    ):
        raise ModelError(
            f"The elements of {rv.name!r} constrain each other, so it cannot move on the {scale} "
            "scale. Use scale='unconstrained'."
        )
    return LogTransform() if scale == "log" else None


def coordinates(
    model: pm.Model, rv: TensorVariable, position: TensorVariable, scale: str, positive: bool
) -> Coordinates:
    """Relate `position`, on the given scale, to the variable. `positive` vouches for its sign."""
    value = plain(model.rvs_to_values[rv])
    stored, moved = model.rvs_to_transforms[rv], _transform(model, rv, scale, positive)
    inputs = transform_inputs(model, rv)
    log_jacobian = moved.log_jac_det(position, *inputs).sum() if moved else pt.constant(0.0)
    is_logarithmic = moved is not None and not isinstance(moved, Whitening)
    if moved is stored:
        return Coordinates(position, log_jacobian, value, is_logarithmic)
    return Coordinates(
        _convert(position, moved, stored, inputs),
        log_jacobian,
        _convert(value, stored, moved, inputs),
        is_logarithmic,
    )


def _convert(
    x: TensorVariable, source: Transform | None, to: Transform | None, inputs: list[TensorVariable]
) -> TensorVariable:
    natural = source.backward(x, *inputs) if source else x
    return to.forward(natural, *inputs) if to else natural
