"""Integrals over each subject's random effects."""
