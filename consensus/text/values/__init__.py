"""Parsing and comparison of typed values: quantities, dates and times, and formulas."""
