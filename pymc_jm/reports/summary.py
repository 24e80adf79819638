"""The table of estimates for a paper."""

import re
from collections.abc import Iterator

import arviz_stats
import numpy as np
import pandas as pd
import xarray as xr

from pymc_jm.model.priors import Parameter
from pymc_jm.model.specification import Specification

# One coefficient of a spline or polynomial is the hazard ratio of nothing.
BASIS = re.compile(r"(?<![\w.])(ns|bs|cr|cs|cc|poly)\(")


def _reported(spec: Specification) -> Iterator[tuple[str, list[Parameter], bool]]:
    """Submodels' parameters, and whether they are log hazard ratios."""
    for name, marker in spec.markers.items():
        for predictor in marker.predictors:
            yield predictor.name, predictor.reported, False
        yield name, list(marker.family_parameters.values()), False
    for name, event in spec.events.items():
        yield name, event.coefficients, True
        yield name, [*event.baseline.shapes, *event.baseline.derived, event.clustered.sd], False
    yield "random effects", [spec.random_sd], False


def _rows(spec: Specification, posterior: xr.Dataset) -> Iterator[tuple[str, str, xr.DataArray, bool]]:
    """Each row's submodel, label and draws, and whether it is a log hazard ratio."""
    for submodel, parameters, is_ratio in _reported(spec):
        for parameter in (p for p in parameters if p.name in posterior):
            draws = posterior[parameter.name]
            if not parameter.coords:
                yield submodel, parameter.row.removesuffix("[{}]"), draws, is_ratio
                continue
            for k, term in enumerate(draws[draws.dims[2]].to_numpy()):
                is_basis = BASIS.search(str(term))
                yield submodel, parameter.row.format(term), draws[..., k], is_ratio and not is_basis
    for i, j in zip(*spec.correlated_pairs, strict=True):
        label = f"corr({spec.effect_labels[j]}, {spec.effect_labels[i]})"
        yield "random effects", label, posterior[spec.random_corr.name][..., i, j], False


def summarise(spec: Specification, posterior: xr.Dataset, ci_prob: float) -> pd.DataFrame:
    submodels, terms, draws, is_ratio = zip(*_rows(spec, posterior), strict=True)
    stacked = xr.Dataset({"x": (("chain", "draw", "row"), np.stack(draws, axis=-1))})
    table = arviz_stats.summary(stacked, ci_prob=ci_prob, ci_kind="eti", round_to="none")
    table.index = pd.MultiIndex.from_arrays([submodels, terms], names=["submodel", "term"])
    table = table.rename(columns=dict(zip(table.columns[2:4], ["lower", "upper"], strict=True)))
    with np.errstate(over="ignore"):  # per unit of a tiny scale, a ratio can be infinite
        ratios = np.exp(table.loc[list(is_ratio), ["mean", "lower", "upper"]])
    ratios = ratios.set_axis(["hazard_ratio", "hr_lower", "hr_upper"], axis=1)
    columns = ["mean", "sd", "lower", "upper", *ratios, "ess_bulk", "ess_tail", "r_hat"]
    return table.join(ratios)[columns]
