"""Runs UQLM and LM-Polygraph in their own environment."""
