"""Resumable batch jobs."""
