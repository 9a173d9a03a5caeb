"""Metrics, calibrators and confidence intervals on NumPy arrays, independent of language models."""
