"""Parameters that reach the subjects only as a product, such as an SD times centres' standard effects.

The carry is linear in what it follows, so it follows the product. A poor reading costs only speed.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape

from pymc_jm.density.graphs import Point, depends_on, point_function


def find_products(
    model: pm.Model,
    values: Sequence[TensorVariable],
    terms: Sequence[TensorVariable],
    z: TensorVariable,
    point: Point,
) -> dict[TensorVariable, TensorVariable]:
    """For those of the values that have one, the last product of their own size."""
    users = defaultdict(list)
    for node in toposort(terms):
        for variable in [] if isinstance(node.op, Shape) else node.inputs:
            users[variable].append(node)
    candidates = [
        (value, product)
        for value in values
        if point[value.name].size > 1 and model.rvs_to_transforms[model.values_to_rvs[value]] is None
        for product in _products(value, users, z, model.value_vars)
    ]
    if not candidates:
        return {}
    sizes = point_function(model, [product.size for _, product in candidates])(point)
    pairs = zip(candidates, sizes, strict=True)
    return {value: product for (value, product), size in pairs if size == point[value.name].size}


def _products(
    value: TensorVariable,
    users: Mapping[TensorVariable, list[Apply]],
    z: TensorVariable,
    parameters: Sequence[TensorVariable],
) -> Iterator[TensorVariable]:
    """Along the value's only path, until it meets the effects or is added to another parameter."""
    variable = product = value
    while len(users[variable]) == 1:
        (node,) = users[variable]
        factors = [x for x in node.inputs if x is not variable and depends_on(x, parameters)]
        operation = getattr(node.op, "scalar_op", getattr(node.op, "core_op", node.op))
        variable = node.outputs[0]
        if depends_on(variable, [z]) or (factors and not isinstance(operation, ps.Mul | Dot)):
            return
        if factors:
            are_numbers = all(all(factor.broadcastable) for factor in factors)
            product = pt.mul(product, *map(pt.squeeze, factors)) if are_numbers else variable
            yield product
