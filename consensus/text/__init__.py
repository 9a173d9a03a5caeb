"""Text parsing, normalization and matching rules that need no model."""
