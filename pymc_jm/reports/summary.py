"""The table of estimates for a paper."""

import re
from collections.abc import Iterator

import arviz_stats
import numpy as np
import pandas as pd
import xarray as xr

from pymc_jm.model.specification import Specification

# One coefficient of a spline or polynomial is the hazard ratio of nothing.
BASIS = re.compile(r"(?<![\w.])(ns|bs|cr|cs|cc|poly)\(")


def _reported(
    spec: Specification, posterior: xr.Dataset
) -> Iterator[tuple[str, str, xr.DataArray, bool]]:
    """Each row's submodel, label and draws, and whether it is a log hazard ratio."""

    def rows(submodel: str, name: str, label: str = "{}", is_ratio: bool = False) -> Iterator:
        if name not in posterior:
            return
        draws = posterior[name]
        if draws.ndim == 2:
            yield submodel, label.removesuffix("[{}]"), draws, is_ratio
            return
        for k, term in enumerate(draws[draws.dims[2]].to_numpy()):
            yield submodel, label.format(term), draws[..., k], is_ratio and not BASIS.search(str(term))

    for name, marker in spec.markers.items():
        for predictor in marker.predictors:
            yield from rows(predictor.name, f"{predictor.name}_beta")
            yield from rows(predictor.name, f"{predictor.name}_cluster_sd", "cluster sd({})")
        for parameter in marker.parameters:
            yield from rows(name, f"{name}_{parameter}", f"{parameter}[{{}}]")
    for name in spec.events:
        for suffix in "gamma", "alpha":
            yield from rows(name, f"{name}_{suffix}", is_ratio=True)
        for suffix in "shape", "scale", "rate":
            yield from rows(name, f"{name}_{suffix}", f"{suffix}[{{}}]")
        yield from rows(name, f"{name}_cluster_sd", "cluster sd({})")
    yield from rows("random effects", "random_sd", "sd({})")
    for i, j in zip(*spec.correlated_pairs, strict=True):
        label = f"corr({spec.effect_labels[j]}, {spec.effect_labels[i]})"
        yield "random effects", label, posterior["random_corr"][..., i, j], False


def summarise(spec: Specification, posterior: xr.Dataset, ci_prob: float) -> pd.DataFrame:
    submodels, terms, draws, is_ratio = zip(*_reported(spec, posterior), strict=True)
    stacked = xr.Dataset({"x": (("chain", "draw", "row"), np.stack(draws, axis=-1))})
    table = arviz_stats.summary(stacked, ci_prob=ci_prob, ci_kind="eti", round_to="none")
    table.index = pd.MultiIndex.from_arrays([submodels, terms], names=["submodel", "term"])
    table = table.rename(columns=dict(zip(table.columns[2:4], ["lower", "upper"], strict=True)))
    with np.errstate(over="ignore"):  # per unit of a tiny scale, a ratio can be infinite
        ratios = np.exp(table.loc[list(is_ratio), ["mean", "lower", "upper"]])
    ratios = ratios.set_axis(["hazard_ratio", "hr_lower", "hr_upper"], axis=1)
    columns = ["mean", "sd", "lower", "upper", *ratios, "ess_bulk", "ess_tail", "r_hat"]
    return table.join(ratios)[columns]
