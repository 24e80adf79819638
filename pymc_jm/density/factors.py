"""The factors of a model's density, and the conditional of some of its variables."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All, Dot, Sum

from pymc_jm.density.graphs import Point, depends_on, plain, point_function
from pymc_jm.errors import ModelError


@dataclass(frozen=True)
class Factor:
    """An array of log-density terms, as a graph of value variables, without any Jacobian."""

    source: TensorVariable  # the random variable or potential that it comes from
    terms: TensorVariable


def factors_of(model: pm.Model, sources: Sequence[TensorVariable]) -> list[Factor]:
    """The log-densities of random variables. Any other graph, such as a potential, is its own."""
    rvs = [source for source in sources if source in model.basic_RVs]
    others = [source for source in sources if source not in rvs]
    graphs = model.logp(rvs, jacobian=False, sum=False) + model.replace_rvs_by_values(others)
    return [Factor(source, plain(graph)) for source, graph in zip(rvs + others, graphs, strict=True)]


def conditional_factors(model: pm.Model, values: Sequence[TensorVariable]) -> list[Factor]:
    """Every prior, likelihood and potential that depends on one of the value variables."""
    factors = factors_of(model, model.basic_RVs + model.potentials)
    return [factor for factor in factors if depends_on(factor.terms, values)]


def transform_inputs(model: pm.Model, rv: TensorVariable) -> list[TensorVariable]:
    """What PyMC hands to a variable's transform, such as its bounds, in value variables."""
    return model.replace_rvs_by_values(list(rv.owner.inputs))


def transform_jacobian(model: pm.Model, rv: TensorVariable) -> TensorVariable | None:
    """The log-Jacobian terms of PyMC's own transform of a variable, if it has one."""
    transform = model.rvs_to_transforms[rv]
    if transform is None:
        return None
    return plain(transform.log_jac_det(model.rvs_to_values[rv], *transform_inputs(model, rv)))


def summands(graph: TensorVariable, effects: Sequence[TensorVariable]) -> Iterator[TensorVariable]:
    """Arrays whose elements add up to the sum of `graph`, with its outer sums undone."""
    node = graph.owner
    if node is None or not depends_on(graph, effects):
        yield graph
        return
    op, inputs = node.op, node.inputs
    scalar_op = op.scalar_op if isinstance(op, Elemwise) and graph.ndim == 0 else None
    varying = [x for x in inputs if depends_on(x, effects)]
    if isinstance(op, Sum | DimShuffle | ViewOp) or isinstance(scalar_op, ps.Identity | ps.Add):
        for x in inputs:
            yield from summands(x, effects)
    elif isinstance(scalar_op, ps.Sub):
        yield from summands(inputs[0], effects)
        yield from summands(-inputs[1], effects)
    elif len(varying) == 1 and (
        isinstance(scalar_op, ps.Mul | ps.Neg)
        or (isinstance(scalar_op, ps.TrueDiv) and varying[0] is inputs[0])
    ):
        for part in summands(varying[0], effects):
            yield op(*(part if x is varying[0] else x for x in inputs))
    elif isinstance(op, Dot) and inputs[0].broadcastable[0] and inputs[1].broadcastable[1]:
        yield inputs[0][0] * inputs[1][:, 0]
    else:
        yield graph


def checked_by_term(
    model: pm.Model, factors: Sequence[Factor], effects: Sequence[TensorVariable], point: Point
) -> list[Factor]:
    """The same factors, in which a subject's invalid parameter spoils that subject's terms alone.

    PyMC makes all of a distribution's terms -inf if one SD is negative or NaN. One subject's wild
    candidate would then have every subject's rejected.
    """

    @node_rewriter([CheckParameterValue])
    def by_term(_: FunctionGraph, node: Apply) -> list[TensorVariable] | None:
        terms, is_valid = node.inputs
        if not (node.op.can_be_replaced_by_ninf and depends_on(is_valid, effects)):
            return None
        for condition in _conditions(is_valid):
            own = condition.all(axis=tuple(range(terms.ndim, condition.ndim)))
            sizes, goal = point_function(model, [own.shape, terms.shape])(point)
            fits = len(sizes) == len(goal) and ((sizes == goal) | (sizes == 1)).all()
            is_own = fits and depends_on(own, effects)
            terms = pt.switch(own if is_own else condition.all(), terms, -np.inf)
        return [terms.astype(node.out.dtype)]

    graphs = FunctionGraph(outputs=[factor.terms for factor in factors], copy_inputs=False)
    dfs_rewriter(by_term).rewrite(graphs)
    return [Factor(factor.source, terms) for factor, terms in zip(factors, graphs.outputs, strict=True)]


def _conditions(is_valid: TensorVariable) -> Iterator[TensorVariable]:
    """The arrays whose elements must all be true."""
    if is_valid.owner and isinstance(is_valid.owner.op, All | MakeVector | ScalarFromTensor):
        for part in is_valid.owner.inputs:
            yield from _conditions(part)
    else:
        yield is_valid


def refuse_nonfinite(model: pm.Model, factors: Sequence[Factor], point: Point) -> None:
    """Raise an error that names the factors that are NaN or infinite at the point, if any."""
    values = point_function(model, [factor.terms for factor in factors])(point)
    names = [f.source.name for f, v in zip(factors, values, strict=True) if not np.isfinite(v).all()]
    if names:
        raise ModelError(
            f"The log-density of {', '.join(map(repr, dict.fromkeys(names)))} is not finite at the "
            "starting point. Check the data for missing or impossible values, or pass `initvals` "
            "inside the support; `model.debug()` shows the elements at fault."
        )
