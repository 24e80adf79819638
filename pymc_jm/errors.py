"""The errors and warnings that users can catch."""


class ModelError(ValueError):
    """The PyMC model, or the way a step was set up, cannot be sampled correctly."""


class FormulaError(ValueError):
    """A formula, option or prior of a `JointModel` is wrong."""


class DataError(ValueError):
    """A table cannot be used as it is."""


class ResultError(ValueError):
    """A result does not belong to the model that it was given to."""


class ConvergenceWarning(UserWarning):
    """The chains cannot be trusted yet."""


class InterruptWarning(UserWarning):
    """The result has fewer draws than were asked for."""
