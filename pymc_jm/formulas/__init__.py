"""What users write: formulas, families and options."""
