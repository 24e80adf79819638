"""`pm.sample` with defaults, resuming and checkpoints."""
