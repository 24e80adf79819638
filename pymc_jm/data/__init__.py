"""From tables to subjects, visits and spells at risk, with every check."""
