"""Population parameters, and their priors: a submodel's default, or the user's replacement."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
from pymc.distributions.shape_utils import change_dist_size
from pymc.logprob.abstract import MeasurableOp
from pymc.printing import str_for_dist
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from pymc_jm.errors import FormulaError
from pymc_jm.formulas.options import check_choice, check_kind
from pymc_jm.ops.whitened import PartlyCentredNormal, WhitenedNormal, unimodular

type Coords = Mapping[str, Any]
type Named = Mapping[str, Any]  # arrays or graphs, by name


class Parameter(NamedTuple):
    """A variable of the posterior, with the labels along each of its dims.

    `row` names an element in a summary, with {} for its label. A `positive` one is never below 0.
    """

    name: str
    coords: Coords = {}  # noqa: RUF012
    row: str = "{}"
    positive: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.coords.values()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def labels(self) -> list[Any]:
        """Along its first dim."""
        return list(next(iter(self.coords.values())))

    def added_dims(self) -> tuple[str, ...]:
        model = pm.modelcontext(None)
        model.add_coords({dim: list(x) for dim, x in self.coords.items() if dim not in model.coords})
        return tuple(self.coords)

    def random(self, distribution: Callable, *arguments: Any) -> TensorVariable:
        return distribution(self.name, *arguments, dims=self.added_dims(), shape=self.shape)

    def deterministic(self, value: TensorVariable) -> TensorVariable:
        return pm.Deterministic(self.name, value, dims=self.added_dims())


def data(name: str, value: Any) -> TensorVariable:
    """Numbers that compiled code reads at run time, so that new data need no compiling.

    Unlike `pm.Data`, they are not copied into every result.
    """
    return pytensor.shared(np.array(value, order="C"), name=name)


def shared(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, TensorVariable]:
    return {field: data(f"{prefix}_{field}", array) for field, array in arrays.items()}


def hyperparameter(name: str, value: Any) -> TensorVariable:
    """As `data`, with a static shape."""
    return pytensor.shared(np.array(value, float, order="C"), name=name, shape=np.shape(value))


def partly_centred(name: str, sd: TensorVariable, information: Any, **shape: Any) -> TensorVariable:
    """N(0, sd^2), of which the data hold about this much `information`."""
    return PartlyCentredNormal(name, sd, hyperparameter(f"{name}_information", information), **shape)


def check_distribution(name: str, prior: Any) -> None:
    if not isinstance(getattr(getattr(prior, "owner", None), "op", None), MeasurableOp) or prior.name:
        raise FormulaError(f"The prior of {name!r} must be like `pm.Normal.dist(0, 1)`.")


def allows(prior: TensorVariable, value: float) -> bool:
    return bool(np.isfinite(pm.logp(prior, value).eval(mode="FAST_COMPILE")).any())


def listed(values: Any) -> str:
    text = ", ".join(f"{value:.3g}" for value in np.atleast_1d(values))
    return f"[{text}]" if np.ndim(values) else text


class Priors:
    """Adds each population parameter to the model in context, and keeps a record of its prior.

    `chosen` is what a stored result holds of `choices`, which fix the prior of the random effects.
    """

    def __init__(self, given: Mapping[str, Any], chosen: Mapping[str, Any]) -> None:
        check_kind("priors", given, Mapping, "{'death_alpha': pm.Normal.dist(0, 1)}")
        self.given = dict(given)
        self.choices = dict(chosen)
        self.text: dict[str, str] = {}
        self.details: dict[str, str] = {}  # for people alone
        self.numbers: dict[str, Any] = {}  # what the text leaves out, to tell two models apart
        for name, prior in self.given.items():
            check_distribution(name, prior)

    def refuse_unused(self) -> None:
        for name in self.given:
            check_choice("prior name", name, self.text)

    def record(self, name: str, prior: TensorVariable) -> None:
        self.text[name] = str_for_dist(prior)
        constants = [c.data for c in ancestors([prior]) if isinstance(c, Constant)]
        self.numbers[name] = [c for c in constants if isinstance(c, np.ndarray)]

    def add(self, parameter: Parameter, text: str, default: Callable, *arguments: Any) -> TensorVariable:
        """The default is a PyMC distribution with these arguments, which `text` describes."""
        if parameter.name in self.given:
            return self.add_dist(parameter, self.given[parameter.name])
        self.text[parameter.name] = text
        return parameter.random(default, *arguments)

    def add_dist(self, parameter: Parameter, default: TensorVariable) -> TensorVariable:
        """The default is like `pm.Normal.dist(0, 1)`."""
        name, shape = parameter.name, parameter.shape
        prior = self.given.get(name, default)
        self.record(name, prior)
        own_shape = tuple(prior.shape.eval(mode="FAST_COMPILE").tolist())
        if prior.dtype != "float64" or own_shape != shape[len(shape) - len(own_shape) :]:
            labels = list(map(list, parameter.coords.values()))
            raise FormulaError(
                f"The prior of {name!r} must be continuous: scalar, or shape {shape} for {labels}."
            )
        if parameter.positive and name in self.given and allows(prior, -1e-9):
            raise FormulaError(f"{name!r} is positive, so its prior must be, as pm.HalfNormal is.")
        resized = change_dist_size(prior, shape[: len(shape) - prior.owner.op.ndim_supp])
        return pm.modelcontext(None).register_rv(resized, name, dims=parameter.added_dims())

    def normal(self, parameter: Parameter, text: str, mean: Any, root: np.ndarray, sd: float) -> Any:
        """The default is mean + root @ N(0, sd^2 I)."""
        name = parameter.name
        if name not in self.given:
            self.numbers[name] = root @ root.T
            self.details[name] = f", which makes the SDs {listed(sd * np.linalg.norm(root, axis=1))}"
        axes, factor = unimodular(root)
        unit = np.repeat(factor, len(root))
        arrays = {"contrasts": np.linalg.inv(axes), "spread": sd * unit, "axes": axes, "unit": unit}
        arguments = [hyperparameter(f"{name}_{field}", array) for field, array in arrays.items()]
        return self.add(parameter, text, WhitenedNormal, mean, *arguments)

    def half_normal(self, parameter: Parameter, scale: Any, kind: Any = pm.HalfNormal) -> TensorVariable:
        sigma = hyperparameter(f"{parameter.name}_scale", scale)
        return self.add(parameter, f"HalfNormal({listed(scale)})", kind, sigma)
