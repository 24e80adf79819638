"""Delayed entry with the random effects defined at the time origin (Crowther and others, 2016)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_jm.memory import refuse_beyond_memory
from pymc_jm.ml.integration.quadrature import grid, sobol
from pymc_jm.model.hazard_rule import HazardRule
from pymc_jm.model.specification import Specification
from pymc_jm.model.terms import Arrays, event_sums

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
    """Each stretch and panel once for each node, which owns the effects in the subject's place."""
    repeated = {n: a if n in NOT_BY_PANEL else np.repeat(a, count, axis=-1) for n, a in arrays.items()}
    for name in repeated.keys() & {"owners", "atom_owners"}:
        repeated[name][0] = np.resize(np.arange(count), repeated[name].shape[1])
    node = np.resize(np.arange(count), len(repeated["group"]))
    return repeated | {
        "stretch": repeated["stretch"] * count + node,
        "group": repeated["group"] * count + node,
        "groups": arrays["groups"] * count,
    }


def entry_terms(
    spec: Specification, values: Mapping[str, Any], factor: TensorVariable, rule: HazardRule
) -> TensorVariable:
    """log P(survives to entry | b) - log P(survives to entry), where b = factor @ N(0, I)."""

    def before_entry(refinement: int) -> dict[str, Arrays]:
        early = {name: event.spells.before_entry() for name, event in spec.events.items()}
        return {
            name: spec.events[name].arrays(spec.cohort, own, own.subject, len(spec.ids), refinement)
            for name, own in early.items()
        }

    tables = [a[name] for a in before_entry(1).values() for name in a.keys() & {"table", "atom_table"}]
    read = max(1, *(table[:, 2].max() + 1 for table in tables))
    nodes, log_weights = _rule(int(read))

    def at_each_node(refinement: int) -> dict[str, Arrays]:
        data = before_entry(refinement)
        size = len(nodes) * sum(array.nbytes for arrays in data.values() for array in arrays.values())
        refuse_beyond_memory(4 * size, "Integrating survival to entry", "Use `effects_at='entry'`.")
        return {name: _at_each_node(arrays, len(nodes)) for name, arrays in data.items()}

    def log_survival(b: Any, data: Mapping[str, Any]) -> Any:
        return sum(event_sums(event, values, b, data[name]) for name, event in spec.events.items())

    given = log_survival(values["b"], rule.shared(before_entry))
    each = log_survival(nodes @ factor[:, : nodes.shape[1]].T, rule.shared(at_each_node))
    return given - pt.logsumexp(each.reshape((-1, len(nodes))) + log_weights, axis=1)
