"""Monte Carlo checks of the statistical guarantees."""
