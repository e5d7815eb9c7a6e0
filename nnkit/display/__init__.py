"""Summaries and diagrams of models, plots, and the progress of a run."""
