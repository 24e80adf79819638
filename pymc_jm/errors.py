"""The errors and warnings that users can catch."""


class ModelError(ValueError):
    """The PyMC model, or the way a step was set up, cannot be sampled correctly."""
