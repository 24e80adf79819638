"""From tables and formulas, through a validated description, to a `pm.Model`."""
