"""The pipeline stages: generation, scoring, grading and decision."""
