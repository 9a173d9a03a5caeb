"""Fitting, applying and monitoring decision policies."""
