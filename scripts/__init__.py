"""Development scripts. Run them from the repository root, as in `python -m scripts.benchmarks.gpu`."""
