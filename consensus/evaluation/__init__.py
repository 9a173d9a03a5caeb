"""Compares the scores in one or more files."""
