"""Summaries and diagnostics, through ArviZ."""
