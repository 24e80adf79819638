"""A built model's data, block by block of its subjects."""

from copy import copy

import numpy as np
import pymc as pm
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorVariable

from pymc_jm.density.blocks import Block
from pymc_jm.density.target import Target
from pymc_jm.model.built import BuiltModel
from pymc_jm.model.graph import build_model, likelihood_of
from pymc_jm.model.hazard_rule import HazardRule
from pymc_jm.model.priors import Priors
from pymc_jm.prediction.histories import Histories

SMALLEST_BLOCK = 2500  # subjects; on 20,000, such blocks made a chain 1.65 times as fast on two cores
MAX_BLOCKS = 16  # four chains then fill 64 cores


def divide(built: BuiltModel, target: Target, threads: int) -> None:
    """Have a target of the model sum over blocks, if the cohort is large."""
    if target.effects and target.is_linked:
        blocks = built.compiled(("blocks", built.spec.refinement), lambda: _blocks(built))
        target.divide(blocks, _terms(built, built.pymc), threads)


def _blocks(built: BuiltModel) -> list[Block]:
    """None if the user has added terms of the effects, whose data cannot be divided."""
    spec, subjects = built.spec, len(built.spec.ids)
    if subjects < 4 * SMALLEST_BLOCK or built.added_to_effects:
        return []
    # A power of two shares out evenly among the usual numbers of cores.
    count = min(2 ** int(np.log2(subjects / SMALLEST_BLOCK)), MAX_BLOCKS)
    variables, blocks = _data(built, built.pymc), []
    for chosen in np.array_split(np.arange(subjects), count):
        part, own = Histories.fitted(spec).take(chosen), copy(spec)
        own.cohort, own.spells, own.ids = part.cohort, part.spells, part.ids
        model = build_model(
            own, Priors(built.arguments["priors"] or {}, built.priors.choices), HazardRule(own)
        )
        values = [variable.get_value(borrow=True) for variable in _data(built, model)]
        blocks.append(Block(slice(chosen[0], chosen[-1] + 1), dict(zip(variables, values, strict=True))))
    return blocks


def _terms(built: BuiltModel, model: pm.Model) -> list[TensorVariable]:
    return [model[name] for name in likelihood_of(built.spec, model)["likelihood"]]


def _data(built: BuiltModel, model: pm.Model) -> list[SharedVariable]:
    """What the likelihood reads besides the parameters, in an order that the formulas fix."""
    read = graph_inputs([model.dim_lengths["subject"], *_terms(built, model)], blockers=model.free_RVs)
    return [variable for variable in read if isinstance(variable, SharedVariable)]
