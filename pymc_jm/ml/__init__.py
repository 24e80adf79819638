"""EM, direct maximum likelihood, and the likelihood of each subject."""
