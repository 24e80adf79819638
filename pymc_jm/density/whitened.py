"""A multivariate normal prior whose variable is sampled in well-scaled coordinates."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import _default_transform
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable


def _times(matrix: TensorVariable, vector: TensorVariable) -> TensorVariable:
    return (matrix * vector[..., None, :]).sum(-1)


class WhitenedNormalRV(RandomVariable):
    name = "whitened_normal"
    signature = "(n),(n,n),(n),(n,n),(n)->(n)"
    dtype = "floatX"
    _print_name = ("WhitenedNormal", "\\operatorname{WhitenedNormal}")

    @classmethod
    def rng_fn(cls, rng: np.random.Generator, *arguments: Any) -> np.ndarray:
        mean, contrasts, sd, _, _, size = arguments
        shape = np.broadcast_shapes(mean.shape, sd.shape) if size is None else (*size, mean.shape[-1])
        return mean + np.linalg.solve(contrasts, (sd * rng.standard_normal(shape))[..., None])[..., 0]


class WhitenedNormal(pm.Continuous):
    """`contrasts @ (x - mean)` are independent N(0, sd^2). PyMC stores v: x = mean + axes @ (unit v).

    So x stays on the user's scale, while samplers see coordinates of similar size and little
    correlation. Both matrices must have a determinant of 1 or -1; see `unimodular`.
    """

    rv_op = WhitenedNormalRV()

    @classmethod
    def dist(cls, mean: Any, contrasts: Any, sd: Any, axes: Any, unit: Any, **kwargs: Any) -> Any:
        return super().dist([mean, contrasts, sd, axes, unit], **kwargs)

    def support_point(rv: TensorVariable, size: Any, mean: TensorVariable, *_: Any) -> TensorVariable:
        return pt.broadcast_to(mean, rv.shape)

    def logp(value: TensorVariable, *parameters: TensorVariable) -> TensorVariable:
        mean, contrasts, sd, _, _ = parameters
        return pm.logp(pm.Normal.dist(0, sd), _times(contrasts, value - mean)).sum(-1)


class Whitening(Transform):
    name = "whitened"
    ndim_supp = 1

    def backward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        mean, _, _, axes, unit = inputs[2:]
        return mean + _times(axes, unit * value)

    def forward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        mean, _, _, axes, unit = inputs[2:]
        return pt.specify_shape(_times(pt.linalg.inv(axes), value - mean) / unit, value.type.shape)

    def log_jac_det(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return (pt.log(inputs[-1]) + pt.zeros_like(value)).sum(-1)


@_default_transform.register(WhitenedNormalRV)
def _whitening(op: WhitenedNormalRV, rv: TensorVariable) -> Transform:
    return Whitening()


def unimodular(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Matrices divided by the number that makes their determinant 1 or -1, and that number."""
    factor = np.exp(np.linalg.slogdet(matrix)[1] / matrix.shape[-1])[..., None]
    return matrix / factor[..., None], factor
