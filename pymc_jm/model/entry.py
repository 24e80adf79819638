"""Delayed entry with the random effects defined at the time origin (Crowther and others, 2016)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_jm.density.quadrature import grid, sobol
from pymc_jm.memory import refuse_beyond_memory
from pymc_jm.model.priors import shared
from pymc_jm.model.specification import Specification
from pymc_jm.model.terms import Arrays, event_data, event_sums

GRID_SIZES = {1: 25, 2: 11, 3: 7}  # by the number of effects
SOBOL_POINTS = 512
NOT_BY_PANEL = "table", "atom_table", "curve", "groups"


def _rule(effects: int) -> tuple[np.ndarray, np.ndarray]:
    """(nodes, effects) and log weights, without the corners of a grid that weigh nothing."""
    rule = (
        grid("prior", effects, GRID_SIZES[effects])
        if effects in GRID_SIZES
        else sobol(effects, SOBOL_POINTS)
    )
    kept = rule.log_weights > np.log(1e-7)
    return rule.nodes[kept, :, 0], rule.log_weights[kept] - np.logaddexp.reduce(rule.log_weights[kept])


def _at_each_node(arrays: Arrays, count: int) -> Arrays:
    """Each panel once for each node, which takes the subject's place as the owner of the effects."""
    repeated = {n: a if n in NOT_BY_PANEL else np.repeat(a, count, axis=-1) for n, a in arrays.items()}
    for name in repeated.keys() & {"owners", "atom_owners"}:
        repeated[name][0] = np.resize(np.arange(count), repeated[name].shape[1])
    return repeated | {
        "group": repeated["group"] * count + repeated["owners"][0],
        "groups": arrays["groups"] * count,
    }


def entry_terms(
    spec: Specification, values: Mapping[str, Any], factor: TensorVariable
) -> TensorVariable:
    """log P(survives to entry | b) - log P(survives to entry), where b = factor @ N(0, I)."""
    data = {e: event_data(e, spec.cohort, e.spells.before_entry()) for e in spec.events.values()}
    tables = [a[name] for a in data.values() for name in a.keys() & {"table", "atom_table"}]
    read = max(1, *(table[:, 2].max() + 1 for table in tables))
    nodes, log_weights = _rule(int(read))
    size = len(nodes) * sum(array.nbytes for arrays in data.values() for array in arrays.values())
    refuse_beyond_memory(4 * size, "Integrating survival to entry", "Use `effects_at='entry'`.")
    at_nodes = nodes @ factor[:, : nodes.shape[1]].T
    given: Any = sum(event_sums(e, values, values["b"], shared(e.name, a)) for e, a in data.items())
    each: Any = sum(
        event_sums(e, values, at_nodes, shared(e.name, _at_each_node(a, len(nodes))))
        for e, a in data.items()
    )
    return given - pt.logsumexp(each.reshape((-1, len(nodes))) + log_weights, axis=1)
