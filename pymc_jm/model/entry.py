"""Delayed entry with the random effects defined at the time origin (Crowther and others, 2016)."""

from functools import partial

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_jm.memory import refuse_beyond_memory
from pymc_jm.ml.integration.quadrature import grid, sobol
from pymc_jm.model.hazard_rule import HazardRule
from pymc_jm.model.priors import Named
from pymc_jm.model.specification import Specification
from pymc_jm.model.terms import Arrays, exposure_data, log_survival

GRID_SIZES = {1: 25, 2: 11, 3: 7}  # by the number of effects
SOBOL_POINTS = 512
NOT_BY_PANEL = "table", "curve", "groups"  # how the names of such arrays end


def _rule(effects: int) -> tuple[np.ndarray, np.ndarray]:
    """(nodes, effects) and log weights, without the corners of a grid that weigh nothing."""
    size = GRID_SIZES.get(effects)
    rule = grid("prior", effects, size) if size else sobol(effects, SOBOL_POINTS)
    kept = rule.log_weights > np.log(1e-7)
    return rule.nodes[kept, :, 0], rule.log_weights[kept] - np.logaddexp.reduce(rule.log_weights[kept])


def _at_each_node(arrays: Arrays, count: int) -> Arrays:
    """Each stretch and panel once for each node, which takes the subject's place."""
    repeated = {n: a if n.endswith(NOT_BY_PANEL) else a.repeat(count, -1) for n, a in arrays.items()}
    for members in (array for name, array in repeated.items() if name.endswith("members")):
        members[0] = np.resize(np.arange(count), members.shape[1])
    node = np.resize(np.arange(count), len(repeated["group"]))
    indices = {n: a * count + node for n, a in repeated.items() if n.endswith(("stretch", "group"))}
    return repeated | indices | {"groups": arrays["groups"] * count}


def entry_terms(
    spec: Specification, values: Named, factor: TensorVariable, rule: HazardRule
) -> TensorVariable:
    """log P(survives to entry | b) - log P(survives to entry), where b = factor @ N(0, I)."""
    early = {name: own.before_entry() for name, own in spec.spells.items()}
    before_entry = partial(exposure_data, spec, spec.cohort, early)
    tables = [a[name] for a in before_entry(1).values() for name in a if name.endswith("table")]
    read = max(1, *(table[:, 2].max() + 1 for table in tables))
    nodes, log_weights = _rule(int(read))

    def at_each_node(refinement: int) -> dict[str, Arrays]:
        data = before_entry(refinement)
        size = len(nodes) * sum(array.nbytes for arrays in data.values() for array in arrays.values())
        refuse_beyond_memory(4 * size, "Integrating survival to entry", "Use `effects_at='entry'`.")
        return {name: _at_each_node(arrays, len(nodes)) for name, arrays in data.items()}

    given = log_survival(spec, values, values["b"], rule.shared(before_entry))
    each = log_survival(spec, values, nodes @ factor[:, : nodes.shape[1]].T, rule.shared(at_each_node))
    return given - pt.logsumexp(each.reshape((-1, len(nodes))) + log_weights, axis=1)
