"""Population parameters, and their priors: a submodel's default, or the user's replacement."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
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

PART = "_part_"  # in the names of the variables from which a parameter with priors by label is made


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
    """Numbers that others can replace in the same graph.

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


def _whitening(name: str, root: np.ndarray, sd: float) -> list[TensorVariable]:
    """The arguments of `WhitenedNormal`, after the mean, for root @ N(0, sd^2 I)."""
    axes, factor = unimodular(root)
    unit = np.repeat(factor, len(root))
    arrays = {"contrasts": np.linalg.inv(axes), "spread": sd * unit, "axes": axes, "unit": unit}
    return [hyperparameter(f"{name}_{field}", array) for field, array in arrays.items()]


class Priors:
    """Adds each population parameter to the model in context, and keeps a record of its prior.

    `chosen` is what a stored result holds of `choices`, which fix the prior of the random effects.
    """

    def __init__(self, given: Mapping[str, Any], chosen: Mapping[str, Any]) -> None:
        check_kind("priors", given, Mapping, "{'death_alpha': pm.Normal.dist(0, 1)}")
        self.given = {name: prior for name, prior in given.items() if not isinstance(prior, Mapping)}
        self.by_label = {name: dict(own) for name, own in given.items() if name not in self.given}
        self._unused = set(self.by_label)
        self.choices = dict(chosen)
        self.text: dict[str, str] = {}
        self.details: dict[str, str] = {}  # for people alone
        self.numbers: dict[str, Any] = {}  # what the text leaves out, to tell two models apart
        for name, prior in self.given.items():
            check_distribution(name, prior)
        for name, own in self.by_label.items():
            for label, prior in own.items():
                check_distribution(f"{name}[{label}]", prior)

    def is_given(self, name: str) -> bool:
        """Whether the user has replaced the default, for any element."""
        return name in self.given or bool(self.by_label.get(name))

    def refuse_unused(self) -> None:
        for name in self.given:
            if (whole := str(name).partition("[")[0]) != name and whole in self.text:
                label = name[len(whole) + 1 : -1]
                raise FormulaError(f"For one element's prior, write {{{whole!r}: {{{label!r}: ...}}}}.")
            check_choice("prior name", name, self.text)
        for name in sorted(self._unused, key=str):
            check_choice("prior name", name, self.text)
            raise FormulaError(
                f"The prior of {name!r} cannot be given by label. Give one for all of it."
            )

    def record(self, name: str, prior: TensorVariable) -> None:
        self.text[name] = str_for_dist(prior)
        constants = [c.data for c in ancestors([prior]) if isinstance(c, Constant)]
        self.numbers[name] = [c for c in constants if isinstance(c, np.ndarray)]

    def add(self, parameter: Parameter, text: str, default: Callable, *arguments: Any) -> TensorVariable:
        """The default is a PyMC distribution with these arguments, which `text` describes."""
        if parameter.name in self.given:
            return self.add_dist(parameter, self.given[parameter.name])
        self.text[parameter.name] = text
        if default is WhitenedNormal or not (labelled := self._add_labelled(parameter)):
            return parameter.random(default, *arguments)

        def of_others(others: Parameter, kept: np.ndarray) -> TensorVariable:
            return others.random(
                default, *(pt.broadcast_to(x, parameter.shape)[kept] for x in arguments)
            )

        return self._assembled(parameter, labelled, of_others)

    def _add_labelled(self, parameter: Parameter) -> dict[int, TensorVariable]:
        """A variable for each element that has a prior of its own, by the element's position."""
        name = parameter.name
        if name not in self.by_label or len(parameter.shape) != 1:
            return {}
        self._unused.discard(name)
        labels = list(map(str, parameter.labels))
        found = {}
        for label, prior in self.by_label[name].items():
            check_choice(f"label in the prior of {name!r}:", label, labels)
            # A label may hold "/", which netCDF allows in no name.
            element = Parameter(f"{name}{PART}{labels.index(label)}", positive=parameter.positive)
            self.given[element.name] = prior
            found[labels.index(label)] = self.add_dist(element, prior)
            self.details[element.name] = f", which is {name}[{label}]"
        return dict(sorted(found.items()))

    def _assembled(self, parameter: Parameter, labelled: Mapping[int, Any], of_others: Callable) -> Any:
        """`of_others` adds the elements that keep the default, from their `Parameter` and positions."""
        kept = np.setdiff1d(range(parameter.size), list(labelled))
        parts = [pt.stack(list(labelled.values()))]
        if len(kept):
            name, labels = f"{parameter.name}{PART}others", [parameter.labels[k] for k in kept]
            parts.append(of_others(Parameter(name, {f"{name}_label": labels}), kept))
        whole = pt.concatenate(parts)[np.argsort([*labelled, *kept])]
        self.details[parameter.name] = ", for elements without a prior of their own"
        return parameter.deterministic(pt.specify_shape(whole, parameter.shape))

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
        if not self.by_label.get(name):
            return self.add(parameter, text, WhitenedNormal, mean, *_whitening(name, root, sd))
        self.text[name] = text
        labelled = self._add_labelled(parameter)

        def of_others(others: Parameter, kept: np.ndarray) -> TensorVariable:
            # The default given the labelled elements, which keeps an intercept's prior in its place.
            own = list(labelled)
            lower = np.linalg.qr(root[[*own, *kept]].T, mode="r").T
            count = len(own)
            slopes = lower[count:, :count] @ np.linalg.inv(lower[:count, :count])
            moved = pt.stack(list(labelled.values())) - mean[own]
            centre = mean[kept] + (hyperparameter(f"{others.name}_slopes", slopes) * moved).sum(-1)
            return others.random(WhitenedNormal, centre, *_whitening(name, lower[count:, count:], sd))

        return self._assembled(parameter, labelled, of_others)

    def half_normal(self, parameter: Parameter, scale: Any, kind: Any = pm.HalfNormal) -> TensorVariable:
        sigma = hyperparameter(f"{parameter.name}_scale", scale)
        return self.add(parameter, f"HalfNormal({listed(scale)})", kind, sigma)
