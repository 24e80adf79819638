"""Normal priors whose variables are sampled in well-scaled coordinates."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numba import njit
from pymc.distributions.transforms import _default_transform
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable

from pymc_jm.ops.kernel import JIT, Kernel, Shapes, Variables

type Array = np.ndarray


@njit(**JIT)
def coloured(v: Array, mean: Array, unit: Array, axes: Array) -> Array:
    """mean + axes @ (unit v). Here and below, vectors and square matrices may be stacked blocks."""
    x, size = mean.copy(), axes.shape[1]
    for j in range(len(x)):
        first = j - j % size
        for k in range(size):
            x[j] += axes[j, k] * unit[first + k] * v[first + k]
    return x


@njit(**JIT)
def coloured_gradient(bar: Array, v: Array, mean: Array, unit: Array, axes: Array) -> tuple[Array, ...]:
    v_bar, unit_bar, size = np.zeros(len(v)), np.zeros(len(v)), axes.shape[1]
    for j in range(len(v)):
        first = j - j % size
        for k in range(size):
            v_bar[first + k] += bar[j] * axes[j, k] * unit[first + k]
            unit_bar[first + k] += bar[j] * axes[j, k] * v[first + k]
    return v_bar, bar.copy(), unit_bar


@njit(**JIT)
def contrast_density(x: Array, mean: Array, sd: Array, contrasts: Array) -> tuple[Array, Array]:
    """Each contrast's normal log-density, and its z-score."""
    density, z, size = np.empty(len(x)), np.zeros(len(x)), contrasts.shape[1]
    for j in range(len(x)):
        first = j - j % size
        for k in range(size):
            z[j] += contrasts[j, k] * (x[first + k] - mean[first + k]) / sd[j]
        density[j] = -(z[j] ** 2) / 2 - np.log(sd[j] * np.sqrt(2 * np.pi))
    return density, z


@njit(**JIT)
def contrast_gradient(
    bar: Array, x: Array, mean: Array, sd: Array, contrasts: Array, z: Array
) -> tuple[Array, ...]:
    x_bar, mean_bar, sd_bar = np.zeros(len(x)), np.zeros(len(x)), np.empty(len(x))
    size = contrasts.shape[1]
    for j in range(len(x)):
        first, weight = j - j % size, bar[j] / sd[j]
        sd_bar[j] = weight * (z[j] ** 2 - 1)
        for k in range(size):
            x_bar[first + k] -= weight * z[j] * contrasts[j, k]
            mean_bar[first + k] += weight * z[j] * contrasts[j, k]
    return x_bar, mean_bar, sd_bar


class Coloured(Kernel):
    function, gradient = staticmethod(coloured), staticmethod(coloured_gradient)
    differentiable = 3, 1

    def shapes(self, v: Any, *_: Any) -> Shapes:
        return [v.type.shape]


class ContrastDensity(Kernel):
    function, gradient = staticmethod(contrast_density), staticmethod(contrast_gradient)
    differentiable = 3, 1

    def shapes(self, x: Any, *_: Any) -> Shapes:
        return [x.type.shape] * 2

    def context(self, inputs: Variables, outputs: Variables) -> Variables:
        return [inputs[3], outputs[1]]


def _by_block(kernel: Kernel, value: Any, mean: Any, scale: Any, matrix: Any) -> TensorVariable:
    value = pt.as_tensor(value)
    if value.ndim == 1:
        return kernel.apply(value, mean, scale, matrix)
    size = matrix.type.shape[-1]
    vectors = [pt.broadcast_to(x, value.shape).ravel() for x in (value, mean, scale)]
    stacked = pt.broadcast_to(matrix, (*value.shape, size)).reshape((-1, size))
    flat = kernel.apply(*vectors, stacked)
    return pt.specify_shape(flat.reshape(value.shape), value.type.shape)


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
        return _by_block(ContrastDensity(), value, mean, sd, contrasts).sum(-1)


class Whitening(Transform):
    name = "whitened"
    ndim_supp = 1

    def backward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        mean, _, _, axes, unit = inputs[2:]
        return _by_block(Coloured(), value, mean, unit, axes)

    def forward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        mean, _, _, axes, unit = inputs[2:]
        scaled = (pt.linalg.inv(axes) * (value - mean)[..., None, :]).sum(-1)
        return pt.specify_shape(scaled / unit, value.type.shape)

    def log_jac_det(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return (pt.log(inputs[-1]) + pt.zeros_like(value)).sum(-1)


class PartlyCentredNormalRV(RandomVariable):
    name = "partly_centred_normal"
    signature = "(),()->()"
    dtype = "floatX"
    _print_name = ("Normal", "\\operatorname{Normal}")

    @classmethod
    def rng_fn(cls, rng: np.random.Generator, sd: Array, information: Array, size: Any) -> Array:
        return rng.normal(0, np.broadcast_arrays(sd, information)[0], size)


class PartlyCentredNormal(pm.Continuous):
    """N(0, sd^2) with a free SD, which PyMC stores in units of its rough posterior SD.

    That is non-centred where the `information` in the data is small, and centred where it is large.
    """

    rv_op = PartlyCentredNormalRV()

    @classmethod
    def dist(cls, sd: Any, information: Any, **kwargs: Any) -> Any:
        return super().dist([sd, information], **kwargs)

    def support_point(rv: TensorVariable, *_: Any) -> TensorVariable:
        return pt.zeros(rv.shape)

    def logp(value: TensorVariable, sd: TensorVariable, information: TensorVariable) -> TensorVariable:
        return pm.logp(pm.Normal.dist(0, sd), value)


class PartlyCentring(Whitening):
    ndim_supp = 0

    def _unit(self, inputs: Variables) -> TensorVariable:
        sd, information = inputs[2:]
        return sd / pt.sqrt(1 + information * sd**2)

    def backward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return value * self._unit(inputs)

    def forward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return value / self._unit(inputs)

    def log_jac_det(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return pt.log(self._unit(inputs))


_default_transform.register(WhitenedNormalRV, lambda op, rv: Whitening())
_default_transform.register(PartlyCentredNormalRV, lambda op, rv: PartlyCentring())


def unimodular(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Matrices divided by the number that makes their determinant 1 or -1, and that number."""
    factor = np.exp(np.linalg.slogdet(matrix)[1] / matrix.shape[-1])[..., None]
    return matrix / factor[..., None], factor
