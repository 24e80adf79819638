"""One set of parameter values, from the user or from a posterior draw."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_jm.errors import FormulaError
from pymc_jm.formulas.options import check_choice
from pymc_jm.model.priors import Parameter
from pymc_jm.model.specification import Specification
from pymc_jm.prediction.curves import Values


def posterior_draw(
    posterior: xr.Dataset, draw: tuple[int, int] | None, rng: np.random.Generator
) -> Values:
    chain, index = draw or (rng.integers(posterior.sizes[dim]) for dim in ("chain", "draw"))
    return {str(name): v.to_numpy() for name, v in posterior.isel(chain=chain, draw=index).items()}


def checked_values(spec: Specification, model: pm.Model, given: Mapping[str, Any]) -> Values:
    """Every parameter that a simulation needs, in full shape. A dict may give a vector by label."""
    for name in given:
        check_choice("parameter", name, [variable.name for variable in model.unobserved_RVs])

    def read(parameter: Parameter) -> np.ndarray:
        name = parameter.name
        labels = list(map(list, parameter.coords.values()))
        wanted = f"finite numbers for {labels}" if labels else "a finite number"
        if name not in given:
            raise FormulaError(f"Simulation needs {name!r}: {wanted}.")
        try:
            value = given[name]
            if isinstance(value, Mapping) and len(value) == len(labels[0]):
                value = [value[label] for label in labels[0]]
            array = np.broadcast_to(np.asarray_chkfinite(value, float), parameter.shape)
        except (ValueError, TypeError, KeyError, IndexError):
            raise FormulaError(f"{name!r} must be {wanted}, not {given[name]!r}.") from None
        if parameter.positive and (array < 0).any():
            raise FormulaError(f"{name!r} cannot be negative.")
        return array

    corr = spec.random_corr
    baselines = {e.baseline.log_baseline.name: e for e in spec.events.values()}
    values = {p.name: read(p) for p in spec.parameters if p.name not in (corr.name, *baselines)}
    if spec.effect_labels:
        values[corr.name] = read(corr) if len(spec.correlated_pairs[0]) else np.eye(len(spec.blocks))
        _check_correlations(values[corr.name], spec.blocks)
    for name, event in baselines.items():
        values[name] = event.baseline.read(given, read, event.centring(values))
    return values


def _check_correlations(matrix: np.ndarray, blocks: np.ndarray) -> None:
    is_valid = np.allclose(matrix, matrix.T) and np.allclose(np.diagonal(matrix), 1)
    if not (is_valid and np.linalg.eigvalsh(matrix).min() > -1e-9):
        raise FormulaError("'random_corr' must be a correlation matrix.")
    if matrix[blocks[:, None] != blocks].any():
        raise FormulaError("'random_corr' must be 0 between effects that the model holds independent.")
