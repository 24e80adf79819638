"""The graph of the density that a step samples, or that is integrated, in chosen coordinates."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad
from pytensor.gradient import NullTypeGradError
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable

from pymc_jm.density.effects import RandomEffects
from pymc_jm.density.factors import (
    Factor,
    checked_by_term,
    conditional_factors,
    summands,
    transform_jacobian,
)
from pymc_jm.density.graphs import Layout, Point, depends_on, join, merged, plain, substitute
from pymc_jm.density.scales import coordinates
from pymc_jm.density.state import GRADIENT, SUBJECT_DENSITY, SUBJECT_GRADIENT, SUBJECT_JACOBIAN
from pymc_jm.density.structure.loadings import find_loading
from pymc_jm.density.structure.products import find_products
from pymc_jm.errors import ModelError
from pymc_jm.linking.rewriting import simplified
from pymc_jm.ops.carry_kernels import Carry, Solve, SolveTransposed
from pymc_jm.ops.kernel import Gradient

MAX_LINEARISED = 200  # a larger variable of another step is left out of the approximation


@dataclass(frozen=True)
class Selection:
    """A likelihood to use in place of the conditional: it has no Jacobians but the effects' own.

    Its log-density weights each subject, and single factors can be switched off.
    """

    factors: list[Factor]
    held: list[TensorVariable]  # the value variables of the rest
    standardise: bool = True


@dataclass
class _Sums:
    """Graphs in the model's value variables, and in `u` where effects are carried."""

    sampled: TensorVariable  # log target + log Jacobian
    log_jacobian: TensorVariable
    subject_outputs: list[TensorVariable] = field(default_factory=list)


class TargetGraph:
    """Inputs and outputs for a function of (x, u, rest, approximation).

    x holds the step's own variables on its scale, u the carried effects, and rest every other
    variable that the conditional depends on.
    """

    def __init__(
        self,
        model: pm.Model,
        rvs: Sequence[TensorVariable],
        effects: RandomEffects | None,
        point: Point,
        *,
        scale: str,
        positive: bool,
        selection: Selection | None,
    ) -> None:
        self.effects, self._selection = effects, selection
        self.subject_indices: list[TensorVariable] = []
        # By source, and under None for the Jacobians. Blocks of subjects share what they have in common.
        self.shares: dict[Any, TensorVariable] = defaultdict(lambda: pytensor.shared(1.0))
        own = [model.rvs_to_values[rv] for rv in rvs]
        moving = own + (effects.values if effects else [])
        self.factors = selection.factors if selection else conditional_factors(model, moving)
        # Another variable's Jacobian counts too when its bounds are among the moving ones.
        jacobians = [
            Factor(rv, terms)
            for rv in model.free_RVs
            if rv not in rvs
            and (not selection or (effects and rv in effects.rvs))
            and (terms := transform_jacobian(model, rv)) is not None
            and depends_on(terms, moving)
        ]
        graphs = [factor.terms for factor in self.factors + jacobians]
        others = [
            v for v in model.value_vars if v not in moving and any(depends_on(g, [v]) for g in graphs)
        ]
        self.own, self.rest = Layout(own, point), Layout(selection.held if selection else others, point)
        self.x, self.rest_input = pt.dvector("x"), pt.dvector("rest")
        self.u = pt.dmatrix("u")
        # Each variable is an input of its own until the gradient is taken, which keeps that small.
        positions = {v: pt.tensor(dtype="float64", shape=point[v.name].shape) for v in own}
        self._pieces = dict(zip(positions.values(), self.own.split(self.x).values(), strict=True))
        scaled = [
            coordinates(model, rv, positions[value], scale, positive)
            for rv, value in zip(rvs, own, strict=True)
        ]
        self.is_logarithmic = self.own.repeat([c.is_logarithmic for c in scaled])
        self.located = [join(c.located for c in scaled)]
        scale_jacobian = (
            _total([] if selection else [c.log_jacobian for c in scaled]) * self.shares[None]
        )

        if effects:
            sums = self._carried_sums(model, effects, jacobians, point)
            self.inputs = [self.x, self.u, self.rest_input, *self.context]
        else:
            sums = _Sums(_total(graphs), _total([j.terms for j in jacobians]))
            self.inputs = [self.x, self.rest_input]
        outputs = [
            sums.sampled + scale_jacobian,
            sums.log_jacobian + scale_jacobian,
            join(own),
            *sums.subject_outputs,
        ]
        # Latest first, as a variable's bounds may be earlier variables.
        for value, c in zip(own[::-1], scaled[::-1], strict=True):
            outputs = substitute(outputs, {value: c.value})
        self._outputs = substitute(outputs, self.rest.split(self.rest_input))

    def _carried_sums(
        self, model: pm.Model, effects: RandomEffects, jacobians: list[Factor], point: Point
    ) -> _Sums:
        data = [f for f in self.factors if f.source not in effects.normal_rvs] + jacobians
        data = checked_by_term(model, data, effects.values, point)
        data = [Factor(f.source, t) for f in data for t in summands(f.terms, effects.values)]
        if self._selection:  # a subject's likelihood includes terms that its effects do not change
            data = [Factor(f.source, t) for f in data for t in summands(f.terms, model.value_vars)]
        values = {v: part.value for v, part in zip(effects.values, effects.parts, strict=True)}
        terms = merged(substitute([factor.terms for factor in data], values))
        own = [bool(self._selection) or depends_on(factor.terms, effects.values) for factor in data]
        self.subject_factors = [factor for factor, keep in zip(data, own, strict=True) if keep]
        subject_terms = [t for t, keep in zip(terms, own, strict=True) if keep]
        scale, spread, shifted = find_loading(model, effects, subject_terms, point)
        products = find_products(model, self.own.values, subject_terms, effects.z, point)
        # An SD of the effects matters less and less as it nears zero, so its log is a poor guide.
        is_sd = self.is_logarithmic & self.own.repeat(
            [depends_on(scale, [v]) or depends_on(spread, [v]) for v in self.own.values]
        )

        def loading(x: TensorVariable, like_z: TensorVariable) -> list[TensorVariable]:
            x = pt.switch(is_sd, pt.exp(is_sd * x), x)
            for value, product in products.items():
                x = x[self.own.slots[value.name][0]].set(product.ravel())
            return [x, scale, spread, *substitute([shifted], {effects.z: pt.zeros_like(like_z)})]

        # The approximation follows every continuous variable that the subjects' terms depend on.
        def linearised(layout: Layout, limit: float) -> np.ndarray:
            return layout.repeat([
                v.dtype.startswith("float")
                and point[v.name].size <= limit
                and any(depends_on(t, [v]) for t in subject_terms)
                for v in layout.values
            ])  # fmt: skip

        self.linearised = np.flatnonzero(
            np.r_[linearised(self.own, np.inf), linearised(self.rest, MAX_LINEARISED)]
        )
        anchor, followed = pt.dvector("anchor"), pt.lvector("followed")
        arrays = [pt.dvector("prior"), pt.fmatrix("slopes"), pt.dtensor3("curvature")]
        arrays += [pt.dmatrix("gradient"), pt.dmatrix("centre")]
        self.subject_indices = [pytensor.shared(np.zeros(0, np.int64)) for _ in subject_terms]
        self.context = [anchor, followed, *arrays]
        inputs = loading(self.x, self.u)
        z, log_det, root, mean, *_ = Carry()(*inputs, self.u, self.rest_input, anchor, followed, *arrays)

        # A normal prior is N(z | 0, I) / det(scale), and carrying has det(scale) in its Jacobian.
        prior = -0.5 * (effects.prior_precision[:, None] * effects.z**2).sum(0)
        log_scale = _total([p.log_scale for p in effects.parts if p.log_scale is not None])
        by_subject = pt.concatenate([prior, [0.0]])  # the last place is for terms of nobody
        weights, included = pt.dvector("weights"), pt.dvector("included")
        for k, (term, index) in enumerate(zip(subject_terms, self.subject_indices, strict=True)):
            by_subject = by_subject[index].inc(term.ravel() * (included[k] if self._selection else 1))
        effect_jacobian = pt.zeros_like(prior)
        for jacobian in jacobians:
            if jacobian.source in effects.rvs:
                effect_jacobian += pt.atleast_2d(jacobian.terms.T).sum(0)
        outputs = [
            _total([t.sum() * self.shares[f.source] for f, t in zip(data, terms, strict=True)])
            + prior.sum()
            + log_det[0],
            _total([j.terms for j in jacobians]) * self.shares[None] + log_scale + log_det[0],
            by_subject,
            effect_jacobian,
            root,
            mean,
            *inputs,
            *effects.values,
        ]
        if self._selection:
            self.context += [included, weights]
            outputs[0] = (weights * by_subject).sum() + weights[-1] * log_det[0]
            outputs += map(plain, model.replace_rvs_by_values(effects.rvs))
        outputs = substitute(substitute(outputs, values), {effects.z: z})

        z = pt.concatenate([part.z for part in effects.parts]).astype("float64")
        self.located += [z, *loading(self.located[0], z)]
        return _Sums(outputs[0], outputs[1], outputs[2:])

    def outputs(self, with_gradients: bool) -> tuple[list[TensorVariable], list[TensorVariable]]:
        """A `State`'s, and those that locate PyMC's point."""
        graphs = rewrite_pregrad(self._outputs + self.located)
        graphs[GRADIENT:GRADIENT] = self._gradients(graphs[0]) if with_gradients else []
        graphs = simplified(substitute(graphs, self._pieces))
        return graphs[: -len(self.located)], graphs[-len(self.located) :]

    def with_carry_held(
        self, outputs: list[TensorVariable]
    ) -> tuple[list[TensorVariable], list[TensorVariable]]:
        """The inputs, with the carry's root and mean, and then the subjects' terms in those."""
        root, mean = pt.dtensor3("root"), pt.dmatrix("mean")
        terms = [outputs[place] for place in (SUBJECT_DENSITY, SUBJECT_GRADIENT, SUBJECT_JACOBIAN)]
        gradients = [node for node in toposort(terms) if node.op == Gradient(Carry())]
        solved = {node.outputs[-1]: Solve()(root, node.inputs[0]) for node in gradients}
        terms = substitute(terms, solved)
        z = SolveTransposed()(root, mean + self.u)
        carried = {node.outputs[0]: z for node in toposort(terms) if node.op == Carry()}
        return [*self.inputs, root, mean], substitute(terms, carried)

    def _gradients(self, density: TensorVariable) -> list[TensorVariable]:
        """With respect to x and, where effects are carried, u."""
        wrt = [*self._pieces, *([self.x, self.u] if self.effects else [])]
        try:
            bars = pt.grad(density, wrt, disconnected_inputs="ignore")
        except (NullTypeGradError, NotImplementedError) as error:
            raise ModelError(
                "The model has no gradient, which the default proposal and the carry need. Use "
                "`proposal=jm.proposals.RandomWalk()` without `carry`."
            ) from error
        return [join(bars[:-2]) + bars[-2], bars[-1]] if self.effects else [join(bars)]


def _total(graphs: Sequence[TensorVariable]) -> TensorVariable:
    return sum((graph.sum() for graph in graphs), pt.constant(0.0, dtype="float64"))
