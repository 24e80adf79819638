"""What a model says about new data."""
