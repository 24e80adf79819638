"""Step methods for `pm.sample`, and the Metropolis-Hastings machinery that they share."""
