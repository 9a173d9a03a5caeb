"""Plots and an HTML report of an evaluation. This package computes no metrics."""

from consensus.report.figures import all_figures, save_figures
from consensus.report.html import write_report

__all__ = ["all_figures", "save_figures", "write_report"]
