"""One set of parameter values, from the user or from a posterior draw."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_jm.errors import FormulaError
from pymc_jm.formulas.options import check_choice
from pymc_jm.model.graph import log_hazard_offset
from pymc_jm.model.specification import Specification

type Values = dict[str, np.ndarray]

POSITIVE = "_sigma", "_sd", "_shape", "_scale", "_rate", "_nu", "_precision", "_zero", "_gaps"


def posterior_draw(
    posterior: xr.Dataset, draw: tuple[int, int] | None, rng: np.random.Generator
) -> Values:
    chain, index = draw or (rng.integers(posterior.sizes[dim]) for dim in ("chain", "draw"))
    return {str(name): v.to_numpy() for name, v in posterior.isel(chain=chain, draw=index).items()}


def checked_values(spec: Specification, model: pm.Model, given: Mapping[str, Any]) -> Values:
    """Every parameter that a simulation needs, in full shape. A dict may give a vector by label."""
    for name in given:
        check_choice("parameter", name, [variable.name for variable in model.unobserved_RVs])

    def read(name: str) -> np.ndarray:
        labels = [list(model.coords[dim]) for dim in model.named_vars_to_dims.get(name, ())]
        wanted = f"finite numbers for {labels}" if labels else "a finite number"
        if name not in given:
            raise FormulaError(f"Simulation needs {name!r}: {wanted}.")
        try:
            value = given[name]
            if isinstance(value, Mapping) and len(value) == len(labels[0]):
                value = [value[label] for label in labels[0]]
            array = np.broadcast_to(np.asarray_chkfinite(value, float), [len(dim) for dim in labels])
        except (ValueError, TypeError, KeyError, IndexError):
            raise FormulaError(f"{name!r} must be {wanted}, not {given[name]!r}.") from None
        if name.endswith(POSITIVE) and (array < 0).any():
            raise FormulaError(f"{name!r} cannot be negative.")
        return array

    computed = "random_corr", *(f"{name}_log_baseline" for name in spec.events)
    values = {name: read(name) for name in spec.parameter_names if name not in computed}
    width = len(spec.effect_labels)
    values["random_corr"] = read("random_corr") if len(spec.correlated_pairs[0]) else np.eye(width)
    _check_correlations(values["random_corr"], spec.blocks)
    for name, event in spec.events.items():
        # The usual parameters of a Weibull or exponential baseline can stand in for the centred one.
        if f"{name}_log_baseline" in given or event.baseline.takes_knots:
            values[f"{name}_log_baseline"] = read(f"{name}_log_baseline")
            continue
        if f"{name}_intercept" in given:
            intercept = read(f"{name}_intercept")
        elif event.is_weibull:
            intercept = -values[f"{name}_shape"] * np.log(read(f"{name}_scale"))
        else:
            intercept = np.log(read(f"{name}_rate"))
        values[f"{name}_log_baseline"] = intercept + log_hazard_offset(event, values)
    return values


def _check_correlations(matrix: np.ndarray, blocks: np.ndarray) -> None:
    is_valid = np.allclose(matrix, matrix.T) and np.allclose(np.diagonal(matrix), 1)
    if not (is_valid and np.linalg.eigvalsh(matrix).min() > -1e-9):
        raise FormulaError("'random_corr' must be a correlation matrix.")
    if matrix[blocks[:, None] != blocks].any():
        raise FormulaError("'random_corr' must be 0 between effects that the model holds independent.")
