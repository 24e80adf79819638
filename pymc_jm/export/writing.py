"""Writing a result's population parameters and its model's contents to one netCDF file."""

import json
from collections.abc import Iterator
from os import PathLike

import numpy as np
import xarray as xr

from pymc_jm.errors import DataWarning, ModelError, warn
from pymc_jm.export.contents import KEY, contents_of, fitted_labels, specification_of, subjects_by_label
from pymc_jm.export.rounding import projection
from pymc_jm.formulas.families import families
from pymc_jm.model.built import BuiltModel
from pymc_jm.model.specification import Specification
from pymc_jm.prediction.curves import Exposure, Observations
from pymc_jm.prediction.event_times import draw_prior_effects
from pymc_jm.prediction.histories import Histories
from pymc_jm.prediction.predictor import refine_for
from pymc_jm.prediction.random_effects import as_values, thinned
from pymc_jm.version import __version__

FINENESSES = 1, 4, 16, 64
CHECKED_DRAWS, CHECKED_SUBJECTS = 20, 300
RISK_TOLERANCE = 0.001  # the standard error of a patient's mean risk between seeds
MARKER_TOLERANCE = 0.01  # in SDs of a measurement


def export(built: BuiltModel, idata: xr.DataTree, path: str | PathLike) -> None:
    built = built.for_result(idata)
    spec = built.spec
    _refuse_code(built)
    _refuse_identifying(spec)
    posterior = _population(built, idata)
    refine_for(built, idata)
    for fineness in FINENESSES:
        contents = contents_of(built, fineness)
        exported = specification_of(json.loads(contents))
        draws = _on_rounded_knots(posterior, spec, exported)
        if not (differing := list(_differing(spec, posterior, exported, draws))):
            break
    else:
        raise ModelError(
            f"Without the fitted subjects' own values, {differing} would not predict as fitted. Give "
            "their splines and baselines `knots` of your own, and fit again."
        )
    _warn_of_lone_labels(spec)
    root = xr.Dataset(attrs={KEY: contents, "pymc_jm_version": __version__})
    xr.DataTree.from_dict({"/": root, "posterior": draws}).to_netcdf(path, engine="h5netcdf")


def _refuse_code(built: BuiltModel) -> None:
    for name, marker in built.spec.markers.items():
        if marker.family not in families().values():
            raise ModelError(
                f"The family of {name!r} is your own Python code, and an exported file runs none. Use "
                f"one of {list(families())}."
            )
    if names := [variable.name for variable in built.added_to_effects]:
        raise ModelError(
            f"A prediction needs {names}, which you added to `model.pymc` as code, and an exported file "
            "runs none. Write them as a marker or an event instead."
        )


def _refuse_identifying(spec: Specification) -> None:
    if spec.subject in spec.covariates:
        raise ModelError(
            f"The ids, {spec.subject!r}, are a covariate, so the file would give them away. Use another "
            "column in their place."
        )
    for name, event in spec.events.items():
        centres = event.baseline.centre.keys() - event.options.centre.keys()
        if centres and event.spells.happened.sum() == 1:
            raise ModelError(
                f"The baseline of {name!r} is centred at the time of its only event, which the file "
                "would give away. Choose another, as in `jm.Event(..., centre={'time': 1})`."
            )


def _warn_of_lone_labels(spec: Specification) -> None:
    factors, labels = {*spec.factor_columns, *spec.clusters.columns}, fitted_labels(spec)
    read = {*spec.covariates, *factors, *(c for m in spec.markers.values() for c in m.response_columns)}
    lone: dict[str, list[str]] = {}
    for table in spec.tables.values():
        for column in read.intersection(table.frame):
            if column in factors or table.frame[column].dtype == "category":
                counts = subjects_by_label(table, column)
                if found := sorted(labels.intersection(counts.index[counts == 1])):
                    lone[column] = found[:5]
    if lone:
        warn(
            f"Only one subject has each of these labels, and the file holds them with their estimates: "
            f"{lone}. If that would identify anybody, merge them with other labels and fit again.",
            DataWarning,
        )


def _population(built: BuiltModel, idata: xr.DataTree) -> xr.Dataset:
    """The draws of the model's own parameters, with nothing else that the result holds."""
    posterior = idata["posterior"].to_dataset()
    others = [name for name in posterior if name in built.own_names and name != "b"]
    names = list(dict.fromkeys([*built.spec.parameter_names, *map(str, others)]))
    draws = thinned(posterior, names, None)
    dims = {dim: draws[dim].to_numpy() for dim in draws.dims}
    return xr.Dataset({name: (draws[name].dims, draws[name].to_numpy()) for name in names}, dims)


def _on_rounded_knots(posterior: xr.Dataset, spec: Specification, exported: Specification) -> xr.Dataset:
    draws = posterior.copy()
    for name, event in spec.events.items():
        old, new = event.baseline, exported.events[name].baseline
        if not old.is_parametric:
            first = 0.0 if event.options.recurrent == "gap" else exported.time_zero
            coefficients = posterior[old.log_baseline.name].transpose(..., old.basis_dim)
            matrix = projection(old, new, first, exported.cohort.last)
            draws[old.log_baseline.name] = coefficients.copy(data=coefficients.to_numpy() @ matrix.T)
    return draws


def _differing(
    spec: Specification, posterior: xr.Dataset, exported: Specification, draws: xr.Dataset
) -> Iterator[str]:
    """The submodels in which the export departs from the model, for some of the fitted subjects."""
    count = min(len(spec.ids), CHECKED_SUBJECTS)
    sample = Histories.fitted(spec).take(np.arange(count) * len(spec.ids) // count)
    cohort, rng = sample.cohort, np.random.default_rng(0)
    ours, theirs = (
        as_values(thinned(d, spec.parameter_names, CHECKED_DRAWS)) for d in (posterior, draws)
    )
    effects = [draw_prior_effects(values, count, rng) for values in ours]
    with np.errstate(all="ignore"):
        for name, spells in sample.spells.items():
            # Each half of a spell is a prediction too, whose errors cannot cancel the other's.
            middle = (spells.start + spells.stop) / 2
            for part in (
                spells,
                spells.between(spells.start, middle),
                spells.between(middle, spells.stop),
            ):
                risks = []
                for model, points in (spec, ours), (exported, theirs):
                    exposure = Exposure(model.events[name], cohort, part, spec.refinement)
                    risks.append(
                        np.mean(np.exp(-np.array(list(map(exposure, points, effects)))), axis=0)
                    )
                if (np.abs(risks[0] - risks[1]) > RISK_TOLERANCE).any():
                    yield name
                    break
        for name, marker in spec.markers.items():
            rows = marker.measurements(cohort).rows
            both = [Observations(model.markers[name], cohort, rows) for model in (spec, exported)]
            (mean, variance), (other, _) = (
                np.swapaxes(list(map(o.moments, ours, effects)), 0, 1) for o in both
            )
            error = np.nan_to_num(np.abs(other - mean) / np.sqrt(variance)).clip(max=1)
            if error.size and error.mean() > MARKER_TOLERANCE:
                yield name
