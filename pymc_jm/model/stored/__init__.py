"""The description of a model that its results hold."""
