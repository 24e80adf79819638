"""What puts the likelihood of a transformed marker, such as `log(y)`, on the scale of its column."""

import numpy as np

from pymc_jm.formulas.expressions import evaluate
from pymc_jm.model.longitudinal.markers import LIMITS, MarkerModel


def is_transformed(marker: MarkerModel) -> bool:
    column = marker.response_columns[0]
    is_measurement = marker.rows.frame[column].dtype == float
    return is_measurement and marker.formula.response.strip("`") != column and not marker.is_discrete


def log_jacobians(marker: MarkerModel) -> np.ndarray:
    """log |d response / d column| of each row, for the first column that the response names."""
    frame = marker.rows.frame
    column = marker.response_columns[0]
    measured = frame[column].to_numpy()

    def response(step: np.ndarray | float) -> np.ndarray:
        moved = frame.assign(**{column: measured + step})
        return evaluate(marker.formula.response, moved, marker.response_state).to_numpy(float)

    resolution = np.diff(np.unique(measured)).min(initial=np.ptp(measured) or 1)
    step = 1e-6 * np.where(measured == 0, resolution, np.abs(measured))
    with np.errstate(all="ignore"):
        slope = np.abs(response(step) - response(-step)) / (2 * step)
        # At an end of its range, as for sqrt(0), a value stands for those that were rounded to it.
        up, down = (np.abs(response(sign * resolution / 2) - response(0)) for sign in (1, -1))
        logs = np.log(np.where(np.isfinite(slope), slope, np.fmin(up, down) / resolution))
    # A value that has a probability, rather than a density, has the same one on every scale.
    limits = [values for side, values in marker.by_row(marker.rows).items() if side in LIMITS]
    has_mass = np.any([marker.y == value for value in [*limits, *marker.family.point_masses]], axis=0)
    return np.where(has_mass | ~np.isfinite(logs), 0, logs)
