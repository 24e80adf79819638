"""Scores, calibration and residuals."""
