"""Trains supervised scores on scored records."""
