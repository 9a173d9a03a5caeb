"""Verification of an answer's claims against its context and samples."""
