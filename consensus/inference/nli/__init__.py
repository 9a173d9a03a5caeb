"""Natural language inference (NLI) on pairs of texts."""
