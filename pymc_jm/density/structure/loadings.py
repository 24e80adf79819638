"""How standardised effects are scaled and shifted before they meet the data.

A centred model does that in its prior, a non-centred one in its linear predictor. Reading
it from the graph lets one approximation serve both. A poor reading costs speed, never correctness.
"""

from collections.abc import Sequence
from typing import NamedTuple

import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import Join
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape, SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from pymc_jm.density.effects import RandomEffects
from pymc_jm.density.graphs import Point, depends_on, point_function


class Image(NamedTuple):
    """The linear part of a variable that is an affine function of each subject's z."""

    loading: TensorVariable  # the variable, less constants, for subjects whose z are unit vectors
    axis: int  # its subject axis
    spread: TensorVariable | None = None  # a multiplier that differs by subject, such as an arm's SD


def find_loading(
    model: pm.Model, effects: RandomEffects, terms: Sequence[TensorVariable], point: Point
) -> tuple[TensorVariable, TensorVariable, TensorVariable]:
    """A square S, a diagonal r, and the latest d = m + r S z through which `terms` see z.

    r has a column for each subject, or none if all subjects are scaled alike. So has d, or none if no
    parameter shifts it.
    """
    images = {effects.z: Image(pt.eye(effects.width, dtype="float64"), 1)}
    varying, cut = {effects.z}, set()
    for node in toposort(terms):
        parents = varying.intersection(node.inputs)
        if not parents or isinstance(node.op, Shape):
            continue
        varying.update(node.outputs)
        image = _image(node, images, model.value_vars) if parents <= images.keys() else None
        if image is None:
            cut |= parents & images.keys()
        else:
            images[node.out] = image
    cut |= images.keys() & set(terms)

    sizes = point_function(model, [image.loading.size for image in images.values()])(point)
    size = dict(zip(images, sizes, strict=True))
    lineage: dict[TensorVariable, set] = {effects.z: set()}
    for variable in list(images)[1:]:
        parents = images.keys() & set(variable.owner.inputs)
        lineage[variable] = parents.union(*(lineage[parent] for parent in parents))

    # Step back, redundant variables first, until the cut is as wide as z.
    while cut and sum(size[variable] for variable in cut) != effects.width**2:
        ordered = [variable for variable in images if variable in cut]
        latest = ([variable for variable in ordered if lineage[variable] & cut] or ordered)[-1]
        cut.remove(latest)
        if latest is not effects.z:
            cut |= images.keys() & set(latest.owner.inputs)
    chosen = {variable: image for variable, image in images.items() if variable in (cut or {effects.z})}
    rows = [_rows(image.loading, image.axis) for image in chosen.values()]
    scale = pt.concatenate(rows).astype("float64")
    spread = shifted = pt.zeros((effects.width, 0), dtype="float64")
    if counts := [
        image.spread.shape[image.axis] for image in chosen.values() if image.spread is not None
    ]:
        spread = pt.concatenate([_spread_rows(image, counts[0]) for image in chosen.values()])
    steps = [x.owner for x in set(chosen).union(*(lineage[x] for x in chosen)) - {effects.z}]
    sums = [node for node in steps if isinstance(getattr(node.op, "scalar_op", None), ps.Add | ps.Sub)]
    if any(depends_on(x, model.value_vars) for node in sums for x in node.inputs if x not in images):
        shifted = pt.concatenate([_rows(variable, image.axis) for variable, image in chosen.items()])
    return scale, spread, shifted.astype("float64")


def _rows(variable: TensorVariable, axis: int) -> TensorVariable:
    """As a matrix with subjects last."""
    moved = pt.moveaxis(variable, axis, -1)
    return moved if moved.ndim == 2 else moved.reshape((-1, moved.shape[-1]))


def _spread_rows(image: Image, subjects: TensorVariable) -> TensorVariable:
    """One row for each row of S."""
    ones = pt.ones((*pt.moveaxis(image.loading, image.axis, -1).shape[:-1], subjects), dtype="float64")
    spread = 1 if image.spread is None else pt.moveaxis(image.spread, image.axis, -1)
    return (ones * spread).reshape((-1, subjects))


def _image(
    node: Apply, images: dict[TensorVariable, Image], parameters: Sequence[TensorVariable]
) -> Image | None:
    """The image of a node's output, or None if it has none."""
    known = [x for x in node.inputs if x in images]
    others = [x for x in node.inputs if x not in images]
    loading, axis, spread = images[known[0]]
    is_product = isinstance(node.op, Elemwise) and isinstance(node.op.scalar_op, ps.Mul)
    if is_product and len(known) == 1 and not all(x.broadcastable[axis] for x in others):
        factor = pt.mul(*others) if len(others) > 1 else others[0]
        # A covariate is data, which may be zero. Only a parameter's change needs following.
        if spread is None and known[0].broadcastable == node.out.broadcastable:
            return Image(loading, axis, factor) if depends_on(factor, parameters) else None
        return None
    image = _common_image(node, images)
    if image is None or all(images[x].spread is None for x in known):
        return image
    if len(known) > 1 or spread is None:
        return None
    if isinstance(node.op, Subtensor):
        shape = [spread.shape[k] if k == axis else loading.shape[k] for k in range(loading.ndim)]
        return image._replace(spread=node.op(pt.broadcast_to(spread, shape), *node.inputs[1:]))
    if isinstance(node.op, DimShuffle):
        return image._replace(spread=node.op(spread))
    keeps_places = isinstance(node.op, Elemwise | SpecifyShape | ViewOp)
    return image._replace(spread=spread) if keeps_places else None


def _common_image(node: Apply, images: dict[TensorVariable, Image]) -> Image | None:
    """The loading of a node's output, or None if the node does not treat all subjects alike."""
    op, inputs = node.op, node.inputs
    known = [x for x in inputs if x in images]
    loading, axis, _ = images[known[0]]
    if len(node.outputs) > 1 or any(images[x].axis != axis for x in known):
        return None
    operands = [images[x].loading if x in images else x for x in inputs]
    first_only = known == inputs[:1]
    if isinstance(op, SpecifyShape | ViewOp):
        return Image(loading, axis)
    if isinstance(op, DimShuffle) and axis in op.new_order:
        return Image(op(loading), op.new_order.index(axis))
    if isinstance(op, Subtensor) and first_only:
        index = [*op.idx_list, *[slice(None)] * loading.ndim]
        if index[axis] == slice(None):
            return Image(op(*operands), sum(isinstance(entry, slice) for entry in index[:axis]))
    if isinstance(op, Join) and known == inputs and op.axis != axis:
        return Image(op(*operands), axis)
    is_product = isinstance(op.core_op if isinstance(op, Blockwise) else op, Dot)
    if is_product and node.out.ndim == 2 and known == [inputs[axis]]:
        return Image(op(*operands), axis)
    if not isinstance(op, Elemwise):
        return None
    if isinstance(op.scalar_op, ps.Add | ps.Sub | ps.Neg | ps.Identity):
        if any(x.broadcastable != node.out.broadcastable for x in known):
            return None
        linear = [images[x].loading if x in images else pt.zeros_like(loading) for x in inputs]
        return Image(op(*linear), axis)
    scales = isinstance(op.scalar_op, ps.Mul) or (isinstance(op.scalar_op, ps.TrueDiv) and first_only)
    if scales and len(known) == 1 and all(x in images or x.broadcastable[axis] for x in inputs):
        return Image(op(*operands), axis)
    return None
