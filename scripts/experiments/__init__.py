"""Accuracy experiments."""
