"""The fast likelihood pieces of `JointModel`, for hand-written models.

Each gives one term per subject, for a `pm.Potential`. Subjects are numbered from 0.
"""

from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.tensor import TensorVariable

from pymc_jm.data.follow_up import ROUNDING, Spells
from pymc_jm.data.tables import Table
from pymc_jm.data.ties import Grouping, find_grouping
from pymc_jm.errors import DataError
from pymc_jm.formulas.options import check_choice, check_nodes
from pymc_jm.model.hazard.baselines import BASELINES, Knots
from pymc_jm.model.hazard.panels import Panels, hazard_sums
from pymc_jm.model.hazard.windows import Windows, WindowTerms
from pymc_jm.model.priors import shared
from pymc_jm.ops.columns import ONE, Column, compress, linear_sums, stacked
from pymc_jm.ops.likelihood_kernels import Gaussian

__all__ = ["GaussianMarker", "RelativeRisk"]


def _rows(**given: ArrayLike) -> list[np.ndarray]:
    arrays = {name: np.asarray(values, float) for name, values in given.items()}
    if len({array.shape[:1] for array in arrays.values()}) > 1:
        shapes = {name: array.shape for name, array in arrays.items()}
        raise DataError(f"The rows do not match: shapes are {shapes}.")
    if broken := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise DataError(f"{broken} has missing or infinite values. Remove those rows.")
    return list(arrays.values())


def _positions(subject: np.ndarray, subjects: int) -> np.ndarray:
    if subject.ndim != 1 or not np.isin(subject, np.arange(subjects)).all():
        raise DataError(f"`subject` must hold positions from 0 to {subjects - 1}.")
    return subject.astype(np.int64)


def _shaped(value: Any, *shape: int) -> TensorVariable:
    """Compiled Ops do not check their bounds."""
    tensor = pt.as_tensor(value).astype("float64")
    sizes = zip(tensor.type.shape, shape, strict=True)
    if tensor.ndim != len(shape) or any(own not in (None, wanted) for own, wanted in sizes):
        raise DataError(f"Expected the shape {shape}, not {tensor.type.shape}.")
    return pt.specify_shape(tensor, shape)


class GaussianMarker:
    """y ~ N(x @ beta + z @ b[subject], sigma^2), at a cost that does not grow with the visits.

    Parameters
    ----------
    y
        The measurements.
    x, z
        The fixed and random effects' designs, with a row for each measurement.
    subject
        The position of each measurement's subject.
    subjects
        How many there are, counting any without measurements.

    Raises
    ------
    DataError
        If the rows do not match, or a value is missing or out of range.
    """

    def __init__(
        self, y: ArrayLike, x: ArrayLike, z: ArrayLike, subject: ArrayLike, subjects: int
    ) -> None:
        y, x, z, subject = _rows(y=y, x=x, z=z, subject=subject)
        if (y.ndim, x.ndim, z.ndim) != (1, 2, 2):
            raise DataError("`y` must be a vector, and `x` and `z` matrices with a row for each value.")
        order = np.argsort(who := _positions(subject, subjects), kind="stable")
        short = compress(np.hstack([x, z])[order], y[order], who[order], subjects)
        self._fixed = x.shape[1]
        self._shape = (subjects, z.shape[1])
        short_x, short_z = np.split(short.design.T, [self._fixed])
        columns = [Column(values, ONE, 1 + j) for j, values in enumerate(short_x)]
        columns += [Column(values, ONE, effect=j) for j, values in enumerate(short_z)]
        self._design = shared("marker", stacked([columns], short.subject[None]))
        self._sums = shared("marker", short.sums)

    def log_likelihood(self, beta: Any, b: Any, sigma: Any) -> TensorVariable:
        """The measurements' log-likelihood.

        Parameters
        ----------
        beta
            One for each column of x.
        b
            As (subjects, columns of z).
        sigma
            The residual SD.

        Returns
        -------
        TensorVariable
            One term for each subject.

        Raises
        ------
        DataError
            If an argument has the wrong shape.
        """
        mean = linear_sums([_shaped(beta, self._fixed)], _shaped(b, *self._shape), self._design)
        return Gaussian().apply(mean, _shaped(sigma)[None], *self._sums.values())


class RelativeRisk:
    """An event time for each subject, with any log hazard.

    Parameters
    ----------
    stop, happened, start
        Each subject is at risk on (start, stop], by default from 0, and has the event at `stop` if
        `happened` is 1.
    baseline
        As for `jm.Event`. For new subjects, who need no event, give the fitted `RelativeRisk`: its
        knots, nodes and dates are then kept.
    knots, nodes, ties
        As for `jm.Event`.

    Attributes
    ----------
    size
        The number of the baseline's coefficients.
    times, subject
        Where the hazard is evaluated, as a (node, panel) array; and the subject of each panel.

    Raises
    ------
    DataError
        If the times are missing or out of order, or there is no event.
    FormulaError
        If an option is wrong.
    """

    def __init__(
        self,
        stop: ArrayLike,
        happened: ArrayLike,
        start: ArrayLike | None = None,
        *,
        baseline: "str | RelativeRisk" = "spline",
        knots: Knots = None,
        nodes: int | None = None,
        ties: str = "auto",
    ) -> None:
        check_nodes(nodes)
        check_choice("`ties`", ties, ["auto", "exact"])
        start = np.zeros(np.shape(stop)) if start is None else start
        start, stop, happened = _rows(start=start, stop=stop, happened=happened)
        is_ordered = (start >= 0) & np.where(happened, start < stop, start <= stop)
        if stop.ndim != 1 or not (is_ordered & np.isin(happened, (0, 1))).all():
            raise DataError("Each subject needs 0 <= start < stop and `happened` 0 or 1.")
        self._count = len(stop)
        everyone = pd.RangeIndex(len(stop))
        rows = Table("subjects", pd.DataFrame(index=everyone), everyone.to_numpy(), everyone)
        events = {"event": Spells(rows, start, stop, happened > 0)}
        if not isinstance(baseline, RelativeRisk):
            check_choice("baseline", baseline, BASELINES)
            if not happened.any():
                raise DataError("`happened` is never 1. For new subjects, give the fitted `baseline`.")
            self._grouping = find_grouping(events, events, len(stop)) if ties == "auto" else Grouping()
            kind = BASELINES[baseline]
            spells = self._grouping.applied(events, len(stop))["event"]
            self._baseline = kind("event", spells, knots, {}, {"centre": {"time": kind.neutral_time}})
            self._nodes = nodes or kind.default_nodes
        elif knots is None and stop.max() <= baseline._baseline.last * (1 + ROUNDING):
            self._grouping, self._baseline = baseline._grouping, baseline._baseline
            self._nodes = nodes or baseline._nodes
            spells = self._grouping.applied(events, len(stop))["event"]
        else:
            raise DataError(f"A fitted baseline keeps its knots, up to {baseline._baseline.last:g}.")
        windows = Windows([spells], len(stop), 1)
        pieces, group = windows.split(spells)
        panels = Panels(self._baseline, pieces, self._nodes)
        self.size = self._baseline.size
        self.times = panels.times
        self.subject = panels.subject
        line = [Column(np.ones(self.times.shape), ONE, effect=0), Column(self.times, ONE, effect=1)]
        arrays = panels.arrays(line, 1, panels.stretch_subject[None], group, windows.groups)
        self._arrays = shared("hazard", arrays)
        self._windows = shared("hazard", windows.arrays) if self._grouping.events else {}

    def log_likelihood(
        self,
        log_baseline: Any,
        *,
        level: Any = 0.0,
        slope: Any = 0.0,
        curve: Any = None,
        shape: Any = None,
    ) -> TensorVariable:
        """The outcomes' log-likelihood, for log h(t) = log h0(t) + level + slope t + curve.

        Parameters
        ----------
        log_baseline
            The baseline's `size` coefficients.
        level, slope
            One value per subject, or one for all.
        curve
            With the shape of `times`.
        shape
            A Weibull h0 is exp(log_baseline) shape t^(shape - 1), and a Gompertz h0 is
            exp(log_baseline + shape t). A log-logistic or log-normal h0 has this shape, and the
            median exp(-log_baseline).

        Returns
        -------
        TensorVariable
            One term for each subject.

        Raises
        ------
        DataError
            If an argument has the wrong shape, or `shape` does not go with the baseline.
        """
        baseline = self._baseline
        if (shape is None) == bool(baseline.shapes):
            raise DataError("Give `shape` for a parametric baseline but the exponential, and no other.")
        values = {parameter.name: _shaped(pt.atleast_1d(shape), 1) for parameter in baseline.shapes}
        values[baseline.log_baseline.name] = _shaped(pt.atleast_1d(log_baseline), self.size)
        line = pt.stack([_shaped(pt.zeros(self._count) + part, self._count) for part in (level, slope)])
        curve = None if curve is None else _shaped(curve, *self.times.shape)
        sums = hazard_sums(baseline, values, [], line.T, curve, self._arrays)
        if not self._windows:
            return sums
        return sums[: self._count] + WindowTerms().apply(sums[None], *self._windows.values())
