"""Reading from a model's graph how its effects and parameters meet the data."""
