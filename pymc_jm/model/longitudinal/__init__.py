"""The marker submodels."""
