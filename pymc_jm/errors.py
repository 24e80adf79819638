"""The errors and warnings that users can catch."""

import warnings
from pathlib import Path


class ModelError(ValueError):
    """The PyMC model, or the way a step was set up, cannot be sampled correctly."""


class MemoryLimitError(ModelError):
    """The work would not fit in memory."""


class FormulaError(ValueError):
    """A formula, option or prior of a `JointModel` is wrong."""


class DataError(ValueError):
    """A table cannot be used as it is."""


class ResultError(ValueError):
    """A result does not belong to the model that it was given to."""


class DataWarning(UserWarning):
    """A table holds something that is possible, but most likely a slip."""


class ConvergenceWarning(UserWarning):
    """The chains cannot be trusted yet."""


class InterruptWarning(UserWarning):
    """An interrupt ended the fit early, and the result holds the draws so far."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    # Points at the user's line, however deep in the package the call is.
    warnings.warn(message, category, skip_file_prefixes=(str(Path(__file__).parent),))
