"""A model that was loaded from an exported file."""

from __future__ import annotations

import json
from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from pymc_jm.data.tables import MARKER
from pymc_jm.errors import DataError, ResultError
from pymc_jm.export.contents import FORMAT, KEY, specification_of
from pymc_jm.formulas.expressions import column_names
from pymc_jm.model.specification import Specification
from pymc_jm.prediction import dynamic, fitted
from pymc_jm.prediction.histories import Histories, NewTables
from pymc_jm.prediction.history_model import HistoryModel
from pymc_jm.prediction.predictor import Predictor
from pymc_jm.prediction.random_effects import thinned
from pymc_jm.prediction.refinement import FINEST
from pymc_jm.reports.summary import summarise
from pymc_jm.validation.assessment import Assessment
from pymc_jm.validation.scoring import assess_model

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

type Seed = int | np.random.Generator | None


def load(path: str | PathLike) -> ExportedModel:
    """Open a file that `JointModel.export` wrote. Nothing in it is run as code.

    Parameters
    ----------
    path
        Of the file, which is read whole and then closed.

    Returns
    -------
    ExportedModel
        With the fitted model's methods for new subjects, less `idata`.

    Raises
    ------
    ResultError
        If the file is no export, is damaged, or is in the format of a later release.

    Examples
    --------
    >>> jm.load("tool.nc").predict_event(visits=visits, subjects=subjects, landmark=5, times=[6, 8])
    """
    name = fspath(path)
    with Path(path).open("rb") as file:  # given a name, xarray would also fetch a URL
        try:
            tree = xr.load_datatree(file, engine="h5netcdf", decode_cf=False)
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            raise ResultError(f"{name!r} is not a whole netCDF file: {error}") from error
    if KEY not in tree.attrs:
        raise ResultError(f"{name!r} is not an export. Write one with `model.export(idata, path)`.")
    try:
        contents = json.loads(tree.attrs[KEY])
        is_later = contents["format"] > FORMAT
        if not is_later:
            spec, posterior = specification_of(contents), tree["posterior"].to_dataset()
            _check(spec, posterior)
            return ExportedModel(spec, posterior, contents["subjects"])
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ResultError(f"{name!r} is damaged ({error!r}). Export it again.") from error
    raise ResultError(f"{name!r} is in format {contents['format']}, of a later release. Upgrade.")


def _check(spec: Specification, posterior: xr.Dataset) -> None:
    """Compiled code would read past the end of a short array, and not notice."""
    if spec.refinement not in range(1, FINEST + 1):
        raise ValueError(f"its refinement is {spec.refinement}")
    for parameter in spec.parameters:
        draws = posterior[parameter.name].transpose("chain", "draw", *parameter.coords)
        labels = [draws[dim].to_numpy().tolist() for dim in parameter.coords]
        if labels != list(map(list, parameter.coords.values())) or not np.isfinite(draws).all():
            raise ValueError(f"the draws of {parameter.name} do not fit its formula")


class _ExportedPredictor(Predictor):
    """It has no `built` model, and no fitted subjects."""

    def __init__(
        self,
        model: ExportedModel,
        draws: int | None,
        random_seed: Seed,
        progressbar: bool,
        extrapolate: bool = False,
    ) -> None:
        self._model = model
        posterior = thinned(model.posterior, model._spec.parameter_names, draws)
        self._start(model._spec, posterior, random_seed, progressbar, extrapolate)

    @property
    def _tied_additions(self) -> list[str]:
        return []

    def _history_model(self, first: Histories) -> HistoryModel:
        if self._model._histories is None:
            self._model._histories = HistoryModel(self.spec, self.draws[0], first)
        return self._model._histories

    def tables(self, visits: Any, subjects: Any, intervals: Any) -> NewTables:
        if visits is None and subjects is None:
            raise DataError(
                "An exported model holds no subjects. Pass yours as `visits` and `subjects`."
            )
        return NewTables(self.spec, visits, subjects, intervals)


class ExportedModel:
    """A fitted model without its subjects, as `jm.load` returns it.

    Its methods are those of `JointModel` that need no fitted subjects, with the same arguments less
    `idata`. Give each thread an instance of its own, or let the threads take turns.

    Attributes
    ----------
    posterior
        The draws of the population parameters, as an `xarray.Dataset`.
    subject, time
        The names of the columns of ids and of visit times.
    follow_up
        The first and last times that it predicts for.
    """

    def __init__(self, spec: Specification, posterior: xr.Dataset, subjects: int) -> None:
        self._spec, self._subjects, self.posterior = spec, subjects, posterior
        self.subject, self.time = spec.subject, spec.cohort.time
        self.follow_up = spec.time_zero, spec.cohort.last
        self._histories: HistoryModel | None = None

    def __repr__(self) -> str:
        spec, (first, last) = self._spec, self.follow_up
        lines = [
            f"Exported model of {self._subjects} subjects, in {self.time} from {first:g} to {last:g}"
        ]
        lines += [f"  {n} ({m.family.name}): {m.formula.text}" for n, m in spec.markers.items()]
        lines += [
            f"  {n} ({e.options.baseline} baseline): {e.formula.text}" for n, e in spec.events.items()
        ]
        return "\n".join(lines)

    @property
    def columns(self) -> pd.DataFrame:
        """The columns that a prediction reads, besides the ids and the times of visits and intervals.

        Returns
        -------
        pandas.DataFrame
            Indexed by table ("subjects", "visits", or the name of an event that needs `intervals`) and
            column. It has a factor's `labels`, or else the fitted values' rounded `low` and `high`.
        """
        spec = self._spec
        tables = {name: dict(spec.seen[name].items()) for name in ("subjects", "visits")}
        for name, event in spec.events.items():
            own = spec.seen[f"{name} data"]
            if event.options.data is None:
                tables["subjects"] |= {c: own[c] for c in column_names(event.formula.start)}
            else:
                tables[name] = {c: own[c] for c in own if c not in tables["subjects"]}
        rows = {
            (table, column): _described(values)
            for table, columns in tables.items()
            for column, values in columns.items()
            if column not in (self.time, MARKER)
        }
        index = pd.MultiIndex.from_tuples(rows, names=["table", "column"])
        return pd.DataFrame(list(rows.values()), index, ["labels", "low", "high"])

    def predict_event(
        self,
        *,
        landmark: Any,
        times: ArrayLike,
        visits: Any = None,
        subjects: Any = None,
        intervals: Any = None,
        scenario: Mapping[str, Any] | None = None,
        extrapolate: bool = False,
        draws: int | None = 400,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> xr.Dataset:
        """Draws of each event's `risk`, and of `survival`.

        Parameters
        ----------
        landmark, times, visits, subjects, intervals
            As for `JointModel.predict_event`.
        scenario, extrapolate, draws, random_seed, progressbar
            Likewise.

        Returns
        -------
        xarray.Dataset
            Over chain, draw, subject and time, and for `risk` over event.

        Raises
        ------
        DataError
            If no table is given, a table is faulty, or a time lies outside `follow_up`.
        """
        predictor = _ExportedPredictor(self, draws, random_seed, progressbar, extrapolate)
        known = predictor.known(predictor.tables(visits, subjects, intervals), landmark)
        return dynamic.predict_event(predictor, known, times, scenario or {})

    def predict_marker(
        self,
        *,
        landmark: Any,
        times: ArrayLike,
        visits: Any = None,
        subjects: Any = None,
        intervals: Any = None,
        scenario: Mapping[str, Any] | None = None,
        extrapolate: bool = False,
        draws: int | None = 400,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> xr.Dataset:
        """Draws of each marker's trajectory.

        Parameters
        ----------
        landmark, times, visits, subjects, intervals
            As for `JointModel.predict_marker`.
        scenario, extrapolate, draws, random_seed, progressbar
            Likewise.

        Returns
        -------
        xarray.Dataset
            Over chain, draw, subject, marker and time.

        Raises
        ------
        DataError
            If no table is given, a table is faulty, or a time lies outside `follow_up`.
        """
        predictor = _ExportedPredictor(self, draws, random_seed, progressbar, extrapolate)
        known = predictor.known(predictor.tables(visits, subjects, intervals), landmark)
        return dynamic.predict_marker(predictor, known, times, scenario or {})

    def plot_patient(
        self,
        subject: Any,
        *,
        landmark: float,
        horizon: float | None = None,
        visits: Any = None,
        subjects: Any = None,
        intervals: Any = None,
        ci_prob: float = 0.95,
        figure_kwargs: Mapping[str, Any] | None = None,
        extrapolate: bool = False,
        draws: int | None = 1000,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> PlotCollection:
        """One subject's trajectories and risks.

        Parameters
        ----------
        subject, landmark, horizon, visits, subjects, intervals
            As for `JointModel.plot_patient`.
        ci_prob, figure_kwargs, extrapolate, draws, random_seed, progressbar
            Likewise.

        Returns
        -------
        arviz_plots.PlotCollection
            On Matplotlib.

        Raises
        ------
        DataError
            If no table is given, a table is faulty, or a time lies outside `follow_up`.
        """
        predictor = _ExportedPredictor(self, draws, random_seed, progressbar, extrapolate)
        tables = predictor.tables(visits, subjects, intervals)
        return dynamic.plot_patient(
            predictor, tables, subject, landmark, horizon, ci_prob, figure_kwargs or {}
        )

    def baseline_hazard(self, times: ArrayLike, *, extrapolate: bool = False) -> xr.Dataset:
        """Draws of each event's hazard with every term at its centre.

        Parameters
        ----------
        times, extrapolate
            As for `JointModel.baseline_hazard`.

        Returns
        -------
        xarray.Dataset
            A variable for each event, over chain, draw, any stratum, and time.
        """
        times = self._spec.within_follow_up(times, "`times`", extrapolate)
        hazards = fitted.baseline_hazard(self._spec, self.posterior, times)
        return self._spec.marked(hazards) if extrapolate else hazards

    def summary(self, ci_prob: float = 0.95) -> pd.DataFrame:
        """The table of estimates, with each term in its own unit.

        Parameters
        ----------
        ci_prob
            As for `JointModel.summary`.

        Returns
        -------
        pandas.DataFrame
            Indexed by submodel and term.
        """
        return summarise(self._spec, self.posterior, ci_prob)

    def assess(
        self,
        *,
        landmark: float,
        horizon: float,
        visits: Any = None,
        subjects: Any = None,
        intervals: Any = None,
        draws: int | None = 200,
        random_seed: Seed = 0,
        progressbar: bool = True,
    ) -> Assessment:
        """Set its risks beside a cohort's outcomes.

        The file cannot tell who was fitted, so the `validation` is "not stated".

        Parameters
        ----------
        landmark, horizon, visits, subjects, intervals, draws, random_seed, progressbar
            As for `JointModel.assess`.

        Returns
        -------
        Assessment
            Each subject's mean risk and outcome, with methods for scores, ROC curves and calibration.

        Raises
        ------
        DataError
            If no table is given, a table is faulty, or a time lies outside `follow_up`.
        """
        predictor = _ExportedPredictor(self, draws, random_seed, progressbar)
        return assess_model(predictor, predictor.tables(visits, subjects, intervals), landmark, horizon)

    def score(
        self,
        *,
        landmark: float,
        horizon: float,
        visits: Any = None,
        subjects: Any = None,
        intervals: Any = None,
        against: Any = None,
        ci_prob: float = 0.95,
        draws: int | None = 200,
        random_seed: Seed = 0,
        progressbar: bool = True,
    ) -> pd.DataFrame:
        """Scores with intervals: short for `assess(...).score(against, ci_prob)`.

        Parameters
        ----------
        landmark, horizon, visits, subjects, intervals
            As for `JointModel.score`.
        against, ci_prob, draws, random_seed, progressbar
            Likewise.

        Returns
        -------
        pandas.DataFrame
            Indexed by metric and event.

        Raises
        ------
        DataError
            If no table is given, a table is faulty, or a time lies outside `follow_up`.
        """
        predictor = _ExportedPredictor(self, draws, random_seed, progressbar)
        tables = predictor.tables(visits, subjects, intervals)
        return assess_model(predictor, tables, landmark, horizon).score(against, ci_prob)


def _described(values: pd.Series) -> tuple[list[Any] | None, float, float]:
    if values.dtype == "category":
        return values.cat.categories.tolist(), np.nan, np.nan
    if values.dtype == bool:
        return [False, True], np.nan, np.nan
    return None, values.min(), values.max()
