"""Input readers, record parsing and serialization, score tables and prompt templates."""
