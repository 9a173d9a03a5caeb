"""Extraction of answers, choices, claims and confidence from a reply."""
