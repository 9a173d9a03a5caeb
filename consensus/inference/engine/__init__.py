"""A batched generation engine for transformers models."""
