"""Semantic comparison of answers: clustering, claim verification and grading."""
