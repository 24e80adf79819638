"""The event submodels."""
