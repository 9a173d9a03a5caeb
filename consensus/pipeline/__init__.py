"""The estimator, its stages, and the provenance checks that decide which stored results they reuse."""
