"""The fast likelihood pieces of `JointModel`, for hand-written models.

Each gives one term per subject, for a `pm.Potential`. Subjects are numbered from 0.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.tensor import TensorVariable

from pymc_jm.data.follow_up import Spells
from pymc_jm.data.tables import Table
from pymc_jm.data.ties import Grouping, find_grouping
from pymc_jm.density.graphs import join
from pymc_jm.errors import DataError
from pymc_jm.formulas.options import check_choice, check_nodes
from pymc_jm.model.hazard.baselines import BASELINES, Weibull
from pymc_jm.model.hazard.panels import Panels
from pymc_jm.model.hazard.windows import Windows, WindowTerms
from pymc_jm.model.priors import data
from pymc_jm.ops.columns import ONE, compress
from pymc_jm.ops.likelihood_kernels import NO_EFFECT, Gaussian, Hazard, Linear

__all__ = ["GaussianMarker", "RelativeRisk"]


def _rows(**given: ArrayLike) -> list[np.ndarray]:
    arrays = {name: np.asarray(values, float) for name, values in given.items()}
    if len({array.shape[:1] for array in arrays.values()}) > 1:
        raise DataError(
            f"The rows do not match: shapes are { {n: a.shape for n, a in arrays.items()} }."
        )
    if broken := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise DataError(f"{broken} has missing or infinite values. Remove those rows.")
    return list(arrays.values())


def _positions(subject: np.ndarray, subjects: int) -> np.ndarray:
    if subject.ndim != 1 or not np.isin(subject, np.arange(subjects)).all():
        raise DataError(f"`subject` must hold positions from 0 to {subjects - 1}.")
    return subject.astype(np.int64)


def _shaped(value: Any, *shape: int) -> TensorVariable:
    """Kernels do not check their bounds."""
    tensor = pt.as_tensor(value).astype("float64")
    if tensor.ndim != len(shape) or any(
        own not in (None, n) for own, n in zip(tensor.type.shape, shape, strict=True)
    ):
        raise DataError(f"Expected the shape {shape}, not {tensor.type.shape}.")
    return pt.specify_shape(tensor, shape)


class GaussianMarker:
    """y ~ N(x @ beta + z @ b[subject], sigma^2), at a cost that does not grow with the visits."""

    def __init__(
        self, y: ArrayLike, x: ArrayLike, z: ArrayLike, subject: ArrayLike, subjects: int
    ) -> None:
        y, x, z, subject = _rows(y=y, x=x, z=z, subject=subject)
        if (y.ndim, x.ndim, z.ndim) != (1, 2, 2):
            raise DataError("`y` must be a vector, and `x` and `z` matrices with a row for each value.")
        order = np.argsort(who := _positions(subject, subjects), kind="stable")
        short = compress(np.hstack([x, z])[order], y[order], who[order], subjects)
        self._fixed, self._shape = x.shape[1], (subjects, z.shape[1])
        table = [(ONE, 1 + j, NO_EFFECT, 0) for j in range(x.shape[1])]
        table += [(ONE, ONE, j, 0) for j in range(z.shape[1])]
        self._design = [data("design", array) for array in (table, short.design.T, short.subject[None])]
        self._sums = [data("sums", array) for array in (short.y, short.residual, short.visits)]

    def log_likelihood(self, beta: Any, b: Any, sigma: Any) -> TensorVariable:
        """`b` is (subjects, columns of z)."""
        theta = join([np.ones(1), _shaped(beta, self._fixed)])
        mean = Linear()(theta, _shaped(b, *self._shape).T, *self._design)
        return Gaussian()(mean, _shaped(sigma)[None], *self._sums)[0]


class RelativeRisk:
    """An event time for each subject, at risk on (start, stop], with any log hazard.

    `baseline`, `knots`, `nodes` and `ties` are as for `jm.Event`.

    Attributes
    ----------
    size
        The number of the baseline's coefficients.
    times, subject
        Where the hazard is evaluated, as a (node, panel) array; and the subject of each panel.
    """

    def __init__(
        self,
        stop: ArrayLike,
        happened: ArrayLike,
        start: ArrayLike | None = None,
        *,
        baseline: str = "spline",
        knots: int | Sequence[float] | None = None,
        nodes: int | None = None,
        ties: str = "auto",
    ) -> None:
        check_choice("baseline", baseline, BASELINES)
        check_nodes(nodes)
        check_choice("`ties`", ties, ["auto", "exact"])
        start = np.zeros(np.shape(stop)) if start is None else start
        start, stop, happened = _rows(start=start, stop=stop, happened=happened)
        is_valid = (
            np.isin(happened, (0, 1)) & (start >= 0) & np.where(happened, start < stop, start <= stop)
        )
        if stop.ndim != 1 or not is_valid.all() or not happened.any():
            raise DataError("Each subject needs 0 <= start < stop and `happened` 0 or 1, and some a 1.")
        everyone = pd.RangeIndex(len(stop))
        rows = Table("subjects", pd.DataFrame(index=everyone), everyone.to_numpy(), everyone)
        events = {"event": Spells(rows, start, stop, happened > 0)}
        grouping = find_grouping(events, events, len(stop)) if ties == "auto" else Grouping()
        (spells,) = grouping.applied(events, len(stop)).values()
        self._baseline, self._count = BASELINES[baseline](spells, knots), len(stop)
        windows = Windows([spells], len(stop), 1)
        pieces, group = windows.split(spells)
        panels = Panels(self._baseline, pieces, nodes or self._baseline.default_nodes)
        self._stretch_subject = panels.stretch_subject
        self._windows = [data(*field) for field in windows.arrays.items()] if grouping.events else []
        self.size, self.times, self.subject = self._baseline.size, panels.times, panels.subject
        self._has_shape_factor = np.bincount(panels.stretch, panels.after_zero) > 0
        bases = [np.ones(self.times.shape), self.times]
        bases += [np.log(self.times)] * isinstance(self._baseline, Weibull)
        self._arrays = [data("hazard", array) for array in panels.arrays(bases, group, windows.groups)]

    def log_likelihood(
        self,
        log_baseline: Any,
        *,
        level: Any = 0.0,
        slope: Any = 0.0,
        curve: Any = None,
        shape: Any = None,
    ) -> TensorVariable:
        """For log h(t) = log h0(t) + level + slope t + curve.

        `level` and `slope` have one value per subject, or one for all. `curve` has the shape of
        `times`. A Weibull h0 is exp(log_baseline) shape t^(shape - 1).
        """
        if (shape is None) == isinstance(self._baseline, Weibull):
            raise DataError("Give `shape` for a Weibull baseline, and for no other.")
        subject = data("subject", self._stretch_subject)
        trend = [_shaped(pt.zeros(self._count) + part, self._count)[subject] for part in (level, slope)]
        if shape is not None:
            trend[0] += self._has_shape_factor * pt.log(shape)
            trend.append(pt.zeros_like(trend[0]) + shape - 1)
        curve = (
            data("no_curve", np.zeros((0, 0))) if curve is None else _shaped(curve, *self.times.shape)
        )
        coefficients = _shaped(pt.atleast_1d(log_baseline), self.size)
        sums = Hazard()(pt.stack(trend), coefficients, curve, *self._arrays)[0]
        if not self._windows:
            return sums
        return sums[: self._count] + WindowTerms().apply(sums[None], *self._windows)
