"""Confidence methods, one module per family. Functions decorated with `@method` are discovered automatically."""
