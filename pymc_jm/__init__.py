"""Joint models of repeated measurements and event times, for PyMC."""

from pymc_jm import datasets, kernels, proposals
from pymc_jm.errors import (
    ConvergenceWarning,
    DataError,
    DataWarning,
    FormulaError,
    InterruptWarning,
    MemoryLimitError,
    ModelError,
    ResultError,
)
from pymc_jm.export.exported_model import ExportedModel, load
from pymc_jm.formulas.families import Family
from pymc_jm.formulas.options import Event, Marker
from pymc_jm.joint_model import JointModel
from pymc_jm.ml.integration.quadrature import Quadrature
from pymc_jm.ml.likelihood import MarginalLikelihood, compute_log_likelihood, fit_ml
from pymc_jm.ml.result import MLFit
from pymc_jm.prediction.random_effects import sample_random_effects
from pymc_jm.reports.report import Report, report
from pymc_jm.sampling.methods import (
    AssociationMetropolis,
    LogVarianceMetropolis,
    RandomEffectsMetropolis,
    steps,
)
from pymc_jm.sampling.rule import Ratio
from pymc_jm.simulation.forecasts import Forecast
from pymc_jm.simulation.new_tables import Simulation
from pymc_jm.validation.assessment import Assessment
from pymc_jm.validation.scoring import assess
from pymc_jm.validation.stacking import Stack, stack
from pymc_jm.version import __version__

__all__ = [
    "Assessment",
    "AssociationMetropolis",
    "ConvergenceWarning",
    "DataError",
    "DataWarning",
    "Event",
    "ExportedModel",
    "Family",
    "Forecast",
    "FormulaError",
    "InterruptWarning",
    "JointModel",
    "LogVarianceMetropolis",
    "MLFit",
    "MarginalLikelihood",
    "Marker",
    "MemoryLimitError",
    "ModelError",
    "Quadrature",
    "RandomEffectsMetropolis",
    "Ratio",
    "Report",
    "ResultError",
    "Simulation",
    "Stack",
    "__version__",
    "assess",
    "compute_log_likelihood",
    "datasets",
    "fit_ml",
    "kernels",
    "load",
    "proposals",
    "report",
    "sample_random_effects",
    "stack",
    "steps",
]
