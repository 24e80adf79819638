"""What the model says of a whole population: means, survival and the effects of treatment."""
