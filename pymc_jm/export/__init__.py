"""A fitted model as one file that predicts without the fitted subjects."""
