"""Conditionals and per-subject densities, read from the graph of any PyMC model."""
