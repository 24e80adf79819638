"""The table of estimates for a paper."""

import re
from collections.abc import Iterator, Mapping
from numbers import Real

import arviz_stats
import numpy as np
import pandas as pd
import xarray as xr

from pymc_jm.errors import DataError
from pymc_jm.model.priors import Parameter
from pymc_jm.model.specification import Specification
from pymc_jm.reports.notes import with_note

# One coefficient of a spline or polynomial is the hazard ratio of nothing.
BASIS = re.compile(r"(?<![\w.])(ns|bs|cr|cs|cc|poly)\(")
CONDITIONAL = (
    "Hazard ratios are conditional on the markers: a treatment's is its direct effect, and leaves out "
    "what it does through them. `treatment_effect` gives the overall effect."
)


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


def check_probability(ci_prob: float) -> None:
    if not (isinstance(ci_prob, Real) and 0 < ci_prob < 1):
        raise DataError(f"`ci_prob` must be between 0 and 1, such as 0.95, not {ci_prob!r}.")


def summarise(
    spec: Specification,
    posterior: xr.Dataset,
    ci_prob: float,
    units: Mapping[tuple[str, str], float] | None = None,
) -> pd.DataFrame:
    """`units` holds the change that each hazard ratio is for, by event and term."""
    check_probability(ci_prob)
    submodels, terms, draws, is_ratio = zip(*_rows(spec, posterior), strict=True)
    stacked = xr.Dataset({"x": (("chain", "draw", "row"), np.stack(draws, axis=-1))})
    table = arviz_stats.summary(stacked, ci_prob=ci_prob, ci_kind="eti", round_to="none")
    table.index = pd.MultiIndex.from_arrays([submodels, terms], names=["submodel", "term"])
    table = table.rename(columns=dict(zip(table.columns[2:4], ["lower", "upper"], strict=True)))
    logs = table.loc[list(is_ratio)]
    per = np.array([(units or {}).get(row, 1.0) for row in logs.index])
    with np.errstate(over="ignore"):  # per unit of a tiny scale, a ratio can be infinite
        middle, *limits = np.exp(per * logs[["mean", "lower", "upper"]].to_numpy().T)
    lower, upper = np.sort(limits, axis=0)  # a negative unit swaps them
    ratios = pd.DataFrame({"hazard_ratio": middle, "hr_lower": lower, "hr_upper": upper}, logs.index)
    if units is not None:
        ratios.insert(0, "per", per)
    columns = ["mean", "sd", "lower", "upper", *ratios, "ess_bulk", "ess_tail", "r_hat"]
    table = table.join(ratios)[columns]
    return with_note(table, CONDITIONAL) if any(e.terms for e in spec.events.values()) else table
